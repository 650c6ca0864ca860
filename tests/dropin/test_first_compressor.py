"""SGLang's first compressor interface."""

import pytest
import torch

from csakit.dropin import deepseek_v4
from tests.core.harness import WILD, Guarded, captured, compiled, ints, on_best_paths, sanitized
from tests.core.properties import property_of
from tests.dropin.sequences import WINDOW_PAGE, Sequences, longs, records
from tests.reference import planner, rows
from tests.reference.bounds import Bounds
from tests.reference.compare import expect_same, expect_within

CPU = torch.device("cpu")
MODES = ["ring-4", "paged-4", "paged-4-drafts", "ring-128", "paged-128", "paged-128-drafts", "online-128"]
CHUNKS = [[3, 130, 255], None, None, [1, 7, 2], None, [200, 124, 9], None, [2, 1, 1], [1, 2, 3]]
PADDING = (-1, -1, -1, -1)


class FirstSequences(Sequences):
    """Online state is paged too. `monkeypatch` holds the variable that asks for it."""

    def __init__(self, device, mode, monkeypatch, **options):
        super().__init__(device, mode, **{"capacity": 272} | options)
        monkeypatch.setenv("SGLANG_OPT_USE_ONLINE_COMPRESS", str(self.online))
        if self.kind == "ring":
            self.state = self.state.view(-1, self.window, self.state.shape[2])

    def pages(self, seq_lens, new_lens, **changes):
        arguments = dict(
            zip(("req_pool_indices", "req_to_token", "full_to_swa_index_mapping"), self.tables, strict=True)
        )
        arguments.update(seq_lens=seq_lens, extend_seq_lens=new_lens, swa_page_size=WINDOW_PAGE)
        arguments.update(compress_ratio=self.ratio, is_overlap=self.ratio == 4, ring_size=self.ring_size)
        return deepseek_v4.triton_create_paged_compress_data(**arguments | changes)

    def run(self, inputs, seq_lens, new_lens=None, out=None, plan=None):
        """Lengths are tensors on the device."""
        indices, extra = self.tables[0].int(), None
        if self.kind != "ring":
            indices, extra = self.pages(seq_lens, torch.ones_like(seq_lens) if new_lens is None else new_lens)
            extra = extra[:, 2:3] if self.ratio == 4 and new_lens is None else extra
        options = {"head_dim": self.width, "compress_ratio": self.ratio, "seq_lens": seq_lens, "extend_lens": new_lens}
        ape = self.device_ape.to(inputs.dtype)
        return deepseek_v4.compress_forward(self.state, inputs, ape, indices, plan, extra, out=out, **options)

    def check(self, new_lens=None):
        __tracebackhide__ = True
        step = self.step(new_lens)
        lengths = [ints(values).to(self.device) for values in (step.seq_lens, new_lens) if values]
        out = self.run(step.rows, *lengths, out=self.new_out(len(step.rows)))
        self.expect_pooled(out, step, [row for row, *_ in step.closing])


def planned(ratio, online, seq_lens, new_lens):
    closing, kept = [], []
    for row, b, j, t in planner.new_tokens(seq_lens, new_lens, range(len(seq_lens))):
        record = row, b, t, min(j, t % 128) + 1 if online else max(planner.window_of(ratio) - 1 - j, 0)
        if (t + 1) % ratio == 0:
            closing.append(record)
        if (t == seq_lens[b] - 1 and (t + 1) % ratio) if online else t >= planner.first_needed(seq_lens[b], ratio):
            kept.append(record)
    return closing, kept


@on_best_paths
@pytest.mark.parametrize(("ratio", "online"), [(4, False), (128, False), (128, True)])
def test_plan_bytes(device, monkeypatch, ratio, online):
    monkeypatch.setenv("SGLANG_OPT_USE_ONLINE_COMPRESS", "1" if online or ratio == 4 else "0")
    lengths = [13, 300, 512, 9], [7, 290, 4, 0]
    wanted = planned(ratio, online, *lengths)
    exact = deepseek_v4.compress_plan(ratio, 301, *(ints(each, torch.int16) for each in lengths), device)
    assert (exact.is_decode, exact.compress_ratio, exact[1].device, len(exact)) == (False, ratio, device, 3)
    assert (records(exact.compress_plan), records(exact.write_plan)) == wanted
    for place in (CPU, device):
        given = [longs(each).to(place) for each in lengths]
        padded = deepseek_v4.CompressorPrefillPlan.generate(ratio, 320, *given, device, use_cuda_graph=True)
        assert [records(each) for each in padded[1:]] == [each + [PADDING] * (320 - len(each)) for each in wanted]
    decode = deepseek_v4.compress_plan(ratio, 4, ints(lengths[0]), None, device)
    assert (decode.is_decode, decode.seq_lens.tolist(), decode[1].device) == (True, lengths[0], device)


