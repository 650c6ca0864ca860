"""The compressor beside SGLang 1.0.1's kernels, and each with the other's plans, state and caches."""

import pytest
import torch
from torch.testing import assert_close

from csakit.dropin import deep_gemm, dsv4
from tests.core.harness import ints
from tests.dropin.sequences import Sequences, Store, longs, records
from tests.reference import indexer
from tests.reference.compare import expect_none, expect_same, expect_within

CHUNKS = [[3, 130, 255], None, None, [1, 7, 2], None, [200, 124, 9], None]


@pytest.fixture
def theirs(cuda):
    return pytest.importorskip("sglang.kernels.ops.attention.dsv4.compress")


@pytest.mark.parametrize("mode", ["paged-4", "paged-4-drafts", "ring-4", "ring-128", "ring-128-drafts", "online-128"])
def test_plan_bytes(cuda, theirs, mode):
    case = Sequences(cuda, mode, batch=4)

    def both(*lengths, **options):
        options.update({"state_slot_offset": 5} if case.online else {})
        return [[records(each) for each in case.plan(api, *lengths, **options)[1:3]] for api in (dsv4, theirs)]

    got, wanted = both([128, 1, 259, 512])
    assert got == wanted
    for lengths in (([13, 300, 512, 9], [7, 290, 4, 9]), ([4, 128, 130, 259], [4] * 4)):
        for padded in (False, True):
            got, wanted = both(*lengths, use_cuda_graph=padded)
            assert got == wanted
        # SGLang's planner on a GPU lists records in any order.
        got, wanted = both(*(longs(each).to(cuda) for each in lengths), sum(lengths[1]))
        assert list(map(sorted, got)) == list(map(sorted, wanted))


@pytest.mark.parametrize(("mode", "width"), [("paged-4", 512), ("ring-4", 128), ("ring-128", 512), ("online-128", 512)])
def test_either_plan_drives_either_kernel(cuda, theirs, mode, width):
    case = Sequences(cuda, mode, width, capacity=272)
    for number, new_lens in enumerate(CHUNKS):
        step, before, results = case.step(new_lens), case.state, []
        for planner, kernel in ((dsv4, dsv4), (theirs, dsv4), (dsv4, theirs), (theirs, theirs)):
            case.state, plan = before.clone(), case.plan(planner, step.seq_lens, new_lens)
            results.append((case.forward(kernel, step.rows, plan, out=case.new_out(len(plan[1]))), case.state))
        case.expect_pooled(results[0][0], step, step.compact)
        for out, state in results[1:]:
            # Their exponential is approximate: a few units in the last place, in each of up to 128 weights.
            assert_close(out, results[0][0], rtol=2e-5, atol=2e-5)
            slack = 2e-5 if case.online else 0
            assert_close(state, results[0][1], rtol=slack, atol=slack, equal_nan=True)
        case.state = results[number % 2 * 3][1]


def expect_neighbours(got, wanted, bits):
    """Codes of a sign and a magnitude are at most one apart, and nearly all are equal."""
    __tracebackhide__ = True
    sign = 1 << bits - 1
    first, second = (torch.where(codes >= sign, sign - codes.int(), codes.int()) for codes in (got, wanted))
    expect_none((first - second).abs() > 1, "codes", lambda at: f"got {got[at]}, wanted {wanted[at]}")
    assert (first != second).float().mean() < 0.01


def expect_nearly_same_entries(got, wanted, format, width):
    __tracebackhide__ = True

    def fields(begin, end=None, dtype=torch.uint8):
        return [entries[:, begin:end].contiguous().view(dtype) for entries in (got, wanted)]

    if format == "fp4":
        expect_neighbours(*(torch.cat([pairs & 15, pairs >> 4]) for pairs in fields(0, 64)), 4)
        expect_same(*fields(64), "scales")
    elif width == 128:
        expect_neighbours(*fields(0, 128), 8)
        assert_close(*fields(128, None, torch.float32), rtol=1e-5, atol=0)
    else:
        coded, end = (448, 576) if format == "fp8" else (0, 1024)
        # A rotation can cancel to almost nothing, which leaves the error of its fp32 terms.
        assert_close(*(each.float() for each in fields(coded, end, torch.bfloat16)), rtol=2**-7, atol=1e-6)
        if coded:
            expect_neighbours(*fields(0, coded), 8)
            expect_same(*fields(end), "scales")


