"""Everything that the plugin can replace. Plans and schedules stay SGLang's, since its other kernels read them."""

from csakit.integrations.sglang import compressor, indexer
from csakit.integrations.sglang.hook import Hook

_COMPRESSORS = "sglang.srt.layers.attention.dsv4.compressor_v2.CompressorBackendMixin"
_INDEXER = "sglang.srt.layers.attention.dsv4.indexer.C4IndexerBackendMixin"

HOOKS = (
    Hook(f"{_COMPRESSORS}.forward_core_compressor", compressor.forward_compressor, "x", compressor.details),
    Hook(f"{_COMPRESSORS}.forward_indexer_compressor", compressor.forward_compressor, "x", compressor.details),
    Hook(f"{_INDEXER}.forward_c4_indexer", indexer.forward_c4_indexer, "x", indexer.details),
)
