"""The compressor's options and its state from call to call. `Layer` checks every step against the reference."""

from dataclasses import replace

import pytest
import torch

import csakit
from tests.compress.layer import Layer
from tests.core.harness import WILD, captured, ints, sanitized
from tests.core.properties import property_of
from tests.reference.compare import expect_same

BF16 = torch.bfloat16
MODES = {"ratio4": {}, "ring128": {"ratio": 128}, "online128": {"ratio": 128, "online": True}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))
both_forms = pytest.mark.parametrize("hidden", [0, 72], ids=["rows", "hidden"])

VARIANTS = {
    "plain": {},
    "reference-bf16": {"main": ("bf16", 512), "index": ("bf16", 128), "rounding": "reference"},
    "serving-bf16": {"main": ("bf16", 512), "index": ("bf16", 128), "norm_dtype": torch.float32},
    "reference-fp4": {"index": ("fp4", 128), "rounding": "reference", "page_size": 2},
    "no-hadamard": {"index": ("fp4", 128), "hadamard": False, "norm_dtype": torch.float16, "eps": 0.25},
    "bf16-state": {"state_dtype": BF16, "pooled_dtype": torch.float32},
    "bf16-rows": {"rows_dtype": BF16, "pooled_dtype": BF16, "ape_by_window": True},
    "bf16-strided": {"rows_dtype": BF16, "state_dtype": BF16, "gap": 16},
    "strided": {"gap": 48, "pooled_dtype": torch.float16, "ape_by_window": True, "page_size": 1},
    "main-only": {"index": None, "page_size": 256},
    "index-only": {"main": None, "page_size": 64},
    "swapped-widths": {"main": ("fp4", 128), "index": ("fp8", 512)},
    "two-wide": {"index": ("bf16", 512)},
    "pooling-only": {"stores": False, "pooled_dtype": torch.float32},
    "batch-invariant": {"batch_invariant": True, "pooled_dtype": torch.float32},
}
SANITIZED = {"plain", "reference-fp4", "bf16-strided", "batch-invariant"}


@every_mode
@both_forms
@pytest.mark.parametrize("variant", [sanitized(name) if name in SANITIZED else name for name in VARIANTS])
def test_prefill_then_decode(device, mode, hidden, variant):
    layer = Layer(device, [0, 121, 254, 7], 280, hidden=hidden, **mode, **VARIANTS[variant])
    layer.run([131 if mode else 3, 6, 1, 0])
    layer.run(idle=[2])
    layer.run([2, 3, 130 if mode else 22, 9], rows=150 if mode else 41)


@every_mode
@both_forms
def test_decode_from_the_first_token_and_across_groups(device, mode, hidden):
    layer = Layer(device, [0, 120, 250], 20, hidden=hidden, **mode)
    for _ in range(13):
        layer.run()


@pytest.mark.parametrize("batch", [sanitized(25), 70])
@pytest.mark.parametrize("online", [False, True], ids=["ring", "online"])
@pytest.mark.parametrize("stores", [False, True], ids=["pooling", "storing"])
def test_most_requests_close_a_long_group_at_once(device, batch, online, stores):
    lengths = [126 if b % 5 == 3 else 127 for b in range(batch)]
    options = {"index": None, "ape_by_window": True, "pooled_dtype": torch.float32}
    for new_lens in (None, [1 + b % 3 for b in range(batch)]):
        Layer(device, lengths, 3, ratio=128, online=online, stores=stores, **options).run(new_lens)


@pytest.mark.parametrize("ratio", [4, 128])
@pytest.mark.parametrize("state_dtype", [torch.float32, BF16], ids=["f32", "bf16"])
@both_forms
def test_any_cuts_give_the_same_bytes(device, ratio, state_dtype, hidden):
    options = {"ratio": ratio, "state_dtype": state_dtype, "hidden": hidden, "exact": False, "batch_invariant": True}

    def caches(cuts):
        layer = Layer(device, [0], 391 + 128, **options)
        # A ring's spent rows depend on the cuts, so the state is judged by the entries of one more chunk.
        for chunk in layer.draw(391 + 128).split([*cuts, 128]):
            layer.run(None if len(chunk) == 1 else [len(chunk)], inputs=chunk)
        return {name: value for name, value in layer.contents().items() if "cache" in name}

    wanted = caches([391])
    for cuts in ([1, 1, 1, 1, 2, 5, 116, 1, 1, 127, 135], [4, 124, 128, 3, 124, 1, 1, 6], [390, 1], [7, 384]):
        for name, got in caches(cuts).items():
            expect_same(got, wanted[name], f"{name} after chunks of {cuts} [page, byte]")


