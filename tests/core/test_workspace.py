"""Python learns from the operators themselves how much scratch memory a call wants."""

import pytest
import torch

import csakit
from csakit.layer.scratch import Scratch
from tests.core.calls import every_call, record
from tests.core.harness import COUNTER_BYTES, Workspace, captured
from tests.layer.cases import random_hidden, small_layers
from tests.reference.compare import expect_same


@every_call
def test_measuring_writes_nothing_and_the_size_suffices(device, name):
    call = record(name, device)
    before = call.copy()
    size = csakit.workspace_bytes(call.run)
    call.expect_same_as(before, "after measuring")
    if size:
        workspace = Workspace(size, device)
        call.copy(workspace=workspace.tensor).run().expect_same_as(before.run(), f"in a workspace of {size} bytes")
        workspace.expect_clean()


def test_several_calls_want_the_largest_size_and_a_wrong_one_is_refused():
    short, long = (record(name, torch.device("cpu")) for name in ("index_topk-short", "index_topk-long"))
    sizes = [csakit.workspace_bytes(calls) for calls in (short.run, long.run, lambda: (long.run(), short.run()))]
    assert COUNTER_BYTES + 3 * 4 * 300 <= sizes[0] < COUNTER_BYTES + 3 * 4 * 9000 <= sizes[1] == sizes[2]
    with pytest.raises(ValueError, match="max_length"):
        csakit.workspace_bytes(short.copy(max_length=-1).run)
    assert csakit.topk(torch.tensor([[1.0, 3, 2]]), 2).tolist() == [[1, 2]]


def test_kept_workspaces_grow_and_are_shared(device):
    short, long = (record(name, device).run for name in ("index_topk-short", "index_topk-long"))
    scratch = Scratch()
    small, large, shared = (scratch.fitting(*pair, device) for pair in enumerate([short, long, short]))
    assert [len(small), len(large)] == [csakit.workspace_bytes(short), csakit.workspace_bytes(long)]
    assert shared is large is Scratch(scratch.largest).fitting(0, short, device)
    assert scratch.fitting(0, short, device) is small
    assert len(Scratch().fitting(0, short, device, least=1 << 20)) == 1 << 20


@pytest.mark.parametrize("warm", [False, True])
def test_graphs_of_single_layers_replay_in_any_order(cuda, warm):
    """Each layer's needs differ. Without warming up, no workspace may be kept that only a replay would zero."""
    layers, hidden = small_layers(cuda, (0, 128, 4)), random_hidden(1, cuda)
    cache = csakit.PagedCache(layers, 1 << 16)
    step, request, outputs = cache.reusable_step(1), cache.add(), {}
    for layer in layers:
        layer(hidden, step if warm else cache.reusable_step(1))
    replays = [captured(lambda layer=layer: outputs.update({layer: layer(hidden, step)})) for layer in layers]
    cache.extend({request: 1}, into=step)
    for replay in reversed(replays):
        replay()
    alone = cache.extend({cache.add(): 1})
    for layer in layers:
        expect_same(outputs[layer], layer(hidden, alone), f"the output at ratio {layer.ratio}")
