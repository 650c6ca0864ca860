"""The rotary table of a layer."""

import math

import torch

from csakit.layer.config import ROTARY_WIDTH, Rotary
from csakit.ops.library import Device

_PAIRS = ROTARY_WIDTH // 2
_ROWS_AT_A_TIME = 1 << 16


def rotary_frequencies(rotary: Rotary) -> torch.Tensor:
    """Radians per position of each pair, in float64. YaRN slows the pairs that turn rarely in the original context."""

    def pair_that_turns(times: float) -> float:
        return _PAIRS * math.log(rotary.original_context / (2 * math.pi * times)) / math.log(rotary.theta)

    first = max(math.floor(pair_that_turns(rotary.beta_fast)), 0)
    last = min(math.ceil(pair_that_turns(rotary.beta_slow)), ROTARY_WIDTH - 1)
    pairs = torch.arange(_PAIRS, dtype=torch.float64)
    slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.pow(rotary.theta, -pairs / _PAIRS) * (1 - slowed + slowed / rotary.factor)


def rotary_table(positions: int, rotary: Rotary | None = None, device: Device = "cpu") -> torch.Tensor:
    """The `freqs` argument of the operators, by default for V4's compressed layers: float32 `[positions, 64]`.

    Angles are formed in float64, because float32 is 0.03 radians off at position one million.
    """
    frequencies = rotary_frequencies(rotary or Rotary()).to(device)
    table = torch.empty(positions, _PAIRS, 2, dtype=torch.float32, device=device)
    for start in range(0, positions, _ROWS_AT_A_TIME):
        rows = table[start : start + _ROWS_AT_A_TIME]
        angles = torch.arange(start, start + len(rows), dtype=torch.float64, device=device).outer(frequencies)
        rows[..., 0], rows[..., 1] = angles.cos(), angles.sin()
    return table.flatten(1)
