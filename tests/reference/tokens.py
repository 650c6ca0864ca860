"""What is done to single tokens' heads and rows, as bounds."""

import torch

from tests.reference import rows
from tests.reference.bounds import Bounds


def rope(heads, freqs, positions, inverse=False):
    """Of `[tokens, heads, width]`, as `[tokens * heads, width]`."""
    if inverse:
        freqs = freqs * torch.tensor([1, -1]).repeat(32)
    turned = rows.rotate(Bounds.around(heads.flatten(0, 1)), freqs, positions.repeat_interleave(heads.shape[1]))
    return turned.rounded(heads.dtype)


def norm_rope(heads, freqs, positions, weight=None, eps=1e-6):
    """Likewise. Both steps round to the heads' dtype."""
    values = Bounds.around(heads.flatten(0, 1))
    weight = torch.ones(heads.shape[2]) if weight is None else weight
    if eps is None:
        values = Bounds.around(values.middle * weight.double()).widened(1)
    else:
        values = rows.normalize(values, weight, eps)
    values = rows.rotate(values.rounded(heads.dtype), freqs, positions.repeat_interleave(heads.shape[1]))
    return values.rounded(heads.dtype)


def entries(given, weight=None, eps=1e-6, freqs=None, positions=None):
    """`[tokens, width]` rows just before a cache codes them."""
    values = Bounds.around(given)
    if weight is not None:
        values = rows.normalize(values, weight, eps)
    return values if freqs is None else rows.rotate(values, freqs, positions)
