"""The input buffers of a fused mixture of experts."""

import pytest
import torch

import csakit
from tests.core.harness import JUNK, Guarded, filled, ints, sanitized, spaced
from tests.core.properties import property_of
from tests.reference import experts
from tests.reference.bounds import Bounds
from tests.reference.compare import expect_same


def random_hidden(tokens, width):
    sizes = 10 ** (20 * torch.rand(tokens, width // 32, 1) - 14)
    return (torch.randn(tokens, width // 32, 32) * sizes).flatten(1).bfloat16()


def dispatched(device, hidden, capacity, group_size=32, **options):
    """The tokens' codes and scales. The buffers' other rows must be left alone."""
    __tracebackhide__ = True
    codes = Guarded((capacity, hidden.shape[1]), torch.float8_e4m3fn, device, gap=16)
    scales = Guarded((capacity, -(-hidden.shape[1] // group_size // 4)), torch.int32, device, gap=1)
    csakit.prepare_dispatch(spaced(hidden, device, 8, 8), codes.tensor, scales.tensor, group_size=group_size, **options)
    buffers = codes.read("codes").view(torch.uint8), scales.read("scales")
    for buffer in buffers:
        left = buffer[len(hidden) :]
        expect_same(left, filled(left.shape, left.dtype, JUNK), "rows past the tokens")
    return [buffer[: len(hidden)] for buffer in buffers]


def check(device, width, group_size, tokens, count, capacity=9, routes=6):
    __tracebackhide__ = True
    hidden, ids = random_hidden(tokens, width), torch.randint(-1, 9, (tokens, routes), dtype=torch.int32)
    weights = torch.rand(tokens, routes)
    outputs = [Guarded((capacity, routes), t, device, gap=1) for t in (torch.float32, torch.int64)]
    options = {
        "routes": csakit.Routes(spaced(weights, device, 1, 1), spaced(ids, device, 1, 1)),
        "routes_out": csakit.Routes(*(output.tensor for output in outputs)),
        "count": None if count is None else ints(count).to(device),
    }
    real = tokens if count is None else min(max(count, 0), tokens)
    hidden[real:] = torch.nan
    got = dispatched(device, hidden, capacity, group_size, weight_scale=1.5, **options)
    hidden[real:] = 0
    experts.expect_quantized(*got, Bounds.around(hidden), group_size, power_of_two=True)
    spare = torch.ones(capacity - real, routes, dtype=torch.int64)
    expect_same(outputs[0].read("weights"), torch.cat([weights[:real] * 1.5, spare * 0.0]), "weights")
    expect_same(outputs[1].read("ids"), torch.cat([ids[:real].long(), -spare]), "ids")


@pytest.mark.parametrize(("width", "group_size"), [(4096, 32), sanitized(96, 32), (320, 64), (16384, 128)])
@pytest.mark.parametrize(("tokens", "count"), [(5, None), (0, None), (9, 4), (9, -1), (3, 2**31 - 1)])
def test_quantises_and_copies_the_routes(device, width, group_size, tokens, count):
    check(device, width, group_size, tokens, count)


def test_scales_at_the_edges_and_beside_nan_or_infinity(device):
    hidden = torch.zeros(2, 128)
    hidden[:, 0], hidden[:, 32], hidden[:, 96], hidden[1, 1], hidden[1, 64] = 448, 450, 1, torch.nan, torch.inf
    codes, scales = dispatched(device, hidden.bfloat16(), 2)
    exponents = scales.view(torch.uint8)
    assert exponents[0].tolist() == [127, 128, 85, 119]
    assert exponents[1, [0, 1, 3]].tolist() == [127, 128, 119]
    assert codes[1, [0, 1, 32, 96]].tolist() == [0x7E, 0x7E, 0x76, 0x78]


@pytest.mark.parametrize("tile_rows", [sanitized(16), 128, 192])
def test_a_tiled_copy_of_the_scales(device, tile_rows):
    places = [experts.tiled_row(token, tile_rows) for token in range(300)]
    tiled = Guarded((2, experts.tiled_row(-(-300 // tile_rows) * tile_rows, tile_rows)), torch.int32, device, gap=4)
    _, scales = dispatched(device, random_hidden(300, 256), 300, tiled_scales=tiled.tensor, tile_rows=tile_rows)
    wanted = filled(tiled.tensor.shape, torch.int32, JUNK)
    wanted[:, places] = scales.T
    expect_same(tiled.read("tiled_scales"), wanted, "tiled_scales [word, row]")


def test_a_row_has_the_same_bytes_among_more_than_65535(device):
    hidden, source = random_hidden(37, 32), torch.randint(37, (70000,))
    for many, few in zip(dispatched(device, hidden[source], 70000), dispatched(device, hidden, 37), strict=True):
        expect_same(many, few[source], "a buffer")


@property_of("prepare_dispatch")
def test_any_call(device, draw):
    tokens, group_size = draw.size(0, 600), draw.choice([32, 64, 128])
    width = group_size * draw.size(1, 200_000 // (tokens + 1) // group_size)
    count = draw.choice([None, draw.randint(-1, tokens + 1)])
    check(device, width, group_size, tokens, count, tokens + draw.size(1, 300), draw.size(1, 12))
