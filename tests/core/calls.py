"""A sound call of each native operator and variant, recorded from the public functions."""

from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode

import csakit
from tests.attend.cases import Attention, Listed
from tests.compress.layer import Layer
from tests.core.harness import Workspace, ints, moved
from tests.dropin import calls as dropin
from tests.reference.compare import expect_same
from tests.reference.rows import random_freqs
from tests.select.cases import Scoring
from tests.step.cases import SelectingLayer


@dataclass
class Call:
    operator: torch._ops.OpOverload
    arguments: dict[str, object]

    @classmethod
    def of(cls, operator, args, kwargs):
        names = [argument.name for argument in operator._schema.arguments]
        return cls(operator, dict(zip(names, args, strict=False)) | (kwargs or {}))

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if torch.is_tensor(value)}

    @property
    def written(self):
        """The names of the outputs that the schema declares. What is left in a workspace is no output."""
        declared = [argument.name for argument in self.operator._schema.arguments if argument.is_write]
        return [name for name in declared if name in self.tensors and name != "workspace"]

    def copy(self, **changes):
        return Call(self.operator, self.arguments | {n: t.clone() for n, t in self.tensors.items()} | changes)

    def run(self):
        self.operator(**self.arguments)
        return self

    def expect_same_as(self, other, what):
        """Inputs too, which must not change."""
        __tracebackhide__ = True
        for name, wanted in other.tensors.items():
            if name != "workspace":
                expect_same(self.arguments[name], wanted, f"{name}, {what}")


