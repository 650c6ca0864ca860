"""The inputs of each kind of row, and csakit's call on them. Peers are given the same tensors."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from csakit.bench import inputs
from csakit.bench.inputs import HEADS
from csakit.bench.variant import USUAL, Variant
from csakit.layer.compressor import Compressor
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, PAGE_SIZE
from csakit.layer.rotary import rotary_table
from csakit.ops.compress import Branch, compress
from csakit.ops.formats import Format, window_of
from csakit.ops.library import workspace
from csakit.ops.plan import Plan, plan_decode, plan_prefill
from csakit.ops.select import index_topk, prepare_queries, topk
from csakit.ops.step import StepAttention, decode_step

_PAGE_TOKENS = 256


class Case(ABC):
    capturable = True
    """Whether a CUDA graph can hold the call."""

    def __init__(self, layers: int, device: torch.device, variant: Variant = USUAL) -> None:
        self.layers, self.device, self.variant, self.k = layers, device, variant, variant.k
        self.workspace = workspace(device=device)

    @abstractmethod
    def __call__(self, layer: int) -> None:
        """The call that is timed."""

    def _normal_per_layer(self, *shape: int) -> list[torch.Tensor]:
        return list(inputs.normal(self.layers, *shape, device=self.device))

    def _new_picks(self, rows: int) -> torch.Tensor:
        return torch.empty(rows, self.k, dtype=torch.int32, device=self.device)


class Compress(Case):
    """A layer's compressors: a decode step of `batch` requests, or the last `prefill` tokens of one.

    Request 0 closes a group at `context` tokens. The others are shorter, and spread over the phases of a group.
    """

    def __init__(
        self,
        layers: int,
        device: torch.device,
        ratio: int,
        hidden_size: int,
        context: int,
        batch: int,
        prefill: int,
        variant: Variant = USUAL,
    ) -> None:
        super().__init__(layers, device, variant)
        self.ratio, self.context, self.batch, self.prefill = ratio, context, batch, prefill
        self.new = prefill or variant.drafts
        self.ring_size = window_of(ratio) * (1 if variant.drafts == 1 else 2)
        self.slots = torch.arange(batch, device=device)
        self.seq_lens = (variant.lengths(batch, context).to(device) - self.slots % ratio).clamp(min=0)
        self.table = inputs.page_table(self.seq_lens, variant.capacity(context), _PAGE_TOKENS)
        self.freqs = rotary_table(context, device=device)
        self.hidden = self._normal_per_layer(batch * self.new, hidden_size)
        self.plan = self._plan()
        formats: dict[int, Format] = {ENTRY_WIDTH: "fp8"}
        if ratio == 4:
            formats[INDEX_WIDTH] = variant.format
        first = [
            Compressor(hidden_size, ratio, width, format=format, page_size=_PAGE_TOKENS // ratio, device=device)
            for width, format in formats.items()
        ]
        self.compressors = [first, *(copy.deepcopy(first) for _ in range(layers - 1))]
        caches = [inputs.copies(self._cache(compressor), layers) for compressor in first]
        self.caches = list(zip(*caches, strict=True))
        self.branches = [list(map(self._branch, *layer)) for layer in zip(self.compressors, self.caches, strict=True)]

    def __call__(self, layer: int) -> None:
        self._compress(layer, *self.branches[layer], workspace=self.workspace)

    @property
    def locations(self) -> torch.Tensor:
        assert self.plan.locations is not None
        return self.plan.locations.long()

    def stacked_weights(self) -> list[list[torch.Tensor]]:
        """Each compressor's two projections as one matrix, which is how peers hold them."""
        return [[torch.cat([each.wkv.weight, each.wgate.weight]) for each in layer] for layer in self.compressors]

    def _plan(self) -> Plan:
        options: dict[str, Any] = {"page_size": _PAGE_TOKENS // self.ratio, "ring_size": self.ring_size}
        if self.variant.online:
            options |= {"online": True, "ring_size": None}
        if self.new == 1:
            return plan_decode(self.ratio, self.seq_lens, self.slots, self.table, **options)
        if not self.prefill:
            options |= {"tokens": self.batch * self.new, "drafts": self.new}
        new_lens = torch.full_like(self.seq_lens, self.new)
        return plan_prefill(self.ratio, self.seq_lens, new_lens, self.slots, self.table, **options)

    def _compress(self, layer: int, *branches: Branch | None, workspace: torch.Tensor) -> None:
        compress(self.hidden[layer], self.plan, *branches, freqs=self.freqs, constant_weights=True, workspace=workspace)

    def _branch(self, compressor: Compressor, cache: torch.Tensor) -> Branch:
        compressor.ape.normal_()
        state = compressor.new_state(self.batch, ring_size=self.ring_size, online=self.variant.online)
        return compressor.branch(state.uniform_(1, 2) if self.variant.online else state.normal_(), cache)

    def _cache(self, compressor: Compressor) -> torch.Tensor:
        return compressor.new_cache(inputs.pages_in(self.table) if self.new > 1 else self.batch)


class CompressApart(Compress):
    """Both ratio-4 compressors as the SGLang plugin runs them: a call each, on two streams."""

    def __init__(self, layers: int, device: torch.device, hidden_size: int, context: int, batch: int) -> None:
        super().__init__(layers, device, 4, hidden_size, context, batch, 0)
        self._workspaces = self.workspace, workspace(device=device)
        self._both = side_by_side(self._one, device)

    def __call__(self, layer: int) -> None:
        self._both(layer)

    def _one(self, layer: int, number: int) -> None:
        main, index = self.branches[layer]
        branches = (None, index) if number else (main, None)
        self._compress(layer, *branches, workspace=self._workspaces[number])


def side_by_side(run: Callable[[int, int], None], device: torch.device) -> Callable[[int], None]:
    """Runs a layer's compressors 0 and 1, on a GPU at the same time."""
    streams = torch.get_device_module(device)
    side = streams.Stream(device=device) if device.type == "cuda" else streams.Stream()

    def pair(layer: int) -> None:
        current = streams.current_stream()
        side.wait_stream(current)
        with streams.stream(side):
            run(layer, 1)
        run(layer, 0)
        current.wait_stream(side)

    return pair


class Index(Compress):
    """A decode step of a ratio-4 layer, from hidden states and raw queries to both caches and the picks."""

    def __init__(self, layers: int, device: torch.device, batch: int, context: int, variant: Variant = USUAL) -> None:
        super().__init__(layers, device, 4, variant.config.hidden_size, context, batch, 0, variant)
        self.keys = [keys for _, keys in self.caches]
        self.queries = self._normal_per_layer(batch * self.new, HEADS, INDEX_WIDTH)
        self.weights = self._normal_per_layer(batch * self.new, HEADS)
        self.out = self._new_picks(batch * self.new)

    def __call__(self, layer: int) -> None:
        main, index = self.branches[layer]
        decode_step(
            self.hidden[layer],
            self.queries[layer],
            self.weights[layer],
            self.plan,
            main,
            index,
            self.table,
            self.k,
            freqs=self.freqs,
            attention=self._attention(layer),
            constant_weights=True,
            out=self.out,
            workspace=self.workspace,
        )

    def _cache(self, compressor: Compressor) -> torch.Tensor:
        if compressor.width == INDEX_WIDTH:
            return inputs.key_cache(inputs.pages_in(self.table), compressor.format, self.device)
        return self._entry_cache(compressor)

    def _entry_cache(self, compressor: Compressor) -> torch.Tensor:
        return super()._cache(compressor)

    def _attention(self, layer: int) -> StepAttention | None:
        return None


class PagedSelect(Case):
    """Scores and top-k for the newest tokens of each request. The very last of request 0 sees `keys` keys."""

    def __init__(self, layers: int, device: torch.device, batch: int, keys: int, variant: Variant) -> None:
        super().__init__(layers, device, variant)
        drafts, format, longest = variant.drafts, variant.format, variant.lengths(batch, keys)
        self.table = inputs.page_table(longest.to(device), variant.capacity(keys, 4))
        self.keys = inputs.copies(inputs.key_cache(inputs.pages_in(self.table), format, device), layers)
        self.queries = [inputs.queries(batch * drafts, format, device) for _ in range(layers)]
        self.lengths = (longest[:, None] + causal_lengths(drafts, 0)).clamp(min=0).flatten().to(device)
        self.out = self._new_picks(batch * drafts)

    def __call__(self, layer: int) -> None:
        queries, keys = self.queries[layer], self.keys[layer]
        index_topk(queries, keys, self.lengths, self.k, self.table, out=self.out, workspace=self.workspace)


class PrefillSelect(Case):
    """Scores and top-k for the last `tokens` queries of one sequence, over contiguous keys."""

    def __init__(self, layers: int, device: torch.device, tokens: int, keys: int, variant: Variant) -> None:
        super().__init__(layers, device, variant)
        self.keys, self.scales = inputs.codes(keys, format="fp8", device=device)
        self.queries = [inputs.queries(tokens, "fp8", device) for _ in range(layers)]
        self.lengths = causal_lengths(tokens, keys).to(device)
        self.out = self._new_picks(tokens)

    def __call__(self, layer: int) -> None:
        index_topk(
            self.queries[layer],
            self.keys,
            self.lengths,
            self.k,
            key_scales=self.scales,
            out=self.out,
            workspace=self.workspace,
        )


class Topk(Case):
    """Top-k with the page transform. With `cached` every call reads the same scores, as if they were just written."""

    def __init__(
        self,
        layers: int,
        device: torch.device,
        rows: int,
        length: int,
        distribution: str,
        cached: bool,
        variant: Variant,
    ) -> None:
        super().__init__(layers, device, variant)
        self.lengths = variant.lengths(rows, length).to(device)
        self.table = inputs.page_table(self.lengths, variant.capacity(length, 4))
        scores = torch.zeros(rows, self.table.shape[1] * PAGE_SIZE, device=device)
        scores[:, :length] = inputs.DISTRIBUTIONS[distribution](torch.randn(rows, length, device=device))
        self.scores = [scores] * layers if cached else inputs.copies(scores, layers)
        self.out = self._new_picks(rows)

    def __call__(self, layer: int) -> None:
        topk(self.scores[layer], self.k, self.lengths, page_table=self.table, out=self.out, workspace=self.workspace)


class PrepareQueries(Case):
    """The rotation, transform and quantisation of the indexer's queries."""

    def __init__(self, layers: int, device: torch.device, tokens: int) -> None:
        super().__init__(layers, device)
        self.queries = self._normal_per_layer(tokens, HEADS, INDEX_WIDTH)
        self.weights = self._normal_per_layer(tokens, HEADS)
        self.positions = torch.arange(tokens, device=device)
        self.freqs = rotary_table(tokens, device=device)

    def __call__(self, layer: int) -> None:
        prepare_queries(self.queries[layer], self.weights[layer], self.positions, self.freqs)


def causal_lengths(tokens: int, keys: int) -> torch.Tensor:
    """The keys that each of the last `tokens` tokens sees, in a sequence that ends by closing key number `keys`."""
    return torch.arange(4 * keys - tokens + 1, 4 * keys + 1, dtype=torch.int32) // 4
