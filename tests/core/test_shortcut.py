"""Eager calls skip torch's dispatcher, but nothing that watches it misses one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import csakit
from csakit.ops import library
from tests.compress.layer import Layer
from tests.core.calls import Recorder

MASKED = [[0, 0], [-1, -1], [-1, -1]]


def ids():
    return torch.zeros(3, 2, dtype=torch.int32)


class Watcher:
    def __init__(self):
        super().__init__()
        self.seen = []

    def watch(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class FunctionWatcher(Watcher, TorchFunctionMode):
    __torch_function__ = Watcher.watch


class DispatchWatcher(Watcher, TorchDispatchMode):
    __torch_dispatch__ = Watcher.watch


def test_a_plain_call_skips_the_dispatcher_and_puts_keywords_in_place(monkeypatch):
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", lambda *args, **kwargs: pytest.fail("dispatched"))
    scores, out = torch.tensor([[1.0, 3.0, 2.0, 9.0]]), torch.zeros(1, 2, dtype=torch.int32)
    library.native.topk(scores, k=2, indices=out, lengths=torch.tensor([3], dtype=torch.int32))
    assert out.tolist() == [[1, 2]]


@pytest.mark.parametrize("kind", [FunctionWatcher, DispatchWatcher])
def test_modes_see_the_operator(kind):
    tensor = ids()
    with kind() as watcher:
        csakit.mask_routes(tensor, 1)
    assert torch.ops.csakit.mask_routes.default in watcher.seen
    assert tensor.tolist() == MASKED


def test_a_subclass_sees_the_operator():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    csakit.mask_routes(ids().as_subclass(Watched), 1)
    assert torch.ops.csakit.mask_routes.default in seen


def test_the_profiler_sees_the_operator():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        csakit.mask_routes(ids(), 1)
    assert "csakit::mask_routes" in [event.name for event in profile.events()]


def test_meta_tensors_get_shapes():
    assert csakit.topk(torch.empty(3, 100, device="meta"), 7).shape == (3, 7)


def test_wrong_arguments_are_named():
    with pytest.raises(RuntimeError, match="'ids'"):
        library.native.mask_routes(3, None, 1)
    with pytest.raises(RuntimeError, match="'rows'"):
        library.native.mask_routes(ids(), rows=1)


@pytest.mark.parametrize("option", ["batch_invariant", "constant_weights"])
def test_options_that_change_nothing_on_a_cpu_reach_their_own_arguments(option):
    layer = Layer(torch.device("cpu"), [3], 9)
    arguments = layer.arguments(layer.begin([2])) | {"batch_invariant": False, "constant_weights": False, option: True}
    with Recorder() as recorder:
        csakit.compress(**arguments)
    passed = recorder.last.arguments
    assert [name for name in ("online", "batch_invariant", "constant_weights") if passed[name]] == [option]
