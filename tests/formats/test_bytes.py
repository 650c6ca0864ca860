"""Cache bytes for chosen values, stored through the compressor and through query preparation."""

import pytest
import torch

import csakit
from tests.core.harness import JUNK, Guarded, filled, ints, past_4_gib
from tests.reference import numbers
from tests.reference.bounds import Bounds
from tests.reference.cache import KINDS, Layout
from tests.reference.compare import expect_same, expect_within

every_kind = pytest.mark.parametrize(("format", "width"), KINDS)
NO_ROTATION = torch.tensor([1.0, 0.0]).repeat(4, 32)


def store(device, layout, values, cache, location, kv=1.0):
    """Pools a row of ones, whose norm is 1 with eps = 0, so that the norm's weight is what is stored."""
    width = layout.width
    branch = csakit.Branch(
        state=csakit.new_state(1, 4, width, device=device),
        ape=torch.zeros(8, width, device=device),
        rows=torch.tensor([kv, 0.0]).repeat_interleave(2 * width).repeat(4, 1).to(device),
        norm_weight=values.to(device),
        cache=cache,
        format=layout.format,
        page_size=layout.page_size,
        hadamard=False,
    )
    plan = csakit.plan_prefill(4, *(ints([n]).to(device) for n in (4, 4, 0)), tokens=4)
    locations = ints([-1, -1, -1, location]).to(device)
    csakit.compress(None, plan, branch, freqs=NO_ROTATION.to(device), locations=locations, eps=0)


def coded(device, format, width, values, kv=1.0):
    """The entry, data then scales, of a row that starts with `values` and is zero afterwards."""
    layout, row = Layout(format, width, 4), torch.zeros(width)
    row[: len(values)] = torch.as_tensor(values)
    cache = csakit.new_cache(1, width, format, 4, device)
    store(device, layout, row, cache, 1, kv)
    return cache.cpu()[layout.places([1])][0]


def from_hex(text):
    return ints(list(bytes.fromhex(text)), torch.uint8)


