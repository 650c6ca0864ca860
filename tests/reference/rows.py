"""The norm, the rotation and the Hadamard transform of `[rows, width]` bounds."""

import torch

from tests.reference.bounds import UNIT, Bounds

_HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double() / 128**0.5


def random_freqs(positions):
    """A rotary table whose rows are unrelated, so that a position off by one changes every pair."""
    angles = torch.rand(positions, 32) * 2 * torch.pi
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(1)


def normalize(rows, weight, eps):
    size = rows.magnitude()
    squares = size.through(lambda end: end.square().mean(1, keepdim=True) + eps)
    # The root halves the error of a sum in any order. Eight more roundings cover it and the two products.
    factor = Bounds(squares.high.rsqrt(), squares.low.rsqrt()).widened(size.low.shape[1] / 2 + 8)
    radius = rows.radius * factor.high + size.high * factor.radius
    return Bounds.around(rows.middle * factor.middle * weight.double(), radius * weight.double().abs())


def rotate(rows, freqs, positions):
    """Turns the last 32 adjacent pairs. Past its end, the table's last row serves."""
    angles = freqs[positions.long().clamp(0, len(freqs) - 1)].double()
    cos, sin = angles[:, 0::2], angles[:, 1::2]
    value, radius = rows.middle, rows.radius
    first, second = (slice(None), slice(-64, None, 2)), (slice(None), slice(-63, None, 2))
    u, v = value[first], value[second]
    value[first], value[second] = u * cos - v * sin, u * sin + v * cos
    error = radius + 3 * UNIT * rows.magnitude().high
    u, v = error[first], error[second]
    radius[first], radius[second] = u * cos.abs() + v * sin.abs(), u * sin.abs() + v * cos.abs()
    return Bounds.around(value, radius)


def hadamard(rows):
    # Seven stages of sums, then a product with a rounded constant.
    error = rows.radius + 10 * UNIT * rows.magnitude().high
    return Bounds.around(rows.middle @ _HADAMARD, error.sum(1, keepdim=True) / 128**0.5)
