"""Fused selection picks exactly what the reference top-k picks from the same path's scores."""

import pytest
import torch

import csakit
from tests.core.harness import COUNTER_BYTES, WILD, Guarded, Workspace, captured, ints, sanitized
from tests.core.properties import property_of
from tests.reference import indexer
from tests.reference.compare import expect_same
from tests.select.cases import Scoring, every_format


def room_for(rows, keys, device):
    """A workspace for that many rows at the documented 4.25 bytes a key, with little more than alignment to spare."""
    return Workspace(COUNTER_BYTES + rows * (keys + 256) * 17 // 4, device)


def wanted_picks(case, arguments, k, max_length=1 << 30):
    """Indices and positions."""
    width = min(case.width, max_length, max(int(case.lengths.max()), 1))
    scores = csakit.index_scores(**arguments, max_length=width).cpu()
    lengths = case.lengths if case.starts is None else [len(case.key_numbers(i, width)) for i in range(len(scores))]
    positions = indexer.topk(scores, k, lengths)
    if case.table is None:
        return positions, positions
    return indexer.locations(positions, case.table, case.page_size, case.requests), positions


def check(device, case, k, workspace_rows=(None, 1), **options):
    """Once for each size of workspace, in rows. None leaves it to the library."""
    __tracebackhide__ = True
    arguments = case.arguments(device)
    indices, positions = wanted_picks(case, arguments, k, **options)
    for rows in workspace_rows:
        workspace = rows and room_for(rows, min(case.width, options.get("max_length", case.width)), device)
        out, positions_out = (Guarded(indices.shape, torch.int32, device, gap) for gap in (0, 3))
        outputs = {"out": out.tensor, "positions_out": positions_out.tensor}
        csakit.index_topk(**arguments, k=k, **outputs, workspace=workspace and workspace.tensor, **options)
        what = f"lengths {case.lengths[:24].tolist()}, k = {k}, room for {rows} rows [row, column]"
        expect_same(positions_out.read("positions"), positions, f"positions of {what}")
        expect_same(out.read("indices"), indices, f"indices of {what}")
        if workspace:
            workspace.expect_clean()


@every_format
@pytest.mark.parametrize("page_size", [64, None], ids=["paged", "contiguous"])
@pytest.mark.parametrize("longest", [sanitized(1500), sanitized(8300)])
def test_equals_scores_then_topk(device, format, page_size, longest):
    case = Scoring(format, [longest, 0, 512, 513, 100], page_size=page_size)
    check(device, case, 512, workspace_rows=(None, 1, 2))


@pytest.mark.parametrize("k", [1, 100, 512, 1024, 4096])
@pytest.mark.parametrize("exact", [False, True], ids=["distinct", "ties"])
def test_rows_on_both_sides_of_8192_keys(device, k, exact):
    lengths = [k, k + 1, 4097, 8191, 8192, 8193, 8207, 16385, 16 * k - 1, 16 * k + 17, 40000]
    check(device, Scoring("fp8", lengths, len(lengths), heads=8, exact=exact), k, workspace_rows=(None, 3))


@pytest.mark.parametrize(("format", "k"), [("fp8", 512), ("fp4", 1024)])
def test_a_million_tokens(device, format, k):
    check(device, Scoring(format, [262144, 9000], heads=16), k)


@pytest.mark.parametrize("k", [7, sanitized(512)])
def test_long_rows_ignore_what_earlier_calls_left(cuda, k):
    """Hopper's top-k looks at such rows before they are scored, when the scratch may hold any other call's."""
    case = Scoring("fp8", [262200, 262200], heads=8)
    arguments = case.arguments(cuda)
    out, workspace = torch.empty(2, k, dtype=torch.int32, device=cuda), room_for(2, case.width, cuda)
    replay = captured(lambda: csakit.index_topk(**arguments, k=k, out=out, workspace=workspace.tensor))
    steps = [
        ([262144, 0], 1),
        ([131073, 600], 100),
        ([200001, 262143], 0.001),
        ([262145, 131072], -1),
        ([150000, 9], 0),
    ]
    for lengths, factor in steps:
        case.lengths = ints(lengths)
        arguments["lengths"].copy_(case.lengths)
        arguments["queries"].weights.mul_(factor)
        replay()
        expect_same(out, wanted_picks(case, arguments, k)[0], f"indices of lengths {lengths} [row, column]")
    workspace.expect_clean()


@every_format
@pytest.mark.parametrize(("queries", "heads"), [(2, 64), (3, 24), (5, 32), (8, 16)])
def test_drafts(device, format, queries, heads):
    lengths = [(context + j) // 4 for context in (4 * 8200 + 1, 2047, 9) for j in range(queries)]
    check(device, Scoring(format, lengths, queries, heads=heads, page_size=256), 512, workspace_rows=(None, 4))


@pytest.mark.parametrize(("format", "context", "heads"), [("fp8", 4 * 8170, 16), ("fp4", 1900, 64), ("bf16", 1900, 32)])
def test_ragged_prefill(device, format, context, heads):
    lengths = [(context + j) // 4 for j in range(300)] + [j // 4 for j in range(1, 38)] + [700]
    case = Scoring(format, lengths, [1] * 300 + [0] * 37 + [2], heads=heads, page_size=16)
    check(device, case, 512, workspace_rows=(None, 37))


@pytest.mark.parametrize("length", [3000, sanitized(9000), 40000, 140_000])
@pytest.mark.parametrize("shape", ["zeros", "few above zeros", "negative", "rising", "one run", "narrow", "NaN"])
@pytest.mark.parametrize("queries", [1, 2])
def test_clustered_scores(device, shape, length, queries):
    """One key, repeated, leaves its scale to shape the scores."""
    case = Scoring("fp8", [length, length - 13][:queries], queries, heads=8)
    numbers, position = case.key_numbers(0, length), torch.arange(length)
    case.keys[numbers] = case.keys[numbers[0]].clone()
    case.queries[:, 0, :128] = case.keys[numbers[0], :128]
    case.weights = case.weights.abs() * (-1 if shape == "negative" else 1)
    scales = {
        "zeros": torch.zeros(length),
        "few above zeros": torch.rand(length) * (torch.rand(length) < 100 / length),
        "negative": torch.rand(length),
        "rising": 1.0 + position,
        "one run": torch.rand(length) + ((position - length // 2).abs() < 400),
        "narrow": 1 + torch.randperm(length) * 2.0**-23,
        "NaN": torch.where(position % 97 == 5, torch.nan, torch.rand(length)),
    }[shape]
    case.keys[numbers, 128:] = scales[:, None].view(torch.uint8)
    check(device, case, 512, workspace_rows=[2])


@pytest.mark.parametrize("max_length", [0, 100, 512, 1001, 9001])
def test_max_length_clamps_rows_and_shrinks_the_scratch(device, max_length):
    check(device, Scoring("fp8", [10000, 700, 3], heads=8, capacity=262144), 512, max_length=max_length)


@pytest.mark.sanitize
@pytest.mark.parametrize("keys", [1024, 8448])
def test_junk_lengths_requests_and_pages(device, keys):
    case = Scoring("fp8", [keys] * 10, [0] * 10, heads=8)
    case.table[0, 1 : 2 * len(WILD) : 2] = ints(WILD)
    case.lengths[: len(WILD)] = ints(WILD)
    case.requests[-3:-1] = ints([-1, 2**31 - 1])
    check(device, case, 512, workspace_rows=[4])


def test_more_than_65535_rows(device):
    case = Scoring("fp4", torch.randint(17, (50,)), list(range(50)), heads=8, page_size=16)
    wanted, _ = wanted_picks(case, case.arguments(device), 3)
    source = torch.randint(50, (70000,))
    case.queries, case.weights = case.queries[source], case.weights[source]
    case.lengths, case.requests = case.lengths[source], source
    expect_same(csakit.index_topk(**case.arguments(device), k=3), wanted[source], "indices [row, column]")


def test_8192_queries_of_a_table_for_a_million_tokens_fit_a_bounded_workspace(device):
    case = Scoring("fp8", torch.arange(8192) // 64, 8192, heads=8, capacity=262144)
    check(device, case, 16, workspace_rows=[50])


def test_a_workspace_below_one_row_is_refused(device):
    arguments = Scoring("fp8", [3000]).arguments(device)
    with pytest.raises(ValueError, match="workspace needs at least"):
        csakit.index_topk(**arguments, k=512, workspace=Workspace(COUNTER_BYTES + 3000, device).tensor)


@pytest.mark.parametrize("rows", [1, 4])
def test_graph_replays_at_other_lengths(cuda, rows):
    case = Scoring("fp8", [20000] * 4, 2)
    arguments = case.arguments(cuda)
    arguments["lengths"] = torch.ones(4, dtype=torch.int32, device=cuda)
    out, workspace = torch.empty(4, 512, dtype=torch.int32, device=cuda), room_for(rows, case.width, cuda)
    replay = captured(lambda: csakit.index_topk(**arguments, k=512, out=out, workspace=workspace.tensor))
    for lengths in ([20000, 19999, 0, 513], [3, 0, 512, 100], [8193, 600, 20000, 20000], [9000] * 4):
        case.lengths = ints(lengths)
        arguments["lengths"].copy_(case.lengths)
        replay()
        expect_same(out, wanted_picks(case, arguments, 512)[0], f"indices of lengths {lengths} [row, column]")
    workspace.expect_clean()


def test_lengths_that_the_call_before_is_still_writing(cuda):
    """A kernel may start before the one ahead of it ends. Here that one's picks are the lengths."""
    case = Scoring("fp8", [20000] * 4)
    marks, picks = torch.zeros(4, 20000, device=cuda), torch.zeros(4, 1, dtype=torch.int32, device=cuda)
    arguments = case.arguments(cuda) | {"lengths": picks[:, 0]}
    out, workspace = torch.empty(4, 512, dtype=torch.int32, device=cuda), room_for(4, case.width, cuda)

    def both():
        csakit.topk(marks, 1, out=picks)
        csakit.index_topk(**arguments, k=512, out=out, workspace=workspace.tensor)

    replay = captured(both)
    for lengths in torch.randint(20000, (5, 4), dtype=torch.int32):
        case.lengths = lengths
        marks.zero_().scatter_(1, case.lengths[:, None].long().to(cuda), 1)
        replay()
        expect_same(out, wanted_picks(case, arguments, 512)[0], f"indices of lengths {case.lengths} [row, column]")


@property_of("index_topk")
def test_any_call(device, draw):
    case = Scoring.drawn(draw, 60_000)
    options = {"max_length": draw.size(1, case.width)} if draw.flip(0.3) else {}
    k = draw.size(1, draw.choice([4096, min(int(case.lengths.max()) + 1, 4096)]))
    check(device, case, k, [draw.choice([None, draw.size(1, len(case.lengths))])], **options)
