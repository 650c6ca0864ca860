"""A step with attention gives the bytes of the separate calls."""

import pytest
import torch

import csakit
from tests.attend.cases import random_entries
from tests.core.harness import Workspace, captured, sanitized
from tests.core.properties import property_of
from tests.reference.cache import Layout
from tests.reference.compare import expect_same
from tests.step.cases import SelectingLayer

RING = 256


def filled_cache(pages, format, page_size):
    layout = Layout(format, 512, page_size)
    cache = torch.zeros(pages, layout.page_bytes, dtype=torch.uint8)
    cache[layout.places(range(pages * page_size))] = random_entries(pages * page_size, format)
    return cache


class AttendingLayer(SelectingLayer):
    def __init__(self, device, lengths, format="fp8", **options):
        super().__init__(device, lengths, 9, **{"k": 64, "heads": 16} | options, main=(format, 512), norm_gain=2.0)
        main = self.compressors[0]
        main.cache.tensor.copy_(filled_cache(len(main.cache_before), format, 64))
        main.remember()
        self.format, self.window = format, filled_cache(len(lengths), format, RING).to(device)

    def attention(self, plan, heads):
        def normal(*shape):
            return torch.randn(shape).bfloat16().to(self.device)

        tokens = len(plan.positions)
        table = torch.arange(len(self.window), dtype=torch.int32, device=self.device)[:, None]
        return csakit.StepAttention(
            queries=normal(tokens, heads, 512),
            rows=normal(tokens, 512),
            norm_weight=normal(512),
            locations=plan.requests * RING + plan.positions % RING,
            window=csakit.Entries(self.window, None, plan.positions + 1, table, 128, self.format, RING),
            output=normal(tokens, heads, 512),
            sink=normal(heads).float(),
        )

    def expect_attended(self, plan, given, window_before, picks):
        rotary = {"positions": plan.positions, "freqs": self.on_device["freqs"]}
        layout = {"format": self.format, "page_size": RING}
        csakit.store_entries(given.rows, window_before, given.locations, weight=given.norm_weight, **rotary, **layout)
        expect_same(self.window, window_before, "the window cache")
        compressed = csakit.Entries(self.compressors[0].cache.tensor, picks, format=self.format)
        options = {"normalize": True, "rotate": True, "unrotate": True, "sink": given.sink, "requests": plan.requests}
        options["batch_invariant"] = self.config.batch_invariant
        wanted = csakit.sparse_attention(given.queries, given.window, compressed, **options, **rotary)
        assert wanted.isfinite().all()
        expect_same(given.output, wanted, "the output")


@pytest.mark.parametrize(
    ("lengths", "new_lens", "heads", "format"),
    [
        sanitized([1199, 2, 403], None, 64, "fp8"),
        ([35999], None, 16, "bf16"),
        ([399 + i for i in range(40)], None, 64, "fp8"),
        ([1199, 2, 403], [5, 2, 9], 8, "fp8"),
    ],
)
def test_equals_the_separate_calls(device, lengths, new_lens, heads, format):
    layer = AttendingLayer(device, lengths, format)
    step = layer.begin(new_lens)
    plan, outputs, before = layer.plan(step), layer.outputs(step), layer.window.clone()
    attention = layer.attention(plan, heads)
    layer.decode_step(step, outputs, attention=attention)
    layer.finish(step)
    layer.expect_picks(step, outputs)
    layer.expect_attended(plan, attention, before, outputs[0].tensor)


@pytest.mark.parametrize("batch", [1, 16, 40])
def test_in_a_graph(cuda, batch):
    """Launches overlap most when they are replayed."""
    layer = AttendingLayer(cuda, [3999 + 4 * i for i in range(batch)])
    step = layer.begin(None)
    plan, outputs, before = layer.plan(step), layer.outputs(step), layer.window.clone()
    attention, workspace, planned = layer.attention(plan, 64), Workspace(32 << 20, cuda), layer.arguments(step)
    captured(lambda: layer.decode_step(step, outputs, workspace, planned, attention=attention))()
    layer.finish(step)
    layer.expect_attended(plan, attention, before, outputs[0].tensor)


@property_of("decode_step")
def test_any_call(device, draw):
    batch, format = draw.size(1, 70 if device.type == "cuda" else 12), draw.choice(["fp8", "fp8", "bf16"])
    longest = draw.size(100, (80_000 if device.type == "cuda" else 16_000) // batch)
    lengths = [draw.choice([longest - n, n]) | draw.choice([0, 3]) for n in draw.sizes(batch, 0, longest)]
    options = {"k": draw.size(1, 1024), "heads": draw.choice([64, draw.size(1, 64)]), "hadamard": draw.flip(0.8)}
    options.update(hidden=draw.choice([0, *(8 * n for n in draw.sizes(3, 1, 70))]), batch_invariant=draw.flip(0.2))
    layer = AttendingLayer(device, lengths, format, index=(draw.choice(["fp8", "fp4", "bf16"]), 128), **options)
    step = layer.begin(None if draw.flip(0.7) else draw.sizes(batch, 1, 9))
    plan, outputs, before = layer.plan(step), layer.outputs(step), layer.window.clone()
    attention = layer.attention(plan, draw.choice([64, draw.size(1, 128)])) if draw.flip(0.7) else None
    layer.decode_step(step, outputs, attention=attention)
    layer.finish(step)
    layer.expect_picks(step, outputs)
    if attention:
        layer.expect_attended(plan, attention, before, outputs[0].tensor)
