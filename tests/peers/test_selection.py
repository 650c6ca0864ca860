"""Scores and picks beside SGLang 1.0.1's and DeepGEMM's kernels, and those kernels with csakit's hints."""

import pytest
import torch

from csakit.dropin import deep_gemm, deepseek_v4, dsv4
from tests.core.harness import ints, moved
from tests.dropin.scoring import contiguous_arguments, expect_logits, paged_arguments
from tests.reference.compare import expect_same
from tests.select.cases import Scoring


@pytest.fixture
def theirs(cuda):
    return pytest.importorskip("sglang.kernels.ops.attention.dsv4")


@pytest.fixture
def released(cuda):
    return pytest.importorskip("deep_gemm")


def distinct_scores(rows, width, device):
    """Normal scores without ties, among which SGLang would choose freely."""
    levels = torch.special.ndtri((torch.arange(width, dtype=torch.float64) + 0.5) / width).float().to(device)
    return levels[torch.rand(rows, width, device=device).argsort()]


def expect_same_sets(got, wanted, what):
    __tracebackhide__ = True
    expect_same(got.sort().values, wanted.sort().values, what)
    expect_same(got < 0, wanted < 0, f"the spare columns of {what}")


def mixed_lengths(rows, width, device):
    lengths = torch.randint(width, (rows,), dtype=torch.int32)
    lengths[:6] = ints([0, 1, 512, 513, 1025, width])
    return lengths.to(device)


@pytest.mark.parametrize("k", [512, 1024])
@pytest.mark.parametrize(("rows", "width"), [(7, 8192), (64, 98304)])
def test_paged_picks(cuda, theirs, rows, width, k):
    scores, lengths = distinct_scores(rows, width, cuda), mixed_lengths(rows, width, cuda)
    table = torch.randperm(rows * width // 64, device=cuda).int().view(rows, -1)

    def picks(select, *plan):
        slots, positions = (torch.zeros(rows, k, dtype=torch.int32, device=cuda) for _ in range(2))
        select(scores.clone(), lengths, table, slots, 64, *plan, positions)
        return torch.cat([slots, positions])

    ours = picks(dsv4.topk_transform_paged_v2, theirs.plan_topk_v2(lengths))
    expect_same_sets(ours, picks(theirs.topk_transform_paged), "the first kernel's picks")
    for planner in (theirs, dsv4):
        wanted = picks(theirs.topk_transform_paged_v2, planner.plan_topk_v2(lengths))
        expect_same_sets(ours, wanted, f"the second kernel's picks, planned by {planner.__name__}")


@pytest.mark.parametrize(("longest", "threshold"), [(90000, -1), (400000, -1), (90000, 0), (90000, 50000)])
def test_topk_plan(cuda, theirs, longest, threshold):
    if torch.cuda.get_device_capability(cuda)[0] != 9:
        pytest.skip("csakit chooses the threshold that SGLang does on Hopper")
    lengths = mixed_lengths(200, longest, cuda)
    got, wanted = (api.plan_topk_v2(lengths, threshold).tolist() for api in (dsv4, theirs))
    assert (got[0], len(got)) == (wanted[0], len(wanted))
    assert got[1 : 1 + got[0][1]] == sorted(wanted[1 : 1 + got[0][1]])


def test_ragged_picks(cuda, theirs):
    scores, lengths = distinct_scores(9, 8192, cuda), mixed_lengths(9, 8000, cuda)
    starts, results = torch.randint(192, (9,), dtype=torch.int32, device=cuda), []
    for api in (dsv4, theirs):
        results.append(torch.zeros(9, 512, dtype=torch.int32, device=cuda))
        api.topk_transform_ragged_v2(
            scores, lengths, out_offsets=2 * starts, out_indices=results[-1], row_starts=starts
        )
    expect_same_sets(*results, "picks")


@pytest.mark.parametrize("mapping", ["none", "offset", "table", "shared table"])
def test_pooled_picks(cuda, mapping):
    original = pytest.importorskip("sglang.kernels.ops.attention.dsa.kpool_topk_transform")
    scores, lengths = distinct_scores(9, 4096, cuda), mixed_lengths(9, 4000, cuda)
    options = {"row_starts": torch.randint(96, (9,), dtype=torch.int32)}
    if mapping != "none":
        options["seq_lens"] = 4 * lengths.cpu() + torch.arange(9, dtype=torch.int32) % 4
    if mapping == "offset":
        options["topk_indices_offset"] = torch.randint(1 << 20, (9,), dtype=torch.int32)
    if "table" in mapping:
        options["page_table"] = torch.randperm(9 * 16384).int().view(9, -1)
    if mapping == "shared table":
        options["page_table_row_index"] = torch.randint(9, (9,), dtype=torch.int32)
    got, wanted = (
        api.fast_kpool_topk_transform_fused(scores, lengths, 4, 2048, **moved(options, cuda))
        for api in (dsv4, original)
    )
    expect_same_sets(got, wanted, "picks")


@pytest.mark.parametrize("rows", [6, 300, 5000])
def test_sglangs_schedule(cuda, theirs, rows):
    lengths = mixed_lengths(rows, 9000, cuda)
    expect_same(*(api.get_paged_mqa_logits_metadata(lengths, 64, 132) for api in (dsv4, theirs)), "the schedule")


def test_deep_gemms_schedule(cuda, released):
    """Its releases differ in whether the first or the last multiprocessors take the spare work."""
    arguments = mixed_lengths(16, 90000, cuda)[:, None], 64, released.get_num_sms()
    either = [api.get_paged_mqa_logits_metadata(*arguments).tolist() for api in (deep_gemm, deepseek_v4)]
    assert released.get_paged_mqa_logits_metadata(*arguments).tolist() in either


@pytest.mark.parametrize("queries", [1, 2])
def test_paged_scores(cuda, released, queries):
    """Small integers make every order of summation exact, so both must give the reference's bits."""
    case = Scoring("fp8", [length + i for length in (3000, 1, 64, 700) for i in range(queries)], queries, exact=True)
    arguments = paged_arguments(case, cuda)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(arguments[3], 64, released.get_num_sms())
    for api in (deep_gemm, released):
        expect_logits(case, api.fp8_paged_mqa_logits(*arguments, schedule, 3072, False), False)


@pytest.mark.parametrize(("clean", "max_seqlen_k"), [(False, 1024), (True, 0)])
def test_contiguous_scores(cuda, released, clean, max_seqlen_k):
    case = Scoring("fp8", [*range(993, 1001), *range(66, 74)], 8, page_size=None, capacity=1280, exact=True)
    arguments = contiguous_arguments(case, cuda)
    for api in (deep_gemm, released):
        expect_logits(case, api.fp8_mqa_logits(*arguments, clean, max_seqlen_k), clean, by_key=not max_seqlen_k)
