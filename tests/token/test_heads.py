"""RoPE and the norm of attention heads."""

import pytest
import torch

import csakit
from tests.core.harness import WILD, Guarded, ints, past_4_gib, sanitized, spaced
from tests.core.properties import property_of
from tests.reference import numbers, tokens
from tests.reference.compare import expect_same, expect_within
from tests.reference.rows import random_freqs

every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def random_heads(count, heads, width, dtype=torch.bfloat16):
    """Their sizes range from where eps decides the norm to where it is lost."""
    return (torch.randn(count, heads, width) * 10 ** (6 * torch.rand(count, heads, 1) - 4)).to(dtype)


def guarded(values, device, gap=0):
    copy = Guarded(values.shape, values.dtype, device, gap)
    copy.tensor.copy_(values)
    return copy


@pytest.mark.sanitize
@every_dtype
@pytest.mark.parametrize(("width", "gap", "inverse"), [(64, 0, False), (512, 8, True), (67, 2, True), (64, 1, False)])
def test_rope_turns_the_last_channels_at_any_alignment(device, dtype, width, gap, inverse):
    given = {"q": random_heads(5, 7, width, dtype), "k": random_heads(5, 2, width, dtype)}
    positions, freqs = ints([0, 49, 7, 8, 7]), random_freqs(50)
    copies = {name: guarded(heads, device, gap) for name, heads in given.items()}
    csakit.rope(copies["q"].tensor, positions.to(device), freqs.to(device), k=copies["k"].tensor, inverse=inverse)
    for name, heads in given.items():
        expect_within(copies[name].read(name).flatten(0, 1), tokens.rope(heads, freqs, positions, inverse), name)


def test_rope_rounds_each_product_so_that_all_paths_agree(device):
    given, freqs = torch.randn(50, 3, 64), random_freqs(50)
    (a, b), (cos, sin) = (pairs.unflatten(-1, (32, 2)).unbind(-1) for pairs in (given, freqs[:, None]))
    heads = given.to(device, copy=True)
    csakit.rope(heads, torch.arange(50, device=device), freqs.to(device))
    expect_same(heads, torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(2), "heads")


def test_the_inverse_undoes_rope(device):
    given, positions = torch.randn(9, 3, 128), torch.randint(1000, (9,)).to(device)
    heads, freqs = given.to(device, copy=True), csakit.rotary_table(1000, device=device)
    csakit.rope(heads, positions, freqs)
    assert (heads.cpu() - given).abs().max() > 1
    csakit.rope(heads, positions, freqs, inverse=True)
    torch.testing.assert_close(heads.cpu(), given, rtol=0, atol=2e-6)


def check_norm(device, heads, positions, weight=None, eps=1e-6, in_place=False):
    __tracebackhide__ = True
    freqs = random_freqs(50)
    out = guarded(heads if in_place else torch.zeros_like(heads), device, gap=8)
    source = out.tensor if in_place else spaced(heads, device, 8, 16)
    options = {"weight": None if weight is None else weight.to(device), "eps": eps, "out": out.tensor}
    assert csakit.norm_rope(source, positions.to(device), freqs.to(device), **options) is out.tensor
    wanted = tokens.norm_rope(heads, freqs, positions, weight, eps)
    expect_within(out.read("out").flatten(0, 1), wanted, "out [head, channel]")


@every_dtype
@pytest.mark.parametrize("width", [sanitized(64), 128, 192, 320, sanitized(512), sanitized(832), 2048])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted-in-place"])
def test_norm_rope_matches_the_reference(device, dtype, width, weighted):
    heads = random_heads(5, 3, width, dtype)
    heads[1, 2] = 0
    weight = torch.randn(width).to(dtype) if weighted else None
    check_norm(device, heads, ints([0, 49, 7, 8, 7], torch.int64), weight, in_place=weighted)


@pytest.mark.parametrize("count", [3, 301])
def test_weighted_keys_with_one_head(device, count):
    weight = torch.randn(512).bfloat16()
    check_norm(device, random_heads(count, 1, 512), torch.randint(50, (count,)), weight, in_place=True)


