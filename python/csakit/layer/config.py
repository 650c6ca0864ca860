"""The shapes and constants of a model's compressed layers."""

from dataclasses import dataclass

from csakit.ops.select import MAX_TOPK

MAX_INDEX_HEADS = 64
ENTRY_WIDTH = 512
INDEX_WIDTH = 128
ROTARY_WIDTH = 64
PAGE_SIZE = 64


@dataclass(frozen=True)
class Rotary:
    """The rotary angles of compressed layers. A `factor` of 1 turns YaRN off."""

    theta: float = 160000.0
    factor: float = 16.0
    original_context: int = 65536
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    """What a ratio-4 layer's compressors and indexer depend on. The defaults are V4-Flash's."""

    hidden_size: int = 4096
    query_rank: int = 1024
    index_heads: int = 64
    k: int = 512
    eps: float = 1e-6
    max_context: int = 1 << 20
    rotary: Rotary = Rotary()

    def __post_init__(self) -> None:
        if self.hidden_size % 8:
            raise ValueError(f"the hidden size must be a multiple of 8, but is {self.hidden_size}")
        if not 1 <= self.index_heads <= MAX_INDEX_HEADS:
            raise ValueError(f"index_n_heads must be between 1 and {MAX_INDEX_HEADS}, but is {self.index_heads}")
        if not 1 <= self.k <= MAX_TOPK:
            raise ValueError(f"index_topk must be between 1 and {MAX_TOPK}, but is {self.k}")


MODELS = {"flash": ModelConfig(), "pro": ModelConfig(hidden_size=7168, query_rank=1536, k=1024)}
