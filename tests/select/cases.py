"""Coded queries and keys for the scoring tests, made without the product's own quantisers."""

import numpy as np
import pytest
import torch

import csakit
from tests.core.harness import JUNK, POISON, Guarded, filled, ints, moved, spaced
from tests.reference import indexer
from tests.reference.bounds import Bounds
from tests.reference.cache import Layout
from tests.reference.compare import expect_within

CODE_DTYPES = {"fp8": torch.float8_e4m3fn, "fp4": torch.uint8, "bf16": torch.bfloat16}
every_format = pytest.mark.parametrize("format", list(CODE_DTYPES))


def _drawn(choices, *shape):
    """Bytes of elements drawn from `choices`. Much faster than coding fresh numbers."""
    choices = choices.view(torch.int16 if choices.element_size() == 2 else torch.uint8).numpy()
    generator = np.random.default_rng(int(torch.randint(1 << 30, ())))
    return torch.from_numpy(choices[generator.integers(len(choices), size=shape, dtype=np.uint8)]).view(torch.uint8)


def random_entries(count, format, exact=False, spread=2):
    """Indexer entries as rows of bytes. FP4 exponents lie within `spread` of zero.

    `exact` ones are small integers, so that a dot product fits 13 bits and a score 24, in any order of summation.
    """
    if format == "fp4":
        nibbles = ints([0, 2, 4, 5, 10, 12, 13] if exact else range(16), torch.uint8)
        exponents = ints([127, 128] if exact else range(127 - spread, 128 + spread), torch.uint8)
        return torch.cat(
            [_drawn((nibbles[:, None] * 16 + nibbles).flatten(), count, 64), _drawn(exponents, count, 4)], 1
        )
    values = torch.arange(-7.0, 8) if exact else (torch.randn(256) * 150).clamp(-448, 448)
    codes = _drawn(values.to(CODE_DTYPES[format]), count, 128)
    if format == "bf16":
        return codes
    scales = torch.exp2(torch.randint(-3, 4, (count, 1)).float()) if exact else torch.rand(count, 1) / 100 + 1e-3
    return torch.cat([codes, scales.view(torch.uint8)], 1)


