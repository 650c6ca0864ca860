"""Loads the C++ library and registers each of its operators as `torch.ops.csakit.<name>`.

The operators return nothing and declare what they write. Their schemas come from the C++ descriptions. `native`
has a function for each, which skips torch's dispatcher unless something watches it: that halves a call's host time.
Keywords cost another 1 to 3 µs, so the calls of a decode step list their arguments in the schema's order.
"""

from collections.abc import Callable
from contextvars import ContextVar
from importlib.metadata import distribution
from types import NoneType, SimpleNamespace

import torch
import tvm_ffi
from torch._C import _are_functorch_transforms_active as _transforms
from torch._C import _is_torch_function_mode_enabled as _function_mode
from torch._C import _is_tracing as _tracing
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch._C._autograd import _profiler_enabled as _profiling
from torch.compiler import is_compiling

Device = torch.device | str | int

_module = tvm_ffi.load_module(str(distribution("csakit").locate_file("csakit/lib/libcsakit_ffi.so")))
_library = torch.library.Library("csakit", "DEF")
_COUNTER_BYTES: int = _module.counter_bytes()
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, NoneType, bool, int, float, str})
_measured: ContextVar[list[int] | None] = ContextVar("csakit_measured", default=None)


def workspace(size: int = 256 << 20, device: Device = "cpu") -> torch.Tensor:
    """`size` bytes of scratch memory for any operator's `workspace` argument.

    Calls on one stream may share it; calls that can run at the same time may not.
    """
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    memory[:_COUNTER_BYTES].zero_()
    return memory


def workspace_bytes(calls: Callable[[], object]) -> int:
    """The size of the workspace with which every operator in `calls()` is fastest, or 0 if none takes one.

    The function is called, but csakit's operators in it do not run, so it must not depend on their results. The size
    follows from shapes, options, the code path and on a CPU the thread count, never from a tensor's content.
    """
    sizes = [0]
    token = _measured.set(sizes)
    try:
        calls()
    finally:
        _measured.reset(token)
    return max(sizes)


def new_like(tensor: torch.Tensor) -> torch.Tensor:
    """A dense output of the same shape. `new_empty` takes twice as long, since it parses the shape."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def backend(device: Device = "cpu") -> str:
    """The code path that operators take on a device. The environment variable `CSAKIT_BACKEND` can lower it."""
    return str(_module.chosen_backend(_cuda_ordinal(device)))


def backends(device: Device = "cpu") -> list[str]:
    """The code paths that this build can run on a device, lowest first."""
    return [str(name) for name in _module.supported_backends(_cuda_ordinal(device))]


def _cuda_ordinal(device: Device) -> int:
    device = torch.device(device)
    if device.type == "cpu":
        return -1
    if device.type != "cuda":
        raise ValueError(f"csakit runs on CPUs and CUDA GPUs, not on {device}")
    return torch.cuda.current_device() if device.index is None else device.index


def _is_watched() -> bool:
    """Whether a mode, a transform, the tracer or the profiler expects to see every operator."""
    return bool(_dispatch_modes() or _function_mode() or _transforms() or _tracing() or _profiling())


def _with_shortcut(operator: "torch._ops.OpOverload", kernel: Callable[..., None]) -> Callable[..., None]:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}

    def call(*args: object, **kwargs: object) -> None:
        if not is_compiling() and not _is_watched():
            named = defaults | kwargs if kwargs else defaults
            listed = args + tuple(named.values())[len(args) :] if kwargs else args
            if len(named) == len(defaults) and _PLAIN_TYPES.issuperset(map(type, listed)):
                try:
                    kernel(*listed)
                except (BufferError, RuntimeError, TypeError) as error:
                    # Nothing has run in these cases. The dispatcher names a wrong argument, and serves meta tensors.
                    if not isinstance(error, TypeError) and not any(getattr(arg, "is_meta", False) for arg in listed):
                        raise
                else:
                    return
        operator(*args, **kwargs)

    return call


def _register(schema: str, call: Callable[..., int], measure: Callable[..., int]) -> tuple[str, Callable[..., None]]:
    name = _library.define(schema)

    def kernel(*args: object) -> None:
        threads = torch.get_num_threads()
        if (sizes := _measured.get()) is not None:
            sizes.append(measure(threads, *args))
        elif wanted := call(threads, None, *args):
            device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
            call(threads, workspace(wanted, device), *args)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"csakit::{name}", lambda *args, **kwargs: None, lib=_library)
    return name, _with_shortcut(getattr(torch.ops.csakit, name).default, kernel)


native = SimpleNamespace(**dict(_register(str(schema), *functions) for schema, *functions in _module.operators()))
