"""Pooling, and the way from a pooled row to the values that a cache codes."""

from typing import NamedTuple

import torch

from tests.reference import rows
from tests.reference.bounds import UNIT, Bounds


class Softmax(NamedTuple):
    top: Bounds
    """The largest score."""
    log_total: Bounds
    """The logarithm of the sum of exp(score)."""
    mean: Bounds


def ape_by_window(ape, ratio):
    """From the layout of checkpoints."""
    return torch.cat(ape.chunk(2, 1)) if ratio == 4 else ape


def window_terms(window, ratio):
    """Values and scores `[..., W, D]` from a window's projected rows `[..., W, C]`."""
    if ratio != 4:
        return window.double().chunk(2, -1)
    kv_a, kv_b, score_a, score_b = window.chunk(4, -1)
    halves = (kv_a, kv_b), (score_a, score_b)
    return tuple(torch.cat([a[..., :4, :], b[..., 4:, :]], -2).double() for a, b in halves)


def pool(values, scores, counts=1.0):
    """A softmax for each channel of `[..., rows, D]`. A row stands for `counts` rows of its score."""
    top = scores.amax(-2, keepdim=True)
    weights = (scores - top).exp() * counts
    total = weights.sum(-2, keepdim=True)
    shares = weights / total
    values = torch.where(shares > 0, values, 0)
    mean = (shares * values).sum(-2, keepdim=True)
    # A weight's relative error: adding the bias; differences from maxima, which exp scales to base 2; a few roundings
    # in each exp and merge; and the sum over the rows.
    roundings = scores.abs() + 4 * (top - scores) + 32 + scores.shape[-2]
    errors = UNIT * torch.where(shares > 0, shares * roundings, 0)
    return Softmax(
        Bounds.around(top.squeeze(-2)).widened(1),
        Bounds.around((top + total.log()).squeeze(-2), errors.sum(-2)),
        Bounds.around(mean.squeeze(-2), (errors * (values.abs() + mean.abs())).sum(-2)),
    )


def entries(pooled, norm_weight, eps, freqs, positions, rounding, hadamard):
    """Bounds on `[entries, D]` just before they are coded. `positions` are those of each group's first token."""
    between = torch.bfloat16 if rounding == "reference" else torch.float32
    normed = rows.normalize(pooled.rounded(between), norm_weight, eps).rounded(between)
    rotated = rows.rotate(normed, freqs, positions)
    if len(norm_weight) == 512:
        return rotated.rounded(torch.bfloat16)
    return rows.hadamard(rotated.rounded(between)).rounded(between) if hadamard else rotated.rounded(between)
