"""Takes a chunk that is longer than a window's ring through pages of its own."""

import numpy as np
import torch

from csakit.layer.ledger import Span
from csakit.layer.storage import WINDOW_PAGE, Capacity


class Staging:
    """Window pages for a step whose tokens would overrun their rings. They last for one call of a layer."""

    def __init__(self, spans: list[Span], capacity: Capacity, device: torch.device) -> None:
        ring, self._pages = capacity.window_pages, 0
        loads, saves, places = [], [], []
        for slot, begin, end in spans:
            first, last = max(begin - capacity.window + 1, 0) // WINDOW_PAGE, (end - 1) // WINDOW_PAGE
            opened = begin // WINDOW_PAGE
            loads += [(slot * ring + page % ring, self._pages + page - first) for page in range(first, opened + 1)]
            kept = range(max(opened, last - ring + 1), last + 1)
            saves += [(slot * ring + page % ring, self._pages + page - first) for page in kept]
            places.append((self._pages, first, last - first + 1))
            self._pages += last - first + 1
        starts, firsts, counts = np.array(places).T[:, :, None]
        width = max(int(counts.max()), ring)
        self.table: np.ndarray = starts + (np.arange(width) - firsts) % width
        pairs = torch.from_numpy(np.array(loads + saves).T.copy()).to(device, non_blocking=True)
        self._loads, self._saves = pairs[:, : len(loads)], pairs[:, len(loads) :]

    def load(self, rings: torch.Tensor) -> torch.Tensor:
        staged = rings.new_empty(self._pages, rings.shape[1])
        _copy_pages(rings, self._loads[0], staged, self._loads[1])
        return staged

    def save(self, staged: torch.Tensor, rings: torch.Tensor) -> None:
        _copy_pages(staged, self._saves[1], rings, self._saves[0])


def _copy_pages(source: torch.Tensor, pages: torch.Tensor, target: torch.Tensor, places: torch.Tensor) -> None:
    target.view(torch.int64).index_copy_(0, places, source.view(torch.int64).index_select(0, pages))
