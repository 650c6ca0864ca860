"""SGLang 1.0.1's kernels for DeepSeek-V4, under the names of `sglang.kernels.ops.attention.dsv4` and its neighbours."""

from csakit.dropin._compressor import (
    CompressorDecodePlan,
    CompressorPrefillPlan,
    compress_forward,
    compress_norm_rope_store,
)
from csakit.dropin._experts import (
    hash_topk,
    mask_topk_ids,
    mega_moe_pre_dispatch,
    silu_and_mul_clamp,
    silu_and_mul_contig_post_quant,
    silu_and_mul_masked_post_quant,
)
from csakit.dropin._selection import (
    fast_kpool_topk_transform_fused,
    get_paged_mqa_logits_metadata,
    plan_topk_v2,
    topk_transform_paged,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
)
from csakit.dropin._token import (
    dequantize_k_cache_paged_dsv4,
    fused_k_norm_rope_flashmla,
    fused_norm_rope_inplace,
    fused_q_indexer_rope_hadamard_fp4_quant,
    fused_q_indexer_rope_hadamard_quant,
    fused_q_norm_rope,
    fused_rope_inplace,
    fused_store_cache,
    linear_bf16_fp32,
    transfer_cache_dsv4_mla,
)

__all__ = [
    "CompressorDecodePlan",
    "CompressorPrefillPlan",
    "compress_forward",
    "compress_norm_rope_store",
    "dequantize_k_cache_paged_dsv4",
    "fast_kpool_topk_transform_fused",
    "fused_k_norm_rope_flashmla",
    "fused_norm_rope_inplace",
    "fused_q_indexer_rope_hadamard_fp4_quant",
    "fused_q_indexer_rope_hadamard_quant",
    "fused_q_norm_rope",
    "fused_rope_inplace",
    "fused_store_cache",
    "get_paged_mqa_logits_metadata",
    "hash_topk",
    "linear_bf16_fp32",
    "mask_topk_ids",
    "mega_moe_pre_dispatch",
    "plan_topk_v2",
    "silu_and_mul_clamp",
    "silu_and_mul_contig_post_quant",
    "silu_and_mul_masked_post_quant",
    "topk_transform_paged",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
    "transfer_cache_dsv4_mla",
]
