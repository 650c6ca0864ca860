"""The preparation of indexer queries."""

import pytest
import torch

import csakit
from tests.core.harness import WILD, ints, sanitized, spaced
from tests.core.properties import property_of
from tests.reference import indexer
from tests.reference.bounds import Bounds
from tests.reference.cache import Layout
from tests.reference.compare import expect_same, expect_within
from tests.reference.rows import random_freqs
from tests.select.cases import every_format


def check(device, raw, positions, format, *, weight_scale=None, hadamard=True):
    __tracebackhide__ = True
    weights, freqs = (torch.rand(raw.shape[:2]) + 0.5) * torch.randn(raw.shape[:2]).sign(), random_freqs(50)
    weights = weights.to(raw.dtype)
    inputs = spaced(raw, device, after=8), spaced(weights, device, 1, 2), positions.to(device), freqs.to(device)
    got = csakit.prepare_queries(*inputs, weight_scale=weight_scale, format=format, hadamard=hadamard)
    weights = weights.double() * (weight_scale or (128 * raw.shape[1]) ** -0.5)
    fields = [got.codes.cpu().view(torch.uint8)]
    if format == "fp8":
        fields.append((got.weights.cpu() / weights).float()[..., None].view(torch.uint8))
    else:
        expect_within(got.weights, Bounds.around(weights).widened(2), "weights [token, head]")
    if format == "fp4":
        fields.append(got.scales.cpu()[..., None].view(torch.uint8))
    wanted = indexer.queries(raw, positions, freqs, format, hadamard)
    Layout(format, 128).expect_coded(torch.cat(fields, 2).flatten(0, 1), wanted, f"{raw.shape[1]} heads a token")


@pytest.mark.sanitize
@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_matches_the_reference(device, format, dtype):
    raw = torch.randn(5, 64, 128) * torch.logspace(-7, 3, 64)[:, None]
    raw[1, 3] = 0
    check(device, raw.to(dtype), ints([0, 49, 7, 8, 7]), format)


@every_format
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (3, 7), (17, 8), (2, 24), (33, 32), (2, 300)])
def test_any_number_of_heads_without_the_transform(device, format, tokens, heads):
    raw, positions = torch.randn(tokens, heads, 128).bfloat16(), torch.randint(50, (tokens,))
    check(device, raw, positions, format, weight_scale=0.25, hadamard=False)


@pytest.mark.sanitize
def test_junk_positions_take_the_nearest_row_of_the_table(device):
    check(device, torch.randn(len(WILD), 8, 128), ints(WILD), "fp8")


def test_complex_angles_are_the_same_table(device):
    inputs = [tensor.to(device) for tensor in (torch.randn(4, 8, 128), torch.randn(4, 8), torch.arange(4))]
    freqs = random_freqs(4).to(device)
    got = csakit.prepare_queries(*inputs, torch.view_as_complex(freqs.view(4, 32, 2)))
    expect_same(got.codes, csakit.prepare_queries(*inputs, freqs).codes, "codes")


@every_format
@pytest.mark.parametrize("tokens", [sanitized(41), sanitized(67), sanitized(257), 2049])
def test_a_token_has_the_same_bytes_in_a_small_and_a_large_batch(device, format, tokens):
    inputs = torch.randn(3, 64, 128).bfloat16(), torch.randn(3, 64).bfloat16(), torch.arange(3)
    freqs, source = random_freqs(3).to(device), torch.randint(3, (tokens,))
    few = csakit.prepare_queries(*(tensor.to(device) for tensor in inputs), freqs, format=format)
    many = csakit.prepare_queries(*(tensor[source].to(device) for tensor in inputs), freqs, format=format)
    for name, got, wanted in zip(few._fields, many, few, strict=True):
        if wanted is not None:
            expect_same(got.view(torch.uint8), wanted.view(torch.uint8).cpu()[source], name)


def test_a_token_has_the_same_bytes_among_more_than_65535(device):
    inputs = torch.randn(37, 1, 128).bfloat16(), torch.randn(37, 1), torch.arange(37)
    freqs, source = random_freqs(37).to(device), torch.randint(37, (70000,))
    few = csakit.prepare_queries(*(tensor.to(device) for tensor in inputs), freqs, format="fp4")
    many = csakit.prepare_queries(*(tensor[source].to(device) for tensor in inputs), freqs, format="fp4")
    for name, got, wanted in zip(few._fields, many, few, strict=True):
        expect_same(got, wanted.cpu()[source], name)


@property_of("prepare_queries")
def test_any_call(device, draw):
    heads = draw.choice([64, draw.size(1, 130)])
    tokens = draw.size(1, 3000 // heads)
    raw = (torch.randn(tokens, heads, 128) * 10 ** (5 * torch.rand(tokens, heads, 1) - 3)).to(draw.floats())
    positions, format = draw.indices(torch.randint(-2, 52, (tokens,))), draw.choice(["fp8", "fp4", "bf16"])
    check(device, raw, positions, format, weight_scale=draw.choice([None, 0.25]), hadamard=draw.flip(0.7))
