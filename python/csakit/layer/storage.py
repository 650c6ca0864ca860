"""The tensors that one layer keeps for the requests of a cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, SELECTING_RATIO, ModelConfig
from csakit.layer.ledger import PAGE_TOKENS, Request
from csakit.layer.rotary import Angles
from csakit.ops.compress import Branch
from csakit.ops.formats import Format, new_cache, new_state, window_of

WINDOW_PAGE = 64


class Layer(Protocol):
    """What a cache must know about a layer."""

    config: ModelConfig
    ratio: int
    angles: Angles


class Capacity(NamedTuple):
    requests: int
    pages: int
    context: int
    drafts: int
    window: int

    @property
    def window_pages(self) -> int:
        """In a request's ring. Long chunks write whole pages, so the newest one may hold a single token."""
        return -(-(self.window + self.drafts - 1) // WINDOW_PAGE) + 1

    @property
    def ring_room(self) -> int:
        """The most new tokens that leave the first one's window in the ring."""
        return self.window_pages * WINDOW_PAGE - self.window + 1

    def state_rows(self, ratio: int) -> int:
        """A prefill stores its last `rows - pooled + 2` tokens, and a rollback needs `pooled - 1` before a draft."""
        pooled = window_of(ratio)
        return -(-(2 * pooled + self.drafts - 3) // ratio) * ratio if self.drafts else pooled


@dataclass
class Pool:
    """A cache of entries, and how they are coded."""

    format: Format
    width: int
    page_size: int
    cache: torch.Tensor


@dataclass
class CompressedPool(Pool):
    state: torch.Tensor

    def branch(self, ape: torch.Tensor, norm_weight: torch.Tensor, **source: torch.Tensor) -> Branch:
        """`source` is `wkv` and `wgate`, or `rows`."""
        return Branch(
            state=self.state,
            ape=ape.float(),
            wkv=source.get("wkv"),
            wgate=source.get("wgate"),
            rows=source.get("rows"),
            norm_weight=norm_weight,
            cache=self.cache,
            format=self.format,
            page_size=self.page_size,
        )


class Storage:
    def __init__(self, layer: Layer, capacity: Capacity, format: Format, keys: Format, device: torch.device) -> None:
        ratio, self._requests = layer.ratio, capacity.requests

        def compressed(format: Format, width: int) -> CompressedPool:
            size = PAGE_TOKENS // ratio
            state = new_state(capacity.requests, ratio, width, ring_size=capacity.state_rows(ratio), device=device)
            return CompressedPool(format, width, size, new_cache(capacity.pages, width, format, size, device), state)

        rings = new_cache(capacity.requests * capacity.window_pages, ENTRY_WIDTH, format, WINDOW_PAGE, device)
        self.window = Pool(format, ENTRY_WIDTH, WINDOW_PAGE, rings)
        self.compressed = [compressed(format, ENTRY_WIDTH)] if ratio else []
        """The attention's entries, if the layer has any, and then the indexer's keys."""
        if ratio == SELECTING_RATIO:
            self.compressed.append(compressed(keys, INDEX_WIDTH))
        self.freqs = layer.angles.table(capacity.context, device)

    def copy_request(self, source: int, target: int, pages: list[tuple[int, int]]) -> None:
        """Copies one slot to another, and the first page of each pair to the second."""
        for ring, _ in self._rings():
            ring[target] = ring[source]
        for pool in self.compressed:
            for source_page, target_page in pages:
                pool.cache[target_page] = pool.cache[source_page]

    def take_over(self, old: "Storage", requests: list[Request]) -> None:
        """Copies the content of a smaller storage."""
        for pool, old_pool in zip(self.compressed, old.compressed, strict=True):
            pool.cache[: len(old_pool.cache)] = old_pool.cache
        for (ring, tokens), (old_ring, _) in zip(self._rings(), old._rings(), strict=True):
            size, old_size = ring.shape[1], old_ring.shape[1]
            if size == old_size:
                ring[: len(old_ring)] = old_ring
                continue
            for request in requests:
                stop = -(-request.length // tokens)
                places = torch.arange(stop - old_size, stop, device=ring.device)
                ring[request.slot, places % size] = old_ring[request.slot, places % old_size]

    def _rings(self) -> Iterator[tuple[torch.Tensor, int]]:
        """What a request has however long it is, as `[requests, places, ...]`, and the tokens in one place."""
        yield self.window.cache.unflatten(0, (self._requests, -1)), WINDOW_PAGE
        for pool in self.compressed:
            yield pool.state.view(self._requests, -1, pool.state.shape[2]), 1
