"""Indexer scores. Shapes are swept with integer inputs, whose scores are exact on every path."""

import pytest
import torch

import csakit
from tests.core.harness import JUNK, WILD, captured, filled, ints, past_4_gib, sanitized
from tests.core.properties import property_of
from tests.reference.compare import expect_same
from tests.select.cases import Scoring, every_format

EDGES = [0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 513, 1025, -3]
both_layouts = pytest.mark.parametrize("page_size", [64, None], ids=["paged", "contiguous"])


def causal(contexts, queries):
    """The lengths of each request's last `queries` tokens at ratio 4."""
    return [(context - queries + j + 1) // 4 for context in contexts for j in range(queries)]


@pytest.mark.sanitize
@every_format
@both_layouts
@pytest.mark.parametrize("heads", [8, 16, 24, 32, 64])
def test_real_values_are_within_the_error_of_summation(device, format, page_size, heads):
    Scoring(format, [300, 0, 65], heads=heads, page_size=page_size).check(device)


@every_format
@pytest.mark.parametrize("page_size", [16, 32, 64, 128, 256, None])
def test_lengths_around_every_tile_and_page(device, format, page_size):
    Scoring(format, EDGES, page_size=page_size, exact=True).check(device, width=1100, gap=48)


@every_format
@pytest.mark.parametrize("heads", [1, 7, 8, 16, 24, 32, 33, 64])
def test_one_to_eight_queries_a_request(device, format, heads):
    for queries in range(1, 9):
        Scoring(format, causal([1027, 8, 259], queries), queries, heads=heads, exact=True).check(device)


@every_format
@both_layouts
@pytest.mark.parametrize("heads", [16, sanitized(64)])
@pytest.mark.parametrize("capacity", [0, 16_000], ids=["single", "bundled"])
def test_ragged_requests_with_unordered_lengths(device, format, page_size, heads, capacity):
    """On a GPU a request's rows share their keys only if the call has room for many scores."""
    requests = [2] * 5 + [0] + [3] * 19 + [1, 1, 0, 2, 0, 2, 2] + [4] * 3
    lengths = torch.randint(330, (len(requests),)) * (torch.arange(len(requests)) % 7 != 3)
    Scoring(format, lengths, requests, heads=heads, page_size=page_size, capacity=capacity, exact=True).check(device)


@every_format
@both_layouts
def test_prefill(device, format, page_size):
    lengths = causal([1300], 150) + causal([131], 131)
    Scoring(format, lengths, [0] * 150 + [1] * 131, page_size=page_size, exact=True).check(device)


@every_format
def test_every_row_has_its_own_start(device, format):
    case = Scoring(format, [700] * 12, 12, page_size=None, exact=True)
    case.starts = ints([3, 3, 4, 5, 19, 19, 19, 67, 600, 702, 703, -1])
    case.check(device)


@every_format
def test_contiguous_keys_start_at_zero_by_default(device, format):
    case = Scoring(format, [257, 100, 300], 3, page_size=None, exact=True)
    case.keys, case.starts = case.keys[3:], None
    case.check(device)


@every_format
def test_hundreds_of_requests(device, format):
    Scoring(format, torch.randint(100, (300,)), heads=32, page_size=16, exact=True).check(device)


@pytest.mark.parametrize("rows", [32, sanitized(70)])
def test_rows_that_take_whole_blocks_and_rows_that_cannot(cuda, rows):
    """With 132 multiprocessors, 70 rows would leave some blocks twice the others' keys."""
    Scoring("fp8", 6000 - torch.arange(rows), heads=8, exact=True).check(cuda)


@every_format
def test_long_and_short_rows_in_a_wide_table(device, format):
    Scoring(format, [3, 20001, 0, 700], capacity=262144, exact=True).check(device)


def test_fp4_groups_far_apart_in_scale(device):
    Scoring("fp4", [500, 129], spread=14).check(device)


def test_more_than_65535_rows(device):
    case = Scoring("fp8", torch.randint(17, (50,)), list(range(50)), heads=8, page_size=16, exact=True)
    case.check(device)
    few = case.arguments(device)
    wanted = csakit.index_scores(**few, out=torch.zeros(50, 16, device=device)).cpu()
    source = torch.randint(50, (70000,))
    case.queries, case.weights = case.queries[source], case.weights[source]
    case.lengths, case.requests = case.lengths[source], source
    got = csakit.index_scores(**case.arguments(device), out=torch.zeros(70000, 16, device=device))
    expect_same(got, wanted[source], "scores [row, key]")


@every_format
def test_pages_past_4_gib(device, format):
    case = Scoring(format, [300, 70], exact=True)
    arguments, size = case.arguments(device), case.layout.page_bytes
    first, pages = (1 << 32) // size, arguments["keys"]
    cache = past_4_gib(device)[: (first + len(pages)) * size].view(-1, size)
    cache[first:] = pages
    arguments.update(keys=cache, page_table=(case.table + first).to(device))
    out = filled((2, 300), torch.float32, JUNK).to(device)
    case.expect_scores(csakit.index_scores(**arguments, out=out), device)


@pytest.mark.parametrize("format", ["fp8", "bf16"])
def test_a_nan_product_counts_as_zero(device, format):
    case = Scoring(format, [200, 200], 2, exact=True)
    case.keys[case.key_numbers(0, 200)[[0, 77, 199]], 10:12] = 0xFF
    case.queries[1, [0, 41], 20:22] = 0xFF
    case.check(device)


@pytest.mark.sanitize
@every_format
def test_junk_pages_score_zero(device, format):
    case = Scoring(format, [300, 300, 290, 40], 2, page_size=16, exact=True)
    case.table[0, 1 : 2 * len(WILD) : 2] = ints(WILD)
    case.table[1, 0] = len(case.keys) // 16
    case.check(device)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_a_long_chunk_takes_the_largest_bundles(device, format):
    Scoring(format, causal([2300], 2050), 2050, exact=True).check(device)


@pytest.mark.sanitize
@every_format
@pytest.mark.parametrize("junk", ["lengths", "requests", "starts"])
def test_junk_rows_stay_in_bounds(device, format, junk):
    wild = ints([*WILD, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)], torch.int64)
    page_size = None if junk == "starts" else 64
    case = Scoring(format, [128] * (len(wild) + 2), [0] * (len(wild) + 2), heads=16, page_size=page_size, exact=True)
    values = getattr(case, junk).long()
    values[1:-1] = wild
    setattr(case, junk, values)
    case.check(device, width=200)


