"""The other peer on a CPU: the same PyTorch code under `torch.compile`, which needs a C++ compiler."""

import torch

from csakit.bench import peer_torch
from csakit.bench.cases import Case
from csakit.bench.timing import Call


def call_for(case: Case) -> Call | None:
    """The peer's way to do a case's work, if it has one, compiled for that case's shapes alone."""
    torch.compiler.reset()
    return peer_torch.call_for(case, torch.compile)
