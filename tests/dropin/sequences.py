"""Whole sequences of projected rows, fed to a compressor step by step, and what each of their groups pools to."""

from dataclasses import dataclass

import torch

from tests.core.harness import JUNK, POISON, filled, ints
from tests.reference import compressor, planner
from tests.reference.bounds import Bounds
from tests.reference.cache import Layout
from tests.reference.compare import expect_same, expect_within
from tests.reference.rows import random_freqs

WINDOW_PAGE = 256
MODES = ["paged-4", "paged-4-drafts", "ring-4", "legacy-4", "ring-128", "ring-128-drafts", "legacy-128", "online-128"]


def longs(values):
    return ints(values, torch.int64)


def records(tensor):
    """A plan tensor as tuples of 32-bit words."""
    return [tuple(record) for record in tensor.cpu().view(torch.int32).tolist()]


@dataclass
class Step:
    seq_lens: list[int]
    new_lens: list[int] | None
    rows: torch.Tensor
    closing: list[tuple[int, int, int, int]]
    """The tokens that close a group, as `planner.new_tokens` gives them."""

    @property
    def compact(self):
        """Where SGLang's present interface puts their pooled rows."""
        return [row for row, *_ in self.closing] if self.new_lens is None else list(range(len(self.closing)))


class Sequences:
    """`mode` is from `MODES`. The state starts as NaN."""

    def __init__(self, device, mode, width=128, batch=3, capacity=512, dtype=torch.float32, state_dtype=None):
        self.kind, ratio, *drafts = mode.split("-")
        self.device, self.ratio, self.width, self.online = device, int(ratio), width, self.kind == "online"
        self.window = planner.window_of(self.ratio)
        self.ring_size = 1 if self.online else self.window * (2 if drafts else 1)
        columns = width * (4 if self.ratio == 4 else 2)
        self.rows = torch.randn(batch, capacity, columns).to(dtype)
        self.ape = torch.randn(self.window, width)
        self.lengths = [0] * batch
        self.slots = torch.randperm(batch + 1)[:batch].tolist()
        pages = (batch + 1) * -(-capacity // WINDOW_PAGE)
        tokens, self.full_to_state = (
            (torch.randperm(pages)[:, None] * WINDOW_PAGE + torch.arange(WINDOW_PAGE)).flatten() for _ in range(2)
        )
        self.req_to_token = tokens.view(batch + 1, -1).int()
        maps = {"req_to_token": self.req_to_token, "full_to_state": self.full_to_state} if self.kind == "paged" else {}
        self.planner = planner.Planner(self.ratio, self.ring_size, self.online, **maps)
        shape = (pages, 1, 3 * width) if self.online else (pages * self.ring_size // self.ratio, self.ratio, columns)
        self.state = filled(shape, state_dtype or dtype, POISON).to(device)
        self.tables = [tensor.to(device) for tensor in (longs(self.slots), self.req_to_token, self.full_to_state)]
        self.device_ape = self.ape.to(device)

    def step(self, new_lens=None):
        """Without `new_lens`, a decode."""
        self.lengths = [length + (new_lens[b] if new_lens else 1) for b, length in enumerate(self.lengths)]
        tokens = list(planner.new_tokens(self.lengths, new_lens, self.slots))
        rows = self.rows[[b for _, b, _, _ in tokens], [t for *_, t in tokens]].to(self.device)
        return Step(self.lengths, new_lens, rows, [token for token in tokens if (token[3] + 1) % self.ratio == 0])

    def reject(self, counts):
        """Takes back each request's last tokens, and gives it others in their place."""
        self.lengths = [length - count for length, count in zip(self.lengths, counts, strict=True)]
        for b, length in enumerate(self.lengths):
            self.rows[b, length : length + 130].normal_()

    def plan(self, api, seq_lens, new_lens=None, tokens=None, **options):
        """With the plan classes of `api`, a module. Lengths are lists, or tensors that stay where they are."""
        slots, *maps = self.tables
        if self.kind == "ring" and self.ratio == 4:
            options["use_req_ring"] = True
        if new_lens is None:
            plans, seq_lens = api.CompressorDecodePlan, longs(seq_lens).to(self.device)
            if self.online:
                return plans.generate_online(seq_lens, slots, maps[0], **options)
            if self.kind == "legacy":
                return plans.generate_legacy(self.ratio, slots, seq_lens)
            return plans.generate(self.ratio, slots, *maps, seq_lens, WINDOW_PAGE, self.ring_size, **options)
        plans, lengths = api.CompressorPrefillPlan, (longs(seq_lens), longs(new_lens))
        tokens = sum(new_lens) if tokens is None else tokens
        if self.online:
            return plans.generate_online(*lengths, slots, maps[0], tokens, **options)
        if self.kind == "legacy":
            return plans.generate_legacy(self.ratio, slots, *lengths, tokens, self.device, **options)
        return plans.generate(self.ratio, slots, *lengths, *maps, WINDOW_PAGE, self.ring_size, tokens, **options)

    def forward(self, api, rows, plan, **options):
        options.update(head_dim=self.width, compress_ratio=self.ratio, is_online=self.online)
        return api.compress_forward(self.state, rows, self.device_ape, plan, **options)

    def pooled(self, step):
        """Bounds on the pooled row of each closing token. All its rows are rounded to a ring's dtype."""
        _, requests, _, ends = longs(step.closing).view(-1, 4).T[..., None]
        back = torch.arange(1 - self.window, 1)
        windows = self.rows[requests, (ends + back).clamp(min=0)].float()
        if not self.online:
            windows = windows.to(self.state.dtype).float()
        values, scores = compressor.window_terms(windows, self.ratio)
        scores = (scores + self.ape.to(self.rows.dtype)).masked_fill((ends + back < 0)[..., None], -torch.inf)
        return compressor.pool(values, scores).mean

    def new_out(self, rows, dtype=None):
        return filled((rows, self.width), dtype or self.rows.dtype, JUNK).to(self.device)

    def expect_pooled(self, out, step, places):
        """`out`, from `new_out`, has the pooled rows at `places` and nothing else."""
        __tracebackhide__ = True
        wanted = Bounds.around(self.new_out(len(out), out.dtype).cpu())
        wanted.low[places], wanted.high[places] = self.pooled(step).rounded(out.dtype)
        expect_within(out, wanted, f"pooled rows of {step.new_lens} up to {step.seq_lens} [row, channel]")

    def check(self, api, new_lens=None, **options):
        """One step through SGLang's present interface."""
        __tracebackhide__ = True
        step = self.step(new_lens)
        plan = self.plan(api, step.seq_lens, new_lens, **options)
        out = self.forward(api, step.rows, plan, out=self.new_out(len(plan[1])))
        self.expect_pooled(out, step, step.compact)


class Store:
    """The arguments of `compress_norm_rope_store` for `tokens` input rows, with a cache full of junk."""

    def __init__(self, device, format, width, tokens, page_size=64):
        self.layout = Layout(format, width, page_size)
        pages = tokens // page_size + 2
        self.norm_weight, self.freqs = torch.rand(width) + 0.5, random_freqs(512)
        self.locations = torch.randperm(pages * page_size)[:tokens]
        self.arguments = {
            "norm_weight": self.norm_weight.to(device),
            "norm_eps": 1e-6,
            "freq_cis": torch.view_as_complex(self.freqs.view(-1, 32, 2)).to(device),
            "out_loc": self.locations.to(device),
            "kvcache": filled((pages, self.layout.page_bytes), torch.uint8, JUNK).to(device),
            "page_size": page_size,
            "use_fp4": format == "fp4",
            "bf16_store": format == "bf16",
        }

    def expect_stored(self, kv, step, ratio):
        """The closing tokens' entries are right, and no other byte has changed. Makes the cache junk again."""
        __tracebackhide__ = True
        cache = self.arguments["kvcache"].to("cpu", copy=True)
        self.arguments["kvcache"].fill_(JUNK)
        rows, _, _, ends = longs(step.closing).view(-1, 4).T
        locations = self.arguments["out_loc"].cpu()[rows]
        held = (locations >= 0) & (locations < len(cache) * self.layout.page_size)
        if held.any():
            pooled, weight = Bounds.around(kv.cpu()[step.compact][held]), self.norm_weight.to(kv.dtype)
            wanted = compressor.entries(pooled, weight, 1e-6, self.freqs, ends[held] + 1 - ratio, "serving", True)
            places = self.layout.places(locations[held])
            self.layout.expect_coded(cache[places], wanted, "entries")
            cache[places] = JUNK
        expect_same(cache, torch.full_like(cache, JUNK), "the rest of the cache")
