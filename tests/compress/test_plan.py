"""Plans equal those of the reference planner on every path, and so each other."""

import pytest
import torch

import csakit
from tests.core.harness import WILD, Guarded, ints, moved
from tests.core.properties import property_of
from tests.reference import planner
from tests.reference.compare import expect_same
from tests.reference.planner import Planner

ADDRESSINGS = {
    "ratio4": Planner(4),
    "ratio4-ring16": Planner(4, 16),
    "ring128": Planner(128),
    "ring256": Planner(128, 256),
    "online": Planner(128, online=True),
    "online-offset": Planner(128, online=True, slot_offset=5000),
    "window-pages": Planner(
        4,
        8,
        req_to_token=torch.arange(8 * 1024, dtype=torch.int32).view(-1, 32).flip(0).reshape(8, 1024),
        full_to_state=torch.arange(8 * 1024).roll(96),
        window_page_size=32,
    ),
}
every_addressing = pytest.mark.parametrize("addressing", ADDRESSINGS.values(), ids=list(ADDRESSINGS))


def words(records):
    return records.cpu().flatten().view(torch.int32).view(len(records), records.shape[1] // 4)


def expect_records(got, wanted, padding, padded, what):
    __tracebackhide__ = True
    wanted = wanted + [padding] * (len(got) - len(wanted) if padded else 0)
    expect_same(words(got), ints(wanted).view(-1, len(padding)), f"{what} [record, word]")


def check(device, addressing, seq_lens, new_lens, slots, *, tokens=None, drafts=0, dtype=torch.int32):
    """Plans a decode if `new_lens` is None."""
    __tracebackhide__ = True
    ratio, what = addressing.ratio, f"lengths {seq_lens[:16]}, new {new_lens and new_lens[:16]}"
    table = torch.randint(1 << 20, (len(slots), max(seq_lens, default=0) // ratio // 16 + 1), dtype=torch.int32)
    arguments = {"seq_lens": ints(seq_lens, dtype), "slots": ints(slots, dtype), "page_table": table, "page_size": 16}
    arguments = moved(arguments | vars(addressing), device)
    if new_lens is None:
        plan, rows = csakit.plan_decode(**arguments), len(slots)
        expect_records(plan.events, addressing.decode(seq_lens, slots), planner.DECODE_PADDING, False, what)
    else:
        plan = csakit.plan_prefill(new_lens=ints(new_lens, dtype).to(device), tokens=tokens, drafts=drafts, **arguments)
        rows, padded = sum(new_lens) if tokens is None else tokens, tokens is not None
        events, writes = addressing.prefill(seq_lens, new_lens, slots, drafts)
        padding = planner.EVENT_PADDING if addressing.online else planner.WRITE_PADDING
        expect_records(plan.events, events, planner.EVENT_PADDING, padded, f"events of {what}")
        expect_records(plan.writes, writes, padding, padded, f"writes of {what}")
    got = torch.stack([tensor.cpu() for tensor in (plan.positions, plan.lengths, plan.requests, plan.locations)], 1)
    wanted = planner.row_facts(ratio, seq_lens, new_lens, slots, rows, table, 16)
    expect_same(got, wanted, f"{what} [row, (position, length, request, location)]")


def test_worked_example(device):
    tables = {"req_to_token": torch.arange(16, dtype=torch.int32)[None], "full_to_state": 512 + torch.arange(16)}
    arguments = moved({"slots": ints([0]), "ring_size": 8, **tables}, device)
    plan = csakit.plan_prefill(4, ints([13]).to(device), ints([7]).to(device), **arguments)
    assert plan.events.cpu().numpy().tobytes().hex(" ", 4) == (
        "08000000 01000600 04000000 05000000 0c000000 05000200 05000000 04000000"
    )
    assert words(plan.writes).tolist() == [[2, 16], [3, 17], [4, 18], [5, 19], [6, 20]]
    assert words(csakit.plan_decode(4, ints([14]).to(device), **arguments).events).tolist() == [[14, 21, 4, 5]]


@pytest.mark.sanitize
@every_addressing
def test_padding_among_real_requests(device, addressing):
    seq_lens, slots = [128, 0, 1, 4, 700, 256, 9], [3, 2, 0, 7, 1, -1, 5]
    check(device, addressing, [*seq_lens, -4], None, [*slots, 4])
    check(device, addressing, seq_lens, [128, 0, 1, 2, 300, 5, 0], slots, tokens=450, dtype=torch.int64)


@pytest.mark.parametrize(("name", "drafts"), [("ratio4-ring16", 10), ("ring256", 130), ("online-offset", 8)])
def test_drafts_at_every_offset(device, name, drafts):
    new_lens = [drafts - b % 3 * (drafts // 3) for b in range(260)]
    seq_lens = [b + new for b, new in enumerate(new_lens)]
    check(device, ADDRESSINGS[name], seq_lens, new_lens, list(range(260)), drafts=drafts)


@pytest.mark.parametrize("name", ["ratio4", "online"])
@pytest.mark.parametrize("batch", [33, 1025, 70000])
def test_large_batches(device, name, batch):
    new_lens, slots = torch.randint(4, (batch,)), torch.randperm(batch).tolist()
    seq_lens = (new_lens + torch.randint(120, 130, (batch,))).tolist()
    check(device, ADDRESSINGS[name], seq_lens, new_lens.tolist(), slots)
    check(device, ADDRESSINGS[name], seq_lens, None, slots)


def test_one_request_of_more_than_65535_rows(device):
    check(device, Planner(4), [5, 70003], [2, 70000], [1, 0])


def test_nearly_equal_requests_always_give_one_plan(device):
    new_lens = [3 if b == 97 else 4 for b in range(100)]
    seq_lens, slots = [50 + b for b in range(100)], list(range(100))
    inputs = [ints(values).to(device) for values in (seq_lens, new_lens, slots)]
    plans = [csakit.plan_prefill(4, *inputs, tokens=399) for _ in range(2000)]
    check(device, Planner(4), seq_lens, new_lens, slots, tokens=399)
    for name in ("events", "writes", "positions"):
        results = torch.stack([getattr(plan, name) for plan in plans]).cpu()
        expect_same(results, results[:1].expand_as(results), f"{name} [repeat, ...]")


@pytest.mark.sanitize
def test_junk_slots_and_tables_point_nowhere(device):
    tables = {"req_to_token": ints(WILD)[:, None].repeat(1, 8), "full_to_state": torch.arange(8)}
    arguments = {"seq_lens": ints([8] * 9), "slots": ints([*range(8), 2**31 - 2]), **tables}
    plan = csakit.plan_decode(4, **moved(arguments | {"page_table": ints([[-1], [2**30], [-70000]] * 3)}, device))
    assert words(plan.events).tolist() == [[8, -1, -1, -1]] * 9
    assert plan.locations.tolist() == [-1] * 9


@pytest.mark.parametrize(
    ("seq_lens", "new_lens", "tokens", "message"),
    [([8, 3], [4, 5], 9, r"new_lens\[1\] is 5"), ([8, 8], [4, 5], 8, "more than tokens"), ([8], [-1], 8, "new_lens")],
)
def test_the_host_refuses_contradictory_lengths(seq_lens, new_lens, tokens, message):
    with pytest.raises(ValueError, match=message):
        csakit.plan_prefill(4, ints(seq_lens), ints(new_lens), torch.arange(len(seq_lens)), tokens=tokens)


@pytest.mark.sanitize
def test_a_gpu_leaves_out_contradictory_lengths(cuda):
    seq_lens, new_lens = [8, 3, 12, 2**31 + 8, 9, 2**31 - 2, 8], [4, 5, 6, 1, -3, 2**31 - 2, 4]
    shapes = {"events": ((8, 16), torch.uint8), "writes": ((20, 8), torch.uint8)}
    outputs = {name: Guarded(shape, dtype, cuda) for name, (shape, dtype) in shapes.items()}
    inputs = {"seq_lens": ints(seq_lens, torch.int64), "new_lens": ints(new_lens), "slots": torch.arange(7)}
    torch.ops.csakit.plan(**moved(inputs, cuda), **{name: out.tensor for name, out in outputs.items()}, tokens=20)
    events, writes = Planner(4).prefill(seq_lens[:3], new_lens[:3], range(3))
    expect_records(outputs["events"].read("events"), events, planner.EVENT_PADDING, True, "events")
    expect_records(outputs["writes"].read("writes"), writes, planner.WRITE_PADDING, True, "writes")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring_size": 16, "drafts": 11}, "at most 10"),
        ({"drafts": 2}, "ring_size of 8"),
        ({"ratio": 128, "ring_size": 256, "drafts": 131}, "at most 130"),
        ({"ratio": 128, "online": True, "drafts": 2}, "slot_offset"),
        ({"ring_size": 4}, "ring_size"),
        ({"ring_size": 10}, "ring_size"),
        ({"online": True}, "ratio 128"),
        ({"ratio": 8}, "ratio"),
    ],
)
def test_state_that_cannot_serve_the_step_is_refused(device, options, message):
    inputs = moved({"seq_lens": ints([8]), "new_lens": ints([2]), "slots": ints([0])}, device)
    with pytest.raises(ValueError, match=message):
        csakit.plan_prefill(**{"ratio": 4} | options, **inputs)


@property_of("plan")
def test_any_call(device, draw):
    addressing, batch = draw.choice(list(ADDRESSINGS.values())), draw.size(0, 300)
    new_lens = draw.sizes(batch, 0, min(3000 // (batch + 1), 300))
    seq_lens = [new + draw.choice([0, draw.randrange(700), draw.size(0, 700)]) for new in new_lens]
    slots, dtype = draw.choices(range(-1, 8), k=batch), draw.choice([torch.int32, torch.int64])
    tokens = draw.choice([None, sum(new_lens) + draw.size(0, 40)])
    check(device, addressing, seq_lens, None, slots, dtype=dtype)
    check(device, addressing, seq_lens, new_lens, slots, tokens=tokens, dtype=dtype)
