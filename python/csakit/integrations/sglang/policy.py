"""Decides which hooks are installed, and which calls they take."""

import os
import re
from importlib import import_module
from typing import Literal, get_args

import torch

from csakit.integrations.sglang.calls import Call
from csakit.integrations.sglang.faster import FASTER, MEASURED_ON, MEASURED_PATH
from csakit.ops.library import backend, backends

Switch = Literal["auto", "on", "off"]

# The seams use private names, and plans and caches are shared with the stock kernels byte for byte.
KNOWN_RELEASES = ("1.0.1",)


def read_switch() -> Switch:
    setting = os.environ.get("CSAKIT_SGLANG") or "auto"
    switches: tuple[Switch, ...] = get_args(Switch)
    for switch in switches:
        if setting == switch:
            return switch
    raise ValueError(f"CSAKIT_SGLANG must be auto, on or off, but is {setting!r}")


def obstacle(switch: Switch) -> str | None:
    """Why no hook is installed at all."""
    if switch == "off":
        return "CSAKIT_SGLANG is off"
    if torch.version.hip:
        return "it has no kernels for ROCm"
    version = import_module("sglang").__version__
    if re.sub(r"(\.post\d+)?(\+.*)?$", "", version) not in KNOWN_RELEASES:
        return f"it knows SGLang {', '.join(KNOWN_RELEASES)}, but this is {version}"
    return None


def conditions(name: str, switch: Switch) -> str | None:
    """The calls that a hook takes, in words. None if there are none."""
    if switch == "on":
        return "forced on"
    return f"{' or '.join(map(str, FASTER[name]))}, on {MEASURED_ON}" if name in FASTER else None


def is_measured(device: torch.device) -> bool:
    """Whether `FASTER` holds for a device."""
    return device.type == "cuda" and MEASURED_PATH in backends(device) and backend(device) == MEASURED_PATH


def takes(name: str, switch: Switch, call: Call) -> bool:
    """Whether an installed hook takes a call."""
    if switch == "on":
        wanted = call.device.type in ("cpu", "cuda") and bool(backends(call.device))
    else:
        wanted = any(call in calls for calls in FASTER[name]) and is_measured(call.device)
    # Deterministic inference promises a request the same bits in any batch, which SGLang's own kernels see to.
    return wanted and not import_module("sglang.srt.batch_invariant_ops").is_batch_invariant_mode_enabled()
