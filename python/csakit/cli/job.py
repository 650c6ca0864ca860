"""Drives a layer over a context: chunks of prefill, then decode steps."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from csakit.cli.hidden import Hidden
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH
from csakit.layer.selector import Requests, Selection, Selector

_CHUNK_ROWS = {"cpu": 1024, "cuda": 8192}


class Step(NamedTuple):
    start: int
    hidden: torch.Tensor
    selection: Selection


@dataclass
class Phase:
    tokens: int = 0
    seconds: float = 0.0

    @property
    def rate(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


class Job:
    """`decode` of each request's tokens are decode steps, but at most half. Chunks have `chunk` tokens of each."""

    def __init__(self, layer: Selector, hidden: Hidden, decode: int, chunk: int | None, keeps_picks: bool) -> None:
        self.layer, self.hidden, self.device = layer, hidden, layer.wq_a.weight.device
        self.prompt = hidden.tokens - min(decode, hidden.tokens // 2)
        self.chunk = min(chunk or max(_CHUNK_ROWS[self.device.type] // hidden.batch, 2), self.prompt)
        self.prefill, self.decode = Phase(), Phase()
        picks_shape = hidden.batch, hidden.tokens * keeps_picks, layer.config.k
        _require_memory(self._device_bytes(), self.device)
        _require_memory(4 * picks_shape[0] * picks_shape[1] * picks_shape[2], torch.device("cpu"))
        self.requests = Requests(layer, hidden.batch, hidden.tokens)
        self.picks = torch.empty(picks_shape, dtype=torch.int32)

    def steps(self) -> Iterator[Step]:
        """Runs the job. The layer is timed, with its query projections and plans; making its input is not."""
        if self.device.type == "cuda":
            self._warm_up()
        start = 0
        while start < self.hidden.tokens:
            prefilling = start < self.prompt
            stop = min(start + self.chunk, self.prompt) if prefilling else start + 1
            hidden = self.hidden.read(start, stop, self.device)
            began = self._now()
            selection: Selection = self.layer(hidden, self.requests)
            phase = self.prefill if prefilling else self.decode
            phase.seconds += self._now() - began
            phase.tokens += self.hidden.batch * (stop - start)
            if self.picks.numel():
                self.picks[:, start:stop] = selection.indices
            yield Step(start, hidden, selection)
            start = stop

    def _warm_up(self) -> None:
        """Loads kernels, which would otherwise take most of the measured time. It leaves only zeros in the caches."""
        for tokens in (self.chunk, 1):
            shape = self.hidden.batch, tokens, self.hidden.width
            self.layer(torch.zeros(shape, dtype=torch.bfloat16, device=self.device), self.requests)
            self.requests.length = 0

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _device_bytes(self) -> int:
        """The caches, the state, and a chunk's input and results."""
        config, pages = self.layer.config, Requests.pages_for(self.hidden.tokens)
        caches = pages * (self.layer.compressor.page_bytes + self.layer.indexer.compressor.page_bytes)
        state = 8 * 4 * (ENTRY_WIDTH + INDEX_WIDTH)
        token = 2 * config.hidden_size + config.index_heads * INDEX_WIDTH + 2 * config.k
        return self.hidden.batch * (caches + 4 * (state + self.chunk * token))


def _require_memory(needed: int, device: torch.device) -> None:
    """A host does not refuse memory that it lacks: it ends the process later."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host
    if needed > available:
        raise ValueError(
            f"this run needs {needed >> 20:,} MiB on {device}, which has {available >> 20:,}: "
            "lower --context, --batch or --chunk"
        )
