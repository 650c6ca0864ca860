"""The rotary table of a layer."""

import math
from weakref import WeakValueDictionary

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
    pairs = torch.arange(_PAIRS, dtype=torch.float64, device="cpu")
    slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.pow(rotary.theta, -pairs / _PAIRS) * (1 - slowed + slowed / rotary.factor)


def rotary_table(positions: int, rotary: Rotary | None = None, device: Device = "cpu") -> torch.Tensor:
    """The `freqs` argument of the operators, by default for V4's compressed layers: float32 `[positions, 64]`.

    Angles are formed in float64, because float32 is 0.03 radians off at position one million.
    """
    return _table(rotary_frequencies(rotary or Rotary()), positions, device)


class Angles:
    """The rotary tables of one set of frequencies. Get it from `shared_angles`: a long table takes 256 MiB."""

    def __init__(self, frequencies: tuple[float, ...]) -> None:
        self._frequencies = frequencies
        self._tables: dict[torch.device, torch.Tensor] = {}

    def table(self, positions: int, device: torch.device) -> torch.Tensor:
        """A table of at least that many positions."""
        if device not in self._tables or len(self._tables[device]) < positions:
            frequencies = torch.tensor(self._frequencies, dtype=torch.float64, device=device)
            self._tables[device] = _table(frequencies, positions, device)
        return self._tables[device]

    def __reduce__(self) -> tuple[object, ...]:
        return shared_angles, (self._frequencies,)


_IN_USE: WeakValueDictionary[tuple[float, ...], Angles] = WeakValueDictionary()


def shared_angles(frequencies: tuple[float, ...]) -> Angles:
    return _IN_USE.setdefault(frequencies, Angles(frequencies))


def _table(frequencies: torch.Tensor, positions: int, device: Device) -> torch.Tensor:
    frequencies = frequencies.to(device)
    table = torch.empty(positions, _PAIRS, 2, dtype=torch.float32, device=device)
    for start in range(0, positions, _ROWS_AT_A_TIME):
        rows = table[start : start + _ROWS_AT_A_TIME]
        angles = torch.arange(start, start + len(rows), dtype=torch.float64, device=device).outer(frequencies)
        rows[..., 0], rows[..., 1] = angles.cos(), angles.sin()
    return table.flatten(1)