@pytest.mark.parametrize("eps", [None, 0.0, 0.5])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_any_eps_or_no_norm(device, eps, weighted):
    check_norm(device, random_heads(3, 9, 512), ints([4, 0, 9]), torch.randn(512) if weighted else None, eps)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "positions", [ints(WILD), torch.tensor([-(2**40), 2**32 + 3, 2**63 - 1, 50])], ids=["32", "64"]
)
def test_junk_positions_take_the_nearest_row_of_the_table(device, positions):
    heads, freqs = random_heads(len(positions), 2, 512), random_freqs(50)
    check_norm(device, heads, positions)
    turned = heads.to(device, copy=True)
    csakit.rope(turned, positions.to(device), freqs.to(device))
    expect_within(turned.flatten(0, 1), tokens.rope(heads, freqs, positions), "rope")


@pytest.mark.sanitize
def test_an_e4m3_output_is_a_cast_of_the_rounded_one(device):
    heads = random_heads(4, 8, 512)
    heads[0, 0, :4] = torch.tensor([1000, -1000, torch.nan, -0.0])
    inputs = heads.to(device), torch.arange(4).to(device), random_freqs(4).to(device)
    out = Guarded(heads.shape, torch.float8_e4m3fn, device, gap=16)
    csakit.norm_rope(*inputs, eps=None, out=out.tensor)
    wanted = numbers.nearest_e4m3(csakit.norm_rope(*inputs, eps=None).cpu().double())
    got = numbers.from_e4m3(out.read("out").view(torch.uint8))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_a_token_has_the_same_bytes_among_more_than_65535(device):
    heads, freqs, source = random_heads(37, 1, 64), random_freqs(37).to(device), torch.randint(37, (70000,))
    results = []
    for picks in (torch.arange(37), source):
        results.append(csakit.norm_rope(heads[picks].to(device), picks.to(device), freqs))
        csakit.rope(results[-1], picks.to(device), freqs, inverse=True)
    expect_same(results[1], results[0].cpu()[source], "heads")


def test_heads_may_lie_4_gib_apart(device):
    heads, positions, freqs = random_heads(2, 2, 512), ints([1, 0]).to(device), random_freqs(2).to(device)
    spread = past_4_gib(device).view(torch.bfloat16).as_strided(heads.shape, (512, (1 << 31) + 8, 1))
    spread.copy_(heads)
    wanted = csakit.norm_rope(heads.to(device), positions, freqs)
    expect_same(csakit.norm_rope(spread, positions, freqs, out=spread), wanted, "heads")


@pytest.mark.parametrize("shape", [(0, 4, 512), (3, 0, 512)])
def test_no_heads_need_no_table(device, shape):
    heads, positions = torch.zeros(shape, device=device), torch.zeros(shape[0], dtype=torch.int32, device=device)
    csakit.rope(heads, positions, torch.zeros(0, 64, device=device))
    assert csakit.norm_rope(heads, positions, torch.zeros(0, 64, device=device)).shape == shape


@property_of("rope")
def test_any_rope(device, draw):
    count, width, dtype, inverse = draw.size(1, 300), 64 + draw.size(0, 500), draw.floats(), draw.flip()
    given = {name: random_heads(count, draw.size(1, 900 // count), width, dtype) for name in "qk"[: draw.randint(1, 2)]}
    positions, freqs = draw.indices(torch.randint(-2, 52, (count,))), random_freqs(50)
    copies = {name: heads.to(device, copy=True) for name, heads in given.items()}
    csakit.rope(positions=positions.to(device), freqs=freqs.to(device), inverse=inverse, **copies)
    for name, heads in given.items():
        expect_within(copies[name].flatten(0, 1), tokens.rope(heads, freqs, positions, inverse), name)


@property_of("norm_rope")
def test_any_norm(device, draw):
    count, width = draw.size(1, 300), draw.choice([512, 64 * draw.size(1, 40)])
    heads = random_heads(count, draw.size(1, max(400_000 // count // width, 1)), width, draw.floats())
    weight, eps = draw.choice([None, torch.randn(width).to(draw.floats())]), draw.choice([1e-6, 1e-6, 0.5, None])
    check_norm(device, heads, draw.indices(torch.randint(-2, 52, (count,))), weight, eps, in_place=draw.flip())
