"""The small number formats, from their definitions."""

import math

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _e4m3_value(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    size = mantissa * 2.0**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)
    return math.nan if code & 127 == 127 else (-size if code & 128 else size)


_E4M3 = torch.tensor([_e4m3_value(code) for code in range(256)], dtype=torch.float64)


def from_e4m3(codes):
    return _E4M3[codes.long()]


def from_e2m1(packed):
    """Two values from each byte, the low nibble first."""
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return torch.cat([_E2M1, -_E2M1])[codes.long()]


def from_ue8m0(codes):
    return torch.exp2(codes.double() - 127)


def nearest_e4m3(values):
    """Saturates at 448; ties go to even."""
    values = values.clamp(-448, 448)
    step = torch.exp2(torch.frexp(values).exponent.double().clamp(min=-5) - 4)
    return torch.round(values / step) * step


def nearest_e2m1(values):
    """Ties go toward zero."""
    midpoints = (_E2M1[:-1] + _E2M1[1:]) / 2
    return _E2M1[torch.bucketize(values.abs().contiguous(), midpoints)] * values.sign()


def power_of_two_above(values):
    mantissa, exponent = torch.frexp(values)
    return torch.exp2(exponent.double() - (mantissa == 0.5).double())
