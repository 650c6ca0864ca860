"""Intervals that hold every result of a correct fp32 computation.

Rounding never reorders values, so the ends of an interval can be rounded like the value itself. A coded result may then
differ from the reference only where the interval straddles two codes.
"""

from typing import NamedTuple

import torch

UNIT = 2.0**-24
"""The relative error of one fp32 operation."""


class Bounds(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor

    @classmethod
    def around(cls, value, radius=0.0):
        value = value.double()
        return cls(value - radius, value + radius)

    @property
    def middle(self):
        return (self.low + self.high) / 2

    @property
    def radius(self):
        return (self.high - self.low) / 2

    def magnitude(self):
        return Bounds(torch.maximum(self.low, -self.high).clamp(min=0), torch.maximum(-self.low, self.high))

    def through(self, function):
        """The image under a function that never decreases, or a selection of elements."""
        return Bounds(function(self.low), function(self.high))

    def rounded(self, dtype):
        return self.through(lambda end: end.float().to(dtype).double())

    def widened(self, operations):
        """After that many more fp32 roundings."""
        slack = operations * UNIT
        return Bounds(self.low - slack * self.low.abs(), self.high + slack * self.high.abs())
