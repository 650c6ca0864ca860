"""`sglang.jit_kernel.deepseek_v4`: SGLang's kernels for DeepSeek-V4 as they were before 1.0."""

from csakit.dropin._experts import first_hash_topk as hash_topk
from csakit.dropin._experts import (
    mask_topk_ids,
    mega_moe_pre_dispatch,
    silu_and_mul_clamp,
    silu_and_mul_contig_post_quant,
    silu_and_mul_masked_post_quant,
)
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
from csakit.dropin._token import (
    fused_k_norm_rope_flashmla,
    fused_norm_rope_inplace,
    fused_q_indexer_rope_hadamard_quant,
    fused_q_norm_rope,
    fused_rope,
    fused_rope_inplace,
    fused_store_cache,
    hisparse_offload_to_host,
    linear_bf16_fp32,
)

__all__ = [
    "CompressorDecodePlan",
    "CompressorPrefillPlan",
    "compress_forward",
    "compress_fused_norm_rope_inplace",
    "compress_plan",
    "fused_k_norm_rope_flashmla",
    "fused_norm_rope_inplace",
    "fused_q_indexer_rope_hadamard_quant",
    "fused_q_norm_rope",
    "fused_rope",
    "fused_rope_inplace",
    "fused_store_cache",
    "get_paged_mqa_logits_metadata",
    "hash_topk",
    "hisparse_offload_to_host",
    "linear_bf16_fp32",
    "mask_topk_ids",
    "mega_moe_pre_dispatch",
    "plan_topk_v2",
    "silu_and_mul_clamp",
    "silu_and_mul_contig_post_quant",
    "silu_and_mul_masked_post_quant",
    "topk_transform_512",
    "topk_transform_512_v2",
    "triton_create_paged_compress_data",
]
