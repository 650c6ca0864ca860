"""A ratio-4 layer that has keys to select from."""

import torch

import csakit
from tests.compress.layer import Layer
from tests.core.harness import Guarded
from tests.reference.compare import expect_same
from tests.select.cases import random_entries


class SelectingLayer(Layer):
    """Each request's earlier keys are random, and its later ones zero until they are written.

    New keys are much longer than the earlier ones, and two rows in three have weights of one sign. A new key then
    ranks first or last, and the zeros that it replaces at the other end, so reading it too early changes the picks.
    """

    def __init__(self, device, lengths, room, *, k=512, heads=64, **options):
        super().__init__(device, lengths, room, **{"hidden": 72, "page_size": 64, "norm_gain": 4096.0} | options)
        self.k, self.heads, self.index = k, heads, self.compressors[-1]
        keys = random_entries(len(self.index.cache_before) * self.config.page_size, self.index.layout.format)
        for b, length in enumerate(lengths):
            keys[self.key_locations(b, length // 4, (length + room) // 4)] = 0
        self.set_keys(keys)

    def key_locations(self, request, begin, end):
        positions, size = torch.arange(begin, end), self.config.page_size
        return self.page_table[request, positions // size].long() * size + positions % size

    def set_keys(self, keys):
        self.index.cache.tensor.copy_(self.index.layout.pages_of(keys))
        self.index.remember()

    def begin(self, new_lens=None, **options):
        step = super().begin(new_lens, **options)
        rows = len(step.inputs)
        weights = torch.randn(rows, self.heads).bfloat16()
        weights[0::3], weights[1::3] = weights[0::3].abs(), -weights[1::3].abs()
        step.on_device["weights"] = weights.to(self.device)
        step.on_device["queries"] = torch.randn(rows, self.heads, 128).bfloat16().to(self.device)
        return step

    def outputs(self, step):
        """Guarded indices and positions."""
        return [Guarded((len(step.inputs), self.k), torch.int32, self.device, gap) for gap in (0, 3)]

    def decode_step(self, step, outputs, workspace=None, planned=None, **options):
        csakit.decode_step(
            queries=step.on_device["queries"],
            weights=step.on_device["weights"],
            page_table=self.on_device["table"],
            k=self.k,
            out=outputs[0].tensor,
            positions_out=outputs[1].tensor,
            workspace=workspace and workspace.tensor,
            **planned or self.arguments(step),
            **options,
        )

    def expect_picks(self, step, outputs, weight_scale=None, **options):
        """The outputs are those of `prepare_queries` and `index_topk` on this layer's keys as they are now."""
        __tracebackhide__ = True
        plan, branch = self.plan(step), self.index.branch
        raw = step.on_device["queries"], step.on_device["weights"], plan.positions, self.on_device["freqs"]
        queries = csakit.prepare_queries(
            *raw, weight_scale=weight_scale, format=branch.format, hadamard=branch.hadamard
        )
        positions = torch.empty(len(step.inputs), self.k, dtype=torch.int32, device=self.device)
        options.update(page_size=branch.page_size, requests=plan.requests, positions_out=positions)
        indices = csakit.index_topk(queries, branch.cache, plan.lengths, self.k, self.on_device["table"], **options)
        expect_same(outputs[1].read("positions"), positions, f"positions of {step} [row, column]")
        expect_same(outputs[0].read("indices"), indices, f"indices of {step} [row, column]")

    def run(self, new_lens=None, *, workspace=None, call=None, **options):
        """One `decode_step`, with `call` as its further arguments. Returns the indices."""
        __tracebackhide__ = True
        step = self.begin(new_lens, **options)
        outputs = self.outputs(step)
        self.decode_step(step, outputs, workspace, **call or {})
        self.finish(step)
        self.expect_picks(step, outputs, **call or {})
        if workspace:
            workspace.expect_clean()
        return outputs[0].read("indices")
