"""The peer on a CPU: eager PyTorch. Its products run in whichever of float32 and bf16 is faster on the machine."""

from collections.abc import Callable
from functools import singledispatch
from types import ModuleType
from typing import Any

import torch

from csakit.bench import attention, cases, torch_per_token
from csakit.bench.limits import cpu_product
from csakit.bench.per_token import PerToken
from csakit.bench.timing import Call
from csakit.bench.torch_per_token import FP8_VALUES, Coded, quantise, rotate
from csakit.bench.variant import USUAL
from csakit.layer import plain
from csakit.layer.config import INDEX_WIDTH, PAGE_SIZE, ROTARY_WIDTH
from csakit.ops.attend import SCALE
from csakit.ops.formats import window_of
from csakit.ops.select import Queries, weight_scale_for

_HADAMARD = plain.hadamard_matrix(INDEX_WIDTH, torch.float32)
_PRODUCTS_AT_A_TIME = 1 << 24
_TOKENS_AT_A_TIME = 4
_EPS = 1e-6

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]
"""Applied to each function that holds arithmetic. Loops over layers and requests stay outside."""


def _as_it_is(function: Function) -> Function:
    return function


@singledispatch
def call_for(case: cases.Case, wrap: Wrap = _as_it_is) -> Call | None:
    """The peer's way to do a case's work, if it has one."""
    return None


@call_for.register
def _(case: cases.Compress, wrap: Wrap = _as_it_is) -> Call | None:
    return _compressors(case, wrap) if _is_plain(case) else None


@call_for.register
def _(case: cases.Index, wrap: Wrap = _as_it_is) -> Call | None:
    if not _is_plain(case):
        return None
    compress, prepare, select = _compressors(case, wrap), _preparer(case, case.plan.positions, wrap), _picker(wrap)

    def step(layer: int) -> torch.Tensor:
        compress(layer)
        return _select_paged(select, prepare(layer), case.keys[layer], case.plan.lengths, case.table, case.k)

    return step


@call_for.register
def _(case: attention.Core, wrap: Wrap = _as_it_is) -> None:
    return None


@call_for.register
def _(case: attention.Attend, wrap: Wrap = _as_it_is) -> Call | None:
    """It is spared decoding the entries."""
    if case.variant != USUAL:
        return None
    dtype, (rows, indices) = cpu_product()[0], case.as_rows()

    @wrap
    def attend(queries: torch.Tensor, listed: torch.Tensor) -> torch.Tensor:
        entries = rows[listed].to(dtype)
        logits = (queries.to(dtype) @ entries.mT).float() * SCALE
        weights = torch.cat([logits, case.sink.expand(len(logits), -1)[..., None]], -1).softmax(-1)
        return (weights[..., :-1].to(dtype) @ entries).bfloat16()

    return lambda layer: list(map(attend, case.queries.split(_TOKENS_AT_A_TIME), indices.split(_TOKENS_AT_A_TIME)))


@call_for.register
def _(case: cases.PagedSelect, wrap: Wrap = _as_it_is) -> Call | None:
    if case.variant.format != "fp8":
        return None
    select = _picker(wrap)
    return lambda layer: _select_paged(select, case.queries[layer], case.keys[layer], case.lengths, case.table, case.k)


@call_for.register
def _(case: cases.PrefillSelect, wrap: Wrap = _as_it_is) -> Call:
    select = _picker(wrap)
    return lambda layer: select(*case.queries[layer][:2], case.keys, case.scales, case.lengths, case.k)


@call_for.register
def _(case: cases.Topk, wrap: Wrap = _as_it_is) -> Call:
    """It is spared masking the shorter rows."""
    longest = int(case.lengths.max())
    pick = wrap(lambda scores: _locations(scores[:, :longest].topk(case.k, sorted=False).indices, case.table))
    return lambda layer: pick(case.scores[layer])


@call_for.register
def _(case: cases.PrepareQueries, wrap: Wrap = _as_it_is) -> Call:
    return _preparer(case, case.positions, wrap)


@call_for.register
def _(case: PerToken, wrap: Wrap = _as_it_is) -> Call | None:
    name, api = case.kind.function, ModuleType("wrapped")
    if not hasattr(torch_per_token, name):
        return None
    setattr(api, name, wrap(getattr(torch_per_token, name)))
    return lambda layer: case.call(api, layer)


