"""SGLang's present compressor interface."""

from enum import Enum

import pytest
import torch

import csakit
from csakit.dropin import dsv4
from tests.core.harness import captured, compiled, on_best_paths, sanitized
from tests.core.properties import property_of
from tests.dropin.sequences import MODES, Sequences, Step, Store, longs, records
from tests.reference import planner
from tests.reference.cache import KINDS
from tests.reference.compare import expect_same

CPU = torch.device("cpu")
BF16 = torch.bfloat16
FORMATS = [("fp8", 512), ("bf16", 512), ("fp8", 128), ("fp4", 128)]
CHUNKS = [[3, 130, 255], None, None, [1, 7, 2], None, [200, 124, 9], None]


def planned(case, seq_lens, new_lens):
    events, writes = case.planner.prefill(seq_lens, new_lens, case.slots)
    if case.kind == "legacy":
        tokens = planner.new_tokens(seq_lens, new_lens, case.slots)
        pages = [case.planner.pages(case.slots[b], t) for _, b, _, t in tokens if (t + 1) % case.ratio == 0]
        events = [(*event[:2], *pair) for event, pair in zip(events, pages, strict=True)]
    return events, writes


@on_best_paths
@pytest.mark.parametrize("mode", MODES)
def test_plan_bytes(device, mode):
    case = Sequences(device, mode, batch=4)
    seq_lens, new_lens = [13, 300, 512, 9], [7, 290, 4, 0]
    decode = case.plan(dsv4, [128, 1, 0, -4])
    assert (decode.is_decode, decode[0], decode.plan_d.device) == (True, case.ratio, device)
    assert records(decode[1]) == case.planner.decode([128, 1, 0, -4], case.slots)

    events, writes = planned(case, seq_lens, new_lens)
    exact = case.plan(dsv4, seq_lens, new_lens)
    assert (exact.is_decode, exact[0], exact.plan_c.device, len(exact)) == (False, case.ratio, device, 4)
    assert (records(exact.plan_c), records(exact.plan_w)) == (events, writes)

    padding = planner.EVENT_PADDING if case.online else planner.WRITE_PADDING
    wanted = events + [planner.EVENT_PADDING] * (320 - len(events)), writes + [padding] * (320 - len(writes))
    on_device = longs(seq_lens).to(device), longs(new_lens).to(device)
    padded = [case.plan(dsv4, *lengths, 320, use_cuda_graph=True) for lengths in ((seq_lens, new_lens), on_device)]
    if device.type == "cuda" and not case.online:
        padded.append(case.plan(dsv4, *on_device, 320))
    for plan in padded:
        assert (records(plan.plan_c), records(plan.plan_w)) == wanted


def test_a_worked_example():
    maps = torch.arange(16, dtype=torch.int32)[None], 512 + torch.arange(16)
    plan = dsv4.CompressorPrefillPlan.generate(4, longs([0]), longs([13]), longs([7]), *maps, 256, 8, 7)
    assert records(plan.plan_c) == [(8, 1 | 6 << 16, 4, 5), (12, 5 | 2 << 16, 5, 4)]
    assert records(plan.plan_w) == [(2, 16), (3, 17), (4, 18), (5, 19), (6, 20)]
    assert records(dsv4.CompressorDecodePlan.generate(4, longs([0]), *maps, longs([14]), 256, 8)[1]) == [(14, 21, 4, 5)]


@on_best_paths
def test_online_plans_take_a_slot_offset_and_any_integers(device):
    case = Sequences(device, "online-128")
    case.planner.slot_offset = 4
    assert records(case.plan(dsv4, [5, 128, 9], state_slot_offset=4)[1]) == case.planner.decode([5, 128, 9], case.slots)
    lengths = [torch.tensor(values, dtype=torch.int16, device=device) for values in ([5, 260, 9], [2, 200, 9])]
    slots, req_to_token, _ = case.tables
    plan = dsv4.CompressorPrefillPlan.generate_online(*lengths, slots.short(), req_to_token, 211, state_slot_offset=4)
    assert (records(plan.plan_c), records(plan.plan_w)) == case.planner.prefill([5, 260, 9], [2, 200, 9], case.slots)


