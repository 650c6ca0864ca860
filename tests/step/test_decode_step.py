"""`decode_step` leaves the reference's caches and picks what the separate calls pick."""

import pytest
import torch

import csakit
from tests.core.harness import COUNTER_BYTES, Workspace, captured, sanitized
from tests.reference.compare import expect_same
from tests.select.cases import every_format
from tests.step.cases import SelectingLayer

# With k = 512, their next tokens make the 513th key, the first of a page, the 8193rd, the first of all, and none.
LENGTHS = [2051, 2307, 32771, 3, 4097, 0]


@pytest.mark.sanitize
@every_format
@pytest.mark.parametrize("longest", [2400, 32771])
def test_decode_and_drafts(device, format, longest):
    layer = SelectingLayer(device, [longest, 2051, 3], 9, index=(format, 128), ring_size=16)
    layer.run()
    layer.run([5, 8, 1], drafts=8, rows=16)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 0},
        {"hidden": 0, "main": None, "rows_dtype": torch.bfloat16, "state_dtype": torch.bfloat16},
        {"main": None, "heads": 8, "k": 1024},
        {"main": ("bf16", 512), "heads": 24, "page_size": 16, "rounding": "reference"},
        {"index": ("fp4", 128), "heads": 32, "page_size": 256, "hadamard": False},
        {"heads": 16, "k": 1, "gap": 16, "pooled_dtype": torch.float32},
        {"hidden": 4096},
    ],
    ids=["rows", "bf16-rows", "no-main", "small-pages", "large-pages", "strided", "flash"],
)
def test_options(device, options):
    layer = SelectingLayer(device, LENGTHS, 80, **options)
    layer.run()
    layer.run([70, 3, 3, 0, 2, 5], call={"weight_scale": -0.5})
    layer.run(idle=[0, 4])


@pytest.mark.parametrize("max_length", [100, 513, 8192])
def test_max_length_may_hide_the_newest_key(device, max_length):
    SelectingLayer(device, LENGTHS, 1, main=None).run(call={"max_length": max_length})


@pytest.mark.parametrize("batch", [1, 3, sanitized(8), 9, 16, sanitized(17), 64, 65, 130, 256, 300, 1024, 1025])
def test_batch_sizes(device, batch):
    lengths = [160 + 4 * (b * 7 % 50) + 3 - b % 5 % 4 for b in range(batch)]
    SelectingLayer(device, lengths, 1, k=32, heads=32, hidden=256, page_size=16).run(idle=range(6, batch, 13))


@pytest.mark.parametrize(("batch", "keys"), [(1, 262144), (16, 8192), (140, 2100)])
def test_long_contexts(device, batch, keys):
    layer = SelectingLayer(device, [4 * keys - 1 + 4 * (b % 2) for b in range(batch)], 2, main=None, heads=16)
    layer.run()
    layer.run()


def test_a_workspace_for_only_some_of_the_rows(device):
    layer = SelectingLayer(device, [32771 + 4 * b for b in range(7)], 9, hidden=0, main=None, heads=16)
    workspace = Workspace(COUNTER_BYTES + 100_000, device)
    layer.run(workspace=workspace)
    layer.run([8, 1, 0, 3, 4, 2, 5], workspace=workspace)


@every_format
def test_many_steps_in_one_workspace(device, format):
    layer = SelectingLayer(device, [2040, 32757, 4094, 1], 100, main=None, index=(format, 128), heads=32)
    workspace = Workspace(16 << 20, device)
    for i in range(40):
        layer.run([5, 2, 9, 1] if i % 13 == 12 else None, workspace=workspace)


