"""Checks sampled tokens of a run against the reference.

Each stage is compared with what the reference makes of the checked results of the stage before. A bound taken over the
whole chain at once would have to allow for the worst case of every rounding, and would admit almost any pick.
"""

import random
from typing import NamedTuple

import torch
from torch import nn

from csakit.cli import reference
from csakit.cli.job import Chunk, Job
from csakit.layer.codes import fp4_values, read_pages
from csakit.layer.compressor import Compressor
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH
from csakit.layer.storage import WINDOW_PAGE, Pool
from csakit.ops.formats import Format, new_cache, window_of
from csakit.ops.select import prepare_queries
from csakit.ops.token import store_entries

_RANDOM_SAMPLES = 16
_MOST_REQUESTS = 4


class Finding(NamedTuple):
    passed: bool
    error: float
    """The root mean square error, relative to the values'. For picks, the share that the reference did not choose."""


class _Kept:
    """The rows of some pairs of a request and a token, collected from the chunks that have them."""

    def __init__(self, places: list[tuple[int, int]]) -> None:
        self._requests, self.tokens = torch.tensor(places, dtype=torch.long).view(-1, 2).unbind(1)
        self.rows = torch.empty(0)

    def take(self, start: int, rows: torch.Tensor) -> None:
        if start == 0:
            self.rows = rows.new_zeros(len(self.tokens), rows.shape[2])
        (here,) = ((start <= self.tokens) & (self.tokens < start + rows.shape[1])).nonzero(as_tuple=True)
        self.rows[here] = rows[self._requests[here], self.tokens[here] - start]


