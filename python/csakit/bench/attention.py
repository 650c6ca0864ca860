"""The cases that attend: attention alone, and a whole decode step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch

from csakit.bench import cases, inputs
from csakit.bench.variant import USUAL, Variant
from csakit.dropin import flash_mla
from csakit.layer.compressor import Compressor
from csakit.layer.config import ENTRY_WIDTH, PAGE_SIZE
from csakit.ops.attend import Entries, sparse_attention
from csakit.ops.formats import new_cache
from csakit.ops.step import StepAttention
from csakit.ops.token import store_entries

WINDOW = 128
WINDOW_PAGE = 256
_DECODE_ENTRIES = 2048
_PREFILL_ENTRIES = 8192
_DISTINCT_PAGES = 256
_ENTRY_BYTES = 584

Bound = Callable[[], tuple[torch.Tensor, torch.Tensor]]


def entry_cache(pages: int, page_size: int, device: torch.device) -> torch.Tensor:
    """An FP8 cache of normal entries. A long one repeats its first pages."""
    cache = new_cache(min(pages, _DISTINCT_PAGES), ENTRY_WIDTH, "fp8", page_size, device)
    locations = torch.arange(len(cache) * page_size, device=device)
    store_entries(inputs.normal(len(locations), ENTRY_WIDTH, device=device), cache, locations, page_size=page_size)
    return cache[torch.arange(pages, device=device) % len(cache)]


def _windows(tokens: int, spacing: int, layers: int, device: torch.device) -> list[Entries]:
    """Each token's window starts `spacing` entries after that of the token before."""
    indices = torch.arange(tokens, device=device)[:, None] * spacing + torch.arange(WINDOW, device=device)
    cache = entry_cache(int(indices.max()) // WINDOW_PAGE + 1, WINDOW_PAGE, device)
    return [Entries(copy, indices.int(), page_size=WINDOW_PAGE) for copy in inputs.copies(cache, layers)]


class Attend(cases.Case):
    """A window and `k` chosen entries a token. In decode every token has caches of its own; in prefill all share."""

    def __init__(
        self,
        layers: int,
        device: torch.device,
        prefill: bool,
        tokens: int,
        heads: int,
        k: int,
        variant: Variant = USUAL,
    ) -> None:
        super().__init__(layers, device, variant)
        self.prefill = prefill
        self.queries = inputs.normal(tokens, heads, ENTRY_WIDTH, device=device)
        self.out, self.sink = torch.empty_like(self.queries), torch.zeros(heads, device=device)
        self.windows = _windows(tokens, 1 if prefill else WINDOW_PAGE, layers, device)
        entries = _PREFILL_ENTRIES if prefill else max(_DECODE_ENTRIES, k)
        picks = torch.rand(tokens, entries, device=device).topk(k).indices.sort().values
        if not prefill:
            picks += torch.arange(tokens, device=device)[:, None] * entries
        cache = entry_cache((1 if prefill else tokens) * entries // PAGE_SIZE, PAGE_SIZE, device)
        lengths = None
        if variant != USUAL:
            lengths = variant.lengths(tokens, k).to(device)
            picks = torch.nn.functional.pad(picks, (0, variant.capacity(k, 128) - k), value=-1)
            self.windows = [replace(window, lengths=lengths.sign() * WINDOW) for window in self.windows]
        self.compressed = [Entries(copy, picks.int(), lengths) for copy in inputs.copies(cache, layers)]

    def __call__(self, layer: int) -> None:
        lists = self.windows[layer], self.compressed[layer]
        sparse_attention(self.queries, *lists, sink=self.sink, out=self.out, workspace=self.workspace)

    def as_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Work of the same shape for a peer that reads plain bf16 rows: the rows, and each token's list of them."""
        window, compressed = self.windows[0], self.compressed[0]
        assert window.indices is not None
        assert compressed.indices is not None
        indices = torch.cat([compressed.indices, window.indices + len(compressed.cache) * PAGE_SIZE], 1)
        return inputs.normal(int(indices.max()) + 1, ENTRY_WIDTH, device=self.device), indices


class AttendDropIn(Attend):
    """Decode through FlashMLA's signature."""

    def __init__(self, layers: int, device: torch.device, tokens: int, heads: int, k: int) -> None:
        super().__init__(layers, device, False, tokens, heads, k)
        self._calls = FlashDecoder(flash_mla).layers_of(self, self.queries, self.sink)

    def __call__(self, layer: int) -> None:
        self._calls[layer]()


class FlashDecoder:
    """Decode attention by FlashMLA's module or by its drop-in."""

    def __init__(self, api: ModuleType) -> None:
        self._api, self._metadata = api, api.get_mla_metadata()[0]

    def bound(self, queries: torch.Tensor, sink: torch.Tensor | None, window: Entries, compressed: Entries) -> Bound:
        """The call, with its views already made."""
        (cache, indices), (extra, picks) = self._parts(window), self._parts(compressed)
        lists = {"indices": indices, "extra_k_cache": extra, "extra_indices_in_kvcache": picks}
        lengths = {"topk_length": window.lengths, "extra_topk_length": compressed.lengths}
        given = queries[:, None], cache, None, None, ENTRY_WIDTH, self._metadata
        return partial(self._api.flash_mla_with_kvcache, *given, attn_sink=sink, use_legacy=True, **lists, **lengths)

    def layers_of(self, case: Attend, queries: torch.Tensor, sink: torch.Tensor) -> list[Bound]:
        return [self.bound(queries, sink, *lists) for lists in zip(case.windows, case.compressed, strict=True)]

    @staticmethod
    def _parts(entries: Entries) -> tuple[torch.Tensor, torch.Tensor]:
        assert entries.indices is not None
        pages = entries.cache[:, : entries.page_size * _ENTRY_BYTES]
        return pages.view(len(pages), entries.page_size, 1, -1), entries.indices[:, None]


class Core(cases.Index):
    """`Index`, and then the window store, the query norm, attention and both rotations."""

    def __init__(self, layers: int, device: torch.device, batch: int, context: int, variant: Variant = USUAL) -> None:
        super().__init__(layers, device, batch, context, variant)
        tokens, heads = len(self.out), variant.config.heads
        queries = inputs.normal(tokens, heads, ENTRY_WIDTH, device=device)
        windows = _windows(tokens, WINDOW_PAGE, layers, device)
        first = StepAttention(
            queries=queries,
            rows=inputs.normal(tokens, ENTRY_WIDTH, device=device),
            norm_weight=inputs.normal(ENTRY_WIDTH, device=device),
            locations=(torch.arange(tokens, device=device) * WINDOW_PAGE + WINDOW - 1).int(),
            window=windows[0],
            output=torch.empty_like(queries),
            sink=torch.zeros(heads, device=device),
        )
        self.attentions = [replace(first, window=window) for window in windows]

    def _attention(self, layer: int) -> StepAttention:
        return self.attentions[layer]

    def _entry_cache(self, compressor: Compressor) -> torch.Tensor:
        return entry_cache(inputs.pages_in(self.table), PAGE_SIZE, self.device)