@pytest.mark.parametrize(
    ("format", "width", "values", "data", "scales"),
    [
        ("fp8", 512, [3, -1, 0.1, 1.0625, 1.064, -0.0], "7C F0 55 70 70 80", "78" + "69" * 6),
        ("fp8", 512, [3.5], "7E", "78" + "69" * 6),
        ("fp8", 512, [3.515625], "76", "79" + "69" * 6),
        ("fp8", 512, [], "", "69" * 7),
        ("fp8", 512, [448 * 2.0**-15], "7E", "70" + "69" * 6),
        ("fp8", 512, [0] * 448 + [0.1, -2.5], "00" * 448 + "CD 3D 20 C0", "69" * 7),
        ("bf16", 512, [0.1, -2.5], "CD 3D 20 C0", ""),
        ("bf16", 128, [0.1, -2.5], "CD 3D 20 C0", ""),
        ("fp8", 128, [3, -1, 0.1], "7E F1 57", "B7 6D DB 3B"),
        ("fp8", 128, [], "", "AD AC 6F 34"),
        ("fp4", 128, [10, -1.5, 0.5, -0.25, 3.5, -7, 2, 12], "96 00 D3 72", "80 70 70 70"),
        ("fp4", 128, [], "", "70" * 4),
        ("fp4", 128, [0] * 32 + [6 * 2.0**-15, 0], "00" * 16 + "07", "70" * 4),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_worked_examples(device, format, width, values, data, scales):
    wanted = bytes.fromhex(data).ljust(Layout(format, width).data_bytes, b"\0").hex() + scales
    expect_same(coded(device, format, width, values), from_hex(wanted), "the entry [byte]")


@pytest.mark.parametrize(
    ("format", "width", "page_size", "size"),
    [
        *[("fp8", 512, entries, size) for entries, size in {1: 1152, 2: 1728, 64: 37440, 256: 149760}.items()],
        ("bf16", 512, 1, 1024),
        ("fp8", 128, 64, 8448),
        ("fp4", 128, 64, 4352),
        ("bf16", 128, 64, 16384),
    ],
)
def test_page_sizes(format, width, page_size, size):
    assert csakit.new_cache(3, width, format, page_size).shape == (3, size)
    assert Layout(format, width, page_size).page_bytes == size


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize(("page_size", "gap"), [(1, 0), (2, 16), (64, 0), (256, 4096)])
def test_a_store_changes_only_its_own_bytes(device, format, width, page_size, gap):
    layout, values = Layout(format, width, page_size), torch.randn(width)
    cache = Guarded((3, layout.page_bytes), torch.uint8, device, gap)
    locations = [0, page_size + page_size // 2, 3 * page_size - 1]
    for location in locations:
        store(device, layout, values, cache.tensor, location)
    wanted = filled(cache.tensor.shape, torch.uint8, JUNK)
    wanted[layout.places(locations)] = coded(device, format, width, values)
    expect_same(cache.read("the cache"), wanted, "the cache [page, byte]")


@every_kind
def test_a_location_past_4_gib(device, format, width):
    layout, values = Layout(format, width), torch.randn(width)
    pages = (1 << 32) // layout.page_bytes + 2
    cache = past_4_gib(device)[: pages * layout.page_bytes].view(pages, -1)
    cache[-1] = JUNK
    store(device, layout, values, cache, pages * 64 - 1)
    expect_same(cache[-1:].cpu()[layout.places([63])][0], coded(device, format, width, values), "the entry [byte]")


def hard_values(format, dtype):
    """Every code, every tie between two codes, and the neighbours of the ties in `dtype`, with both signs."""
    if format == "fp8":
        sizes = numbers.from_e4m3(torch.arange(127))
    else:
        sizes = numbers.from_e2m1(torch.arange(8, dtype=torch.uint8))[::2]
    ties = ((sizes[1:] + sizes[:-1]) / 2).to(dtype)
    sizes = torch.cat([sizes.to(dtype), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]).float()
    return torch.cat([sizes, -sizes])


def with_unit_scales(values, largest, group, groups):
    """Rows of groups that each start with the format's largest value."""
    values = torch.cat([values, torch.zeros(-len(values) % ((group - 1) * groups))]).view(-1, group - 1)
    return torch.cat([torch.full((len(values), 1), largest), values], 1).view(-1, group * groups)


@pytest.mark.parametrize(
    ("format", "width", "group", "groups"), [("fp8", 512, 64, 7), ("fp8", 128, 128, 1), ("fp4", 128, 32, 4)]
)
def test_every_code_and_tie(device, format, width, group, groups):
    largest, nearest = (448.0, numbers.nearest_e4m3) if format == "fp8" else (6.0, numbers.nearest_e2m1)
    rows = with_unit_scales(
        hard_values(format, torch.bfloat16 if width == 512 else torch.float32), largest, group, groups
    )
    entries = torch.stack([coded(device, format, width, row) for row in rows])
    got = Layout(format, width).values(entries)[:, : group * groups]
    expect_within(got, Bounds.around(nearest(rows.double())), "decoded entries [row, channel]")
    if width == 128:
        raw = rows[None], torch.ones(1, len(rows)), ints([0]), NO_ROTATION
        queries = csakit.prepare_queries(*(tensor.to(device) for tensor in raw), format=format, hadamard=False)
        codes = queries.codes[0].view(torch.uint8)
        expect_same(codes, entries[:, : codes.shape[1]], "query codes against key codes [row, byte]")


@every_kind
@pytest.mark.parametrize("size", [1e-40, 1e-30, 9e-5, 1e-4, 1e30, 3e38])
def test_tiny_and_huge_values_get_a_usable_scale(device, format, width, size):
    values = (torch.rand(width) * 2 - 1) * size
    wanted = Bounds.around(values[None]).rounded(torch.bfloat16 if width == 512 else torch.float32)
    Layout(format, width).expect_coded(coded(device, format, width, values)[None], wanted, "the entry")


@pytest.mark.parametrize(
    ("format", "width", "wanted"),
    [
        ("fp8", 512, "7E" * 448 + "FF7F" * 64 + "69" * 7),
        ("bf16", 512, "FF7F" * 512),
        ("fp8", 128, "7E" * 128 + "ADAC6F34"),
        ("fp4", 128, "00" * 64 + "70" * 4),
        ("bf16", 128, "FF7F" * 128),
    ],
    ids=[f"{format}-{width}" for format, width in KINDS],
)
def test_a_row_of_nan_has_one_coding(device, format, width, wanted):
    expect_same(coded(device, format, width, torch.ones(width), kv=torch.nan), from_hex(wanted), "the entry [byte]")


@every_kind
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_one_special_value_codes_as_on_the_baseline_path(device, monkeypatch, format, width, special):
    values = torch.randn(width)
    values[5] = special
    got = coded(device, format, width, values)
    monkeypatch.setenv("CSAKIT_BACKEND", "baseline")
    expect_same(got, coded(torch.device("cpu"), format, width, values), "the entry [byte]")
