"""Attention beside the released FlashMLA, on the same inputs."""

import pytest
import torch

from csakit.dropin import flash_mla as ours
from tests.dropin.test_flash_mla import decode_arguments, decode_case, prefill_arguments, prefill_case
from tests.reference.compare import expect_within

theirs = pytest.importorskip("flash_mla")


def expect_both_right(case, results):
    """Each lies within the reference's bounds, and so within their width of the other."""
    for result in results:
        case.expect(result, empty_lse=torch.inf)
    for token in range(case.tokens):
        width = 2 * case.wanted(token)[0].radius
        expect_within(results[0][0][token] - results[1][0][token].double(), (-width, width), f"token {token}")


@pytest.mark.parametrize(("heads", "batch", "k"), [(64, 3, 512), (128, 36, 1024)])
def test_decode(cuda, heads, batch, k):
    case, results = decode_case(heads, batch, k=k), []
    for package in (ours, theirs):
        metadata = package.get_mla_metadata()[0]
        out, lse = package.flash_mla_with_kvcache(
            **decode_arguments(case, cuda), tile_scheduler_metadata=metadata, use_legacy=True
        )
        results.append([out[:, 0], lse[..., 0]])
    expect_both_right(case, results)


@pytest.mark.parametrize("heads", [64, 128])
def test_prefill(cuda, heads):
    case = prefill_case(heads, 36)
    arguments = prefill_arguments(case, cuda)
    # FlashMLA multiplies the rows that are listed past a token's length by zero, so those must be finite.
    arguments["kv"] = arguments["kv"].nan_to_num(0)
    outputs = [package.flash_mla_sparse_fwd(**arguments, use_legacy=True) for package in (ours, theirs)]
    expect_both_right(case, [[out, lse, top] for out, top, lse in outputs])