@every_format
def test_the_output_width_clamps_lengths(device, format):
    Scoring(format, [300, 50, 101], exact=True).check(device, width=101, gap=16)


@every_format
@pytest.mark.parametrize("heads", [16, 64])
def test_a_row_has_the_same_bytes_in_any_batch(device, format, heads):
    lengths = [*causal([2100], 70), 300, 77]
    arguments = Scoring(format, lengths, [0] * 70 + [1, 2], heads=heads).arguments(device)

    def scores(rows):
        part = {name: arguments[name][rows] for name in ("lengths", "requests")}
        part["queries"] = csakit.Queries(*(None if field is None else field[rows] for field in arguments["queries"]))
        return csakit.index_scores(**arguments | part, out=torch.zeros(len(part["lengths"]), 576, device=device))

    together = scores(slice(None))
    for rows in [slice(None), slice(0, 1), slice(69, 70), slice(3, 5), slice(9, 14), slice(61, 72), slice(1, 72, 5)]:
        expect_same(scores(rows), together[rows], f"rows {rows} apart from the rest [row, key]")


@every_format
def test_graph_replays_at_other_lengths(cuda, format):
    case = Scoring(format, [3000] * 6, 2, exact=True)
    arguments = case.arguments(cuda)
    arguments["lengths"] = torch.ones(6, dtype=torch.int32, device=cuda)
    out = torch.empty(6, 3000, device=cuda)
    replay = captured(lambda: csakit.index_scores(**arguments, out=out))
    for lengths in ([3000, 2999, 0, 0, 64, 65], [0] * 6, [5, 5, 2000, 2001, 3000, 3000]):
        case.lengths = ints(lengths)
        arguments["lengths"].copy_(case.lengths)
        out.copy_(filled(out.shape, torch.float32, JUNK))
        replay()
        case.expect_scores(out, cuda)


@property_of("index_scores")
def test_any_call(device, draw):
    case = Scoring.drawn(draw, 20_000)
    case.check(device, draw.size(1, case.width + 9) if draw.flip(0.3) else None)
