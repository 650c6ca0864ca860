"""SGLang 1.0.1's kernels for DeepSeek-V4, under the names of `sglang.kernels.ops.attention.dsv4` and its neighbours."""

from csakit.dropin._compressor import (
    CompressorDecodePlan,
    CompressorPrefillPlan,
    compress_forward,
    compress_norm_rope_store,
)
from csakit.dropin._selection import (
    fast_kpool_topk_transform_fused,
    get_paged_mqa_logits_metadata,
    plan_topk_v2,
    topk_transform_paged,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
)

__all__ = [
    "CompressorDecodePlan",
    "CompressorPrefillPlan",
    "compress_forward",
    "compress_norm_rope_store",
    "fast_kpool_topk_transform_fused",
    "get_paged_mqa_logits_metadata",
    "plan_topk_v2",
    "topk_transform_paged",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
]
