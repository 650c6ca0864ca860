"""The per-token and expert calls beside SGLang 1.0.1's kernels, on the same inputs."""

import pytest
import torch

from csakit.dropin import dsv4
from tests.dropin.expected import expect_right
from tests.dropin.per_token import CALLS, Call
from tests.reference.compare import expect_same
from tests.token.caches import Caches

_MODULES = {
    "dequantize_k_cache_paged_dsv4": "attention.dsv4.dequant_k_cache",
    "linear_bf16_fp32": "gemm.bf16_fp32",
    "silu_and_mul_clamp": "activation.silu_and_mul_clamp",
    "silu_and_mul_contig_post_quant": "activation.silu_and_mul_clamp",
    **dict.fromkeys(
        ("hash_topk", "mask_topk_ids", "silu_and_mul_masked_post_quant", "mega_moe_pre_dispatch"), "moe.dsv4"
    ),
}
_EXACT = {"fused_store_cache", "dequantize_k_cache_paged_dsv4", "mask_topk_ids", "mega_moe_pre_dispatch"}


@pytest.mark.parametrize("name", CALLS)
def test_same_results(cuda, sglang_kernels, name):
    """Both lie within the reference's bounds, which admit a neighbouring code only next to a tie."""
    ours = Call(name, cuda)
    theirs = Call(name, cuda, ours.given)
    original = getattr(sglang_kernels(_MODULES.get(ours.function, "attention.dsv4")), ours.function)
    got, wanted = ours.run(getattr(dsv4, ours.function)), theirs.run(original)
    expect_right(ours, got)
    expect_right(theirs, wanted)
    pairs = {argument: (memory, theirs.memory[argument]) for argument, memory in ours.memory.items()}
    pairs.update({f"result {index}": pair for index, pair in enumerate(zip(got, wanted, strict=True))})
    for what, (left, right) in pairs.items():
        assert (left.shape, left.dtype) == (right.shape, right.dtype), what
        if ours.function in _EXACT:
            expect_same(left, right, what)
        elif left.element_size() <= 2:
            differing = (left.view(torch.uint8) != right.view(torch.uint8)).float().mean().item()
            assert differing < 0.02, f"{differing:.1%} of the bytes of {what} differ"


def test_same_transfer(cuda, sglang_kernels):
    sources, here, there = Caches(3, 256, 64, cuda), torch.randperm(256)[:99], torch.randperm(256)[:99]
    for api in (dsv4, sglang_kernels("kvcache.hisparse")):
        targets = Caches(3, 256, 64, cuda, host=True)
        api.transfer_cache_dsv4_mla(sources.addresses, targets.addresses, here.to(cuda), there.to(cuda))
        targets.expect_copied(sources, here, there)
