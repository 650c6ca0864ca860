"""Many rows, wide buffers and small GPUs, for the operators whose own tests do not have them."""

import pytest
import torch

import csakit
from tests.attend.cases import Attention, Listed
from tests.core.calls import CALLS, Call, record
from tests.core.harness import ints, moved, on_best_paths
from tests.reference import hints
from tests.reference.compare import expect_same
from tests.select.cases import Scoring
from tests.token.caches import Caches

MANY = 70000


def check_among_many(call, names):
    """Each row of the tensors in `names` is one job, which gives the same bytes however often it comes."""
    __tracebackhide__ = True
    first = call.arguments[names[0]]
    source = torch.randint(len(first), (MANY,), device=first.device)
    many = call.copy(**{name: call.arguments[name][source] for name in names}).run()
    call.run()
    for name in set(call.written).intersection(names):
        if not torch.equal(many.arguments[name], call.arguments[name][source]):
            expect_same(many.arguments[name], call.arguments[name][source], name)


@on_best_paths
@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("load_entries", ["locations", "rows"]),
        ("page_tokens", ["seq_lens", "new_lens", "slots", "pages", "extra"]),
    ],
)
def test_more_than_65535_rows(device, name, names):
    check_among_many(record(name, device), names)


@on_best_paths
def test_more_than_65535_tokens_attend(device):
    for heads in [1, 33] if device.type == "cuda" else [1]:
        case = Attention(heads, None, Listed.by_indices("fp8", 5, [5, 0, 3]), sink=None)
        entries, queries = case.lists[1].on(device), case.queries.to(device)
        arguments = {f"compressed_{name}": value for name, value in vars(entries).items()}
        arguments |= {"queries": queries, "output": torch.empty_like(queries)}
        call = Call(torch.ops.csakit.sparse_attention.default, arguments | {"batch_invariant": True})
        check_among_many(call, ["queries", "output", "compressed_indices", "compressed_lengths"])


@on_best_paths
def test_more_than_65535_requests_of_the_first_compressor_decode(device):
    requests = {"seq_lens": ints([4, 0, 7, 8]), "pages": ints([2, 0, 1, 5]), "events": torch.zeros(4, 16).byte()}
    check_among_many(Call(torch.ops.csakit.address_tokens.default, moved(requests, device)), list(requests))
    finishing = record("finish_tokens", device)
    changes = {"closing": None, "seq_lens": torch.arange(14, device=device)}
    check_among_many(finishing.copy(**changes), ["rows", "seq_lens"])


@on_best_paths
@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("finish_entries", ["events", "pooled"]),
        ("compress_blocks", ["starts", "rows", "kv_table", "score_table", "cos", "sin", "entries"]),
    ],
)
def test_rows_after_the_first_65535_are_finished(device, name, names):
    """The first of the tensors marks the rows before them as padding."""
    call, longer = record(name, device), {}
    for each in names:
        tensor = call.arguments[each]
        longer[each] = tensor.new_empty(MANY + len(tensor), *tensor.shape[1:])
        longer[each][MANY:] = tensor
    longer[names[0]][:MANY].view(torch.int8).fill_(-1)
    many = call.copy(**longer).run()
    many.arguments.update({each: tensor[MANY:] for each, tensor in longer.items()})
    many.expect_same_as(call.run(), f"after {MANY} rows of padding")


@on_best_paths
def test_more_than_65535_routes_hints_and_copies(device):
    ids = torch.zeros(MANY, 6, dtype=torch.int32, device=device)
    csakit.mask_routes(ids, 7)
    assert (ids.cpu() == -(torch.arange(MANY) >= 7).int()[:, None]).all()

    lengths = torch.randint(600, (MANY,)).index_fill(0, ints([3, MANY - 1], torch.int64), 1 << 20)
    schedule, plan = (ids.new_empty(rows, 2) for rows in (133, MANY + 1))
    torch.ops.csakit.schedule_scores.default(lengths.to(device), schedule, True)
    torch.ops.csakit.plan_topk.default(lengths.to(device), plan)
    assert schedule.tolist() == hints.schedule(lengths.tolist(), 132, True)
    assert plan.tolist() == hints.topk_plan(lengths.tolist())

    sources, targets = Caches(1, 64, 64, device), Caches(1, 64, 64, device)
    here, there = torch.arange(MANY) % 64, torch.arange(MANY) - (MANY - 64)
    csakit.copy_entries(sources.addresses, targets.addresses, here.to(device), there.to(device))
    targets.expect_copied(sources, here, there)


@on_best_paths
def test_short_rows_do_not_pay_for_their_capacity(device):
    """Each buffer has room for 2^40 items or more, all rows in one. Visiting them would take hours."""
    rows, lengths = 1 << 14, ints([3]).to(device).expand(1 << 14)

    def roomy(start, dtype):
        memory = torch.empty(1 << 26, dtype=dtype, device=device)
        memory[: len(start)] = torch.as_tensor(start, dtype=dtype)
        return memory.expand(rows, -1)

    assert csakit.topk(roomy([2, 1, 3], torch.float32), 2, lengths).unique(dim=0).tolist() == [[0, 2]]

    scoring = Scoring("fp8", [3], heads=1, exact=True).arguments(device)
    queries = csakit.Queries(*(each.expand(rows, *each.shape[1:]) for each in scoring["queries"][:2]))
    table, wanted = roomy(scoring["page_table"][0], torch.int32)[:1, : 1 << 20], csakit.index_topk(**scoring, k=2)
    expect_same(csakit.index_topk(queries, scoring["keys"], lengths, 2, table), wanted.expand(rows, -1), "picks")

    cache, heads = torch.randn(3, 512).bfloat16().to(device), torch.randn(1, 1, 512).bfloat16().to(device)
    listed = roomy([2, 0, 1], torch.int32)
    wanted = csakit.sparse_attention(heads, None, csakit.Entries(cache, listed[:1, :3]), batch_invariant=True)
    for window in (None, csakit.Entries(cache, listed[:, :128], lengths * 0)):
        entries = window, csakit.Entries(cache, listed, lengths)
        got = csakit.sparse_attention(heads.expand(rows, -1, -1), *entries, batch_invariant=True)
        expect_same(got, wanted.expand(rows, -1, -1), "the output")


def test_no_block_waits_for_one_that_is_not_resident(cuda):
    """Kernels divide their work for the whole GPU, but only 16 multiprocessors take it."""
    calls = {name: record(name, cuda) for name in CALLS}
    wanted = {name: call.copy().run() for name, call in calls.items()}
    part = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=cuda.index)
    torch.cuda.synchronize()
    part.set_context()
    try:
        for call in calls.values():
            call.run()
        torch.cuda.synchronize()
    finally:
        part.pop_context()
    for name, call in calls.items():
        call.expect_same_as(wanted[name], f"{name} on 16 multiprocessors")
