"""PyPTO's compressor operator."""

import pytest
import torch

from csakit.dropin import pypto
from tests.core.harness import WILD, Guarded, captured, compiled, ints, moved, on_best_paths, sanitized
from tests.core.properties import property_of
from tests.dropin.blocks import Blocks
from tests.reference.compare import expect_same

CPU = torch.device("cpu")
STARTS = [0, 2, 3, 5, 125, 126, 127, 128, 254, 381]


@pytest.mark.parametrize(
    ("ratio", "rotate", "tokens"),
    [sanitized(4, False, 2), sanitized(4, True, 1), (4, True, 4), (128, False, 3), sanitized(128, True, 1)],
)
def test_steps(device, ratio, rotate, tokens):
    case = Blocks(device, ratio, rotate, STARTS, tokens)
    for call in (pypto.compressor_pypto, pypto.npu_compressor, torch.ops.pypto.compressor):
        case.expect_step(call(**case.arguments))
        case.advance()


@on_best_paths
def test_the_models_hidden_size(device):
    case = Blocks(device, 4, True, [2] * 64, 2, hidden=4096)
    case.expect_step(pypto.compressor_pypto(**case.arguments))


@on_best_paths
@pytest.mark.parametrize("tokens", [4, 128])
def test_a_window_is_read_before_later_tokens_overwrite_its_block(device, tokens):
    case = Blocks(device, 128, False, [126, 255, 0], tokens, ring=1)
    for _ in range(2):
        case.expect_step(pypto.compressor_pypto(**case.arguments))
        case.advance()


@on_best_paths
@pytest.mark.parametrize("starts", [[], [-1, 3, -(2**31)]], ids=["empty", "padding"])
def test_requests_without_a_start_do_nothing(device, starts):
    case = Blocks(device, 4, True, starts, 4)
    case.expect_step(pypto.compressor_pypto(**case.arguments))


@on_best_paths
@pytest.mark.sanitize
@pytest.mark.parametrize("ratio", [4, 128])
@pytest.mark.parametrize("wild", ["blocks", "starts"])
def test_tokens_without_a_block_are_not_stored(device, ratio, wild):
    case = Blocks(device, ratio, True, [127] * len(WILD), 2)
    states = {name: Guarded(case.host[name].shape, torch.float32, device) for name in ("kv_state", "score_state")}
    before, values = states["kv_state"].read("the state"), ints(WILD).to(device)
    table = values[:, None].repeat(1, 8)
    changes = {"kv_block_table": table, "score_block_table": table} if wild == "blocks" else {"start_pos": values}
    out = pypto.compressor_pypto(**case.arguments | changes | {name: state.tensor for name, state in states.items()})
    assert out.isfinite().all()
    for name, state in states.items():
        expect_same(state.read(name), before, name)


def test_wrong_arguments_are_named_and_change_nothing():
    case = Blocks(CPU, 4, True, [3, 6], 2)
    pypto.check_args(**case.arguments)
    wrong = [("ratio", 8), ("rope_head_dim", 32), ("rotate", False), ("x", case.host["x"].repeat(1, 3, 1))]
    wrong += [("x", case.host["x"][..., :68]), ("sin", case.host["sin"][:2]), ("wkv", case.host["wkv"][:, :64])]
    for name, tensor in case.host.items():
        wrong += [(name, tensor.double()), (name, tensor[None])]
    for name, value in wrong:
        for call in (pypto.check_args, pypto.compressor_pypto):
            with pytest.raises(AssertionError, match=rf"(^|with |, ){name}\b"):
                call(**case.arguments | {name: value})
    with pytest.raises(AssertionError, match="rotate must be a bool"):
        pypto.check_args(**case.arguments | {"rotate": 1})
    for name, tensor in case.host.items():
        expect_same(case.arguments[name], tensor, name)


def test_registration():
    case, operator = Blocks(CPU, 4, True, [3, 6, 0], 3), torch.ops.pypto.compressor.default
    assert [each.name for each in operator._schema.arguments if each.is_write] == ["kv_state", "score_state"]
    out = operator(**moved(case.arguments, "meta"))
    assert (out.shape, out.dtype, out.device.type) == ((5, 128), torch.bfloat16, "meta")
    for name in ("kv_state", "score_state"):
        case.arguments[name].nan_to_num_()
    assert set(torch.library.opcheck(operator, tuple(case.arguments.values())).values()) == {"SUCCESS"}


def check_at_other_lengths(device, ratio, prepared):
    case, results = Blocks(device, ratio, True, STARTS, 1), []

    def call():
        results[:] = [pypto.compressor_pypto(**case.arguments)]

    run = prepared(call)
    for _ in range(3):
        run()
        case.expect_step(*results)
        case.advance()


def test_the_call_compiles():
    check_at_other_lengths(CPU, 4, compiled)


@pytest.mark.parametrize("ratio", [4, 128])
def test_the_call_replays_at_other_lengths(cuda, ratio):
    check_at_other_lengths(cuda, ratio, captured)


@property_of("compress_blocks")
def test_any_call(device, draw):
    ratio, rotate = draw.choice([(4, False), (4, True), (128, False)])
    starts = [draw.choice([-1, draw.randrange(700), 128 * draw.randint(1, 5) - 1]) for _ in range(draw.size(1, 12))]
    case = Blocks(device, ratio, rotate, starts, draw.size(1, 4), hidden=8 * draw.size(1, 20))
    # The body of the registered operator, inside which no call can be watched.
    case.expect_step(pypto._compress(*case.arguments.values()))
