"""The shapes and constants of a model's attention layers."""

from dataclasses import dataclass

from csakit.ops.select import MAX_INDEX_HEADS, MAX_TOPK

RATIOS = (0, 4, 128)
"""The kinds of layer, by the tokens in a compressed entry. Zero stands for a layer with only a window."""
SELECTING_RATIO = 4
MAX_HEADS = 128
ENTRY_WIDTH = 512
INDEX_WIDTH = 128
ROTARY_WIDTH = 64
PAGE_SIZE = 64


@dataclass(frozen=True)
class Rotary:
    """Rotary angles, by default those of compressed layers. A `factor` of 1 turns YaRN off."""

    theta: float = 160000.0
    factor: float = 16.0
    original_context: int = 65536
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    """What a model's attention layers depend on. The defaults are V4-Flash's."""

    hidden_size: int = 4096
    query_rank: int = 1024
    index_heads: int = 64
    k: int = 512
    eps: float = 1e-6
    max_context: int = 1 << 20
    rotary: Rotary = Rotary()
    window_rotary: Rotary = Rotary(theta=10000.0, factor=1.0)
    """The angles of layers that have only a window."""
    heads: int = 64
    groups: int = 8
    """The output projection first maps each of this many groups of heads to `output_rank` channels."""
    output_rank: int = 1024
    window: int = 128

    def __post_init__(self) -> None:
        for name in ("hidden_size", "query_rank", "output_rank", "max_context"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, but is {getattr(self, name)}")
        if not self.eps >= 0:
            raise ValueError(f"eps must not be negative, but is {self.eps}")
        if self.hidden_size % 8:
            raise ValueError(f"the hidden size must be a multiple of 8, but is {self.hidden_size}")
        if not 1 <= self.index_heads <= MAX_INDEX_HEADS:
            raise ValueError(f"index_n_heads must be between 1 and {MAX_INDEX_HEADS}, but is {self.index_heads}")
        if not 1 <= self.heads <= MAX_HEADS:
            raise ValueError(f"num_attention_heads must be between 1 and {MAX_HEADS}, but is {self.heads}")
        if self.groups < 1 or self.heads * ENTRY_WIDTH % self.groups:
            raise ValueError(f"o_groups must divide the channels of {self.heads} heads, but is {self.groups}")
        if self.window < 1:
            raise ValueError(f"sliding_window must be at least 1, but is {self.window}")
        if not 1 <= self.k <= MAX_TOPK:
            raise ValueError(f"index_topk must be between 1 and {MAX_TOPK}, but is {self.k}")

    def rotary_of(self, ratio: int) -> Rotary:
        return self.rotary if ratio else self.window_rotary


MODELS = {"flash": ModelConfig(), "pro": ModelConfig(hidden_size=7168, query_rank=1536, k=1024, heads=128, groups=16)}
