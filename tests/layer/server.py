"""Requests in one cache, which can be compared with each one's run alone."""

import torch

import csakit
from tests.layer.cases import SMALL, expect_close, random_hidden, small_layers


class Server:
    """Feeds random tokens to a layer of each kind, and remembers what every request was given and got."""

    def __init__(self, device, tokens=8192, requests=8, **options):
        self.device, self.layers, self.format = device, small_layers(device), options.get("format", "fp8")
        self.cache = csakit.PagedCache(self.layers, tokens, requests, **options)
        self.history = {}

    def run(self, hidden, step):
        """A row for each token: its input, each layer's output, and its picks."""
        picks = hidden.new_empty(len(hidden), SMALL.k, dtype=torch.int32)
        outputs = [layer(hidden, step, picks if layer.ratio == 4 else None) for layer in self.layers]
        return torch.cat([hidden, *outputs, picks], 1)

    def extend(self, counts):
        step = self.cache.extend(counts)
        self.record(counts, self.run(random_hidden(step.tokens, self.device), step))

    def record(self, counts, rows):
        for request, part in zip(counts, rows.split(list(counts.values())), strict=True):
            self.history[request] = torch.cat([self.history.get(request, part[:0]), part])

    def fork(self, request):
        child = self.cache.fork(request)
        self.history[child] = self.history[request]
        return child

    def rollback(self, request, tokens):
        self.cache.rollback(request, tokens)
        self.history[request] = self.history[request][: self.cache.length(request)]

    def free(self, request):
        self.verify(request)
        self.cache.free(request)

    def verify(self, *requests):
        for request in requests or self.cache.requests:
            rows = self.history[request]
            assert self.cache.length(request) == len(rows)
            alone = csakit.PagedCache(self.layers, len(rows) or 1, 1, format=self.format)
            wanted = self.run(rows[:, : SMALL.hidden_size], alone.extend({alone.add(): len(rows)}))
            ours, theirs = (each.split(SMALL.hidden_size, 1) for each in (rows, wanted))
            # Sums in another order can tip a key's rounding, and with it a pick at rank k.
            same = (ours[4] == theirs[4]).all(1)
            assert (~same).sum() <= 1 + len(rows) // 100
            expect_close(ours[1], theirs[1], "the window-only layer")
            expect_close(ours[2][same], theirs[2][same], "the ratio-4 layer")
            expect_close(ours[3], theirs[3], "the ratio-128 layer")