@on_best_paths
def test_rows_and_requests_beyond_16_bits(device):
    batch = 70000
    slots, lengths = torch.arange(batch, device=device), (torch.full((batch,), 4), torch.ones(batch, dtype=torch.int64))
    plan = dsv4.CompressorPrefillPlan.generate_legacy(4, slots, *lengths, batch, device)
    assert records(plan.plan_c[-1:]) == [planner.event(4, batch - 1, 7, 2 * batch - 2, 2 * batch - 2)]
    store = Store(device, "fp4", 128, 1)
    store.arguments["out_loc"] = torch.full((batch,), -1, device=device)
    store.arguments["out_loc"][-1] = 0
    before = store.arguments["kvcache"].clone()
    dsv4.compress_norm_rope_store(
        torch.ones(1, 128, device=device), plan._replace(plan_c=plan[1][-1:]), **store.arguments
    )
    assert not store.arguments["kvcache"][0, :64].equal(before[0, :64])


@on_best_paths
@pytest.mark.parametrize(
    ("lengths", "tokens", "ring_size", "message"),
    [
        (([9, 9, 9], [5, 5, 5]), 14, 8, "more than tokens = 14"),
        (([9, 9, 9], [5, 5, 5]), 16, 8, "adds up to 15, but num_q_tokens is 16"),
        (([9, 4, 9], [5, 5, 5]), 15, 8, r"new_lens\[1\] is 5"),
        (([9, 9, 9], [5, 5, 5]), 15, 4, "ring_size must be between 8"),
        (([9, 9, 9], [5, 5, 5]), 15, 24, "multiple of ring_size"),
        (([9, 9, 9], [0, 0, 0]), -1, 8, "num_q_tokens"),
    ],
)
def test_host_lengths_are_checked_first(device, lengths, tokens, ring_size, message):
    case = Sequences(device, "paged-4", capacity=9)
    case.ring_size = ring_size
    with pytest.raises(ValueError, match=message):
        case.plan(dsv4, *lengths, tokens)


def test_copy_takes_a_plan_of_the_same_kind():
    case = Sequences(CPU, "paged-4", capacity=16)
    decode, prefill = case.plan(dsv4, [1, 1, 1]), case.plan(dsv4, [1, 1, 1], [1, 1, 1], 9, use_cuda_graph=True)
    others = case.plan(dsv4, [4, 9, 2]), case.plan(dsv4, [4, 9, 2], [4, 3, 2], use_cuda_graph=True)
    for plan, other in zip((decode, prefill), others, strict=True):
        plan.copy_(other)
        assert list(map(records, plan[1:3])) == list(map(records, other[1:3]))
    for other in (prefill, decode._replace(compress_ratio=128)):
        with pytest.raises(ValueError, match="other must be a CompressorDecodePlan of ratio 4"):
            decode.copy_(other)


@on_best_paths
@pytest.mark.parametrize("width", [128, 512])
@pytest.mark.parametrize("mode", [sanitized(mode) if "ring" in mode else mode for mode in MODES if "dra" not in mode])
def test_chunks_and_decode_steps_pool_their_windows(device, mode, width):
    case = Sequences(device, mode, width, capacity=272)
    for number, new_lens in enumerate(CHUNKS):
        case.check(dsv4, new_lens, **{"use_cuda_graph": True} if new_lens and number == 3 else {})


@pytest.mark.parametrize("mode", ["paged-4", "ring-128"])
@pytest.mark.parametrize(("dtype", "state_dtype"), [(BF16, torch.float32), (BF16, BF16)], ids=str)
def test_rounding_points(device, mode, dtype, state_dtype):
    case = Sequences(device, mode, capacity=272, dtype=dtype, state_dtype=state_dtype)
    for new_lens in CHUNKS:
        case.check(dsv4, new_lens)


@pytest.mark.parametrize("mode", ["paged-4", "ring-128"])
def test_a_bf16_ring_rounds_every_row_of_a_window(device, mode):
    case = Sequences(device, mode, capacity=272, state_dtype=BF16)
    for new_lens in CHUNKS:
        case.check(dsv4, new_lens)