@every_mode
@pytest.mark.parametrize("kind", ["large", "far apart", "-inf"])
def test_extreme_scores(device, mode, kind):
    layer = Layer(device, [0], 260, index=None, pooled_dtype=torch.float32, **mode)
    inputs = layer.draw(260)
    scores = inputs[:, layer.columns // 2 :]
    if kind == "-inf":
        # Whole aligned runs of eight at ratio 128, but never a whole window.
        scores[(torch.arange(260) % 128 // 8) % 2 == 1 if mode else torch.arange(260) % 4 != 1] = -torch.inf
    else:
        scores.copy_(scores + 1024 * torch.randn(scores.shape[1]).sign() if kind == "large" else scores * 300)
    for chunk in inputs.split([100, 27, 1, 132]):
        layer.run(None if len(chunk) == 1 else [len(chunk)], inputs=chunk)


@pytest.mark.parametrize(("hidden", "main"), [(0, None), (72, None), (72, ("fp8", 512))])
def test_ratio_4_takes_back_any_drafts_at_any_offset(device, hidden, main):
    cases = [
        (offset, drafted, kept) for offset in range(4) for drafted in range(1, 11) for kept in range(1, drafted + 1)
    ]
    offsets, drafted, accepted = map(list, zip(*cases[:: 5 if main else 1], strict=True))
    lengths = [offset + 4 * (b % 5) for b, offset in enumerate(offsets)]
    layer = Layer(device, lengths, 24, main=main, hidden=hidden, ring_size=16)
    for _ in range(2):
        layer.run(drafted, drafts=10)
        layer.accept(drafted, accepted)
    for _ in range(4):
        layer.run()


@both_forms
def test_a_ring_of_256_takes_back_drafts(device, hidden):
    cases = [(length, *pair) for length in (0, 125, 127, 254) for pair in [(2, 1), (8, 3), (130, 1), (130, 129)]]
    lengths, drafted, accepted = map(list, zip(*cases, strict=True))
    layer = Layer(device, lengths, 260, ratio=128, main=None, hidden=hidden, ring_size=256)
    layer.run(drafted, drafts=130)
    layer.accept(drafted, accepted)
    layer.run()
    layer.run([128 - length % 128 for length in layer.lengths])


@both_forms
@pytest.mark.parametrize("state_dtype", [sanitized(torch.float32), BF16], ids=["f32", "bf16"])
def test_online_state_takes_back_drafts(device, hidden, state_dtype):
    cases = [(length, *pair) for length in (0, 120, 124, 127) for pair in [(1, 1), (5, 4), (8, 2), (8, 8)]]
    lengths, drafted, accepted = map(list, zip(*cases, strict=True))
    layer = Layer(
        device, lengths, 20, index=None, hidden=hidden, state_dtype=state_dtype, drafts=8, **MODES["online128"]
    )
    for _ in range(2):
        layer.run(drafted, drafts=8)
        layer.accept(drafted, accepted)
    layer.run()


@both_forms
@pytest.mark.parametrize("ring_size", [8, 16])
def test_requests_resume_from_a_shared_prefix_at_any_window_page(device, hidden, ring_size):
    layer = Layer(device, [0] * 4, 200, hidden=hidden, ring_size=ring_size, window_page_size=32)
    layer.run([150, 0, 0, 0])
    tokens = layer.planner.req_to_token
    for b, prefix in [(1, 32), (2, 128), (3, 128)]:
        tokens[layer.slots[b], :prefix] = tokens[layer.slots[0], :prefix].clone()
        layer.lengths[b], layer.history[b] = prefix, layer.history[0]
    layer.run([3, 40, 3, 9])
    layer.run()


@pytest.mark.sanitize
@both_forms
@pytest.mark.parametrize("new_lens", [None, [1] * 12], ids=["decode", "prefill"])
def test_locations_outside_the_cache_store_nothing_and_zero_is_real(device, hidden, new_lens):
    layer = Layer(device, [3] * 12, 1, hidden=hidden)
    end = len(layer.compressors[0].cache_before) * layer.config.page_size
    locations = ints([0, end - 1, end, 2**32 + 5, -(2**63), *WILD], torch.int64)
    step = layer.begin(new_lens)
    csakit.compress(**layer.arguments(step), locations=locations.to(device))
    layer.finish(step, locations)


def with_records(arguments, change):
    """The same call with `change` applied to the int32 words of its events and writes."""
    plan = arguments["plan"]
    lists = {name: getattr(plan, name) for name in ("events", "writes") if getattr(plan, name) is not None}
    words = {name: change(name, records.cpu().view(torch.int32).clone()) for name, records in lists.items()}
    records = {name: new.view(torch.uint8).to(plan.events.device) for name, new in words.items()}
    return arguments | {"plan": replace(plan, **records)}


@pytest.mark.sanitize
@every_mode
@both_forms
@pytest.mark.parametrize("new_lens", [None, [9, 140, 1, 5]], ids=["decode", "prefill"])
def test_junk_records_stay_inside_the_buffers(device, mode, hidden, new_lens):
    layer = Layer(device, [127, 3, 255, 126], 150, hidden=hidden, pooled_dtype=torch.float32, **mode)
    step = layer.begin(new_lens, rows=new_lens and 160)
    arguments = layer.arguments(step)
    counts = [count << 16 | row for count in (0, 1, 7, 127, 128, 255) for row in (0, 5, 159, 160)]
    junk = ints([*WILD, 2**31 - 128, 0, 1, 4, 5, 10, 40, 128, 640, *counts])

    def scrambled(_, words):
        return torch.where(torch.rand(words.shape) < 0.4, junk[torch.randint(len(junk), words.shape)], words)

    for _ in range(12):
        csakit.compress(**with_records(arguments, scrambled))
    layer.contents()
    for name, pooled in step.pooled.items():
        pooled.read(f"the {name} pooled rows")


@every_mode
@both_forms
@pytest.mark.parametrize("target", ["input", "state"], ids=["outside-the-input", "writes-outside-the-state"])
def test_records_that_point_outside_are_skipped(device, mode, hidden, target):
    layer, untouched = (Layer(device, [127, 3], 150, hidden=hidden, **mode) for _ in range(2))
    online = layer.config.online

    def misdirected(name, words):
        if target == "input":
            words[:, 1 if name == "events" or online else 0] |= 1 << 10
        elif name == "writes":
            words[:, 2 if online else 1] += 1 << 20
        else:
            words[:, 0] = -1  # Padding, so that only the writes are left.
        return words

    csakit.compress(**with_records(layer.arguments(layer.begin([9, 140])), misdirected))
    layer.expect_same_as(untouched, "which no record names")


@pytest.mark.parametrize("hidden", [0, 8], ids=["rows", "hidden"])
def test_more_than_65535_rows(device, hidden):
    Layer(device, [0, 5], 66000, ratio=128, main=None, hidden=hidden, rows_dtype=BF16).run([65700, 300])


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
def test_more_than_65535_events(device, decode):
    """Every request reads one state slot and the same rows, so every entry must equal the first."""
    layer, count = Layer(device, [3], 1, main=None), 66000
    step = layer.begin(None if decode else [1])
    arguments = layer.arguments(step)
    csakit.compress(**arguments)
    layer.finish(step)
    plan, branch, (part,) = arguments["plan"], arguments["index"], layer.compressors
    words = plan.events.cpu().view(torch.int32).repeat(count, 1)
    rows = torch.arange(count, dtype=torch.int32)
    words[:, 1] = -1 if decode else words[:, 1] | rows & 0xFFFF | rows >> 16 << 24
    plan = replace(plan, events=words.view(torch.uint8).to(device), locations=rows.to(device))
    branch = replace(
        branch, rows=branch.rows.expand(count, -1), cache=csakit.new_cache(count // 16, 128, "fp8", 16, device)
    )
    csakit.compress(**arguments | {"plan": plan, "index": branch})
    entry = part.cache_before[part.layout.places([0])]
    expect_same(branch.cache, part.layout.pages_of(entry.repeat(count, 1)), "the cache [page, byte]")


@every_mode
@both_forms
def test_a_step_with_no_tokens_changes_nothing(device, mode, hidden):
    layer = Layer(device, [127, 3], 1, hidden=hidden, **mode)
    layer.run([0, 0])
    layer.run([0, 0], rows=5)
    layer.run(idle=[0, 1])


@every_mode
@both_forms
@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
def test_graph_replays_plan_and_compress_at_other_lengths(cuda, mode, hidden, decode):
    layer = Layer(cuda, [0, 125, 254], 400, hidden=hidden, **mode)
    steps = [{"new_lens": lens, "rows": 140} for lens in ([1, 0, 0], [130, 3, 7], [0, 140, 0], [2, 1, 1])]
    if decode:
        steps = [{"idle": idle} for idle in ([0, 1, 2], [], [1], [], [], [0])]
    recorded = layer.begin(**steps[0])
    replay = captured(lambda: csakit.compress(**layer.arguments(recorded)))
    for options in steps:
        step = layer.begin(**options)
        step.copy_to(recorded)
        replay()
        layer.finish(step)


@property_of("compress")
def test_any_call(device, draw):
    mode, batch = draw.choice(list(MODES.values())), draw.size(1, 80 if device.type == "cuda" else 20)
    options = draw.choice(list(VARIANTS.values())) | draw.choice([{}, *VARIANTS.values()]) | mode
    if not (options.get("main", True) or options.get("index", True)):
        del options["main"]
    if not mode and draw.flip(0.3):
        options.update(draw.choice([{"ring_size": 16}, {"window_page_size": 32}]))
    lengths = [draw.choice([draw.randrange(300), 127, 254]) for _ in range(batch)]
    layer = Layer(device, lengths, 600, hidden=draw.choice([0, 8 * draw.size(1, 70)]), **options)
    for _ in range(2):
        if draw.flip():
            layer.run(idle=draw.sample(range(batch), batch // 4))
        else:
            new_lens = draw.sizes(batch, 0, 300 // batch)
            layer.run(new_lens, rows=draw.choice([None, sum(new_lens) + draw.size(1, 20)]))
