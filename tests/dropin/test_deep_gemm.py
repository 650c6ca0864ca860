"""DeepGEMM's two scoring calls and its schedule."""

import pytest
import torch

from csakit.dropin import deep_gemm
from tests.core.harness import captured, compiled, ints, on_best_paths, sanitized
from tests.dropin.scoring import contiguous_arguments, expect_logits, paged_arguments
from tests.reference import hints
from tests.select.cases import Scoring

CPU = torch.device("cpu")


@pytest.mark.parametrize(("queries", "heads", "clean"), [(1, 64, False), sanitized(2, 32, True), (3, 64, True)])
def test_paged_logits(device, queries, heads, clean):
    lengths = [length + i for length in (300, -4, 0, 64) for i in range(queries)]
    case = Scoring("fp8", lengths, queries, heads=heads)
    logits = deep_gemm.fp8_paged_mqa_logits(*paged_arguments(case, device), None, 333, clean)
    assert logits.shape == (4 * queries, 333)
    expect_logits(case, logits, clean)


@pytest.mark.parametrize(("clean", "max_seqlen_k"), [(False, 320), (True, 100), (False, 0), sanitized(True, 0)])
def test_contiguous_logits(device, clean, max_seqlen_k):
    case = Scoring("fp8", [298, 299, 300, -2, 0, 1, 70], [0, 0, 0, 1, 1, 1, 2], page_size=None)
    logits = deep_gemm.fp8_mqa_logits(*contiguous_arguments(case, device), clean, max_seqlen_k)
    assert logits.shape == (7, max_seqlen_k or len(case.keys))
    expect_logits(case, logits, clean, by_key=not max_seqlen_k)


def test_long_rows_lie_in_the_columns_of_their_keys(device):
    case = Scoring("fp8", [15000, 2048, 24500], heads=8, page_size=None)
    expect_logits(case, deep_gemm.fp8_mqa_logits(*contiguous_arguments(case, device)), True, by_key=True)


@pytest.mark.sanitize
def test_an_end_past_the_keys_is_clamped(device):
    case = Scoring("fp8", [40, 70], page_size=None)
    *arguments, ends = contiguous_arguments(case, device)
    ends[1] = 2**31 - 1
    expect_logits(case, deep_gemm.fp8_mqa_logits(*arguments, ends, True, 80), True)
    expect_logits(case, deep_gemm.fp8_mqa_logits(*arguments, ends), True, by_key=True)


@on_best_paths
@pytest.mark.parametrize(
    ("lengths", "passes"),
    [([[600], [0], [257]], [600, 0, 257]), ([[256, 257], [9, 10]], [257, 10]), ([[9, 10, 600]], [600, 600])],
)
def test_the_schedule_follows_each_requests_last_query(device, lengths, passes):
    got = deep_gemm.get_paged_mqa_logits_metadata(ints(lengths).to(device), 64, 4)
    assert got.tolist() == hints.schedule(passes, 4, remainder_last=True)


def test_wrong_arguments_are_named():
    q, cache, weights, lengths, table = paged_arguments(Scoring("fp8", [9, 9]), CPU)
    for arguments, error, message in [
        ((q[..., :64], cache, weights, lengths, table, None, 64), ValueError, "q must have the shape"),
        ((q.bfloat16(), cache, weights, lengths, table, None, 64), TypeError, "q must be float8"),
        ((q, cache.flatten(1), weights, lengths, table, None, 64), ValueError, "kv_cache"),
        ((q, cache, weights, lengths[:, 0], table, None, 64), ValueError, "context_lens"),
        ((q, cache, weights, lengths, table[:1], None, 64), ValueError, "block_table"),
        ((q, cache, weights, lengths, table, None, -1), ValueError, "max_context_len"),
    ]:
        with pytest.raises(error, match=message):
            deep_gemm.fp8_paged_mqa_logits(*arguments)
    with pytest.raises(ValueError, match="context_lens"):
        deep_gemm.get_paged_mqa_logits_metadata(lengths[:, 0], 64, 4)
    with pytest.raises(ValueError, match="indices"):
        deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 4, lengths[:, 0])


def check_at_other_lengths(device, prepared):
    cases = Scoring("fp8", [300, 70]), Scoring("fp8", [300, 70], page_size=None)
    paged, contiguous = paged_arguments(cases[0], device), contiguous_arguments(cases[1], device)
    results = []

    def call():
        schedule = deep_gemm.get_paged_mqa_logits_metadata(paged[3], 64, 3)
        logits = deep_gemm.fp8_paged_mqa_logits(*paged, schedule, 300, True)
        results[:] = schedule, logits, deep_gemm.fp8_mqa_logits(*contiguous)

    run = prepared(call)
    for lengths in ([300, 70], [5, 0]):
        cases[0].lengths = cases[1].lengths = ints(lengths)
        paged[3].copy_(ints(lengths)[:, None])
        contiguous[4].copy_(cases[1].starts + ints(lengths))
        run()
        assert results[0].tolist() == hints.schedule(lengths, 3, remainder_last=True)
        expect_logits(cases[0], results[1], True)
        expect_logits(cases[1], results[2], True, by_key=True)


def test_the_calls_compile():
    check_at_other_lengths(CPU, compiled)


def test_the_calls_replay_at_other_lengths(cuda):
    check_at_other_lengths(cuda, captured)
