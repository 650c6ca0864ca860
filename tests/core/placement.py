"""Runs a call with each argument at a random offset and with random strides, between bytes that must not change."""

import re

import torch

import csakit
from tests.core.harness import JUNK, POISON, Workspace
from tests.reference.compare import bits, expect_same

_MARGIN = 4096
_DEMAND = re.compile(r"every row of (\w+) must start at a multiple of (\d+) bytes|(\w+) must have unit stride")


class Placed:
    """`memory` holds a value whose rows start at multiples of `unit` bytes, or else are dense and aligned."""

    def __init__(self, value, draw, unit, byte):
        size = value.element_size()
        step = max((unit or 256) // size, 1)
        strides, extent = [1] * value.dim(), max(value.shape[-1], 1)
        leading = list(reversed(range(value.dim() - 1)))
        if unit and value.dim() == 1 and step == 1:
            strides[0] = draw.choice([1, 2, 5])
            extent *= strides[0]
        if unit and draw.flip(0.2):
            draw.shuffle(leading)
        for axis in leading:
            strides[axis] = (-(-extent // step) + draw.choice([0, 0, 1, 3, 16])) * step if unit else extent
            extent = strides[axis] * max(value.shape[axis], 1)
        if value.stride(0) == 0 and strides[0] > 1 and draw.flip():
            strides[0] = 0
        offset = _MARGIN // size + step * draw.randrange(9)
        self.layout, self._dtype = (list(value.shape), strides, offset), value.dtype
        self.memory = torch.full((((offset + extent) * size // _MARGIN + 2) * _MARGIN,), byte, dtype=torch.uint8)
        self.fill(value)

    def within(self, memory):
        """The value in a copy of the memory."""
        shape, strides, offset = self.layout
        return memory.view(self._dtype)[offset:].as_strided(shape, strides)

    def fill(self, value):
        rows = slice(1 if self.layout[1][0] == 0 else None)
        bits(self.within(self.memory))[rows] = bits(value)[rows]


class Placer:
    """Places arguments as loosely as an operator accepts, which it learns from the operator's refusals."""

    def __init__(self, draw, device):
        self._draw, self._device, self._least = draw, device, {}

    def run(self, call, byte=None):
        """The outputs of `call`, on the host. Its inputs must not change, nor its outputs if it is refused.

        Around the arguments lies NaN or junk, or else `byte`. Unless the call has a workspace, it gets one full of NaN.
        """
        __tracebackhide__ = True
        draw, loose = self._draw, self._draw.flip(0.8)
        values = {name: tensor.cpu() for name, tensor in call.tensors.items() if name != "workspace"}
        units = {name: draw.choice([None, self._least.get(name, 1), 16]) if loose else None for name in values}

        def place(name):
            junk = name in call.written and not values[name].is_floating_point()
            return Placed(values[name], draw, units[name], (JUNK if junk else POISON) if byte is None else byte)

        placed = {name: place(name) for name in values}
        while True:
            try:
                return self._attempt(call, placed)
            except ValueError as error:
                demand = _DEMAND.search(str(error))
                if not demand or units[name := demand[1] or demand[3]] is None:
                    raise
                self._least[name] = unit = int(demand[2] or 16)
                units[name] = unit if unit > units[name] else None
                placed[name] = place(name)

    def _attempt(self, call, placed):
        """One copy takes everything to the device and one brings it back, since each copy waits for a GPU."""
        __tracebackhide__ = True
        sizes = [len(each.memory) for each in placed.values()]
        memory = torch.cat([each.memory for each in placed.values()]).to(self._device)
        moved = {name: placed[name].within(part) for name, part in zip(placed, memory.split(sizes), strict=True)}
        arguments, outputs, written = call.arguments | moved, {}, []
        try:
            size = 0 if "workspace" in call.tensors else csakit.workspace_bytes(lambda: call.operator(**arguments))
            workspace = Workspace(size, self._device) if size else None
            call.operator(**arguments | ({"workspace": workspace.tensor} if workspace else {}))
            written = call.written
        finally:
            for (name, each), part in zip(placed.items(), memory.cpu().split(sizes), strict=True):
                if name in written:
                    outputs[name] = each.within(part)
                    each.fill(outputs[name])
                what = f"{'around ' * (name in written)}{name}, of shape, strides and offset {each.layout} [word]"
                expect_same(part.view(torch.int64), each.memory.view(torch.int64), what)
        if workspace:
            workspace.expect_clean()
        return outputs
