"""Draws which entries each token of a request selected."""

from importlib.util import find_spec
from pathlib import Path

import torch

from csakit.layer.config import SELECTING_RATIO

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MOST_CELLS = 768


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install 'csakit[plot]'")


class PicksPlot:
    """Counts picks in a grid of bounded size. In a long context a cell covers several tokens and entries."""

    def __init__(self, tokens: int, k: int) -> None:
        self._tokens, self._entries, self._k = tokens, max(tokens // SELECTING_RATIO, 1), k
        self._height, self._width = (-(-size // _MOST_CELLS) for size in (tokens, self._entries))
        shape = -(-tokens // self._height), -(-self._entries // self._width)
        self._picked, self._visible = torch.zeros(2, *shape, dtype=torch.long)

    def add(self, start: int, picks: torch.Tensor) -> None:
        """`picks` is `[tokens, k]`, from token `start` on."""
        tokens, columns = torch.arange(start, start + len(picks)), self._picked.shape[1]
        picks, rows = picks.cpu().long(), tokens // self._height
        cells = (rows[:, None] * columns + picks // self._width)[(picks >= 0) & (picks < self._entries)]
        self._picked.view(-1).index_add_(0, cells, torch.ones_like(cells))
        seen = (tokens[:, None] + 1) // SELECTING_RATIO
        self._visible.index_add_(0, rows, (seen - torch.arange(columns) * self._width).clamp(0, self._width))

    def shares(self) -> torch.Tensor:
        """Of each cell's entries that its tokens could see, the share that they selected. NaN where they saw none."""
        return torch.div(self._picked, self._visible)

    def save(self, path: Path, suffix: str) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 6.5), dpi=150, layout="constrained")
        axes, shares = figure.subplots(), self.shares()
        extent = 0, shares.shape[1] * self._width, len(shares) * self._height, 0
        # In a long context few entries are selected, and a linear scale would show them all as none.
        image = axes.imshow(shares.sqrt().numpy(), extent=extent, aspect="auto", vmin=0, vmax=1)
        axes.set(xlim=(0, self._entries), ylim=(self._tokens, 0), ylabel="token")
        axes.set(
            xlabel=f"entry ({SELECTING_RATIO} tokens each)",
            title=f"The entries that each token selected, k = {self._k}",
        )
        marks = 0, 0.01, 0.1, 0.25, 0.5, 1
        bar = figure.colorbar(image, label=f"selected, in cells of {self._height} tokens by {self._width} entries")
        bar.set_ticks([mark**0.5 for mark in marks], labels=[f"{mark:.0%}" for mark in marks])
        figure.savefig(path, format=suffix[1:].lower())
