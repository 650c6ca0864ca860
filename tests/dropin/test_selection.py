"""SGLang's top-k calls, their plan and the scorer's schedule, under the present names and the first ones."""

import pytest
import torch

from csakit.dropin import deepseek_v4, dsv4, kpool
from csakit.ops.library import native
from tests.core.harness import Guarded, captured, compiled, ints, moved, on_best_paths, sanitized, spaced
from tests.reference import hints, indexer
from tests.reference.compare import expect_same

CPU = torch.device("cpu")


def with_plan(plan, select):
    """The plan is that of other lengths, and must not matter."""
    return lambda scores, lengths, *rest: select(scores, lengths, *rest[:3], plan(lengths // 2), *rest[3:])


PAGED = {
    "paged": dsv4.topk_transform_paged,
    "paged_v2": with_plan(dsv4.plan_topk_v2, dsv4.topk_transform_paged_v2),
    "512": deepseek_v4.topk_transform_512,
    "512_v2": with_plan(deepseek_v4.plan_topk_v2, deepseek_v4.topk_transform_512_v2),
}
every_paged_call = pytest.mark.parametrize("name", PAGED)


def check_paged(select, device, scores, lengths, k=512, page_size=64):
    __tracebackhide__ = True
    rows, width = scores.shape
    table = torch.randint(1 << 20, (rows, -(-width // page_size)), dtype=torch.int32)
    slots, positions = (Guarded((rows, k), torch.int32, device) for _ in range(2))
    given = spaced(scores, device, before=1)
    select(given, ints(lengths).to(device), table.to(device), slots.tensor, page_size, positions.tensor)
    wanted = indexer.topk(scores, k, lengths)
    expect_same(positions.read("positions"), wanted, "positions")
    expect_same(slots.read("slots"), indexer.locations(wanted, table, page_size), "slots")
    expect_same(given, scores, "scores")


@on_best_paths
@every_paged_call
@pytest.mark.parametrize(("k", "page_size"), [(1, 64), (512, 64), (777, 1), (2048, 256)])
def test_any_length_in_unaligned_rows(device, name, k, page_size):
    check_paged(PAGED[name], device, torch.randn(7, 3001), [0, -4, 1, k, k + 1, 3001, 2**30], k, page_size)


@on_best_paths
@every_paged_call
def test_scores_that_defeat_buckets(device, name):
    scores = torch.stack(
        [
            1 + torch.arange(16384) * 2.0**-20,
            torch.ones(16384),
            torch.full((16384,), torch.nan),
            torch.randn(16384).index_fill(0, torch.randperm(540)[:40], -torch.inf),
            torch.rand(16384) * 1e-9,
            7e4 + torch.rand(16384),
        ]
    )
    check_paged(PAGED[name], device, scores, [16384, 16384, 4096, 540, 16384, 16384])


@on_best_paths
def test_rows_have_no_length_limit(device):
    check_paged(PAGED["paged_v2"], device, torch.rand(1, 300000).index_fill(1, torch.tensor(35000), 2), [300000])


@on_best_paths
def test_a_slot_outside_31_bits_is_no_slot(device):
    out = torch.zeros(1, 3, dtype=torch.int32, device=device)
    table = ints([[2**25, -1, 2**25 - 1]]).to(device)
    scores = torch.zeros(1, 192).index_fill(1, torch.tensor([0, 64, 191]), 1).to(device)
    dsv4.topk_transform_paged(scores, ints([192]).to(device), table, out, 64)
    assert out.tolist() == [[-1, -1, 2**31 - 1]]


@on_best_paths
def test_an_empty_batch_does_nothing(device):
    scores, lengths = torch.zeros(0, 64, device=device), ints([]).to(device)
    for select in PAGED.values():
        select(scores, lengths, lengths.view(0, 1), lengths.view(0, 512), 64)
    assert kpool.fast_kpool_topk_transform_fused(scores, lengths, 4, 2048).shape == (0, 2048)
    assert dsv4.get_paged_mqa_logits_metadata(lengths, 64, 2).tolist() == [[0, 0]] * 3


@on_best_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_positions_without_a_table_and_with_offsets(device, dtype):
    scores, lengths, starts = torch.randn(3, 900).to(dtype), ints([700, 30, 900]), ints([3, 41, 200])
    given, out = (scores.to(device), lengths.to(device)), torch.zeros(3, 64, dtype=torch.int32, device=device)
    dsv4.topk_transform_paged_v2(*given, None, out, 64, None, deterministic=True, trigger_at_entry=True)
    expect_same(out, indexer.topk(scores, 64, lengths), "positions")
    dsv4.topk_transform_ragged_v2(*given, out_offsets=starts.to(device), out_indices=out, row_starts=starts.to(device))
    wanted = indexer.topk(scores, 64, lengths, starts)
    expect_same(out, torch.where(wanted < 0, -1, wanted + starts[:, None]), "columns")


@on_best_paths
@pytest.mark.parametrize("mapping", ["none", "offset", "table", "shared table"])
@pytest.mark.parametrize(("pool", "groups", "tail"), [(16, 160, True), (4, 512, False)])
def test_pooled_picks(device, mapping, pool, groups, tail):
    scores, lengths, starts = torch.randn(5, 8200), ints([8192, 2, -4, groups + 1, 8192]), ints([3, 0, 1, 7, 99])
    scores[0] = 1 + torch.arange(8200) * 2.0**-20
    options = {"row_starts": starts, "seq_lens": ints([pool - 1, 11, 0, 1, 2]) if tail else None}
    wanted = indexer.topk(scores, groups, lengths, starts, pool, options["seq_lens"])
    if mapping == "offset":
        options["topk_indices_offset"] = offsets = ints([100, 0, 5, 7, 1 << 20])
        wanted = torch.where(wanted < 0, -1, wanted + offsets[:, None])
    elif mapping != "none":
        rows = options["page_table_row_index"] = ints([1, 1, 0, 1, 0]) if mapping == "shared table" else None
        options["page_table"] = torch.randint(1 << 30, (5 if rows is None else 2, 8193 * pool), dtype=torch.int32)
        wanted = indexer.locations(wanted, options["page_table"], 1, rows)
    given, options = (scores.to(device), lengths.to(device)), moved(options, device) | {"topk": pool * groups}
    expect_same(kpool.fast_kpool_topk_transform_fused(*given, pool_size=pool, **options), wanted, "by the first name")
    expect_same(dsv4.fast_kpool_topk_transform_fused(*given, kpool=pool, **options), wanted, "by the present name")


def test_the_open_pool_follows_the_others():
    options = {"topk_indices_offset": ints([100]), "seq_lens": ints([11])}
    picks = kpool.fast_kpool_topk_transform_fused(torch.zeros(1, 8), ints([2]), 4, 512, **options)
    assert picks[0].tolist() == [*range(100, 111)] + [-1] * 504


@pytest.mark.parametrize(
    ("pool", "topk", "options", "message"),
    [
        (1, 512, {}, "pool size above 1"),
        (3, 512, {}, "topk must be one of"),
        (4, 400, {}, "topk must be one of"),
        (4, 512, {"page_table": ints([[0]]), "topk_indices_offset": ints([0])}, "topk_indices_offset, not both"),
        (4, 512, {"page_table_row_index": ints([0])}, "page_table_row_index"),
    ],
)
def test_wrong_pooling_is_refused(pool, topk, options, message):
    with pytest.raises(ValueError, match=message):
        kpool.fast_kpool_topk_transform_fused(torch.zeros(1, 8), ints([2]), pool, topk, **options)


def random_lengths(rows, longest):
    """A quarter are empty or negative."""
    return torch.randint(-longest // 3, longest, (rows,), dtype=torch.int32)


@pytest.mark.parametrize(
    ("rows", "longest", "parts"),
    [
        (1, 2, 132),
        (2, 900, 132),
        sanitized(64, 9000, 132),
        (256, 9000, 1500),
        (257, 600, 1),
        sanitized(5000, 2000, 132),
    ],
)
def test_schedule(device, rows, longest, parts):
    lengths = random_lengths(rows, longest)
    wanted = hints.schedule(lengths.tolist(), parts, remainder_last=True)
    for given, page_size in ((lengths[:, None], 64), (lengths.long(), 128)):
        assert dsv4.get_paged_mqa_logits_metadata(given.to(device), page_size, parts).tolist() == wanted
    wanted = hints.schedule(lengths.tolist(), parts, remainder_last=False)
    assert deepseek_v4.get_paged_mqa_logits_metadata(lengths.to(device), 64, parts).tolist() == wanted


def test_the_first_interface_in_worked_examples():
    for lengths, entries in [
        ([600, 0, 256, 257], [[0, 0], [0, 2], [3, 0], [3, 1], [4, 0]]),
        ([300], [[0, 0], [0, 1], [1, 0], [1, 0], [1, 0]]),
    ]:
        assert deepseek_v4.get_paged_mqa_logits_metadata(ints(lengths), 64, 4).tolist() == entries
    expect_same(deepseek_v4.plan_topk_v2(ints([9, 70000]), 40000), torch.zeros(3, 4, dtype=torch.int32), "the plan")


@pytest.mark.parametrize(
    ("shape", "page_size", "parts", "message"),
    [((3, 2), 64, 4, "one length a row"), ((3,), 32, 4, "page size"), ((3,), 64, 0, "multiprocessors")],
)
def test_a_schedule_that_would_be_misread_is_refused(shape, page_size, parts, message):
    with pytest.raises(ValueError, match=message):
        dsv4.get_paged_mqa_logits_metadata(torch.ones(shape, dtype=torch.int32), page_size, parts)


@pytest.mark.parametrize(
    ("rows", "longest", "threshold"),
    [
        (0, 9, -1),
        (31, 70000, -1),
        sanitized(200, 160000, -1),
        (256, 400000, -1),
        sanitized(3300, 900000, -1),
        (64, 70000, 0),
        (300, 70000, 50000),
    ],
)
def test_topk_plan(device, rows, longest, threshold):
    lengths, out = random_lengths(rows, longest), Guarded((rows + 1, 2), torch.int32, device)
    native.plan_topk(lengths.to(device), out.tensor, threshold)
    assert out.read("the plan").tolist() == hints.topk_plan(lengths.tolist(), threshold)


@pytest.mark.parametrize(("rows", "written"), [(1, False), (2, True), (512, True), (513, False)])
def test_a_topk_plan_is_written_only_where_sglang_may_read_it(device, rows, written):
    lengths, out = random_lengths(rows, 160000), torch.full((rows + 1, 2), -1, dtype=torch.int32, device=device)
    assert dsv4.plan_topk_v2(lengths.to(device), out=out) is out
    assert out.tolist() == (hints.topk_plan(lengths.tolist(), -1) if written else [[-1, -1]] * (rows + 1))


def check_at_other_lengths(device, prepared):
    scores, table = torch.randn(2, 40000), torch.randperm(1250).int().view(2, -1)
    lengths, out = ints([0, 0]).to(device), torch.zeros(len(PAGED) + 1, 2, 128, dtype=torch.int32, device=device)
    given, zeros, results = (scores.to(device), lengths, table.to(device)), torch.zeros_like(lengths), []

    def call():
        for number, select in enumerate(PAGED.values()):
            select(*given, out[number], 64)
        dsv4.topk_transform_ragged_v2(*given[:2], out_offsets=zeros, out_indices=out[-1])
        pooled = kpool.fast_kpool_topk_transform_fused(*given[:2], 2, 256)
        results[:] = pooled, dsv4.plan_topk_v2(lengths, 0), dsv4.get_paged_mqa_logits_metadata(lengths, 64, 5)

    run = prepared(call)
    for values in ([40000, 100], [0, 33000]):
        lengths.copy_(ints(values))
        run()
        wanted = indexer.topk(scores, 128, values)
        expect_same(out, torch.stack([indexer.locations(wanted, table, 64)] * len(PAGED) + [wanted]), "picks")
        expect_same(results[0], indexer.topk(scores, 128, values, pool=2), "pooled picks")
        assert results[1].tolist() == hints.topk_plan(values, 0)
        assert results[2].tolist() == hints.schedule(values, 5, remainder_last=True)


def test_the_calls_compile():
    check_at_other_lengths(CPU, compiled)


def test_the_calls_replay_at_other_lengths(cuda):
    check_at_other_lengths(cuda, captured)
