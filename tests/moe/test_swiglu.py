"""The experts' activation, plain and quantised."""

import pytest
import torch

import csakit
from tests.core.harness import JUNK, WILD, Guarded, filled, ints, sanitized, spaced
from tests.core.properties import property_of
from tests.reference import experts
from tests.reference.compare import expect_same, expect_within

FP8 = torch.float8_e4m3fn
SCALE_KINDS = ["plain", "power", "packed", "plain-transposed", "packed-transposed"]


def random_rows(*shape):
    """Some rows pass any limit, and some are tiny."""
    return (torch.randn(shape) * 10 ** (5 * torch.rand(*shape[:-1], 1) - 3.5)).bfloat16()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [8, sanitized(136), 2048, 16384])
@pytest.mark.parametrize(("limit", "interleaved"), [(10.0, False), (None, True), (7.03, True), (0.0, False)])
def test_matches_the_reference(device, dtype, width, limit, interleaved):
    rows, out = (random_rows(5, 2 * width).float() * 1.003).to(dtype), Guarded((5, width), dtype, device, gap=8)
    csakit.swiglu(spaced(rows, device, 8, 8), limit=limit, interleaved=interleaved, out=out.tensor)
    expect_within(out.read("out"), experts.swiglu(rows, limit, interleaved).rounded(dtype), "out [row, column]")


def test_every_finite_gate(device):
    gates = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    rows = torch.stack([gates.nan_to_num(0, 0, 0), torch.ones_like(gates)]).view(1, -1)
    expect_within(csakit.swiglu(rows.to(device)), experts.swiglu(rows).rounded(torch.bfloat16), "out")


def test_the_limit_hides_nan_and_infinity(device):
    special = torch.tensor([torch.nan, torch.inf, 2.0, -3.0])
    rows = torch.cat([special.repeat(4), special.repeat_interleave(4)]).bfloat16()[None]
    expect_within(csakit.swiglu(rows.to(device), limit=10), experts.swiglu(rows, 10).rounded(torch.bfloat16), "out")


