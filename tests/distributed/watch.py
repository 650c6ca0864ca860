"""Watches what a call exchanges and allocates."""

import weakref
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def place():
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise every rank spends seconds on importing the compiler.


class Exchanges(Watcher):
    """Counts collectives, and the bytes that they bring from other ranks."""

    def __init__(self):
        super().__init__()
        self.count = self.received = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            _, size = place()
            self.count += 1
            self.received += sum(output.nbytes for output in tree_leaves(args[0])) // size * (size - 1)
        return func(*args, **kwargs or {})


class Allocations(Watcher):
    """The most bytes that torch's operators held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        made = [each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)]
        self._live.update(storage for storage in made if not any(storage is other for other in given))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


@contextmanager
def never_waiting(device):
    """Makes it an error to wait for a GPU. Gloo stages CUDA tensors through the host, so it is let off."""
    strict = device.type == "cuda" and not (dist.is_initialized() and dist.get_backend() == "gloo")
    if strict:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield strict
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode("default")