@pytest.mark.parametrize(("format", "width"), [("fp8", 512), ("bf16", 512), ("fp8", 128), ("fp4", 128)])
def test_caches_agree_to_the_neighbouring_code(cuda, theirs, format, width):
    case = Sequences(cuda, "paged-4", capacity=272)
    for new_lens in ([127, 7, 255], None):
        step = case.step(new_lens)
        store, kv = Store(cuda, format, width, len(step.rows)), torch.randn(len(step.closing), width, device=cuda)
        places = store.layout.places(store.locations[[row for row, *_ in step.closing]])
        plan = case.plan(dsv4, step.seq_lens, new_lens)
        cache = store.arguments["kvcache"].clone()
        theirs.compress_norm_rope_store(kv, plan, **store.arguments | {"kvcache": cache})
        dsv4.compress_norm_rope_store(kv, case.plan(theirs, step.seq_lens, new_lens), **store.arguments)
        expect_nearly_same_entries(store.arguments["kvcache"].cpu()[places], cache.cpu()[places], format, width)
        store.expect_stored(kv, step, 4)


def filled_cache(api, device, width):
    """One request's 128 entries, in order, and their values."""
    store = Store(device, "fp8", width, 512)
    store.arguments["out_loc"] = torch.arange(512, device=device) // 4
    plan = Sequences(device, "paged-4", batch=1).plan(api, [512], [512])
    api.compress_norm_rope_store(torch.randn(128, width, device=device), plan, **store.arguments)
    cache = store.arguments["kvcache"]
    return cache, store.layout.values(cache.cpu()[store.layout.places(range(128))])


def test_flash_mla_reads_our_attention_cache(cuda):
    """A token that attends to one entry gets that entry."""
    flash_mla = pytest.importorskip("flash_mla")
    cache, values = filled_cache(dsv4, cuda, 512)
    q = torch.zeros(128, 1, 64, 512, dtype=torch.bfloat16, device=cuda)
    pages = cache[:, : 64 * 584].view(-1, 64, 1, 584)
    indices = torch.full((128, 1, 128), -1, dtype=torch.int32, device=cuda)
    indices[:, 0, 0] = torch.arange(128, device=cuda)
    metadata = flash_mla.get_mla_metadata()[0]
    out, _ = flash_mla.flash_mla_with_kvcache(q, pages, None, None, 512, metadata, indices=indices, use_legacy=True)
    assert_close(out[:, 0, 0].cpu().double(), values, rtol=0, atol=0)


def test_either_scorer_reads_the_others_keys(cuda, theirs):
    released = pytest.importorskip("deep_gemm")
    q, weights = torch.randn(1, 1, 64, 128).to(torch.float8_e4m3fn), torch.randn(1, 64)
    lengths, table = ints([[128]]).to(cuda), ints([[0, 1]]).to(cuda)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, released.get_num_sms())
    for writer, scorer in ((dsv4, released), (theirs, deep_gemm)):
        cache, keys = filled_cache(writer, cuda, 128)
        given = q.to(cuda), cache.view(-1, 64, 1, 132), weights.to(cuda), lengths, table, schedule
        wanted = indexer.scores(q[0, 0].double(), weights[0].double(), keys, indexer.FP8_SCORE_ERROR)
        expect_within(scorer.fp8_paged_mqa_logits(*given, 128, False)[0], wanted, f"scores of {scorer.__name__}")
