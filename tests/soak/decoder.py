"""A cycle of decode steps that feeds itself on the device, so that replaying it needs nothing from the host."""

import torch

import csakit
from tests.core.harness import Workspace
from tests.reference.compare import expect_same

RING, HEADS, K = 192, 64, 512


class Decoder:
    """Each of `steps` steps has other inputs and lengths, from none to `context` tokens. Most close a group.

    Weights and hidden states are small integers, whose sums are exact in any order. So the fused step must give every
    byte of the separate operators, which `wanted` holds.
    """

    def __init__(self, device, batch, context, steps, hidden_size):
        self.device, self.batch, self.steps = device, batch, steps
        pages = context // 256
        self.table = torch.randperm(batch * pages, device=device).int().view(batch, pages)
        self.slots = torch.arange(batch, dtype=torch.int32, device=device)
        self.rings = torch.arange(batch * RING // 64, dtype=torch.int32, device=device).view(batch, -1)
        self.freqs = csakit.rotary_table(context, device=device)
        # A new key is so long that it often ranks first, and reading it too early would change the picks.
        self.branches = [self._branch(width, hidden_size, gain) for width, gain in ((512, 1), (128, 16))]
        self.window = self._cache(self.rings.numel(), 512)
        self.queries, self.index_queries = self._normal(batch, HEADS, 512), self._normal(batch, HEADS, 128)
        self.weights, self.norm, self.sink = self._normal(batch, HEADS), self._normal(512), self._normal(HEADS).float()

        lengths = (context ** torch.rand(steps, batch, device=device).sqrt()).int()
        lengths = torch.where(torch.rand(steps, batch, device=device) < 0.7, lengths // 4 * 4, lengths)
        lengths *= torch.rand(steps, batch, device=device) < 0.95
        locations = torch.where(lengths > 0, self.slots * RING + (lengths - 1) % RING, -1)
        fields = self._integers(steps, batch, hidden_size), self._normal(steps, batch, 512), lengths, locations
        self._schedule, self._inputs, (self.hidden, self.rows, self.lengths, self.locations) = _packed(fields)
        results = self.queries.new_zeros(steps, batch, HEADS, 512), self.slots.new_zeros(steps, batch, K)
        self._log, self._results, (self.output, self.picks) = _packed(results)
        self._number = torch.zeros(1, dtype=torch.int64, device=device)

        self._memory = {"the window": self.window}
        for name, branch in zip(("main", "index"), self.branches, strict=True):
            self._memory |= {f"the {name} cache": branch.cache, f"the {name} state": branch.state.view(torch.int32)}
        self._start = {name: tensor.clone() for name, tensor in self._memory.items()}
        self._memory["the results [step, word]"] = self._log
        for _ in range(steps):
            self._advance(self._separate_calls)
        assert self.output.isfinite().all()
        self.wanted = {name: tensor.clone() for name, tensor in self._memory.items()}
        self._first_wrong = {name: tensor.clone() for name, tensor in self._memory.items()}
        self._spoiled = torch.zeros((), dtype=torch.bool, device=device)
        self.workspace = Workspace(csakit.workspace_bytes(lambda: self._fused_call(self._plan(), None)), device)
        self.rewind()

    def step(self):
        self._advance(lambda plan: self._fused_call(plan, self.workspace.tensor))

    def rewind(self):
        for name, tensor in self._start.items():
            self._memory[name].copy_(tensor)
        self._log.zero_()
        self._number.zero_()

    def end_cycle(self):
        """Compares everything, keeps the first cycle that differs, and starts again. It does not wait."""
        for name, tensor in self._memory.items():
            torch.where(self._spoiled, self._first_wrong[name], tensor, out=self._first_wrong[name])
        for name, tensor in self._memory.items():
            self._spoiled |= (tensor.view(torch.int64) != self.wanted[name].view(torch.int64)).any()
        self.rewind()

    def expect_no_wrong_byte(self):
        __tracebackhide__ = True
        self.workspace.expect_clean()
        if self._spoiled:
            for name in reversed(self._memory):
                expect_same(self._first_wrong[name], self.wanted[name], f"{name} of {self.batch} requests")
        assert not self._spoiled

    def _advance(self, calls):
        torch.index_select(self._schedule, 0, self._number, out=self._inputs)
        calls(self._plan())
        self._log.index_copy_(0, self._number, self._results)
        self._number += 1

    def _plan(self):
        return csakit.plan_decode(4, self.lengths, self.slots, self.table)

    def _window_entries(self):
        return csakit.Entries(self.window, None, self.lengths, self.rings, 128)

    def _fused_call(self, plan, workspace):
        attention = csakit.StepAttention(
            queries=self.queries,
            rows=self.rows,
            norm_weight=self.norm,
            locations=self.locations,
            window=self._window_entries(),
            output=self.output,
            sink=self.sink,
        )
        inputs = self.hidden, self.index_queries, self.weights, plan, *self.branches, self.table, K
        csakit.decode_step(*inputs, freqs=self.freqs, attention=attention, out=self.picks, workspace=workspace)

    def _separate_calls(self, plan):
        (main, index), rotary = self.branches, {"positions": plan.positions, "freqs": self.freqs}
        csakit.compress(self.hidden, plan, main, index, freqs=self.freqs)
        queries = csakit.prepare_queries(self.index_queries, self.weights, **rotary)
        csakit.index_topk(queries, index.cache, plan.lengths, K, self.table, out=self.picks)
        csakit.store_entries(self.rows, self.window, self.locations, weight=self.norm, **rotary)
        options = {"sink": self.sink, "normalize": True, "rotate": True, "unrotate": True, "out": self.output}
        entries = self._window_entries(), csakit.Entries(main.cache, self.picks)
        csakit.sparse_attention(self.queries, *entries, **options, **rotary)

    def _normal(self, *shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def _integers(self, *shape):
        return torch.randint(-3, 4, shape, dtype=torch.bfloat16, device=self.device)

    def _cache(self, pages, width):
        cache = csakit.new_cache(pages, width, device=self.device)
        csakit.store_entries(self._normal(pages * 64, width), cache, torch.arange(pages * 64, device=self.device))
        return cache

    def _branch(self, width, hidden_size, gain):
        wkv, wgate = self._integers(2, 2 * width, hidden_size) / 256
        return csakit.Branch(
            state=csakit.new_state(self.batch, 4, width, device=self.device).normal_(),
            ape=self._normal(4, 2 * width).float(),
            wkv=wkv,
            wgate=wgate,
            norm_weight=self._normal(width) * gain,
            cache=self._cache(self.table.numel(), width),
        )


def _packed(fields):
    """All steps' values as rows of words, one such row, and each field as a view of that row."""
    words = [field.flatten(1).view(torch.int32) for field in fields]
    every_step = torch.cat(words, 1)
    row = every_step[:1].clone()
    parts = zip(row[0].split([each.shape[1] for each in words]), fields, strict=True)
    return every_step, row, [part.view(field.dtype).view(field.shape[1:]) for part, field in parts]
