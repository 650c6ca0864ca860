"""Checks sampled tokens of a run against the reference.

Each stage is compared with what the reference makes of the checked results of the stage before. A bound taken over the
whole chain at once would have to allow for the worst case of every rounding, and would admit almost any pick.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from csakit.cli import reference
from csakit.cli.job import Job, Step
from csakit.layer.codes import fp4_values, read_pages
from csakit.layer.compressor import Compressor
from csakit.layer.config import PAGE_SIZE
from csakit.layer.selector import RATIO, Selection
from csakit.ops.select import prepare_queries

_WINDOW = 2 * RATIO
_RANDOM_SAMPLES = 16
_MOST_REQUESTS = 4


class Finding(NamedTuple):
    passed: bool
    error: float
    """The root mean square error, relative to the values'. For picks, the share that the reference did not choose."""


class Check:
    """Keeps what it needs of each step as a job runs, and then judges it."""

    def __init__(self, job: Job) -> None:
        self._job, self._layer = job, job.layer
        self.samples = _choose_samples(job)
        self._selections: dict[tuple[int, int], Selection] = {}
        # A sampled token is checked with the newest entry that it sees.
        self._entries = sorted({(request, _seen(token) - 1) for request, token in self.samples if _seen(token)})
        self._windows = [(r, max(RATIO * (n - 1) + row, 0)) for r, n in self._entries for row in range(_WINDOW)]
        self._hidden: dict[tuple[int, int], torch.Tensor] = {}

    def observe(self, step: Step) -> None:
        tokens = range(step.start, step.start + step.hidden.shape[1])
        for request, token in {*self.samples, *self._windows}:
            if token in tokens:
                self._hidden[request, token] = step.hidden[request, token - step.start].double()
        for request, token in self.samples:
            if token in tokens:
                rows = (each[request, token - step.start].clone() for each in step.selection)
                self._selections[request, token] = Selection(*rows)

    def findings(self) -> dict[str, Finding]:
        layer, requests, format = self._layer, self._job.requests, self._layer.indexer.compressor.format
        found = {}
        if self._entries:
            found["entries"] = self._check_cache(layer.compressor, requests.entries)
            found["keys"] = self._check_cache(layer.indexer.compressor, requests.keys)

        rows = zip(*(self._selections[sample] for sample in self.samples), strict=True)
        indices, locations, raw, raw_weights = (torch.stack(each) for each in rows)
        expected = reference.raw_queries(layer, torch.stack([self._hidden[sample] for sample in self.samples]))
        found["projections"] = _compare(*zip(expected, (raw.flatten(1), raw_weights), strict=True))

        # A step keeps its quantised queries to itself, but promises that they are these.
        positions = torch.tensor([token for _, token in self.samples], device=raw.device)
        codes, weights, scales = prepare_queries(raw, raw_weights, positions, requests.freqs, format=format)
        queries = codes.float() if scales is None else fp4_values(codes, scales[..., None].view(torch.uint8))
        queries, weights = queries.double(), weights.double()
        weighted = reference.weighted_queries(layer.config.rotary, raw, raw_weights, positions, format)
        found["queries"] = _compare((weighted, queries * weights[..., None]))

        verdicts = list(self._check_picks(queries, weights, indices, locations))
        passed, strays, picks = zip(*verdicts, strict=True)
        found["picks"] = Finding(all(passed), sum(strays) / max(sum(picks), 1))
        return found

    def _check_cache(self, compressor: Compressor, cache: torch.Tensor) -> Finding:
        owners, numbers = torch.tensor(self._entries, device=cache.device).unbind(1)
        windows = torch.stack([self._hidden[each] for each in self._windows]).unflatten(0, (-1, _WINDOW))
        pages = read_pages(compressor, cache[self._job.requests.page_table[owners, numbers // PAGE_SIZE]])
        stored = pages[torch.arange(len(numbers), device=cache.device) * PAGE_SIZE + numbers % PAGE_SIZE]
        return _compare((reference.entries(compressor, self._layer.config.rotary, windows, numbers), stored))

    def _check_picks(
        self, queries: torch.Tensor, weights: torch.Tensor, indices: torch.Tensor, locations: torch.Tensor
    ) -> Iterator[tuple[bool, int, int]]:
        """For each sample: whether it passes, how many of its picks the reference would not make, and of how many."""
        requests, compressor = self._job.requests, self._layer.indexer.compressor
        for request in sorted({request for request, _ in self.samples}):
            keys = read_pages(compressor, requests.keys[requests.page_table[request]]).double()
            for row, (owner, token) in enumerate(self.samples):
                if owner != request:
                    continue
                count = min(_seen(token), self._layer.config.k)
                picks = indices[row, :count].long()
                padded = (indices[row, count:] == -1).all() & (locations[row, count:] == -1).all()
                in_order = (picks.diff() > 0).all() & (picks >= 0).all() & (picks < _seen(token)).all()
                if not (padded and in_order and requests.locations(request, picks).eq(locations[row, :count]).all()):
                    yield False, count, count
                    continue
                scores = reference.scores(queries[row], weights[row], keys[: _seen(token)], compressor.format)
                yield *_judge(scores, picks), count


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


def _seen(token: int) -> int:
    return (token + 1) // RATIO


def _choose_samples(job: Job) -> list[tuple[int, int]]:
    """Pairs of a request and a token: the places where a step can go wrong in a way of its own, and random ones."""
    chooser, tokens, batch = random.Random(0), job.hidden.tokens, job.hidden.batch
    first_discard = RATIO * (job.layer.config.k + 1) - 1
    edges = {0, RATIO - 1, first_discard - 1, first_discard, job.chunk - 1, job.chunk + RATIO - 1, job.prompt - 1}
    decoded = {*range(job.prompt, job.prompt + _WINDOW), *range(tokens - RATIO, tokens)}
    anywhere = chooser.sample(range(tokens), min(tokens, _RANDOM_SAMPLES))
    chosen = sorted(token for token in {*edges, *decoded, *anywhere} if 0 <= token < tokens)
    owners = sorted({(batch - 1) * number // (_MOST_REQUESTS - 1) for number in range(_MOST_REQUESTS)})
    return [(owners[number % len(owners)], token) for number, token in enumerate(chosen)]
