"""The operators' registration with torch, which is the same on every path."""

import pytest
import torch

import csakit
from tests.compress.layer import Layer
from tests.core.calls import CALLS, record
from tests.core.harness import ints
from tests.reference.compare import expect_same
from tests.reference.rows import random_freqs
from tests.select.cases import Scoring
from tests.step.cases import SelectingLayer

CPU = torch.device("cpu")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith(("-long", "-contiguous"))])
def test_opcheck(name, monkeypatch):
    # It finds mutations with allclose, which torch lacks for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    call = record(name, CPU)
    results = torch.library.opcheck(call.operator, (), call.arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_selection_compiles(format):
    arguments = Scoring(format, [300, 70], heads=16).arguments(CPU)
    del arguments["queries"]
    raw = torch.randn(2, 16, 128), torch.randn(2, 16), ints([3, 1]), random_freqs(4)

    def select():
        queries = csakit.prepare_queries(*raw, format=format)
        scores = csakit.index_scores(queries, **arguments)
        return csakit.topk(scores, 64, arguments["lengths"]), csakit.index_topk(queries, **arguments, k=64)

    for name, got, wanted in zip(("topk", "index_topk"), compiled(select)(), select(), strict=True):
        expect_same(got, wanted, name)


def plan_of(layer, step):
    seq_lens, new_lens = step.on_device["seq_lens"], step.on_device["new_lens"]
    tables, page_size = (layer.on_device["slots"], layer.on_device["table"]), layer.config.page_size
    if step.new_lens is None:
        return csakit.plan_decode(4, seq_lens, *tables, page_size=page_size)
    return csakit.plan_prefill(4, seq_lens, new_lens, *tables, page_size=page_size, tokens=len(step.inputs))


@pytest.mark.parametrize("new_lens", [None, [9, 2]], ids=["decode", "prefill"])
def test_plan_and_compress_compile(new_lens):
    layer = Layer(CPU, [3, 6], 9, hidden=72)
    step, branches = layer.begin(new_lens), [part.branch for part in layer.compressors]
    compiled(lambda: csakit.compress(step.inputs, plan_of(layer, step), *branches, freqs=layer.freqs))()
    layer.finish(step)


@pytest.mark.parametrize("new_lens", [None, [9, 2]], ids=["decode", "prefill"])
def test_decode_step_compiles(new_lens):
    layer = SelectingLayer(CPU, [403, 6], 9, k=64, heads=16)
    step, branches = layer.begin(new_lens), [part.branch for part in layer.compressors]
    outputs = layer.outputs(step)
    inputs = step.inputs, step.on_device["queries"], step.on_device["weights"]
    options = {"freqs": layer.freqs, "out": outputs[0].tensor, "positions_out": outputs[1].tensor}
    compiled(lambda: csakit.decode_step(*inputs, plan_of(layer, step), *branches, layer.page_table, 64, **options))()
    layer.finish(step)
    layer.expect_picks(step, outputs)
