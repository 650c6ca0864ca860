"""Everything that the plugin can replace. Plans and schedules stay SGLang's, since its other kernels read them."""

from collections.abc import Callable

from csakit.dropin import deep_gemm, dsv4
from csakit.integrations.sglang import adapters, compressor, indexer
from csakit.integrations.sglang.hook import Hook

_COMPRESSORS = "sglang.srt.layers.attention.dsv4.compressor_v2.CompressorBackendMixin"
_INDEXER = "sglang.srt.layers.attention.dsv4.indexer.C4IndexerBackendMixin"
_KERNELS = "sglang.kernels.ops"


def _operator(module: str, replacement: Callable[..., object], rows: str | None = None) -> Hook:
    return Hook(f"{module}.{replacement.__name__}", replacement, rows)


HOOKS = (
    Hook(f"{_COMPRESSORS}.forward_core_compressor", compressor.forward_compressor, "x", compressor.details),
    Hook(f"{_COMPRESSORS}.forward_indexer_compressor", compressor.forward_compressor, "x", compressor.details),
    Hook(f"{_INDEXER}.forward_c4_indexer", indexer.forward_c4_indexer, "x", indexer.details),
    _operator(f"{_KERNELS}.attention.dsv4.compress", dsv4.compress_forward, "kv_score_input"),
    _operator(f"{_KERNELS}.attention.dsv4.compress", dsv4.compress_norm_rope_store),
    _operator(f"{_KERNELS}.attention.dsv4.topk", dsv4.topk_transform_paged),
    _operator(f"{_KERNELS}.attention.dsv4.topk", dsv4.topk_transform_paged_v2),
    _operator(f"{_KERNELS}.attention.dsv4.topk", dsv4.topk_transform_ragged_v2),
    _operator(f"{_KERNELS}.attention.dsa.kpool_topk_transform", dsv4.fast_kpool_topk_transform_fused),
    _operator("deep_gemm", deep_gemm.fp8_paged_mqa_logits),
    _operator("deep_gemm", adapters.fp8_mqa_logits),
)
