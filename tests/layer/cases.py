"""A small model's attention layers, and how closely two runs of them must agree."""

import torch

import csakit
from tests.reference.compare import expect_none

SMALL = csakit.ModelConfig(hidden_size=64, query_rank=32, index_heads=8, k=16, heads=2, groups=2, output_rank=32)


def small_layers(device, ratios=(0, 4, 128), dtype=torch.float32):
    return [csakit.AttentionLayer.seeded(SMALL, ratio, dtype=dtype, device=device) for ratio in ratios]


def random_hidden(tokens, device):
    return torch.randn(tokens, SMALL.hidden_size).bfloat16().float().to(device)


def expect_close(actual, expected, what, share=2**-5):
    """Each channel lies within a share of its token's root mean square.

    A query, an entry, a weight and a head's output are each rounded to bf16. Together that moves a channel by about
    2^-8 of the root mean square, and the default is eight times as much.
    """
    __tracebackhide__ = True
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    errors = (actual - expected).abs() / expected.square().mean(-1, keepdim=True).sqrt()
    expect_none(~(errors <= share), what, lambda at: f"is off by {errors[at]:.2%} of the token's size")
