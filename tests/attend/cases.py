"""Caches whose unlisted entries are poison, and calls of attention that check themselves."""

import torch

import csakit
from tests.core.harness import POISON, Guarded, Workspace, ints, moved
from tests.reference import attention
from tests.reference.bounds import Bounds
from tests.reference.cache import Layout
from tests.reference.compare import expect_within
from tests.reference.rows import random_freqs


def random_entries(count, format, exponents=(119, 122)):
    """Rows of bytes. By default their values are near 1, and FP8 ones take every finite code."""
    if format != "fp8":
        return torch.randn(count, 512).bfloat16().view(torch.uint8)
    codes = torch.randint(256, (count, 448), dtype=torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    scales = torch.randint(*exponents, (count, 7), dtype=torch.uint8)
    return torch.cat([codes, torch.randn(count, 64).bfloat16().view(torch.uint8), scales], 1)


class Listed:
    """`chosen[t]` holds the locations that token t attends to, and `arguments` says so to csakit."""

    def __init__(self, format, page_size, pages, chosen, arguments, **content):
        layout = Layout("fp8" if format == "fp8" else "bf16", 512, page_size)
        used = torch.cat([ints([], torch.int64), *chosen]).unique()
        entries = random_entries(len(used), format, **content)
        cache = torch.full((pages, layout.page_bytes), POISON, dtype=torch.uint8)
        cache[layout.places(used)] = entries
        values = layout.values(entries) if len(used) else None
        self._values, self._used, self.chosen = values, used, chosen
        if format == "plain":
            self.arguments = {"cache": cache.view(torch.bfloat16).view(-1, 512), "page_size": page_size} | arguments
        else:
            self.arguments = {"cache": cache, "format": format, "page_size": page_size} | arguments

    @classmethod
    def by_indices(cls, format, width, lengths, *, page_size=16, holes=0.0, stated=True, pool=1500, **content):
        """Indices repeat. After a stated length they name poison; holes are -1 or outside the cache."""
        pages = -(-(pool + 1) // page_size)
        indices = torch.randint(pool, (len(lengths), width))
        outside = ints([-1, -(2**31), 2**31 - 1, pages * page_size], torch.int64)[torch.randint(4, indices.shape)]
        indices = torch.where(torch.rand(indices.shape) < holes, outside, indices)
        indices[torch.arange(width) >= ints(lengths)[:, None]] = pool if stated else -1
        chosen = [row[(row >= 0) & (row < pool)] for row in indices]
        arguments = {"indices": indices.int(), "lengths": ints(lengths) if stated else None}
        return cls(format, page_size, pages, chosen, arguments, **content)

    @classmethod
    def by_table(cls, format, lengths, requests, table_width, *, page_size=16, last=0):
        pages = (max(requests) + 1) * table_width
        table = torch.randperm(pages).view(-1, table_width)
        chosen = []
        for length, request in zip(lengths, requests, strict=True):
            begin, end = (max(length - last, 0), length) if last else (0, min(length, table_width * page_size))
            entries = torch.arange(begin, max(begin, end))
            chosen.append(table[request, entries // page_size % table_width] * page_size + entries % page_size)
        return cls(
            format, page_size, pages, chosen, {"page_table": table.int(), "lengths": ints(lengths), "last": last}
        )

    def values(self, token):
        chosen = self.chosen[token]
        return self._values[torch.searchsorted(self._used, chosen)] if len(chosen) else torch.empty(0, 512).double()

    def on(self, device):
        return csakit.Entries(**moved(self.arguments, device))


class Attention:
    def __init__(self, heads, window, compressed, *, gain=2.0, **options):
        self.lists = window, compressed
        self.tokens = len((window or compressed).chosen)
        self.queries = (torch.randn(self.tokens, heads, 512) * gain).bfloat16()
        self.options = {"sink": 3 + 3 * torch.randn(heads)} | options
        if options.get("rotate") or options.get("unrotate"):
            self.options.update(freqs=random_freqs(50), positions=torch.randint(50, (self.tokens,)))

    def arguments(self, device):
        window, compressed = (each and each.on(device) for each in self.lists)
        return moved({"queries": self.queries, "window": window, "compressed": compressed} | self.options, device)

    def run(self, device, **options):
        """The output, lse and largest logits."""
        shape = self.queries.shape
        outputs = [
            Guarded(shape, torch.bfloat16, device, 8),
            *(Guarded(shape[:2], torch.float32, device, 1) for _ in "lm"),
        ]
        names = "out", "lse", "max_logits"
        workspace = Workspace(24 << 20 if device.type == "cuda" else 4096, device)
        given = {name: output.tensor for name, output in zip(names, outputs, strict=True)}
        csakit.sparse_attention(**self.arguments(device), **given, workspace=workspace.tensor, **options)
        workspace.expect_clean()
        return [output.read(name) for name, output in zip(names, outputs, strict=True)]

    def wanted(self, token, empty_lse=-torch.inf, roundings=1):
        options = self.options
        entries = torch.cat([each.values(token) for each in self.lists if each])
        if not len(entries):
            heads = torch.ones(self.queries.shape[1]).double()
            lse, top = heads * empty_lse, heads * -torch.inf
            return Bounds.around(torch.zeros(self.queries.shape[1:])), Bounds(lse, lse), Bounds(top, top)
        return attention.attend(
            self.queries[token],
            entries,
            scale=options.get("scale", 512**-0.5),
            sink=options["sink"],
            eps=options.get("eps", 1e-6) if options.get("normalize") else None,
            angles=options["freqs"][options["positions"][token]] if "freqs" in options else None,
            rotate=options.get("rotate", False),
            unrotate=options.get("unrotate", False),
            roundings=roundings,
        )

    def expect(self, results, tokens=None, **options):
        __tracebackhide__ = True
        for token in tokens or range(self.tokens):
            wanted = self.wanted(token, **options)
            for name, got, bounds in zip(("output", "lse", "max_logits"), results, wanted, strict=False):
                expect_within(got[token], bounds, f"{name} of token {token} [head, channel]")

    def check(self, device, tokens=None, **options):
        __tracebackhide__ = True
        results = self.run(device, **options)
        self.expect(results, tokens)
        return results
