"""Drives a layer over a context: chunks of prefill, then decode steps."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from csakit.cli.hidden import Hidden
from csakit.layer.attention import AttentionLayer
from csakit.layer.cache import PagedCache
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH
from csakit.layer.ledger import PAGE_TOKENS, pages_for
from csakit.ops.formats import Format, page_bytes

_CHUNK_ROWS = {"cpu": 1024, "cuda": 8192}
_REQUEST_BYTES = 1 << 20
"""More than a window and a compressor's state take."""


class Chunk(NamedTuple):
    """The tokens from `start` of every request. Each tensor is `[batch, tokens, ...]`."""

    start: int
    hidden: torch.Tensor
    output: torch.Tensor
    picks: torch.Tensor | None


@dataclass
class Phase:
    tokens: int = 0
    seconds: float = 0.0


class Job:
    """`decode` of each request's tokens are decode steps, but at most half. Chunks have `chunk` tokens of each."""

    def __init__(
        self, layer: AttentionLayer, hidden: Hidden, keys: Format, decode: int, chunk: int | None, keeps_results: bool
    ) -> None:
        self.layer, self.hidden, self.device = layer, hidden, layer.attn_sink.device
        self.prompt = hidden.tokens - min(decode, hidden.tokens // 2)
        self.chunk = min(chunk or max(_CHUNK_ROWS[self.device.type] // hidden.batch, 2), self.prompt)
        self.prefill, self.decode = Phase(), Phase()
        self._k = 0 if layer.indexer is None else layer.config.k
        kept = hidden.batch, hidden.tokens * keeps_results
        _require_memory(self._device_bytes(keys), self.device)
        _require_memory(kept[0] * kept[1] * (4 * self._k + 2 * hidden.width), torch.device("cpu"))
        room = hidden.batch * pages_for(hidden.tokens) * PAGE_TOKENS
        self.cache = PagedCache(layer, room, hidden.batch, context=hidden.tokens, keys=keys)
        self.requests: list[int] = []
        self.results: dict[str, torch.Tensor] = {}
        if keeps_results:
            self.results["output"] = torch.empty(*kept, hidden.width, dtype=torch.bfloat16)
        if keeps_results and self._k:
            self.results["indices"] = torch.empty(*kept, self._k, dtype=torch.int32)

    def chunks(self) -> Iterator[Chunk]:
        """Runs the job. The layer and the cache are timed; making the input is not."""
        if self.device.type == "cuda":
            self._warm_up()
        self.requests = [self.cache.add() for _ in range(self.hidden.batch)]
        start = 0
        while start < self.hidden.tokens:
            prefilling = start < self.prompt
            stop = min(start + self.chunk, self.prompt) if prefilling else start + 1
            hidden = self.hidden.read(start, stop, self.device)
            began = self._now()
            output, picks = self._run(hidden, self.requests)
            phase = self.prefill if prefilling else self.decode
            phase.seconds += self._now() - began
            phase.tokens += self.hidden.batch * (stop - start)
            for name, result in (("output", output), ("indices", picks)):
                if result is not None and name in self.results:
                    self.results[name][:, start:stop] = result
            yield Chunk(start, hidden, output, picks)
            start = stop

    def _run(self, hidden: torch.Tensor, requests: list[int]) -> tuple[torch.Tensor, torch.Tensor | None]:
        step = self.cache.extend(dict.fromkeys(requests, hidden.shape[1]))
        picks = hidden.new_empty(step.tokens, self._k, dtype=torch.int32) if self._k else None
        output = self.layer(hidden, step, picks)
        return output, None if picks is None else picks.unflatten(0, hidden.shape[:2])

    def _warm_up(self) -> None:
        """Loads kernels, which would otherwise take most of the measured time."""
        for tokens in (self.chunk, 1):
            shape = self.hidden.batch, tokens, self.hidden.width
            requests = [self.cache.add() for _ in range(self.hidden.batch)]
            self._run(torch.zeros(shape, dtype=torch.bfloat16, device=self.device), requests)
            for request in requests:
                self.cache.free(request)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _device_bytes(self, keys: Format) -> int:
        """The cache, and a chunk's input and results."""
        config, size = self.layer.config, PAGE_TOKENS // (self.layer.ratio or 1)
        page = sum(
            page_bytes(each.width, keys if each.width == INDEX_WIDTH else "fp8", size)
            for each in self.layer.compressors
        )
        token = 3 * (config.hidden_size + config.heads * ENTRY_WIDTH) + config.index_heads * INDEX_WIDTH + 2 * config.k
        return self.hidden.batch * (pages_for(self.hidden.tokens) * page + _REQUEST_BYTES + 4 * self.chunk * token)


def _require_memory(needed: int, device: torch.device) -> None:
    """A host does not refuse memory that it lacks: it ends the process later."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host
    if needed > available:
        raise ValueError(
            f"this run needs {needed >> 20:,} MiB on {device}, which has {available >> 20:,}: "
            "lower --context, --batch or --chunk"
        )