def test_copy_takes_a_plan_of_the_same_kind():
    generate = deepseek_v4.CompressorPrefillPlan.generate
    prefills = [generate(4, 9, ints([length]), ints([length]), CPU, True) for length in (2, 9)]
    decodes = [deepseek_v4.CompressorDecodePlan(4, ints([length])) for length in (2, 9)]
    for plan, other in (prefills, decodes):
        plan.copy_(other)
        assert all(map(torch.equal, plan[1:], other[1:]))
    with pytest.raises(ValueError, match="other must be a CompressorDecodePlan"):
        decodes[0].copy_(prefills[0])


@on_best_paths
@pytest.mark.parametrize("mode", [sanitized("paged-4"), "paged-4-drafts", "paged-128-drafts", "online-128"])
def test_pages(device, monkeypatch, mode):
    case = FirstSequences(device, mode, monkeypatch, batch=4, capacity=512)
    seq_lens, new_lens, ratio = [1, 257, 512, 300], [1, 2, 256, 47], case.ratio

    def page(b, t):
        place = int(case.full_to_state[case.req_to_token[case.slots[b], max(t, 0)]])
        return (place // WINDOW_PAGE * case.ring_size + place % case.ring_size) // (1 if case.online else ratio)

    indices, extra = [], []
    for b, (length, new) in enumerate(zip(seq_lens, new_lens, strict=True)):
        last, earlier = (ratio * ((each - 1) // ratio) for each in (length, length - new))
        indices.append(page(b, last))
        overlapping = [page(b, earlier - 4), page(b, earlier), page(b, last - 4), last]
        extra.append(overlapping if ratio == 4 else page(b, earlier))
    for table in (case.tables[1], case.tables[1].long(), case.tables[1].T.contiguous().T):
        got = case.pages(
            longs(seq_lens).to(device), ints(new_lens, torch.int16).to(device), req_to_token=table, block=7
        )
        expect_same(got[0], ints(indices), "indices")
        expect_same(got[1], ints(extra), "extra_data")
    unmapped = case.pages(*[ints([600, 2**31 - 1, 513, 9000]).to(device)] * 2)
    assert unmapped[0].tolist() == [-1] * 4


@on_best_paths
@pytest.mark.parametrize("width", [128, 512])
@pytest.mark.parametrize("mode", [mode if "drafts" in mode else sanitized(mode) for mode in MODES])
def test_chunks_and_decode_steps_pool_their_windows(device, monkeypatch, mode, width):
    case = FirstSequences(device, mode, monkeypatch, width=width, capacity=280)
    for new_lens in CHUNKS:
        case.check(new_lens)


@on_best_paths
@pytest.mark.parametrize("mode", ["ring-4", "paged-128"])
def test_bf16_rows_and_state(device, monkeypatch, mode):
    case = FirstSequences(device, mode, monkeypatch, dtype=torch.bfloat16)
    for new_lens in CHUNKS[:4]:
        case.check(new_lens)


@on_best_paths
def test_rows_scored_minus_infinity_have_no_weight(device, monkeypatch):
    case = FirstSequences(device, "ring-128", monkeypatch, batch=1)
    case.rows[0, 8:24, 128:] = -torch.inf
    for new_lens in ([127], None):
        case.check(new_lens)


@on_best_paths
@pytest.mark.parametrize("mode", ["ring-4", "paged-4", "online-128"])
@pytest.mark.parametrize("seq_lens", [[], [0, -4, -128]], ids=["empty", "padding"])
def test_requests_without_tokens_do_nothing(device, monkeypatch, mode, seq_lens):
    case = FirstSequences(device, mode, monkeypatch, batch=len(seq_lens), capacity=1)
    lengths, out = ints(seq_lens).to(device), case.new_out(len(seq_lens))
    plan = deepseek_v4.compress_plan(case.ratio, len(seq_lens), lengths, None, device)
    case.run(case.rows[:, 0].to(device), lengths, out=out, plan=plan)
    deepseek_v4.compress_fused_norm_rope_inplace(out, case.device_ape[0], 1e-6, rows.random_freqs(4).to(device), plan)
    expect_same(out, case.new_out(len(seq_lens)), "the result")
    assert case.state.isnan().all()


@on_best_paths
@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["ring-4", "paged-4", "online-128"])
def test_wild_records_and_pages_stay_inside_the_arguments(device, monkeypatch, mode):
    case = FirstSequences(device, mode, monkeypatch, capacity=1)
    state, out = Guarded(case.state.shape, torch.float32, device), Guarded((9, 128), torch.float32, device)
    choices = ints([*WILD, 0, 1, 2, 2, 3, 3, 7, 127])

    def wild(*shape):
        return choices[torch.randint(len(choices), shape)].to(device)

    lists = wild(2, 2000, 4).view(torch.uint8)
    plan, extra = deepseek_v4.CompressorPrefillPlan(case.ratio, *lists), wild(3, 4) if mode == "paged-4" else None
    inputs, options = torch.ones(9, case.rows.shape[2], device=device), {"head_dim": 128, "compress_ratio": case.ratio}
    deepseek_v4.compress_forward(state.tensor, inputs, case.device_ape, wild(3), plan, extra, out=out.tensor, **options)
    freqs = rows.random_freqs(4).to(device)
    deepseek_v4.compress_fused_norm_rope_inplace(out.tensor, case.device_ape[0], 1e-6, freqs, plan)
    state.read("the state")
    out.read("the result")


def expect_finished(kv, before, weight, freqs, closing, ratio):
    __tracebackhide__ = True
    wanted = Bounds.around(before)
    places, _, _, ends = longs(closing).view(-1, 4).T
    normed = rows.normalize(Bounds.around(before[places]), weight, 1e-6).rounded(kv.dtype)
    wanted.low[places], wanted.high[places] = rows.rotate(normed, freqs, ends + 1 - ratio).rounded(kv.dtype)
    expect_within(kv, wanted, "rows")


def check_finishing(device, width, dtype, ratio, seq_lens, new_lens):
    __tracebackhide__ = True
    weight, freqs = (torch.rand(width) + 0.5).to(dtype), rows.random_freqs(300)
    turns = torch.view_as_complex(freqs.view(-1, 32, 2)).to(device)
    before = torch.randn(sum(new_lens or [1] * len(seq_lens)), width).to(dtype)
    plan = deepseek_v4.compress_plan(ratio, len(before), ints(seq_lens), new_lens and ints(new_lens), device)
    kv = before.to(device, copy=True)
    deepseek_v4.compress_fused_norm_rope_inplace(kv, weight.to(device), 1e-6, turns, plan)
    tokens = planner.new_tokens(seq_lens, new_lens, range(len(seq_lens)))
    expect_finished(kv, before, weight, freqs, [token for token in tokens if (token[3] + 1) % ratio == 0], ratio)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        sanitized(64, torch.float16),
        (128, torch.float32),
        (256, torch.bfloat16),
        sanitized(512, torch.float32),
        (1024, torch.float32),
        sanitized(2048, torch.bfloat16),
    ],
    ids=str,
)
def test_norm_and_rotation_of_the_closing_rows(device, width, dtype):
    check_finishing(device, width, dtype, 4, [9, 4, 30], [7, 1, 11])
    check_finishing(device, width, dtype, 128, [256, 5, 128, 0, 132], None)


