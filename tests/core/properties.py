"""Seeded property tests. A family's test file has one for each of its operators:

    @property_of("topk")
    def test_any_call(device, draw): ...

The body draws a call and compares its result with the reference. Meanwhile the operator's arguments are moved to
random places between guards. The call is then repeated with each kind of mistake, which must be refused with nothing
written, or else touch nothing outside the arguments.
"""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

import csakit
from tests.core.calls import Call
from tests.core.mistakes import MISTAKES
from tests.core.placement import Placer
from tests.reference.compare import bits, expect_same

# Wild contents can make these write one place twice, and then threads decide what stays.
_SCATTERING = {"compress", "compress_blocks", "decode_step", "address_tokens", "finish_entries", "finish_tokens"}
_SCATTERING |= {"store_entries"}
_TRUSTING = {"copy_entries"}


class Draw(random.Random):
    def flip(self, chance=0.5):
        return self.random() < chance

    def size(self, low, high):
        """Of any magnitude, and often at either end or beside a power of two."""
        value = round((low + 1) * ((high + 1) / (low + 1)) ** self.random()) - 1
        edge = (1 << value.bit_length()) + self.randint(-1, 1)
        return min(max(self.choices([value, edge, low, high], [12, 6, 1, 1])[0], low), high)

    def sizes(self, count, low, high):
        return [self.size(low, high) for _ in range(count)]

    def floats(self):
        return self.choice([torch.bfloat16, torch.float16, torch.float32])

    def indices(self, values):
        return torch.as_tensor(values).to(self.choice([torch.int32, torch.int64]))


class _Placing(TorchFunctionMode):
    """Moves the arguments of one operator's calls, and keeps host copies of the calls as they were given."""

    def __init__(self, operator, placer):
        super().__init__()
        self._operator, self._placer, self.calls = getattr(torch.ops.csakit, operator).default, placer, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        __tracebackhide__ = True
        if func is not self._operator:
            return func(*args, **kwargs or {})
        call = Call.of(func, args, kwargs)
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in call.tensors.items() if name != "workspace"}
        self.calls.append(Call(func, call.arguments | copies | dict.fromkeys(call.tensors.keys() - copies)))
        for name, output in self._placer.run(Call(func, call.arguments | copies)).items():
            bits(call.arguments[name]).copy_(bits(output))
        return None


def expect_harmless(operator, call, placer, device):
    """What lies around the arguments must not show in the results."""
    __tracebackhide__ = True
    try:
        outputs = placer.run(call)
        if operator in _SCATTERING and device.type == "cuda":
            return
        for name, output in placer.run(call, byte=0).items():
            expect_same(output, outputs[name], f"{name}, between zeros against between NaN")
    except (ValueError, TypeError) as error:
        if not str(error).startswith(f"{operator}: "):
            raise


def _run_case(operator, body, device, draw):
    __tracebackhide__ = True
    torch.manual_seed(draw.getrandbits(32))
    torch.set_num_threads(draw.choice([1, 1, 2, 3]))
    placer = Placer(draw, device)
    with _Placing(operator, placer) as placing:
        body(device, draw)
    assert placing.calls, f"the test did not call {operator}"
    torch.set_num_threads(1)
    for mistake in [] if operator in _TRUSTING else MISTAKES:
        call = draw.choice(placing.calls)
        changes = mistake(call, draw)
        try:
            expect_harmless(operator, Call(call.operator, call.arguments | changes), placer, device)
        except Exception as error:
            shown = {name: list(value.shape) if torch.is_tensor(value) else value for name, value in changes.items()}
            error.add_note(f"after {mistake.__name__}: {shown}")
            raise


def property_of(operator):
    """Every path gets other cases. `--cases` sets how many, and `--first-case` where they start."""

    def decorate(body):
        @pytest.mark.properties
        @pytest.mark.sanitize
        def test(device, pytestconfig):
            __tracebackhide__ = True
            first, threads = pytestconfig.option.first_case, torch.get_num_threads()
            for case in range(first, first + pytestconfig.option.cases):
                try:
                    _run_case(operator, body, device, Draw(f"{operator} {csakit.backend(device)} {case}"))
                except Exception as error:
                    error.add_note(f"repeat this with --first-case {case} --cases 1")
                    raise
                finally:
                    torch.set_num_threads(threads)

        return test

    return decorate