class Recorder(TorchFunctionMode):
    """Keeps the last csakit call, with its arguments as they were before it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "namespace", None) == "csakit":
            self.last = Call.of(func, args, kwargs).copy()
        return func(*args, **kwargs or {})


def _plan(device, new_lens):
    layer = Layer(device, [3, 30, 7], 9, main=None, window_page_size=16)
    step = layer.begin(new_lens, rows=new_lens and 16)
    return lambda: layer.plan(step)


def _compress(device, new_lens, **options):
    layer = Layer(device, [127, 126, 255], 300, pooled_dtype=torch.float32, **options)
    arguments = layer.arguments(layer.begin(new_lens))
    return lambda: csakit.compress(**arguments)


def _prepare(device, format):
    inputs = torch.randn(5, 16, 128).bfloat16(), torch.randn(5, 16), ints([3, 1, 4, 1, 5]), random_freqs(6)
    return lambda: csakit.prepare_queries(*(tensor.to(device) for tensor in inputs), format=format)


def _scores(device, format, page_size):
    arguments = Scoring(format, [300, 299, 70], [1, 1, 0], heads=16, page_size=page_size).arguments(device)
    return lambda: csakit.index_scores(**arguments)


def _topk(device, width):
    table = torch.randint(1000, (2, width // 16), dtype=torch.int32)
    options = {"lengths": ints([width - 9, 50, 900]), "starts": ints([1, 2, 3]), "requests": ints([1, 0, 1])}
    options.update(page_table=table, seq_lens=ints([1, 2, 3]), positions_out=torch.zeros(3, 129, dtype=torch.int32))
    return lambda: csakit.topk(torch.randn(3, width).to(device), 64, pool=2, **moved(options, device))


def _index_topk(device, keys):
    arguments = Scoring("fp4", [keys, keys - 1, 70], [1, 1, 0], heads=16).arguments(device)
    return lambda: csakit.index_topk(**arguments, k=64)


def _step(device, new_lens, keys):
    layer = SelectingLayer(device, [4 * keys - 1, 403, 2], 9, k=64, heads=16, main=None)
    step = layer.begin(new_lens)
    return lambda: layer.decode_step(step, layer.outputs(step), Workspace(4 << 20, device))


def _rope(device):
    q, k, positions = torch.randn(3, 5, 72).bfloat16(), torch.randn(3, 2, 72).bfloat16(), ints([3, 1, 4])
    return lambda: csakit.rope(q.to(device), positions.to(device), random_freqs(5).to(device), k=k.to(device))


def _norm_rope(device):
    inputs = {"heads": torch.randn(3, 5, 512).bfloat16(), "weight": torch.randn(512).bfloat16()}
    return lambda: csakit.norm_rope(**moved(inputs | {"positions": ints([3, 1, 4]), "freqs": random_freqs(5)}, device))


def _store(device):
    inputs = {"rows": torch.randn(3, 512).bfloat16(), "weight": torch.randn(512).bfloat16(), "freqs": random_freqs(5)}
    inputs.update(cache=csakit.new_cache(2, 512), locations=ints([70, -1, 3]), positions=ints([3, 1, 4]))
    return lambda: csakit.store_entries(**moved(inputs, device))


def _load(device):
    cache = torch.randint(60, 126, (2, csakit.page_bytes(512)), dtype=torch.uint8)
    return lambda: csakit.load_entries(cache.to(device), ints([70, -1, 3]).to(device))


def _hash_route(device):
    inputs = torch.randn(3, 20), ints([3, 1, 4]), torch.randint(20, (5, 6), dtype=torch.int32)
    return lambda: csakit.hash_route(*(tensor.to(device) for tensor in inputs), shared_experts=1)


def _swiglu(device, quantized):
    options = {"counts": ints([2, 0, 3]), "scales": torch.zeros(3, 4, 2)} if quantized else {}
    rows = torch.randn(3 if quantized else 1, 4, 512).bfloat16()
    return lambda: csakit.swiglu(rows.to(device), limit=1.5, **moved(options, device))


def _dispatch(device):
    def zeros(dtype, *shape):
        return torch.zeros(shape, device=device).to(dtype)

    buffers = zeros(torch.float8_e4m3fn, 5, 256), zeros(torch.int32, 5, 2)
    routes = csakit.Routes(torch.rand(3, 6).to(device), torch.randint(9, (3, 6), dtype=torch.int32).to(device))
    routes_out = csakit.Routes(zeros(torch.float32, 5, 6), zeros(torch.int64, 5, 6))
    options = {"count": ints([2]).to(device), "tiled_scales": zeros(torch.int32, 2, 128), "tile_rows": 8}
    hidden = torch.randn(3, 256).bfloat16().to(device)
    return lambda: csakit.prepare_dispatch(hidden, *buffers, routes, routes_out, **options)


def _attend(device, format, whole):
    window = Listed.by_table(format, [5, 200, 40], [1, 1, 0], 9, last=128)
    options = {"normalize": True, "rotate": True, "unrotate": True, "requests": ints([1, 1, 0])}
    case = Attention(40, window, Listed.by_indices(format, 70, [70, 0, 33]), **options)
    statistics = {name: torch.zeros(3, 40, device=device) for name in ("lse", "max_logits")}
    return lambda: csakit.sparse_attention(**case.arguments(device), **statistics, batch_invariant=whole)


_MAKERS = {
    "sparse_attention-split": lambda device: _attend(device, "bf16", False),
    "sparse_attention-whole": lambda device: _attend(device, "fp8", True),
    "plan-decode": lambda device: _plan(device, None),
    "plan-prefill": lambda device: _plan(device, [9, 2, 4]),
    "compress-rows-decode": lambda device: _compress(device, None),
    "compress-rows-prefill": lambda device: _compress(device, [130, 2, 5], ratio=128, main=None),
    "compress-pool-4": lambda device: _compress(device, None, index=None, stores=False, ape_by_window=True),
    "compress-pool-128": lambda device: _compress(device, None, ratio=128, index=None, stores=False),
    "compress-hidden-decode": lambda device: _compress(device, None, hidden=72, ratio=128, online=True),
    "compress-hidden-prefill": lambda device: _compress(device, [290, 2, 5], hidden=72),
    "prepare_queries": lambda device: _prepare(device, "fp4"),
    "index_scores-paged": lambda device: _scores(device, "bf16", 16),
    "index_scores-contiguous": lambda device: _scores(device, "fp8", None),
    "topk-short": lambda device: _topk(device, 1024),
    "topk-long": lambda device: _topk(device, 70000),
    "index_topk-short": lambda device: _index_topk(device, 300),
    "index_topk-long": lambda device: _index_topk(device, 9000),
    "decode_step-short": lambda device: _step(device, None, 300),
    "decode_step-long": lambda device: _step(device, None, 9000),
    "decode_step-prefill": lambda device: _step(device, [5, 2, 3], 300),
    **dropin.MAKERS,
    "rope": _rope,
    "norm_rope": _norm_rope,
    "store_entries": _store,
    "load_entries": _load,
    "hash_route": _hash_route,
    "mask_routes": lambda device: lambda: csakit.mask_routes(ints([[1, 2]] * 3).to(device), ints([2]).to(device)),
    "swiglu-plain": lambda device: _swiglu(device, False),
    "swiglu-quantized": lambda device: _swiglu(device, True),
    "prepare_dispatch": _dispatch,
}
CALLS = list(_MAKERS)
every_call = pytest.mark.parametrize("name", CALLS)


def record(name, device):
    call = _MAKERS[name](device)
    with Recorder() as recorder:
        call()
    return recorder.last