class Check:
    """Keeps what it needs of each chunk as a job runs, and then judges it."""

    def __init__(self, job: Job) -> None:
        self._job, self._layer = job, (layer := job.layer)
        self.samples = _choose_samples(job)
        self._freqs = layer.angles.table(job.hidden.tokens, job.device)
        # A sampled token is checked with the newest entry that it sees.
        self._entries = sorted(
            {(request, self._seen(token) - 1) for request, token in self.samples if self._seen(token)}
        )
        pooled, ratio = window_of(layer.ratio), layer.ratio
        self._pooled = _Kept(
            [(r, max(ratio * (n + 1) + back, 0)) for r, n in self._entries for back in range(-pooled, 0)]
        )
        window = range(1 - layer.config.window, 1)
        self._windows = _Kept([(request, max(token + back, 0)) for request, token in self.samples for back in window])
        self._hidden, self._picks, self._heads, self._output = (_Kept(self.samples) for _ in range(4))

        linears = [layer.wq_b, layer.wkv] + ([layer.indexer.wq_b, layer.indexer.weights_proj] if layer.indexer else [])
        self._projected: dict[nn.Module, _Kept] = {linear: _Kept(self.samples) for linear in linears}
        # What the layer's newest call passed from one stage to the next.
        passed: dict[nn.Module, torch.Tensor] = {}
        for linear in linears:
            linear.register_forward_hook(lambda module, _, result: passed.update({module: result}))
        layer.wo_a.register_forward_pre_hook(lambda module, arguments: passed.update({module: arguments[0]}))
        self._passed = passed

    def observe(self, chunk: Chunk) -> None:
        passed = {module: rows.unflatten(0, chunk.hidden.shape[:2]) for module, rows in self._passed.items()}
        self._passed.clear()
        for kept, rows in (
            (self._hidden, chunk.hidden),
            (self._pooled, chunk.hidden),
            (self._windows, passed[self._layer.wkv]),
            (self._picks, chunk.picks),
            (self._heads, passed[self._layer.wo_a]),
            (self._output, chunk.output),
            *((kept, passed[linear]) for linear, kept in self._projected.items()),
        ):
            if rows is not None:
                kept.take(chunk.start, rows)

    def findings(self) -> dict[str, Finding]:
        layer, cache = self._layer, self._job.cache
        expected = reference.projections(layer, self._hidden.rows.double())
        found = {"projections": _compare(*((each, self._projected[linear].rows) for linear, each in expected.items()))}
        found["window"], windows = self._check_windows()
        owners = {request: self._job.requests[request] for request, _ in self.samples}
        entries = {}
        if layer.compressor is not None:
            entries = {request: cache.entries(layer, name) for request, name in owners.items()}
            if self._entries:
                found["entries"] = self._check_cache(layer.compressor, cache.format, entries)
        if (indexer := layer.indexer) is not None:
            keys = {request: cache.keys(layer, name) for request, name in owners.items()}
            if self._entries:
                found["keys"] = self._check_cache(indexer.compressor, cache.key_format, keys)
            raw, weights = (self._projected[linear].rows for linear in (indexer.wq_b, indexer.weights_proj))
            found |= self._check_selection(raw.unflatten(1, (-1, INDEX_WIDTH)), weights, keys)
        found["attention"] = self._check_attention(windows, entries)
        found["output"] = _compare((reference.output(layer, self._heads.rows), self._output.rows))
        return found

    def _check_windows(self) -> tuple[Finding, torch.Tensor]:
        """A window is overwritten soon after it is used, but a step promises that its entries are these."""
        layer, rows, format = self._layer, self._windows.rows, self._job.cache.format
        positions, locations = self._windows.tokens.to(rows.device), torch.arange(len(rows), device=rows.device)
        pages = new_cache(len(rows) // WINDOW_PAGE + 1, ENTRY_WIDTH, format, WINDOW_PAGE, rows.device)
        weight, eps = layer.kv_norm.weight, layer.config.eps
        store_entries(
            rows, pages, locations, weight=weight, eps=eps, positions=positions, freqs=self._freqs, format=format
        )
        stored = read_pages(Pool(format, ENTRY_WIDTH, WINDOW_PAGE, pages), pages)[: len(rows)]
        finding = _compare((reference.window_entries(layer, format, rows, positions), stored))
        return finding, stored.unflatten(0, (len(self.samples), -1))

    def _check_cache(self, compressor: Compressor, format: Format, stored: dict[int, torch.Tensor]) -> Finding:
        numbers = torch.tensor([number for _, number in self._entries], device=self._job.device)
        pooled = self._pooled.rows.double().unflatten(0, (len(numbers), -1))
        expected = reference.entries(compressor, format, self._layer.config.rotary, pooled, numbers)
        return _compare((expected, torch.stack([stored[request][number] for request, number in self._entries])))

    def _check_selection(
        self, raw: torch.Tensor, raw_weights: torch.Tensor, keys: dict[int, torch.Tensor]
    ) -> dict[str, Finding]:
        # A step keeps its quantised queries to itself, but promises that they are these.
        positions, format = self._picks.tokens.to(raw.device), self._job.cache.key_format
        codes, weights, scales = prepare_queries(raw, raw_weights, positions, self._freqs, format=format)
        queries = codes.float() if scales is None else fp4_values(codes, scales[..., None].view(torch.uint8))
        queries, weights = queries.double(), weights.double()
        weighted = reference.weighted_queries(self._layer.config.rotary, raw, raw_weights, positions, format)

        passed, strays, total = True, 0, 0
        for row, (request, token) in enumerate(self.samples):
            seen, count = self._seen(token), min(self._seen(token), self._layer.config.k)
            picks, padding = self._picks.rows[row].long().tensor_split([count])
            verdict = False, count
            if (padding == -1).all() & (picks.diff() > 0).all() & (picks >= 0).all() & (picks < seen).all():
                verdict = _judge(
                    reference.scores(queries[row], weights[row], keys[request][:seen].double(), format), picks
                )
            passed, strays, total = passed and verdict[0], strays + verdict[1], total + count
        picked = Finding(passed, strays / max(total, 1))
        return {"queries": _compare((weighted, queries * weights[..., None])), "picks": picked}

    def _check_attention(self, windows: torch.Tensor, entries: dict[int, torch.Tensor]) -> Finding:
        layer, pairs = self._layer, []
        queries = self._projected[layer.wq_b].rows.bfloat16().unflatten(1, (-1, ENTRY_WIDTH))
        for row, (request, token) in enumerate(self.samples):
            attended = windows[row, -1 - token :]
            if layer.ratio:
                seen = entries[request][: self._seen(token)]
                if layer.indexer is not None:
                    picks = self._picks.rows[row]
                    seen = seen[picks[(picks >= 0) & (picks < len(seen))]]
                attended = torch.cat([attended, seen])
            expected = reference.attention(layer, queries[row], attended.double(), token)
            pairs.append((expected, self._heads.rows[row].view_as(expected.values)))
        return _compare(*pairs)

    def _seen(self, token: int) -> int:
        return (token + 1) // self._layer.ratio if self._layer.ratio else 0


def _judge(scores: reference.Expected, picks: torch.Tensor) -> tuple[bool, int]:
    """Picks pass if errors within the bound could make each one score at least as high as all that were left out."""
    if len(picks) == len(scores.values):
        return True, 0
    lowest_pick = (scores.values + scores.bound)[picks].min()
    highest_other = (scores.values - scores.bound).index_fill(0, picks, -torch.inf).max()
    kth = scores.values.topk(len(picks)).values[-1]
    return bool(lowest_pick >= highest_other), int((scores.values[picks] < kth).sum())


def _compare(*pairs: tuple[reference.Expected, torch.Tensor]) -> Finding:
    errors = sum(float((actual - expected.values).square().sum()) for expected, actual in pairs)
    sizes = sum(float(expected.values.square().sum()) for expected, _ in pairs)
    return Finding(all(expected.admits(actual) for expected, actual in pairs), (errors / (sizes or 1)) ** 0.5)


def _choose_samples(job: Job) -> list[tuple[int, int]]:
    """Pairs of a request and a token: the places where a step can go wrong in a way of its own, and random ones."""
    chooser, tokens, batch = random.Random(0), job.hidden.tokens, job.hidden.batch
    config, ratio = job.layer.config, job.layer.ratio or 1
    first_discard = ratio * (config.k + 1) - 1
    edges = {0, ratio - 1, config.window, first_discard - 1, first_discard}
    edges |= {job.chunk - 1, job.chunk, job.chunk + ratio - 1, job.prompt - 1}
    decoded = {*range(job.prompt, job.prompt + 8), *range(tokens - 4, tokens)}
    anywhere = chooser.sample(range(tokens), min(tokens, _RANDOM_SAMPLES))
    chosen = sorted(token for token in {*edges, *decoded, *anywhere} if 0 <= token < tokens)
    owners = sorted({(batch - 1) * number // (_MOST_REQUESTS - 1) for number in range(_MOST_REQUESTS)})
    return [(owners[number % len(owners)], token) for number, token in enumerate(chosen)]
