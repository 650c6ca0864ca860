"""`sglang.jit_kernel.deepseek_v4`: SGLang's kernels for DeepSeek-V4 as they were before 1.0."""

from csakit.dropin._first_compressor import (
    CompressorDecodePlan,
    CompressorPrefillPlan,
    compress_forward,
    compress_fused_norm_rope_inplace,
    compress_plan,
    triton_create_paged_compress_data,
)
from csakit.dropin._first_selection import (
    get_paged_mqa_logits_metadata,
    plan_topk_v2,
    topk_transform_512,
    topk_transform_512_v2,
)

__all__ = [
    "CompressorDecodePlan",
    "CompressorPrefillPlan",
    "compress_forward",
    "compress_fused_norm_rope_inplace",
    "compress_plan",
    "get_paged_mqa_logits_metadata",
    "plan_topk_v2",
    "topk_transform_512",
    "topk_transform_512_v2",
    "triton_create_paged_compress_data",
]
