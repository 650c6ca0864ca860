"""Attention over listed entries, in float64, with the error that bf16 weights and fp32 sums can add."""

from typing import NamedTuple

import torch

from tests.reference import rows
from tests.reference.bounds import UNIT, Bounds

BF16_UNIT = 2.0**-8


class Attended(NamedTuple):
    output: Bounds
    lse: Bounds
    max_logits: Bounds


def attend(query, entries, *, scale, sink=None, eps=None, angles=None, rotate=False, unrotate=False, roundings=1):
    """One token's `[heads, 512]` query over `[n, 512]` entries, n > 0. `angles` is its row of the rotary table.

    A term is rounded to bf16 `roundings` times on its way to the sum: in its weight, and again in a partial output.
    """
    heads = len(query)
    at = torch.zeros(heads, dtype=torch.int64)
    factor = torch.full((heads, 1), scale, dtype=torch.float64)
    if eps is not None:
        factor /= (query.double().square().mean(1, keepdim=True) + eps).sqrt()
    query = Bounds.around(query)
    if rotate:
        query = rows.rotate(query, angles[None], at).rounded(torch.bfloat16)
    logits = query.middle @ entries.T * factor
    # Tensor cores truncate, so each of the 32 steps of a product may lose two units. The rest covers the factor.
    error = (query.radius + 128 * UNIT * query.magnitude().high) @ entries.abs().T * factor.abs()
    lse = logits.logsumexp(1)
    weights = (logits - lse[:, None]).exp()
    lse_error = (weights * error.exp()).sum(1).log() + (64 + 4 * lse.abs()) * UNIT
    if sink is not None:
        weights = weights * torch.sigmoid(lse - sink.double())[:, None]
    share = (error + lse_error[:, None]).expm1() + roundings * BF16_UNIT + (64 + len(entries) / 8) * UNIT
    output = Bounds.around(weights @ entries, (weights * share + 2.0**-120) @ entries.abs())
    if unrotate:
        output = rows.rotate(output, angles[None] * torch.tensor([1.0, -1.0]).repeat(32), at)
    largest = Bounds((logits - error).amax(1), (logits + error).amax(1))
    return Attended(output.rounded(torch.bfloat16), Bounds.around(lse, lse_error), largest)
