"""Stores of single tokens' rows into caches, and loads from them."""

import pytest
import torch

import csakit
from tests.attend.cases import random_entries
from tests.core.harness import JUNK, POISON, WILD, Guarded, filled, ints, moved, spaced
from tests.core.properties import property_of
from tests.reference import tokens
from tests.reference.cache import KINDS, Layout
from tests.reference.compare import expect_same
from tests.reference.rows import random_freqs

PAGES = 3
every_kind = pytest.mark.parametrize(("format", "width"), KINDS)


def stored(device, layout, rows, locations, pages=PAGES, **options):
    """The entries at the locations that the cache holds. No other byte may change."""
    __tracebackhide__ = True
    cache = Guarded((pages, layout.page_bytes), torch.uint8, device, gap=16)
    options = moved(options, device) | {"format": layout.format, "page_size": layout.page_size}
    csakit.store_entries(spaced(rows, device, 8, 8), cache.tensor, locations.to(device), **options)
    got = cache.read("the cache")
    places = layout.places(locations[(locations >= 0) & (locations < pages * layout.page_size)])
    entries, got[places] = got[places], JUNK
    expect_same(got, filled(got.shape, torch.uint8, JUNK), "bytes of no stored entry")
    return entries


def random_rows(count, width, dtype=torch.bfloat16):
    sizes = 10 ** (9 * torch.rand(count, width // 32, 1) - 6)
    return (torch.randn(count, width // 32, 32) * sizes).flatten(1).to(dtype)


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("steps", ["", "norm", "rope", "norm rope"])
def test_matches_the_reference(device, format, width, dtype, steps):
    layout, rows = Layout(format, width, 8), random_rows(11, width, dtype)
    rows[3] = 0
    options = {"weight": torch.randn(width).to(dtype), "eps": 1e-5} if "norm" in steps else {}
    if "rope" in steps:
        options.update(freqs=random_freqs(50), positions=torch.randint(-5, 55, (11,)))
    entries = stored(device, layout, rows, torch.randperm(PAGES * 8)[:11], **options)
    layout.expect_coded(entries, tokens.entries(rows, **options), "entries")


@every_kind
@pytest.mark.parametrize("page_size", [1, 2, 64, 256])
def test_every_place_of_any_page(device, format, width, page_size):
    layout, rows = Layout(format, width, page_size), random_rows(PAGES * page_size, width)
    entries = stored(device, layout, rows, torch.randperm(len(rows), dtype=torch.int32))
    layout.expect_coded(entries, tokens.entries(rows), "entries")


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("wide", [False, True], ids=["32", "64"])
def test_a_location_outside_the_cache_stores_nothing(device, format, width, wide):
    locations = torch.tensor([0, PAGES * 8, 2**32 + 1, 1 - 2**32]) if wide else ints([0, PAGES * 8, *WILD])
    layout, rows = Layout(format, width, 8), random_rows(len(locations), width)
    layout.expect_coded(stored(device, layout, rows, locations), tokens.entries(rows[:1]), "the entry at 0")


@every_kind
def test_padding_rows_of_any_bits_may_share_a_location(device, format, width):
    rows = torch.randint(-(2**15), 2**15, (40, width), dtype=torch.int16).view(torch.bfloat16)
    rows[7] = random_rows(1, width)
    layout, locations = Layout(format, width, 8), (torch.arange(40) == 7).int()
    layout.expect_coded(stored(device, layout, rows, locations)[7:8], tokens.entries(rows[7:8]), "the real entry")


def test_fp8_takes_float32_rows_unrounded(device):
    rows = torch.zeros(1, 512)
    rows[0, :6] = torch.tensor([3, -1, 0.1, 1.0625, 1.064, -0.0])
    rows[0, 64], rows[0, 128], rows[0, 192] = 3.5, 3.5000002, 448
    (entry,) = stored(device, Layout("fp8", 512), rows, ints([5]))
    assert bytes(entry[:6].tolist()).hex(" ") == "7c f0 55 70 71 80"
    assert entry[576:].tolist() == [0x78, 0x78, 0x79, 127, 105, 105, 105]


def test_fp8_hides_a_nan_that_the_norm_spreads(device):
    rows = torch.ones(1, 512)
    rows[0, 9] = torch.nan
    (entry,) = stored(device, Layout("fp8", 512), rows, ints([0]), weight=torch.ones(512))
    assert entry[:448].tolist() == [0x7E] * 448
    assert entry[448:576].clone().view(torch.bfloat16).isnan().all()
    assert entry[576:].tolist() == [105] * 7


def test_a_row_has_the_same_bytes_among_more_than_65535(device):
    layout, rows, source = Layout("fp4", 128), random_rows(37, 128), torch.randint(37, (70000,))
    many = stored(device, layout, rows[source], torch.arange(70000), pages=1094)
    expect_same(many, stored(device, layout, rows, torch.arange(37))[source], "entries")


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["fp8", "bf16"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["32", "64"])
def test_a_window_entry_has_the_same_bytes_in_a_decode_and_a_prefill(device, format, dtype):
    layout, rows, source = Layout(format, 512, 256), random_rows(9, 512), torch.randint(9, (301,))
    options = {"weight": torch.randn(512).bfloat16(), "freqs": random_freqs(9)}
    few = stored(device, layout, rows, torch.arange(9), positions=torch.arange(9), **options)
    many = stored(device, layout, rows[source], torch.arange(301, dtype=dtype), positions=source, **options)
    expect_same(many, few[source], "rows")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("page_size", [1, 64])
def test_loading_decodes_every_code(device, dtype, page_size):
    layout = Layout("fp8", 512, page_size)
    cache = torch.randint(256, (PAGES, layout.page_bytes), dtype=torch.uint8)
    cache[:, 576 * page_size :] = torch.randint(100, 140, (PAGES, layout.page_bytes - 576 * page_size))
    cache[0, :256] = torch.arange(256)
    held, outside = torch.randperm(PAGES * page_size), torch.tensor([-1, PAGES * page_size, 2**32, *WILD[-3:]])
    out = Guarded((len(held) + len(outside), 512), dtype, device, gap=8)
    locations = torch.cat([held, outside]).to(device)
    csakit.load_entries(spaced(cache, device, 16, 16), locations, page_size=page_size, out=out.tensor)
    wanted = torch.cat([layout.values(cache[layout.places(held)]), torch.zeros(len(outside), 512)]).to(dtype)
    torch.testing.assert_close(out.read("out"), wanted, rtol=0, atol=0, equal_nan=True)


def test_no_rows(device):
    assert stored(device, Layout("fp8", 512), torch.zeros(0, 512), ints([])).numel() == 0


@property_of("store_entries")
def test_any_store(device, draw):
    layout, count = Layout(*draw.choice(KINDS), 1 << draw.randrange(9)), draw.size(1, 700)
    pages, rows = count // layout.page_size + 1, random_rows(count, layout.width, draw.floats())
    locations = draw.indices(torch.randperm(pages * layout.page_size + 4)[:count] - 2)
    locations[0] = draw.choice(sorted(set(range(count)) - set(locations[1:].tolist())))
    held = (locations >= 0) & (locations < pages * layout.page_size)
    rows[~held] = torch.nan
    options = {"weight": torch.randn(layout.width).to(draw.floats())} if draw.flip() else {}
    if draw.flip():
        options.update(freqs=random_freqs(50), positions=draw.indices(torch.randint(-2, 52, (count,))))
    entries = stored(device, layout, rows, locations, pages, **options)
    layout.expect_coded(entries, tokens.entries(rows, **options).through(lambda end: end[held]), "entries")


@property_of("load_entries")
def test_any_load(device, draw):
    layout, pages = Layout("fp8", 512, 1 << draw.randrange(9)), draw.size(1, 9)
    locations = draw.indices([0, *torch.randint(-2, pages * layout.page_size + 2, (draw.size(0, 700),))])
    held = (locations >= 0) & (locations < pages * layout.page_size)
    cache, used = filled((pages, layout.page_bytes), torch.uint8, POISON), locations[held].unique()
    cache[layout.places(used)] = random_entries(len(used), "fp8")
    wanted = torch.zeros(len(locations), 512, dtype=draw.floats())
    wanted[held] = layout.values(cache[layout.places(locations[held])]).to(wanted.dtype)
    out = torch.full_like(wanted, torch.nan, device=device)
    csakit.load_entries(cache.to(device), locations.to(device), page_size=layout.page_size, out=out)
    expect_same(out, wanted, "rows")