@on_best_paths
@pytest.mark.parametrize(("mode", "drafts"), [("paged-4-drafts", 10), ("ring-128-drafts", 130)])
def test_any_number_of_drafts_may_be_accepted(device, mode, drafts):
    case = Sequences(device, mode, batch=4, capacity=800)
    case.check(dsv4, [126, 127, 128, 253])
    for rejected in ([drafts - 1] * 4, [0, 1, drafts // 2, drafts - 2], [drafts - 1, 2, 3, 0]):
        case.check(dsv4, [drafts] * 4)
        case.reject(rejected)
    case.check(dsv4, [128] * 4)


@on_best_paths
def test_a_cached_prefix_resumes_at_a_page_boundary(device):
    case = Sequences(device, "paged-4", batch=1)
    case.check(dsv4, [300])
    case.reject([44])
    case.check(dsv4, [9])


@on_best_paths
@pytest.mark.parametrize("mode", ["ring-128", "online-128"])
def test_rows_scored_minus_infinity_have_no_weight(device, mode):
    case = Sequences(device, mode, batch=1)
    case.rows[0, 8:24, 128:] = -torch.inf
    for new_lens in ([127], None):
        case.check(dsv4, new_lens)


@pytest.mark.parametrize(("format", "width"), [sanitized(*kind) for kind in FORMATS])
@pytest.mark.parametrize(("mode", "dtype"), [("paged-4", torch.float32), ("online-128", BF16)], ids=str)
def test_store(device, mode, dtype, format, width):
    case = Sequences(device, mode, capacity=272)
    for new_lens, options in [([127, 7, 255], {}), (None, {}), ([9, 121, 3], {"use_cuda_graph": True})]:
        step = case.step(new_lens)
        plan = case.plan(dsv4, step.seq_lens, new_lens, **options)
        store = Store(device, format, width, len(step.rows), page_size=1 if format == "bf16" else 256 // case.ratio)
        kv = torch.randn(len(plan[1]), width).to(device, dtype)
        dsv4.compress_norm_rope_store(kv, plan, **store.arguments)
        store.expect_stored(kv, step, case.ratio)


@pytest.mark.parametrize(("format", "width"), [sanitized("fp8", 512), sanitized("fp8", 128)])
def test_store_skips_padding_and_locations_outside_the_cache(device, format, width):
    case = Sequences(device, "paged-4", batch=6, capacity=4)
    case.lengths = [3, 3, 3, 3, -1, -5]
    step, store = case.step(), Store(device, format, width, 6)
    store.arguments["out_loc"] = longs([-1, 0, 128, 2**40, 1, 2]).to(device)
    plan, kv = case.plan(dsv4, step.seq_lens), torch.randn(6, width, device=device)
    # SGLang's own planner leaves such lengths in its records.
    plan.plan_d.view(torch.int32)[4:, 0] = torch.tensor([0, -4])
    dsv4.compress_norm_rope_store(kv, plan, **store.arguments)
    store.expect_stored(kv, step, 4)

    case.lengths = [0] * 6
    step = case.step([4] * 6)
    step.closing = step.closing[:1]
    store.arguments["out_loc"] = torch.arange(7, device=device)
    dsv4.compress_norm_rope_store(kv, case.plan(dsv4, step.seq_lens, step.new_lens), **store.arguments)
    store.expect_stored(kv, step, 4)


@pytest.mark.parametrize(("format", "width"), FORMATS)
def test_the_two_calls_give_the_bytes_of_the_fused_one(device, format, width):
    case = Sequences(device, "ring-4", width, capacity=16)
    step, store = case.step([9, 4, 16]), Store(device, format, width, 29)
    given = store.arguments
    fused = csakit.Branch(
        state=case.state.clone(),
        ape=case.device_ape,
        rows=step.rows,
        norm_weight=given["norm_weight"],
        cache=given["kvcache"].clone(),
        format=format,
    )
    lengths = longs(step.seq_lens).to(device)
    plan = csakit.plan_prefill(4, lengths, lengths, case.tables[0])
    csakit.compress(None, plan, fused, freqs=given["freq_cis"], locations=given["out_loc"])
    plan = case.plan(dsv4, step.seq_lens, step.new_lens)
    dsv4.compress_norm_rope_store(case.forward(dsv4, step.rows, plan), plan, **given)
    expect_same(given["kvcache"], fused.cache, "the cache")
    expect_same(case.state, fused.state, "the state")


@on_best_paths
@pytest.mark.parametrize("mode", ["paged-4", "legacy-128", "online-128"])
def test_an_empty_batch_does_nothing(device, mode):
    case, store = Sequences(device, mode, batch=0, capacity=1), Store(device, "fp8", 128, 0)
    for plan in (case.plan(dsv4, []), case.plan(dsv4, [], [])):
        kv = case.forward(dsv4, case.rows[:, 0].to(device), plan)
        assert kv.shape == (0, 128)
        dsv4.compress_norm_rope_store(kv, plan, **store.arguments)
    assert case.state.isnan().all()


class KVLayout(str, Enum):  # noqa: UP042  As SGLang declares it.
    V4 = "v4"
    V41 = "v41"


def test_what_is_not_served_is_refused():
    case, store = Sequences(CPU, "paged-4", capacity=4), Store(CPU, "fp8", 512, 3)
    plan, kv = case.plan(dsv4, [4, 4, 4]), torch.randn(3, 512)
    for options, message in [
        ({"layout": KVLayout.V41}, "layout must be V4"),
        ({"layout": "uniform_fp8"}, "layout must be V4"),
        ({"fp8_2buff": True}, "fp8_2buff"),
        ({"use_fp4": True}, "fp4 needs width 128"),
        ({"out_loc": longs([1, 2])}, "a location for each of the 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            dsv4.compress_norm_rope_store(kv, plan, **store.arguments | options)
    dsv4.compress_norm_rope_store(kv, plan, **store.arguments, layout=KVLayout.V4, kvcache_scale=None, rope_cache=None)
    for head_dim, ratio, message in [(128, 128, "compress_ratio"), (256, 4, "head_dim"), (512, 4, "kv_score_input")]:
        with pytest.raises(ValueError, match=message):
            dsv4.compress_forward(case.state, kv, case.ape, plan, head_dim=head_dim, compress_ratio=ratio)


class Served:
    """Both calls of a step, with the planner, on tensors whose addresses and shapes never change."""

    def __init__(self, device, mode, prefill):
        self.case, self.tokens = Sequences(device, mode, capacity=272), 12 if prefill else 3
        self.case.check(dsv4, [126, 127, 253])
        self.store = Store(device, "fp8", 128, self.tokens)
        self.lengths = torch.ones(2 if prefill else 1, 3, dtype=torch.int64, device=device)
        self.rows = torch.zeros(self.tokens, self.case.rows.shape[2], device=device)
        self.out = self.case.new_out(self.tokens)

    def __call__(self):
        options = {"tokens": self.tokens, "use_cuda_graph": True} if len(self.lengths) == 2 else {}
        plan = self.case.plan(dsv4, *self.lengths.unbind(), **options)
        kv = self.case.forward(dsv4, self.rows, plan, out=self.out)
        dsv4.compress_norm_rope_store(kv, plan, **self.store.arguments)

    def check(self, run):
        for new_lens in [[4, 4, 4], [1, 0, 7]] if len(self.lengths) == 2 else [None] * 3:
            step = self.case.step(new_lens)
            self.lengths.copy_(longs([step.seq_lens, new_lens][: len(self.lengths)]))
            self.rows[: len(step.rows)] = step.rows
            self.out.copy_(self.case.new_out(self.tokens))
            run()
            self.case.expect_pooled(self.out, step, step.compact)
            self.store.expect_stored(self.out, step, self.case.ratio)


@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("mode", ["paged-4", "legacy-128", "online-128"])
def test_a_step_compiles(mode, prefill):
    served = Served(CPU, mode, prefill)
    served.check(compiled(served))


@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("mode", ["paged-4", "ring-128", "online-128"])
def test_a_step_replays_at_other_lengths(cuda, mode, prefill):
    served = Served(cuda, mode, prefill)
    served.check(captured(served))


@property_of("finish_entries")
def test_any_store(device, draw):
    (format, width), batch = draw.choice([kind for kind in KINDS if kind != ("bf16", 128)]), draw.size(1, 200)
    case = Sequences(device, draw.choice(["ring-4", "ring-128"]), batch=batch, capacity=1)
    new_lens = draw.choice([None, draw.sizes(batch, 1, 400 // batch)])
    seq_lens = [max(128 * draw.randint(1, 3) + draw.choice([0, 0, 1]), new) for new in new_lens or [1] * batch]
    tokens = list(planner.new_tokens(seq_lens, new_lens, case.slots))
    step = Step(seq_lens, new_lens, None, [token for token in tokens if (token[3] + 1) % case.ratio == 0])
    plan, store = case.plan(dsv4, seq_lens, new_lens), Store(device, format, width, len(tokens), 1 << draw.randrange(9))
    kv = torch.full((len(plan[1]), width), torch.nan, dtype=draw.choice([torch.float32, torch.bfloat16]))
    kv[step.compact] = torch.randn(len(step.closing), width).to(kv.dtype)
    dsv4.compress_norm_rope_store(kv.to(device), plan, **store.arguments)
    store.expect_stored(kv, step, case.ratio)
