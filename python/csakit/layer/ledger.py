"""Which request owns which slot and pages. It lives on the host and touches no tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import index
from typing import NamedTuple

import numpy as np

PAGE_TOKENS = 256
"""A page stands for this many tokens in every layer, so one table serves both ratios."""


class CacheFullError(RuntimeError):
    """A cache has no room for what was asked. Every request is as it was."""


@dataclass
class Request:
    slot: int
    length: int = 0
    settled: int = 0
    """Tokens that can no longer be rolled back. Only pages that hold nothing else are shared."""


class Span(NamedTuple):
    """A request's new tokens."""

    slot: int
    begin: int
    end: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Ledger:
    """Every method either succeeds or changes nothing."""

    def __init__(self) -> None:
        self.context = self.drafts = 0
        self.requests: dict[int, Request] = {}
        self.table = np.empty((0, 0), np.int32)
        """Each slot's pages, then -1."""
        self.table_version = 0
        self.users = np.empty(0, np.int32)
        """How many requests list each page."""
        self.free_pages: list[int] = []
        self._free_slots: list[int] = []
        self._next_name = 0

    def grow(self, slots: int, pages: int, context: int, drafts: int) -> None:
        (old_slots, old_width), old_pages = self.table.shape, len(self.users)
        table = np.full((slots, pages_for(context)), -1, np.int32)
        table[:old_slots, :old_width] = self.table
        self.table, self.users = table, np.concatenate([self.users, np.zeros(pages - old_pages, np.int32)])
        self._free_slots[:0] = reversed(range(old_slots, slots))
        self.free_pages[:0] = reversed(range(old_pages, pages))
        self.context, self.drafts = context, drafts

    def __getitem__(self, name: int) -> Request:
        if name not in self.requests:
            raise ValueError(f"the cache has no request {name!r}: it was freed, or never added")
        return self.requests[name]

    def pages(self, request: Request) -> np.ndarray:
        return self.table[request.slot, : pages_for(request.length)]

    def add(self) -> int:
        if not self._free_slots:
            raise CacheFullError(f"the cache is full: it holds {len(self.table)} requests, the most it was made for")
        name, self._next_name = self._next_name, self._next_name + 1
        self.requests[name] = Request(self._free_slots.pop())
        return name

    def free(self, name: int) -> None:
        request = self[name]
        self._shorten(request, 0)
        self._free_slots.append(request.slot)
        del self.requests[name]

    def fork(self, name: int) -> tuple[int, int]:
        """The new request, and how many pages it shares. The caller fills its other pages."""
        parent = self[name]
        shared, pages = parent.settled // PAGE_TOKENS, pages_for(parent.length)
        self._require_pages(pages - shared)
        child = self[child_name := self.add()]
        child.length, child.settled = parent.length, parent.settled
        self.table[child.slot, :shared] = self.table[parent.slot, :shared]
        self.users[self.table[child.slot, :shared]] += 1
        self._take_pages(child.slot, shared, pages)
        return child_name, shared

    def spans(self, counts: Mapping[int, int]) -> list[Span]:
        """What `extend` would add, if all of it fits. Requests without new tokens are left out."""
        spans, wanted = [], 0
        for name, count in counts.items():
            request = self[name]
            end = request.length + index(count)
            if end < request.length:
                raise ValueError(f"request {name} cannot get {count} tokens: use rollback to remove some")
            if end > self.context:
                raise CacheFullError(f"request {name} would have {end} tokens, but the context is {self.context}")
            if end > request.length:
                spans.append(Span(request.slot, request.length, end))
                wanted += pages_for(end) - pages_for(request.length)
        self._require_pages(wanted)
        return spans

    def extend(self, counts: Mapping[int, int]) -> None:
        """`spans` must have accepted the counts."""
        for name, count in counts.items():
            request = self.requests[name]
            end = request.length + index(count)
            if (pages := pages_for(end)) > (held := pages_for(request.length)):
                self._take_pages(request.slot, held, pages)
            request.length, request.settled = end, max(request.settled, end - self.drafts)

    def rollback(self, name: int, tokens: int) -> None:
        request = self[name]
        if not 0 <= index(tokens) <= (most := request.length - request.settled):
            raise ValueError(
                f"request {name} can roll back 0 to {most} tokens, not {tokens}: the cache has drafts={self.drafts}"
            )
        self._shorten(request, request.length - index(tokens))

    def _require_pages(self, wanted: int) -> None:
        if wanted > len(self.free_pages):
            raise CacheFullError(
                f"the cache is full: this needs {wanted} more pages of {PAGE_TOKENS} tokens, "
                f"but {len(self.free_pages)} of {len(self.users)} are free"
            )

    def _take_pages(self, slot: int, start: int, stop: int) -> None:
        pages = [self.free_pages.pop() for _ in range(start, stop)]
        self.table[slot, start:stop] = pages
        self.users[pages] = 1
        self.table_version += 1

    def _shorten(self, request: Request, length: int) -> None:
        dropped = self.pages(request)[pages_for(length) :]
        if len(dropped):
            self.users[dropped] -= 1
            self.free_pages += dropped[self.users[dropped] == 0][::-1].tolist()
            dropped[:] = -1
            self.table_version += 1
        request.length = length
