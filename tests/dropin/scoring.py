"""A scoring case as DeepGEMM's arguments, and the check of its results."""

import torch

from tests.core.harness import JUNK, filled
from tests.reference.compare import expect_same


def paged_arguments(case, device):
    given, batch = case.arguments(device), len(case.table)
    codes, weights, _ = given["queries"]
    cache, lengths = given["keys"].view(-1, 64, 1, 132), given["lengths"].view(batch, -1)
    return codes.unflatten(0, (batch, -1)), cache, weights, lengths, given["page_table"]


def contiguous_arguments(case, device):
    given = case.arguments(device)
    codes, weights, _ = given["queries"]
    starts = given["starts"].int()
    return codes, (given["keys"], given["key_scales"]), weights, starts, starts + given["lengths"]


def expect_logits(case, logits, clean, by_key=False):
    __tracebackhide__ = True
    assert (logits.stride(0) % 256, logits.dtype) == (0, torch.float32)
    got, aligned = logits.to("cpu", copy=True), filled(logits.shape, torch.float32, JUNK)
    for row, length in enumerate(case.lengths.clamp(0, got.shape[1]).tolist()):
        first = int(case.starts[row]) if by_key else 0
        aligned[row, :length] = got[row, first : first + length]
        got[row, first : first + length] = -torch.inf
    case.expect_scores(aligned, logits.device)
    if clean:
        expect_same(got, torch.full_like(got, -torch.inf), "the other columns")
