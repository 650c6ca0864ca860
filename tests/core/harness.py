"""Device memory and CUDA graphs for the tests of every family."""

import pytest
import torch

import csakit
from tests.reference.compare import expect_none, expect_same

JUNK = 0xA5
POISON = 0xFF
"""Bytes of this are NaN in every floating format, and -1 as integers."""
COUNTER_BYTES = 4096
WILD = [-(2**31), -70000, -1, 2**20, 2**24 + 1, 2**30, 2**31 - 1]
"""int32 values that no test's tensors reach."""

on_best_paths = pytest.mark.parametrize("device", [csakit.backends("cpu")[-1], "sm80", "sm90"], indirect=True)
"""For a test to which a CPU's other instruction sets add nothing."""


def sanitized(*values, **options):
    """A parameter set that compute-sanitizer runs too."""
    return pytest.param(*values, marks=pytest.mark.sanitize, **options)


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, dtype=dtype)


def moved(arguments, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def filled(shape, dtype, byte):
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), byte, dtype=torch.uint8).view(dtype)


def spaced(tensor, device, before=0, after=0):
    """A copy whose rows lie between that many elements of poison."""
    width = tensor.shape[-1]
    whole = filled((*tensor.shape[:-1], before + width + after), tensor.dtype, POISON)
    whole[..., before : before + width] = tensor
    return whole.to(device)[..., before : before + width]


def past_4_gib(device):
    """Untouched bytes, of which a CPU commits only what a test writes. One size lets a GPU reuse the block."""
    return torch.empty((1 << 32) + (16 << 20), dtype=torch.uint8, device=device)


class Guarded:
    """An output, `tensor`, with a spare row before and after it and `gap` elements after each of its rows."""

    def __init__(self, shape, dtype, device, gap=0, byte=JUNK):
        self._byte = byte
        self._inside = (slice(1, -1), ..., slice(shape[-1]))
        self._whole = filled((shape[0] + 2, *shape[1:-1], shape[-1] + gap), dtype, byte).to(device)
        self.tensor = self._whole[self._inside]

    def read(self, what):
        """A host copy of the output, after checking the bytes around it."""
        __tracebackhide__ = True
        whole = self._whole.to("cpu", copy=True)
        inside = whole[self._inside].clone()
        whole.view(torch.uint8)[1:-1, ..., : inside.shape[-1] * inside.element_size()] = self._byte
        around = whole.view(torch.uint8)
        if around.numel() and not around.min() == around.max() == self._byte:
            expect_none(around != self._byte, f"around {what} [row + 1, byte]", lambda at: f"got {around[at]}")
        return inside


class Workspace:
    """Zeroed counters, then scratch full of poison, then a guard."""

    _GUARD = 1024

    def __init__(self, size, device):
        self._whole = torch.full((size + self._GUARD,), POISON, dtype=torch.uint8, device=device)
        self._whole[:COUNTER_BYTES] = 0
        self.tensor = self._whole[:size]

    def expect_clean(self):
        __tracebackhide__ = True
        expect_same(self._whole[:COUNTER_BYTES], filled([COUNTER_BYTES], torch.uint8, 0), "the workspace's counters")
        expect_same(self._whole[-self._GUARD :], filled([self._GUARD], torch.uint8, POISON), "past the workspace")


def compiled(call):
    """`call`, traced afresh as one graph."""
    torch.compiler.reset()
    return torch.compile(call, fullgraph=True, backend="aot_eager")


def captured(call):
    """A function that replays `call` as a CUDA graph. Capturing runs nothing."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
