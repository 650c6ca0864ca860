"""The ways in which a row can depart from V4-Flash's usual call."""

from dataclasses import dataclass, fields
from typing import Literal

import torch

from csakit.layer.config import MODELS, ModelConfig
from csakit.ops.formats import Format

_ROOM = 1 << 20
_LIVE_ONE_IN = 8
_SKEW = 32


@dataclass(frozen=True)
class Variant:
    spread: Literal["even", "ragged", "empty", "skewed"] = "even"
    """The lengths after the first: the same; anything less; zero but for one in eight; a 32nd or less."""
    roomy: bool = False
    """Whether tables, lists and score rows have room for a million tokens."""
    model: str = "flash"
    k: int = MODELS["flash"].k
    format: Format = "fp8"
    """Of the indexer's keys."""
    drafts: int = 1
    """The new tokens of each request in a decode step."""
    online: bool = False

    @property
    def config(self) -> ModelConfig:
        return MODELS[self.model]

    @property
    def suffix(self) -> str:
        """Ends a row's name."""
        changed = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}
        words = [
            name if value is True else value if isinstance(value, str) else f"{name}{value}"
            for name, value in changed.items()
        ]
        return f"/{'-'.join(words)}" if words else ""

    def lengths(self, batch: int, longest: int) -> torch.Tensor:
        """int32, starting with `longest`. The arguments seed them, so a row's name says all about it."""
        top = max(longest // _SKEW, 1) if self.spread == "skewed" else longest
        generator = torch.Generator().manual_seed(batch * longest)
        lengths = torch.randint(1, top + 1, (batch,), dtype=torch.int32, generator=generator)
        if self.spread == "even":
            lengths[:] = longest
        elif self.spread == "empty":
            lengths[torch.arange(batch) % _LIVE_ONE_IN != 0] = 0
        lengths[0] = longest
        return lengths

    def capacity(self, longest: int, tokens_each: int = 1) -> int:
        """The columns of a buffer that needs `longest`, each standing for `tokens_each` tokens."""
        return max(longest, _ROOM // tokens_each) if self.roomy else longest


USUAL = Variant()
