"""One layer of a `DynamicCache`, kept in a `PagedCache`."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import DynamicSlidingWindowLayer

from csakit.integrations.transformers.padding import Padding
from csakit.integrations.transformers.settings import LayerShape
from csakit.layer.cache import PagedCache
from csakit.layer.ledger import PAGE_TOKENS, pages_for
from csakit.layer.scratch import Scratch
from csakit.layer.step import Step
from csakit.ops.formats import Format

CHUNK_TOKENS = {"cpu": 1024, "cuda": 8192}
"""The most in one step of a prefill. It bounds the memory of queries and heads."""
_DRAFTS = 128


class PagedLayer(DynamicSlidingWindowLayer):
    """Each row of the batch is a request. The base class counts columns, padding included, and sizes stock masks."""

    _layer_type = None
    record_past: bool
    cumulative_length: int

    def __init__(self, shape: LayerShape, format: Format, record_past: bool, others: list[object]) -> None:
        """`others` are the layers of the same cache."""
        super().__init__(sliding_window=shape.config.window)
        self.shape, self.format, self.record_past = shape, format, record_past
        shared = (each._workspaces for each in others if isinstance(each, PagedLayer))
        self._workspaces: dict[torch.device, torch.Tensor] = next(shared, {})
        self.reset()

    def reset(self) -> None:
        self.cumulative_length, self._room = 0, (0, 0, 0)
        self._paged: PagedCache | None = None
        self._requests: list[int] = []
        self._decode: Step | None = None
        self._recorded = np.empty((0, 0), bool)
        """Which of the newest columns hold tokens, for those that can be cropped."""
        self.last_output: torch.Tensor | None = None
        """In the first layer: the model's result for each row's newest token."""

    def lengths(self) -> list[int]:
        """The tokens in each row."""
        return [] if self._paged is None else [self._paged.length(request) for request in self._requests]

    def steps(self, batch: int, columns: int, padding: Padding, device: torch.device) -> Iterator[Step]:
        """Appends columns. The steps take their tokens in turn, row by row."""
        if self._requests and batch != len(self._requests):
            raise ValueError(f"the cache holds a batch of {len(self._requests)}, but the input has {batch}")
        paged = self._with_room(batch, self.cumulative_length + columns, device)
        self._requests = self._requests or [paged.add() for _ in range(batch)]
        if columns == 1 and padding.real is None:
            self._decode = self._decode or self._decode_step(paged, batch)
            yield paged.extend(dict.fromkeys(self._requests, 1), into=self._decode)
        else:
            counts = np.full(batch, columns) if padding.real is None else padding.real.sum(1)
            ends, size = counts.cumsum(), CHUNK_TOKENS[device.type]
            for start in range(0, ends[-1], size):
                inside = ends.clip(start, start + size) - (ends - counts).clip(start, start + size)
                yield paged.extend(dict(zip(self._requests, inside.tolist(), strict=True)))
        self.cumulative_length += columns
        if self.record_past:
            real = np.ones((batch, columns), bool) if padding.real is None else padding.real
            self._recorded = np.hstack([self._recorded, real] if self._recorded.size else [real])[:, -_DRAFTS:]
        elif self._recorded.size:
            self._recorded = self._recorded[:, :0]

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number removes that many columns, and a positive one keeps that many."""
        number = int(tokens_to_remove)
        columns = -number if number <= 0 else self.cumulative_length - number
        if columns <= 0 or self._paged is None:
            return
        if columns > self._recorded.shape[1]:
            raise RuntimeError(
                f"cannot crop {columns} columns: csakit keeps the last {_DRAFTS} that came after "
                f"activate_past_recording(), and {self._recorded.shape[1]} of them are left"
            )
        for request, count in zip(self._requests, self._recorded[:, -columns:].sum(1).tolist(), strict=True):
            self._paged.rollback(request, count)
        self._recorded, self.last_output = self._recorded[:, :-columns], None
        self.cumulative_length -= columns

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """A row that is taken twice is forked, so beams share their pages."""
        if self._paged is None:
            return
        rows = torch.arange(len(self._requests))[torch.as_tensor(indices).cpu()].tolist()
        paged = self._with_room(len(rows), self.cumulative_length, self._paged.device)
        wanted = [self._requests[row] for row in rows]
        for request in set(self._requests).difference(wanted):
            paged.free(request)
        if len(rows) != len(self._requests):
            self._decode = None
        self._requests, taken = [], set()
        for request in wanted:
            self._requests.append(paged.fork(request) if request in taken else request)
            taken.add(request)
        self._recorded, self.last_output = self._recorded[rows] if self._recorded.size else self._recorded, None

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._requests)).repeat_interleave(repeats))

    def update(self, *arguments: object, **options: object) -> NoReturn:
        raise RuntimeError("csakit filled this cache, so only an accelerated model can continue it")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decode": None}

    def _decode_step(self, paged: PagedCache, batch: int) -> Step:
        """A cache's layers run in turn, so those on one device share their scratch memory."""
        step = paged.reusable_step(batch)
        step.scratch = Scratch(self._workspaces)
        return step

    def _with_room(self, batch: int, columns: int, device: torch.device) -> PagedCache:
        """Makes room for rows that share nothing. It grows by a quarter at least, so that copies stay rare."""
        rows, context, drafts = self._room
        wanted_drafts = _DRAFTS * self.record_past
        if self._paged is not None and batch <= rows and columns <= context and wanted_drafts <= drafts:
            return self._paged
        if columns > context:
            context = pages_for(max(columns + PAGE_TOKENS, context + context // 4)) * PAGE_TOKENS
        rows, drafts = max(rows, batch), max(drafts, wanted_drafts)
        if self._paged is None:
            self._paged = PagedCache(
                self.shape, rows * context, rows, context=context, drafts=drafts, format=self.format, device=device
            )
        else:
            self._paged.grow(tokens=rows * context, requests=rows, context=context, drafts=drafts)
        self._room, self._decode = (rows, context, drafts), None
        return self._paged
