"""The compressor on hidden states, at the sizes where a projection changes its tiling."""

import pytest
import torch

import csakit
from tests.compress.layer import Layer
from tests.core.harness import Workspace, captured, sanitized
from tests.reference.bounds import UNIT, Bounds
from tests.reference.compare import expect_same, expect_within

TOKENS = [1, sanitized(3), 16, sanitized(17), 64, sanitized(65), 130, 256, sanitized(300), 1100]
RING_128 = {"ratio": 128, "index": None}
ONLINE_128 = RING_128 | {"online": True}
both_orders = pytest.mark.parametrize("batch_invariant", [False, True], ids=["fastest", "invariant"])


def ragged(tokens):
    """Uneven requests, so that groups start at every offset from the multiples of 64 among the input rows."""
    cuts = sorted({0, tokens // 7, tokens // 7 + 1, tokens // 2 + 1, tokens * 7 // 8, tokens})
    return torch.tensor(cuts).diff().tolist()


def closing_soon(batch, ratio):
    """Lengths of which a quarter close a group with their next token."""
    return [ratio * (1 + b % 3) - 1 - b % 4 for b in range(batch)]


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("hidden", [72, 256])
def test_decode(device, tokens, hidden):
    layer = Layer(device, closing_soon(tokens, 4), 1, hidden=hidden, page_size=1, batch_invariant=hidden == 72)
    layer.run(idle=range(5, tokens, 11))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("hidden", [72, 256])
@both_orders
def test_ragged_prefill(device, tokens, hidden, batch_invariant):
    new_lens = ragged(tokens)
    lengths = [3, 0, 6, 41, 2][: len(new_lens)]
    Layer(device, lengths, tokens, hidden=hidden, batch_invariant=batch_invariant).run(new_lens)


@pytest.mark.parametrize("mode", [RING_128, ONLINE_128], ids=["ring", "online"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_ragged_prefill_at_ratio_128(device, mode, tokens):
    new_lens = ragged(tokens)
    Layer(device, [127, 0, 100, 255, 64][: len(new_lens)], tokens, hidden=256, **mode).run(new_lens)


@pytest.mark.parametrize(
    ("mode", "tokens"),
    [
        sanitized(RING_128, 17),
        (RING_128, 65),
        (RING_128, 520),
        sanitized(ONLINE_128, 17),
        (ONLINE_128, 65),
        (ONLINE_128, 300),
    ],
)
def test_decode_at_ratio_128(device, mode, tokens):
    Layer(device, closing_soon(tokens, 128), 1, hidden=256, page_size=2, **mode).run()


@pytest.mark.parametrize("state_dtype", [sanitized(torch.float32), torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("index", [None, ("fp8", 128)], ids=["alone", "pair"])
def test_requests_in_step_close_long_windows_together(device, state_dtype, index):
    Layer(device, [127] * 20, 1, ratio=128, hidden=136, index=index, state_dtype=state_dtype).run()


@pytest.mark.parametrize(
    ("mode", "tokens"),
    [
        sanitized({}, 500),
        sanitized({}, 900),
        ({}, 1100),
        ({}, 1300),
        ({}, 1500),
        sanitized(RING_128, 2200),
        (ONLINE_128, 2700),
        (RING_128, 3500),
    ],
)
def test_the_widest_tiles(device, mode, tokens):
    Layer(device, [5], tokens, hidden=328, **mode).run([tokens])


@pytest.mark.parametrize("mode", [{}, RING_128, ONLINE_128], ids=["ratio4", "ring", "online"])
@pytest.mark.parametrize(
    "new_lens", [None, [3, 1, 4], [100, 129, 71], [129, 130, 131]], ids=["decode", "drafts", "prefill", "pooled"]
)
def test_constant_weights_in_a_graph_equal_steps_one_at_a_time(cuda, mode, new_lens):
    """No host delay separates the kernels of a graph, so each call starts while the one before still runs."""
    options = {"hidden": 4096, "exact": False, **mode}
    queued, stepwise = (Layer(cuda, [126, 123, 0], 1100, constant_weights=each, **options) for each in (True, False))
    workspace, steps, calls = Workspace(32 << 20, cuda), [], []
    for _ in range(8):
        steps.append(queued.begin(new_lens))
        calls.append(queued.arguments(steps[-1]))
        queued.finish(steps[-1])
    captured(lambda: [csakit.compress(**call, workspace=workspace.tensor) for call in calls])()
    for step in steps:
        csakit.compress(**stepwise.arguments(step), workspace=workspace.tensor)
    queued.expect_same_as(stepwise, "after the last step")
    workspace.expect_clean()


@pytest.mark.parametrize(
    ("ratio", "length"), [(4, 0), (4, 1), (4, 2), (4, 7), (128, 0), (128, 1), (128, 64), (128, 127)]
)
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_windows_straddle_every_tile_of_a_long_chunk(device, ratio, length, state_dtype):
    layer = Layer(device, [length], 600, ratio=ratio, hidden=136, state_dtype=state_dtype, pooled_dtype=torch.float32)
    layer.run([600], rows=700)


def test_a_long_prefill_of_tiny_requests(device):
    new_lens = torch.randint(9, (260,)).tolist()
    Layer(device, torch.randint(12, (260,)).tolist(), 8, hidden=72, page_size=2).run(new_lens)


@pytest.mark.parametrize("branch", ["main", "index"])
@pytest.mark.parametrize("tokens", [17, 130, 1100])
def test_one_branch_with_strided_operands(device, branch, tokens):
    new_lens = ragged(tokens)
    Layer(device, [5] * len(new_lens), tokens, hidden=200, gap=16, **{branch: None}).run(new_lens)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 4096},
        {"hidden": 4096, "batch_invariant": True},
        {"hidden": 7168, "main": None},
        {"hidden": 4096, **RING_128},
    ],
    ids=["flash", "invariant", "pro", "ratio128"],
)
def test_model_sizes_share_one_workspace(device, options):
    layer, workspace = Layer(device, [127, 2, 0], 300, **options), Workspace(64 << 20, device)
    for new_lens in (None, [1, 13, 16], [2, 1, 62], [100, 129, 71], None):
        layer.run(new_lens, workspace=workspace)


@pytest.mark.sanitize
@pytest.mark.parametrize("constant_weights", [False, True], ids=["changing", "constant"])
def test_few_tokens_of_a_wide_model(device, constant_weights):
    Layer(device, [3, 2], 1, hidden=4096, main=None, constant_weights=constant_weights).run()


def projected(device, tokens, inputs=None, **options):
    """Real-valued inputs, the weights, and the rows that a first decode step leaves in the state."""
    layer = Layer(device, [0] * tokens, 1, main=None, exact=False, **options)
    (part,) = layer.compressors
    if inputs is None:
        inputs = layer.draw(tokens), part.weight
    for weight, value in zip((part.branch.wkv, part.branch.wgate), inputs[1].chunk(2), strict=True):
        weight.copy_(value)
    layer.run(inputs=inputs[0])
    return *inputs, layer.contents()["index state"][[2 * slot for slot in layer.slots], 0]


@pytest.mark.parametrize("tokens", [3, 65, 300])
def test_real_values_are_within_the_error_of_summation_and_repeat(device, tokens):
    hidden, weight, rows = projected(device, tokens, hidden=1032)
    hidden, weight = hidden.double(), weight.double()
    # Twice the usual bound, since tensor cores truncate.
    error = 2 * UNIT * 1032 * (hidden.abs() @ weight.abs().T)
    expect_within(rows, Bounds.around(hidden @ weight.T, error), "projected rows [token, column]")
    for _ in range(2):
        expect_same(projected(device, tokens, hidden=1032)[2], rows, "a repeat [token, column]")


@pytest.mark.parametrize("size", [256, 4096])
def test_batch_invariant_rows_are_the_same_in_any_batch(device, size):
    options = {"hidden": size, "batch_invariant": True}
    hidden, weight, wanted = projected(device, 1100, **options)
    for tokens in (1, 3, 16, 17, 64, 65, 130, 256, 300):
        *_, rows = projected(device, tokens, (hidden[-tokens:], weight), **options)
        expect_same(rows, wanted[-tokens:], f"the last {tokens} of 1100 tokens on their own [token, column]")


@pytest.mark.parametrize("mode", [{}, RING_128], ids=["ratio4", "ratio128"])
def test_batch_invariant_entries_are_the_same_in_any_chunks(device, mode):
    def caches(cuts):
        layer = Layer(device, [0], 1100, hidden=1032, exact=False, batch_invariant=True, **mode)
        for chunk in layer.draw(1100).split(cuts):
            layer.run([len(chunk)], inputs=chunk)
        return layer.contents()["main cache"]

    expect_same(caches([3, 17, 65, 130, 256, 300, 329]), caches([1100]), "the cache [page, byte]")
