"""The peer on a CPU: eager PyTorch. Its products run in whichever of float32 and bf16 is faster on the machine."""

from collections.abc import Callable
from functools import partial, singledispatch

import torch

from csakit.bench import attention, cases, torch_per_token
from csakit.bench.limits import cpu_product
from csakit.bench.per_token import PerToken
from csakit.bench.timing import Call
from csakit.bench.torch_per_token import FP8_VALUES, quantise
from csakit.bench.variant import USUAL
from csakit.layer import plain
from csakit.layer.config import INDEX_WIDTH, PAGE_SIZE, ROTARY_WIDTH
from csakit.ops.attend import SCALE
from csakit.ops.formats import window_of
from csakit.ops.select import Queries, weight_scale_for

_HADAMARD = plain.hadamard_matrix(INDEX_WIDTH, torch.float32)
_PRODUCTS_AT_A_TIME = 1 << 24
_TOKENS_AT_A_TIME = 4


@singledispatch
def call_for(case: cases.Case) -> Call | None:
    """The peer's way to do a case's work, if it has one."""
    return None


@call_for.register
def _(case: cases.Compress) -> Call | None:
    return _compressors(case) if _is_plain(case) else None


@call_for.register
def _(case: cases.Index) -> Call | None:
    if not _is_plain(case):
        return None
    compress = _compressors(case)

    def step(layer: int) -> torch.Tensor:
        compress(layer)
        queries = _prepare(case, layer, case.plan.positions)
        return _select_paged(queries, case.keys[layer], case.plan.lengths, case.table, case.k)

    return step


@call_for.register
def _(case: attention.Core) -> None:
    return None


@call_for.register
def _(case: attention.Attend) -> Call | None:
    """It is spared decoding the entries."""
    if case.variant != USUAL:
        return None
    dtype, (rows, indices) = cpu_product()[0], case.as_rows()

    def attend(queries: torch.Tensor, listed: torch.Tensor) -> torch.Tensor:
        entries = rows[listed].to(dtype)
        logits = (queries.to(dtype) @ entries.mT).float() * SCALE
        weights = torch.cat([logits, case.sink.expand(len(logits), -1)[..., None]], -1).softmax(-1)
        return (weights[..., :-1].to(dtype) @ entries).bfloat16()

    return lambda layer: list(map(attend, case.queries.split(_TOKENS_AT_A_TIME), indices.split(_TOKENS_AT_A_TIME)))


@call_for.register
def _(case: cases.PagedSelect) -> Call | None:
    if case.variant.format != "fp8":
        return None
    return lambda layer: _select_paged(case.queries[layer], case.keys[layer], case.lengths, case.table, case.k)


@call_for.register
def _(case: cases.PrefillSelect) -> Call:
    return lambda layer: _select(*case.queries[layer][:2], case.keys, case.scales, case.lengths, case.k)


@call_for.register
def _(case: cases.Topk) -> Call:
    """It is spared masking the shorter rows."""
    longest = int(case.lengths.max())
    return lambda layer: _locations(case.scores[layer][:, :longest].topk(case.k, sorted=False).indices, case.table)


@call_for.register
def _(case: cases.PrepareQueries) -> Call:
    return lambda layer: _prepare(case, layer, case.positions)


@call_for.register
def _(case: PerToken) -> Call | None:
    return partial(case.call, torch_per_token) if hasattr(torch_per_token, case.kind.function) else None


def _is_plain(case: cases.Compress) -> bool:
    """Whether it has FP8 keys, ring state, and a prefill of whole groups or one token for each request."""
    variant = case.variant
    return variant.format == "fp8" and variant.drafts == 1 and not variant.online and case.prefill % case.ratio == 0


def _widen(codes: torch.Tensor) -> torch.Tensor:
    return FP8_VALUES.to(cpu_product()[0]).index_select(0, codes.view(torch.uint8).int().flatten()).view(codes.shape)


def _prepare(case: cases.Index | cases.PrepareQueries, layer: int, positions: torch.Tensor) -> Queries:
    raw = case.queries[layer]
    codes, scales = quantise(plain.rotate(raw.float(), plain.as_turns(case.freqs)[positions, None]) @ _HADAMARD)
    return Queries(codes, case.weights[layer] * scales * weight_scale_for(raw, None))


def _locations(positions: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


def _select(
    codes: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor, lengths: torch.Tensor, k: int
) -> torch.Tensor:
    queries, keys, k = _widen(codes), _widen(keys), min(k, len(keys))
    rows = max(1, _PRODUCTS_AT_A_TIME // (len(keys) * weights.shape[1]))
    picks = []
    for query, weight, length in zip(queries.split(rows), weights.split(rows), lengths.split(rows), strict=True):
        seen = max(int(length.max()), k)
        scores = plain.scores(query, weight.to(query.dtype), keys[:seen]) * scales[:seen]
        picks.append(scores.masked_fill_(torch.arange(seen) >= length[:, None], -torch.inf).topk(k, sorted=False)[1])
    return torch.cat(picks)


def _select_paged(
    queries: Queries, cache: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor, k: int
) -> torch.Tensor:
    picks = []
    requests = (part.chunk(len(table)) for part in (queries.codes, queries.weights, lengths))
    for listed, codes, weights, length in zip(table, *requests, strict=True):
        pages = listed[: -(-max(int(length.max()), k) // PAGE_SIZE)]
        keys, scales = (part.index_select(0, pages) for part in cache.tensor_split([PAGE_SIZE * INDEX_WIDTH], 1))
        positions = _select(codes, weights, keys.view(-1, INDEX_WIDTH), scales.view(torch.float32).flatten(), length, k)
        picks.append(_locations(positions, pages.expand(len(positions), -1)))
    return torch.cat(picks)


def _compressors(case: cases.Compress) -> Callable[[int], None]:
    """Finishes each entry, but is spared scattering its bytes over a page."""
    dtype, ratio, window = cpu_product()[0], case.ratio, window_of(case.ratio)
    weights = [[weight.to(dtype) for weight in layer] for layer in case.stacked_weights()]
    positions, closing = case.plan.positions.long(), (case.locations >= 0).nonzero()[:, 0]
    turns = plain.as_turns(case.freqs)[positions[closing] + 1 - ratio]
    ring_rows = (positions[closing, None] + 1 + torch.arange(window)) % window

    def windows_of(rows: torch.Tensor, ring: torch.Tensor) -> torch.Tensor:
        if not case.prefill:
            ring[case.slots, positions % window] = rows
            return ring[closing[:, None], ring_rows]
        joined = torch.cat([ring[0, ratio:], rows])
        ring[0] = rows[-window:]
        return joined.unfold(0, window, ratio).mT

    def run(layer: int) -> None:
        hidden = case.hidden[layer].to(dtype)
        for branch, weight, module in zip(case.branches[layer], weights[layer], case.compressors[layer], strict=True):
            ring = branch.state.view(case.batch, window, -1)
            values, gates = windows_of((hidden @ weight.T).float(), ring).chunk(2, -1)
            gates = gates + branch.ape.repeat(window // ratio, 1)
            if ratio == 4:
                values, gates = plain.overlap(values), plain.overlap(gates)
            pooled = plain.pool(values, gates)
            entries = plain.rotate(plain.normalise(pooled, module.norm.weight, module.eps), turns)
            if module.width == INDEX_WIDTH:
                quantise(entries @ _HADAMARD)
            else:
                quantise(entries[:, :-ROTARY_WIDTH].unflatten(1, (-1, 64)), power_of_two=True)

    return run