class Scoring:
    """One call's inputs, on the host until `arguments` is asked for them. Keys that no row sees are NaN.

    `requests` is the number of rows in each request, or the request of each row. With `page_size=None` the keys are
    contiguous and each request's rows share a start. `capacity` is the least number of keys that a row can reach.
    """

    def __init__(self, format, lengths, requests=1, *, heads=64, page_size=64, capacity=0, exact=False, spread=2):
        self.format, self.page_size, self.exact = format, page_size, exact
        self.lengths = ints(lengths)
        rows = len(self.lengths)
        self.requests = None if isinstance(requests, int) else ints(requests)
        owners = torch.arange(rows) // requests if self.requests is None else self.requests.long()
        longest = torch.zeros(int(owners.max()) + 1, dtype=torch.int32).scatter_reduce(0, owners, self.lengths, "amax")

        self.queries = random_entries(rows * heads, format, exact, spread).view(rows, heads, -1)
        if format == "fp8":
            self.queries[..., 128:] = torch.ones(1).view(torch.uint8)
        self.weights = torch.randint(-8, 9, (rows, heads)) / 8 if exact else torch.randn(rows, heads)

        self.table = self.starts = None
        if page_size is None:
            firsts = (longest + 3).cumsum(0) - longest
            self.starts = firsts[owners]
            used = torch.cat([first + torch.arange(n) for first, n in zip(firsts, longest, strict=True)])
            count = max(int(firsts[-1] + longest[-1]), capacity)
        else:
            needed = -(-longest // page_size)
            pages = torch.randperm(int(needed.sum()) + 1).int()
            self.table = pages[-1].repeat(len(longest), max(int(needed.max()), -(-capacity // page_size), 1))
            self.table[torch.arange(self.table.shape[1]) < needed[:, None]] = pages[:-1]
            positions = torch.arange(int(longest.max())).expand(len(longest), -1)
            used = indexer.locations(positions, self.table, page_size)[positions < longest[:, None]].long()
            count = len(pages) * page_size
        self.keys = random_entries(count, format, exact, spread)
        self.keys[torch.ones(count, dtype=torch.bool).index_fill(0, used, False)] = POISON
        self.layout = Layout(format, 128, page_size)

    @classmethod
    def drawn(cls, draw, keys):
        """Any call of at most about that many keys in all rows."""
        each, batch = draw.size(1, 40), draw.size(1, 20)
        rows = each * batch
        requests = draw.choice([each, sorted(draw.choices(range(batch), k=rows)), draw.choices(range(batch), k=rows)])
        longest = draw.size(max(keys // rows // 30, 1), max(keys // rows, 1))
        lengths = [draw.choice([longest - n, n]) for n in draw.sizes(rows, 0, longest)]
        options = {"heads": draw.choice([64, draw.size(1, 64)]), "page_size": draw.choice([16, 32, 64, 64, 256, None])}
        capacity = draw.size(0, 4 * longest)
        return cls(draw.choice(list(CODE_DTYPES)), lengths, requests, **options, capacity=capacity, exact=True)

    @property
    def width(self):
        return len(self.keys) if self.table is None else self.table.shape[1] * self.page_size

    def arguments(self, device, gap=0):
        """For `index_scores` or `index_topk`. `gap` bytes follow each page or key."""
        dtype, data = CODE_DTYPES[self.format], self.layout.data_bytes

        def scales(entries, dtype):
            return entries[..., data:].flatten().clone().view(dtype).view(entries.shape[:-1]).to(device)

        codes = self.queries[..., :data].contiguous().to(device).view(dtype)
        query_scales = scales(self.queries, torch.int32) if self.format == "fp4" else None
        arguments = {"queries": csakit.Queries(codes, self.weights.to(device), query_scales), "lengths": self.lengths}
        if self.table is not None:
            arguments["keys"] = spaced(self.layout.pages_of(self.keys), device, after=gap)
            arguments.update(page_table=self.table, page_size=self.page_size, requests=self.requests)
        else:
            arguments.update(keys=spaced(self.keys[:, :data], device, after=gap).view(dtype), starts=self.starts)
            if self.format != "bf16":
                arguments["key_scales"] = scales(self.keys, torch.float32 if self.format == "fp8" else torch.int32)
        return moved(arguments, device)

    def key_numbers(self, row, width):
        """The rows of `keys` that a query sees among its first `width`; -1 for those outside the cache."""
        seen = indexer.window(
            self.width, min(int(self.lengths[row]), width), 0 if self.starts is None else int(self.starts[row])
        )
        positions = torch.arange(seen.start, seen.stop)
        if self.table is None:
            return positions
        request = row // (len(self.lengths) // len(self.table)) if self.requests is None else self.requests[row]
        numbers = indexer.locations(positions[None], self.table, self.page_size, ints([request], torch.int64))[0].long()
        return torch.where(numbers < len(self.keys), numbers, -1)

    def expect_scores(self, got, device):
        """`got` is right up to each row's length, and still junk from there on."""
        __tracebackhide__ = True
        coarse = device.type == "cuda" and self.format != "bf16"
        error = 0 if self.exact else indexer.FP8_SCORE_ERROR if coarse else indexer.FP32_SCORE_ERROR
        keys = torch.cat([self.layout.values(self.keys), torch.zeros(1, 128)])
        wanted = Bounds.around(filled(got.shape, torch.float32, JUNK))
        for row, (query, weights) in enumerate(zip(self.queries, self.weights.double(), strict=True)):
            seen = keys[self.key_numbers(row, got.shape[1])]
            scores = indexer.scores(self.layout.values(query), weights, seen, error)
            wanted.low[row, : len(seen)], wanted.high[row, : len(seen)] = scores
        expect_within(got, wanted, f"scores of lengths {self.lengths[:32].tolist()} [row, key]")

    def check(self, device, width=None, gap=0):
        """Runs `index_scores` into a guarded output, whose rows are unaligned if there is a `gap`."""
        __tracebackhide__ = True
        out = Guarded((len(self.lengths), width or self.width), torch.float32, device, gap=1 if gap else 0)
        csakit.index_scores(**self.arguments(device, gap), out=out.tensor)
        self.expect_scores(out.read("scores"), device)
