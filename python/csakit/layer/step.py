"""Tells the device which tokens a step adds and where they go. Nothing here waits for the device."""

from collections.abc import Callable

import numpy as np
import torch

from csakit.layer.ledger import PAGE_TOKENS, Ledger, Span, pages_for
from csakit.layer.scratch import Scratch
from csakit.layer.staging import Staging
from csakit.layer.storage import WINDOW_PAGE, Capacity, Layer, Storage
from csakit.ops.plan import Plan, plan_decode, plan_prefill

_FEW = 16


class Step:
    """The new tokens of some requests, from `PagedCache.extend`. Pass it to each of the cache's layers.

    Only `tokens` is public: the rows that the layers take.
    """

    def __init__(
        self,
        storages: dict[Layer, Storage],
        capacity: Capacity,
        device: torch.device,
        *,
        batch: int,
        tokens: int,
        longest: int,
        context: int,
        staging: Staging | None = None,
        reusable: bool = False,
    ) -> None:
        """For at most `batch` requests of `context` tokens, of which `longest` are new."""
        self.tokens, self.batch, self.longest, self.reusable = tokens, batch, longest, reusable
        self.storages, self.capacity, self.device, self.staging = storages, capacity, device, staging
        self.outdated = False
        self.plans: dict[int, Plan] = {}
        self._ratios = {layer.ratio for layer in storages} - {0}
        self._finished: set[Layer] = set()
        self._decodes = longest == 1

        # One buffer, so that one copy brings it all to the device.
        self._ring = capacity.window_pages if staging is None else staging.table.shape[1]
        sizes = [batch, batch, batch, batch * self._ring, tokens, tokens, tokens, tokens]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, device="cpu")
        self._array = self._host.numpy()
        self._fields = [field.numpy() for field in self._host.split(sizes)]
        self._uploaded = torch.empty_like(self._host, device=device)
        self._ends, self._counts, self._slots, rings, *by_row = self._uploaded.split(sizes)
        self.window_table = rings.view(batch, self._ring)
        self.requests, self.positions, self.window_lengths, self.window_locations = by_row
        self.page_table = torch.full((batch, max(pages_for(context), 1)), -1, dtype=torch.int32, device=device)
        self._listed: tuple[list[int], int] = [], -1
        self._listed_pages = 0
        self.scratch = Scratch()

    def describe(self, spans: list[Span], ledger: Ledger) -> None:
        """Rows come in the order of `spans`. Those left over are padding, which stores and sees nothing."""
        if self._decodes and 0 < len(spans) == self.batch <= _FEW:
            self._write_few(spans)
        else:
            self._write_rows(spans)
        self._uploaded.copy_(self._host, non_blocking=True)
        if self._ratios:
            self._write_pages(spans, ledger)
        for ratio in self._ratios:
            self.plans[ratio] = self._plan(ratio)
        self.outdated = False

    def begin(self, layer: Layer) -> Storage:
        """The layer's storage, if it may run this step."""
        if layer not in self.storages:
            raise ValueError("this layer is not among those that the step's cache was made for")
        if self.outdated:
            raise ValueError("this step is out of date: run every layer before changing the cache again")
        if layer in self._finished:
            raise ValueError("this layer has already run this step: get the next one from PagedCache.extend")
        return self.storages[layer]

    def workspace_for(self, layer: Layer, projects: bool, calls: Callable[[], object]) -> torch.Tensor | None:
        """A reusable step on a GPU keeps a workspace for each layer's `calls`, sized when they first come.

        `projects` says whether the compressors get hidden states, for which they need more.
        """
        if not self.reusable or self.device.type != "cuda":
            return None
        return self.scratch.fitting((layer, projects), calls, self.device)

    def finish(self, layer: Layer) -> None:
        # A graph's step is run to warm up and again to be captured.
        if not self.reusable:
            self._finished.add(layer)

    def _write_rows(self, spans: list[Span]) -> None:
        ends, counts, slots, rings, requests, positions, lengths, locations = self._fields
        batch, ring = len(spans), self._ring
        self._array[:] = 0
        locations[:] = -1
        if not spans:
            return
        slots[:batch], begins, ends[:batch] = np.array(spans, np.int32).T
        counts[:batch] = new = ends[:batch] - begins
        table = slots[:batch, None] * ring + np.arange(ring) if self.staging is None else self.staging.table
        rings[: batch * ring] = table.ravel()
        owners = np.arange(batch).repeat(new)
        rows = len(owners)
        at = np.arange(rows) + (ends[:batch] - new.cumsum())[owners]
        requests[:rows], positions[:rows], lengths[:rows] = owners, at, at + 1
        locations[:rows] = table[owners, at // WINDOW_PAGE % ring] * WINDOW_PAGE + at % WINDOW_PAGE

    def _write_few(self, spans: list[Span]) -> None:
        """The same for a small, full decode step, in which NumPy's calls would take longer than the kernels."""
        ring, (slots, begins, ends) = self._ring, zip(*spans, strict=True)
        rings = [slot * ring + page for slot in slots for page in range(ring)]
        locations = [slot * ring * WINDOW_PAGE + begin % (ring * WINDOW_PAGE) for slot, begin, _ in spans]
        self._array[:] = [*ends, *[1] * len(spans), *slots, *rings, *range(len(spans)), *begins, *ends, *locations]

    def _write_pages(self, spans: list[Span], ledger: Ledger) -> None:
        slots = [span.slot for span in spans]
        if spans and self._listed != (slots, ledger.table_version):
            self._listed = slots, ledger.table_version
            # The columns of earlier, longer requests are cleared too.
            width = self._listed_pages = max(self._listed_pages, *(pages_for(span.end) for span in spans))
            pages = torch.from_numpy(ledger.table[slots, :width]).to(self.device, non_blocking=True)
            self.page_table[: len(slots), :width] = pages

    def _plan(self, ratio: int) -> Plan:
        size, rows, out = PAGE_TOKENS // ratio, self.capacity.state_rows(ratio), self.plans.get(ratio)
        if self._decodes:
            return plan_decode(ratio, self._ends, self._slots, self.page_table, page_size=size, ring_size=rows, out=out)
        lengths = self._ends, self._counts
        return plan_prefill(
            ratio, *lengths, self._slots, self.page_table, tokens=self.tokens, page_size=size, ring_size=rows, out=out
        )