def check_quantized(device, rows, kind, counts=None, group_size=128, round_to_bf16=False, **activation):
    """`rows` is `[experts, rows, 2 * width]`. Those past the counts, and their scales, must be left alone."""
    __tracebackhide__ = True
    count, capacity, width = *rows.shape[:2], rows.shape[2] // 2
    groups, packed, transposed = width // group_size, "packed" in kind, "transposed" in kind
    dtype, words = (torch.int32, -(-groups // 4)) if packed else (torch.float32, groups)
    out = Guarded((count, capacity, width), FP8, device, gap=16)
    scales = Guarded((count, words, capacity) if transposed else (count, capacity, words), dtype, device, gap=3)
    options = {"group_size": group_size, "power_of_two": "plain" not in kind, "round_to_bf16": round_to_bf16}
    options.update(out=out.tensor, scales=scales.tensor.mT if transposed else scales.tensor)
    csakit.swiglu(
        spaced(rows, device, 8, 8), counts=None if counts is None else counts.to(device), **options, **activation
    )

    codes, got = out.read("out").view(torch.uint8), scales.read("scales")
    got = got.mT if transposed else got
    used = torch.arange(capacity) < (torch.full((count, 1), capacity) if counts is None else counts[:, None])
    wanted = experts.swiglu(rows[used], **activation)
    wanted = wanted.rounded(torch.bfloat16) if round_to_bf16 else wanted
    experts.expect_quantized(codes[used], got[used], wanted, group_size, options["power_of_two"])
    scale_bytes = got.flatten().clone().view(torch.uint8).view(count, capacity, 4 * words)
    spare = scale_bytes[..., groups if packed else 4 * groups :]
    for what, left in (("unused rows", codes[~used]), ("their scales", scale_bytes[~used]), ("spare bytes", spare)):
        expect_same(left, filled(left.shape, torch.uint8, JUNK), what)


@pytest.mark.parametrize("kind", SCALE_KINDS)
@pytest.mark.parametrize(("width", "group_size"), [(2048, 128), sanitized(384, 128), sanitized(96, 32), (320, 64)])
@pytest.mark.parametrize("counted", [False, True], ids=["dense", "counted"])
def test_quantises_in_every_layout(device, kind, width, group_size, counted):
    rows = random_rows(4 if counted else 1, 7, 2 * width)
    rows[0, 1] = 0
    check_quantized(device, rows, kind, ints([3, 0, 7, 1]) if counted else None, group_size, limit=10.0)


@pytest.mark.parametrize("kind", ["plain", "packed"])
@pytest.mark.parametrize("round_to_bf16", [False, True], ids=["fp32", "rounded"])
@pytest.mark.parametrize(("limit", "interleaved"), [(None, False), (10.0, True)])
def test_quantises_with_any_option(device, kind, round_to_bf16, limit, interleaved):
    options = {"limit": limit, "interleaved": interleaved, "round_to_bf16": round_to_bf16}
    check_quantized(device, random_rows(2, 9, 1024), kind, **options)


@pytest.mark.parametrize(("count", "capacity"), [(16, 4), (384, 3), (700, 20), (1, 9000)])
def test_any_number_of_experts_and_rows(device, count, capacity):
    counts = torch.randint(capacity // 2, capacity + 1, (count,)) * (torch.arange(count) % 5 != 1)
    check_quantized(device, random_rows(count, capacity, 256), "plain", counts, limit=10.0)


@pytest.mark.sanitize
def test_junk_counts_are_clamped(device):
    check_quantized(device, random_rows(len(WILD) + 1, 4, 256), "plain", ints([*WILD, 5]), limit=10.0)


@pytest.mark.sanitize
def test_counts_without_quantisation(device):
    rows, out = random_rows(3, 4, 48), torch.zeros(3, 4, 24, dtype=torch.bfloat16, device=device)
    csakit.swiglu(rows.to(device), limit=10, counts=ints([1, 0, 4]).to(device), out=out)
    used = (torch.arange(4) < ints([[1], [0], [4]])).view(-1, 1)
    wanted = experts.swiglu(rows.flatten(0, 1), 10).rounded(torch.bfloat16).through(lambda end: end * used)
    expect_within(out.flatten(0, 1), wanted, "out")


@pytest.mark.parametrize(("round_to_bf16", "code"), [(False, 0x7E), (True, 0x7F)])
def test_a_nan_has_one_code_and_no_effect_on_its_group(device, round_to_bf16, code):
    rows, scales = random_rows(1, 256).repeat(2, 1), torch.zeros(2, 1, device=device)
    rows[:, 5] = torch.tensor([0, torch.nan])
    codes = csakit.swiglu(rows.to(device), scales=scales, round_to_bf16=round_to_bf16).view(torch.uint8).cpu()
    assert codes[1].tolist() == [*codes[0, :5].tolist(), code, *codes[0, 6:].tolist()]
    assert scales[0] == scales[1]


def test_a_row_has_the_same_bytes_among_more_than_65535(device):
    rows, source = random_rows(37, 16), torch.randint(37, (70000,))
    expect_same(csakit.swiglu(rows[source].to(device)), csakit.swiglu(rows.to(device)).cpu()[source], "out")


@pytest.mark.parametrize("shape", [(0, 256), (4, 0, 256), (0, 4, 256)], ids=str)
def test_no_rows(device, shape):
    rows, scales = torch.zeros(shape, dtype=torch.bfloat16, device=device), torch.zeros(*shape[:-1], 1, device=device)
    assert csakit.swiglu(rows, scales=scales).shape == (*shape[:-1], 128)


@property_of("swiglu")
def test_any_call(device, draw):
    count, group_size = draw.choice([1, draw.size(1, 300)]), draw.choice([8, 32, 64, 128])
    capacity = draw.size(1, 600 // count)
    width = group_size * draw.size(1, 200_000 // count // capacity // group_size)
    rows = random_rows(count, capacity, 2 * width)
    activation = {"limit": draw.choice([None, 10.0, 0.3]), "interleaved": draw.flip(0.3)}
    if group_size == 8:
        wanted = experts.swiglu(rows.flatten(0, 1), **activation).rounded(torch.bfloat16)
        expect_within(csakit.swiglu(rows.to(device), **activation).flatten(0, 1), wanted, "out [row, column]")
        return
    counts = draw.indices([1, *torch.randint(-1, capacity + 2, (count - 1,))]) if draw.flip() else None
    if counts is not None:
        rows[torch.arange(capacity) >= counts[:, None]] = torch.nan
    check_quantized(device, rows, draw.choice(SCALE_KINDS), counts, group_size, draw.flip(), **activation)
