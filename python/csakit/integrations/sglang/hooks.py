"""Everything that the plugin can replace. Plans and schedules stay SGLang's, since its other kernels read them."""

from collections.abc import Callable

from csakit.dropin import deep_gemm, dsv4
from csakit.integrations.sglang import adapters, compressor, indexer
from csakit.integrations.sglang.hook import Hook

_COMPRESSORS = "sglang.srt.layers.attention.dsv4.compressor_v2.CompressorBackendMixin"
_INDEXER = "sglang.srt.layers.attention.dsv4.indexer.C4IndexerBackendMixin"
_KERNELS = "sglang.kernels.ops"
_DSV4 = f"{_KERNELS}.attention.dsv4"


def _operator(module: str, replacement: Callable[..., object], rows: str | None = None) -> Hook:
    return Hook(f"{module}.{replacement.__name__}", replacement, rows)


HOOKS = (
    Hook(f"{_COMPRESSORS}.forward_core_compressor", compressor.forward_compressor, "x", compressor.details),
    Hook(f"{_COMPRESSORS}.forward_indexer_compressor", compressor.forward_compressor, "x", compressor.details),
    Hook(f"{_INDEXER}.forward_c4_indexer", indexer.forward_c4_indexer, "x", indexer.details),
    _operator(f"{_DSV4}.compress", dsv4.compress_forward, "kv_score_input"),
    _operator(f"{_DSV4}.compress", dsv4.compress_norm_rope_store),
    _operator(f"{_DSV4}.topk", dsv4.topk_transform_paged),
    _operator(f"{_DSV4}.topk", dsv4.topk_transform_paged_v2),
    _operator(f"{_DSV4}.topk", dsv4.topk_transform_ragged_v2),
    _operator(f"{_KERNELS}.attention.dsa.kpool_topk_transform", dsv4.fast_kpool_topk_transform_fused),
    _operator("deep_gemm", deep_gemm.fp8_paged_mqa_logits),
    _operator("deep_gemm", adapters.fp8_mqa_logits),
    _operator(f"{_DSV4}.norm_rope", dsv4.fused_q_norm_rope),
    _operator(f"{_DSV4}.norm_rope", dsv4.fused_k_norm_rope_flashmla),
    _operator(f"{_DSV4}.norm_rope", dsv4.fused_rope_inplace),
    _operator(f"{_DSV4}.norm_rope", dsv4.fused_norm_rope_inplace),
    _operator(f"{_DSV4}.norm_rope", dsv4.fused_q_indexer_rope_hadamard_quant),
    _operator(f"{_DSV4}.norm_rope", dsv4.fused_q_indexer_rope_hadamard_fp4_quant),
    _operator(f"{_DSV4}.attn", dsv4.fused_store_cache),
    _operator(f"{_DSV4}.dequant_k_cache", dsv4.dequantize_k_cache_paged_dsv4, "page_table_1_flattened"),
    _operator(f"{_KERNELS}.kvcache.hisparse", dsv4.transfer_cache_dsv4_mla, "src_indices"),
    _operator(f"{_KERNELS}.moe.dsv4", dsv4.hash_topk),
    _operator(f"{_KERNELS}.moe.dsv4", dsv4.mask_topk_ids),
    _operator(f"{_KERNELS}.moe.dsv4", dsv4.mega_moe_pre_dispatch),
    _operator(f"{_KERNELS}.moe.dsv4", dsv4.silu_and_mul_masked_post_quant),
    _operator(f"{_KERNELS}.activation.silu_and_mul_clamp", dsv4.silu_and_mul_clamp),
    _operator(f"{_KERNELS}.activation.silu_and_mul_clamp", dsv4.silu_and_mul_contig_post_quant),
    _operator(f"{_KERNELS}.attention.flash_mla_interface", adapters.flash_mla_with_kvcache),
    _operator(f"{_KERNELS}.attention.flash_mla_interface", adapters.flash_mla_sparse_fwd),
)