def _is_plain(case: cases.Compress) -> bool:
    """Whether it has FP8 keys, ring state, and a prefill of whole groups or one token for each request."""
    variant = case.variant
    return variant.format == "fp8" and variant.drafts == 1 and not variant.online and case.prefill % case.ratio == 0


def _widen(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return FP8_VALUES.to(dtype).index_select(0, codes.view(torch.uint8).int().flatten()).view(codes.shape)


def _preparer(
    case: cases.Index | cases.PrepareQueries, positions: torch.Tensor, wrap: Wrap
) -> Callable[[int], Queries]:
    turns, scale = plain.as_turns(case.freqs), weight_scale_for(case.queries[0], None)

    @wrap
    def prepare(raw: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = quantise(rotate(raw.float(), turns[positions, None]) @ _HADAMARD)
        return codes, weights * scales * scale

    return lambda layer: Queries(*prepare(case.queries[layer], case.weights[layer]))


def _locations(positions: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


def _picker(wrap: Wrap) -> Function:
    """Selects for a few queries at a time, from keys that are widened once."""
    dtype, widen = cpu_product()[0], wrap(_widen)

    @wrap
    def pick(queries: Queries, keys: torch.Tensor, scales: torch.Tensor, lengths: torch.Tensor, k: int) -> torch.Tensor:
        scores = plain.scores(_widen(queries.codes, dtype), queries.weights.to(dtype), keys) * scales
        return scores.masked_fill_(torch.arange(len(keys)) >= lengths[:, None], -torch.inf).topk(k, sorted=False)[1]

    def select(
        codes: torch.Tensor,
        weights: torch.Tensor,
        keys: torch.Tensor,
        scales: torch.Tensor,
        lengths: torch.Tensor,
        k: int,
    ) -> torch.Tensor:
        keys, k = widen(keys, dtype), min(k, len(keys))
        rows = max(1, _PRODUCTS_AT_A_TIME // (len(keys) * weights.shape[1]))
        picks = []
        for query, weight, length in zip(codes.split(rows), weights.split(rows), lengths.split(rows), strict=True):
            seen = max(int(length.max()), k)
            picks.append(pick(Queries(query, weight), keys[:seen], scales[:seen], length, k))
        return torch.cat(picks)

    return select


def _select_paged(
    select: Function, queries: Queries, cache: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor, k: int
) -> torch.Tensor:
    picks = []
    requests = (part.chunk(len(table)) for part in (queries.codes, queries.weights, lengths))
    for listed, codes, weights, length in zip(table, *requests, strict=True):
        pages = listed[: -(-max(int(length.max()), k) // PAGE_SIZE)]
        keys, scales = (part.index_select(0, pages) for part in cache.tensor_split([PAGE_SIZE * INDEX_WIDTH], 1))
        positions = select(codes, weights, keys.view(-1, INDEX_WIDTH), scales.view(torch.float32).flatten(), length, k)
        picks.append(_locations(positions, pages.expand(len(positions), -1)))
    return torch.cat(picks)


def _compressors(case: cases.Compress, wrap: Wrap) -> Callable[[int], None]:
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

    @wrap
    def one(
        hidden: torch.Tensor, weight: torch.Tensor, state: torch.Tensor, ape: torch.Tensor, norm: torch.Tensor
    ) -> Coded:
        values, gates = windows_of((hidden @ weight.T).float(), state.view(case.batch, window, -1)).chunk(2, -1)
        gates = gates + ape.repeat(window // ratio, 1)
        if ratio == 4:
            values, gates = plain.overlap(values), plain.overlap(gates)
        entries = rotate(plain.normalise(plain.pool(values, gates), norm, _EPS), turns)
        if len(norm) == INDEX_WIDTH:
            return quantise(entries @ _HADAMARD)
        return quantise(entries[:, :-ROTARY_WIDTH].unflatten(1, (-1, 64)), power_of_two=True)

    def run(layer: int) -> None:
        hidden = case.hidden[layer].to(dtype)
        for branch, weight in zip(case.branches[layer], weights[layer], strict=True):
            one(hidden, weight, branch.state, branch.ape, branch.norm_weight)

    return run
