"""A prefill whose rows are split across ranks, against one device."""

import torch
import torch.distributed as dist

import csakit
from csakit.integrations.distributed import SplitRows
from tests.distributed.watch import Exchanges, never_waiting, place
from tests.reference.compare import expect_same
from tests.select.cases import Scoring


def own_queries(split, arguments):
    return arguments | {"queries": csakit.Queries(*(x if x is None else split.take(x) for x in arguments["queries"]))}


def split_selections_are_exact(device):
    """With 1 or 9 rows, some rank has none."""
    causal = [(t + 1) // 4 for count in (3, 70, 58) for t in range(400 - count, 400)]
    cases = [
        Scoring("fp8", causal, [0] * 3 + [1] * 70 + [2] * 58, heads=8, page_size=16),
        Scoring("fp4", range(50, 110), 20, heads=8),
        Scoring("fp8", range(50, 110), 30, heads=8, page_size=None),
        Scoring("bf16", [200], heads=8),
        Scoring("fp8", range(20, 29), 9, heads=8, exact=True),
    ]
    for case in cases:
        arguments, tokens = case.arguments(device), len(case.lengths)
        positions, wanted = torch.empty(2, tokens, 24, dtype=torch.int32, device=device)
        picks = csakit.index_topk(**arguments, k=24, positions_out=wanted)
        split = SplitRows(tokens, device=device)
        own = own_queries(split, arguments)
        expect_same(split.index_topk(**own, k=24, positions_out=positions), picks, "picks [token, pick]")
        expect_same(positions, wanted, "positions [token, pick]")
        with never_waiting(device), Exchanges() as seen:
            again = split.index_topk(**own, k=24)
        expect_same(again, picks, "picks without positions")
        assert (seen.count, seen.received) == (dist.is_initialized(), (place()[1] - 1) * split.share * 4 * 24)


def no_tokens_give_no_rows(device):
    arguments, split = Scoring("fp8", [30], heads=8).arguments(device), SplitRows(0, device=device)
    none = csakit.Queries(*(each if each is None else each[:0] for each in arguments["queries"]))
    assert split.index_topk(**arguments | {"queries": none, "lengths": arguments["lengths"][:0]}, k=5).shape == (0, 5)


def every_row_has_one_rank_and_work_is_even(device):
    rank, size = place()
    for counts in ([1], [23], [4096], [1001], [700, 3, 2500, 64]):
        lengths = torch.cat([torch.arange(1, count + 1) for count in counts]).to(device)
        split = SplitRows(len(lengths), device=device)
        assert split.share < len(lengths) / size + 8
        expect_same(split.gather(split.take(lengths)), lengths, "rows that went out and back")
        owners = split.gather(torch.full((split.share,), rank, device=device))
        work = [int(lengths[owners == each].sum()) for each in range(size)]
        assert max(work) - min(work) <= 8 * sum(counts), work


CHECKS = [split_selections_are_exact, no_tokens_give_no_rows, every_row_has_one_rank_and_work_is_even]