@every_format
@pytest.mark.parametrize("keys", [600, 8300])
def test_the_newest_key_scores_the_same_bits_as_older_copies_of_it(device, format, keys):
    """If all scores tie, the first k positions win. The newest key must not beat them by a rounding."""
    options = {"main": None, "index": (format, 128), "hidden": 0}
    first, second = (SelectingLayer(device, [4 * keys - 1] * 9, 1, **options) for _ in range(2))
    inputs = first.draw(9)
    first.run(inputs=inputs)
    layout, cache = first.index.layout, first.index.cache_before
    copies = torch.zeros(len(cache) * layout.page_size, cache.shape[1] // layout.page_size, dtype=torch.uint8)
    for b in range(9):
        copies[second.key_locations(b, 0, keys - 1)] = cache[layout.places(first.key_locations(b, keys - 1, keys))]
    second.set_keys(copies)
    wanted = torch.stack([second.key_locations(b, 0, 512) for b in range(9)]).int()
    expect_same(second.run(inputs=inputs), wanted, "indices [row, column]")


SCRIPT = [None, [3, 1, 4, 0, 8, 2], None, None, [200, 17, 0, 70, 1, 12], None]


@every_format
def test_batch_invariant_step_equals_the_three_calls_bit_for_bit(device, format):
    options = {"index": (format, 128), "heads": 16, "hidden": 1032, "exact": False, "batch_invariant": True}
    fused, apart = (SelectingLayer(device, LENGTHS, 210, **options) for _ in range(2))
    for new_lens in SCRIPT:
        step = fused.begin(new_lens)
        outputs = fused.outputs(step)
        fused.decode_step(step, outputs)
        csakit.compress(**apart.arguments(step))
        fused.expect_same_as(apart, f"after {step}")
        apart.expect_picks(step, outputs)
        fused.finish(step)


def test_the_default_mode_repeats_itself(device):
    def run():
        layer = SelectingLayer(device, LENGTHS, 210, heads=16, hidden=1032, exact=False)
        return layer, torch.cat([layer.run(new_lens) for new_lens in SCRIPT])

    (first, wanted), (second, got) = run(), run()
    second.expect_same_as(first, "in a second run")
    expect_same(got, wanted, "indices [row, column]")


@pytest.mark.parametrize("longest", [2400, 32770])
@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
def test_graph_replays_at_other_lengths(cuda, longest, decode):
    layer, workspace = SelectingLayer(cuda, [longest, 2046, 0], 40, hidden=256), Workspace(16 << 20, cuda)
    steps = [{"new_lens": lens, "rows": 12} for lens in ([0, 0, 1], [4, 4, 4], [0, 12, 0], [7, 1, 2])]
    if decode:
        steps = [{"idle": idle} for idle in ([0, 1], [], [], [2], [], [], [], [0], [], [])]
    recorded = layer.begin(**steps[0])
    outputs = layer.outputs(recorded)
    replay = captured(lambda: layer.decode_step(recorded, outputs, workspace))
    for options in steps:
        step = layer.begin(**options)
        step.copy_to(recorded)
        replay()
        layer.finish(step)
        layer.expect_picks(step, outputs)
    workspace.expect_clean()


@pytest.mark.parametrize(("longest", "hidden"), [(2400, 4096), (32770, 256), (600_002, 4096)])
def test_steps_back_to_back_in_a_graph_equal_steps_one_at_a_time(cuda, longest, hidden):
    """No host delay separates the kernels of a graph, so one step's last kernel meets the next one's first."""
    options = {"hidden": hidden, "exact": False}
    lengths = [longest, 2045, 2303, 4096]
    queued, stepwise = (SelectingLayer(cuda, lengths, 24, constant_weights=each, **options) for each in (True, False))
    workspace, calls = Workspace(16 << 20, cuda), []
    for _ in range(24):
        step = queued.begin()
        calls.append((step, queued.outputs(step), queued.arguments(step)))
        queued.finish(step)
    captured(lambda: [queued.decode_step(step, outputs, workspace, planned) for step, outputs, planned in calls])()
    for step, outputs, _ in calls:
        stepwise.decode_step(step, stepwise.outputs(step), workspace)
        stepwise.expect_picks(step, outputs)
    queued.expect_same_as(stepwise, "after the last step")
    workspace.expect_clean()
