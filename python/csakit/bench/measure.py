"""Measures a row: csakit, then the peer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

import torch

from csakit.bench.cases import Case
from csakit.bench.limits import Rates
from csakit.bench.rows import Row
from csakit.bench.timing import Call, Timing, microseconds

# For each kind of device, the peers and the packages that they need. `peer_<name>.py` has their calls.
_PEERS: dict[str, dict[str, tuple[str, ...]]] = {
    "cpu": {"torch": ("torch",)},
    "cuda": {"sglang": ("sglang", "deep_gemm")},
}


@dataclass
class Result:
    """Times are microseconds a call. A peer that cannot do the row's work is in neither dictionary."""

    name: str
    us: float
    limit_us: float
    peer_us: dict[str, float] = field(default_factory=dict)
    peer_errors: dict[str, str] = field(default_factory=dict)


def installed_peers(device: torch.device) -> list[str]:
    return [name for name, packages in _PEERS[device.type].items() if all(map(find_spec, packages))]


def measure(row: Row, device: torch.device, rates: Rates, peers: list[str], timing: Timing = Timing.GRAPH) -> Result:
    torch.manual_seed(0)
    case = row.case(device)
    if timing == Timing.GRAPH and not case.capturable:
        timing = Timing.EAGER
    result = Result(row.name, microseconds(case, case.layers, device, timing), rates.limit(row.work))
    for peer in peers:
        try:
            call_for: Callable[[Case], Call | None] = import_module(f"csakit.bench.peer_{peer}").call_for
            if call := call_for(case):
                result.peer_us[peer] = microseconds(call, case.layers, device, timing)
        except Exception as error:  # Another package may fail in any way, and that must not cost the other rows.
            result.peer_errors[peer] = f"{type(error).__name__}: {error}"
    return result