def test_wrong_arguments_are_named(monkeypatch):
    case = FirstSequences(CPU, "paged-4", monkeypatch, capacity=9)
    lengths, inputs, freqs = ints([4, 4, 4]), case.rows[:, 0], rows.random_freqs(4)
    plan = deepseek_v4.CompressorDecodePlan(4, lengths)

    def forward(*arguments):
        deepseek_v4.compress_forward(case.state, inputs, case.ape, lengths, *arguments, head_dim=128, compress_ratio=4)

    def finish(width):
        deepseek_v4.compress_fused_norm_rope_inplace(torch.ones(3, width), torch.ones(width), 1e-6, freqs, plan)

    for call, message in [
        (lambda: deepseek_v4.compress_plan(4, 2, lengths, None, CPU), "each of the 3 requests"),
        (lambda: deepseek_v4.compress_plan(4, 11, lengths, lengths, CPU), "more than tokens = 11"),
        (lambda: deepseek_v4.compress_plan(8, 12, lengths, lengths, CPU), "ratio must be 4 or 128"),
        (forward, "give a plan or seq_lens"),
        (lambda: forward(plan), "without extra_data, kv_score_buffer must"),
        (lambda: forward(plan, lengths.repeat(4).view(3, 4)), "extra must have 1 columns"),
        (lambda: case.pages(lengths, lengths, ring_size=4), "ring_size must be between 8"),
        (lambda: case.pages(lengths, lengths, swa_page_size=12), "multiple of ring_size"),
        (lambda: finish(192), "power of two from 64 to 2048"),
        (lambda: finish(32), "power of two from 64 to 2048"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert case.state.isnan().all()


def check_at_other_lengths(device, monkeypatch, mode, prefill, prepared):
    case, tokens = FirstSequences(device, mode, monkeypatch), 12 if prefill else 3
    case.check([126, 127, 253])
    lengths = torch.ones(2 if prefill else 1, 3, dtype=torch.int32, device=device)
    inputs, out = torch.zeros(tokens, case.rows.shape[2], device=device), case.new_out(tokens)
    weight, freqs, finished = torch.rand(128) + 0.5, rows.random_freqs(300), out.clone()
    constants = weight.to(device), 1e-6, freqs.to(device)

    def call():
        if prefill:
            plan = deepseek_v4.CompressorPrefillPlan.generate(case.ratio, tokens, *lengths.unbind(), device, True)
        else:
            plan = deepseek_v4.compress_plan(case.ratio, tokens, lengths[0], None, device)
        finished.copy_(case.run(inputs, *lengths.unbind(), out=out, plan=plan))
        deepseek_v4.compress_fused_norm_rope_inplace(finished, *constants, plan)

    run = prepared(call)
    for new_lens in [[4, 4, 4], [1, 0, 7]] if prefill else [None] * 3:
        step = case.step(new_lens)
        lengths.copy_(ints([step.seq_lens, new_lens][: len(lengths)]))
        inputs[: len(step.rows)] = step.rows
        out.copy_(case.new_out(tokens))
        run()
        case.expect_pooled(out, step, [row for row, *_ in step.closing])
        expect_finished(finished, out.cpu(), weight, freqs, step.closing, case.ratio)


@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("mode", ["ring-4", "online-128"])
def test_a_step_compiles(monkeypatch, mode, prefill):
    check_at_other_lengths(CPU, monkeypatch, mode, prefill, compiled)


@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("mode", ["paged-4", "ring-128", "online-128"])
def test_a_step_replays_at_other_lengths(cuda, monkeypatch, mode, prefill):
    check_at_other_lengths(cuda, monkeypatch, mode, prefill, captured)


def check_drawn_steps(device, draw, modes):
    """Two random steps, of which the second reads the state that the first has left."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        batch = draw.size(1, 12)
        case = FirstSequences(device, draw.choice(modes), monkeypatch, batch=batch)
        case.check([draw.choice([draw.size(1, 135), 127]) for _ in range(batch)])
        case.check(draw.choice([None, draw.sizes(batch, 1, 135)]))


@property_of("address_tokens")
def test_any_addresses(device, draw):
    check_drawn_steps(device, draw, MODES)


@property_of("page_tokens")
def test_any_pages(device, draw):
    check_drawn_steps(device, draw, [mode for mode in MODES if "ring" not in mode])


@property_of("finish_tokens")
def test_any_closing_rows(device, draw):
    ratio, batch, width, dtype = draw.choice([4, 128]), draw.size(1, 40), 64 << draw.randrange(6), draw.floats()
    new_lens = draw.choice([None, draw.sizes(batch, 1, 150 // batch)])
    seq_lens = [ratio * draw.randint(1, 2) + draw.choice([0, draw.randrange(new)]) for new in new_lens or [2] * batch]
    seq_lens = [max(pair) for pair in zip(seq_lens, new_lens or seq_lens, strict=True)]
    check_finishing(device, width, dtype, ratio, seq_lens, new_lens)
