"""`csakit info`."""

import json
from importlib.metadata import version
from typing import Annotated

import torch
import typer

from csakit.cli.devices import choose_device, describe, gpus, refusal
from csakit.cli.output import console
from csakit.integrations.sglang.faster import MEASURED_ON
from csakit.integrations.sglang.policy import is_measured, read_switch
from csakit.integrations.sglang.status import Status, status
from csakit.ops.library import backend, backends


def info(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show the devices, the code path that each one takes, and what csakit replaces in SGLang."""
    versions = {"csakit": version("csakit"), "torch": str(torch.__version__)}
    default = choose_device(None)
    devices = {device: backend(device) if backends(device) else None for device in (torch.device("cpu"), *gpus())}
    sglang = status()
    if as_json:
        listed = [
            {"device": str(device), "name": describe(device), "backend": path, "backends": backends(device)}
            for device, path in devices.items()
        ]
        print(json.dumps({**versions, "default_device": str(default), "devices": listed, "sglang": sglang}))
        return
    out = console()
    out.print(", ".join(f"{name} {number}" for name, number in versions.items()), style="bold")
    for device, path in devices.items():
        paths = f"path {path}, of {', '.join(backends(device))}" if path else refusal(device)
        out.print(f"{device!s:<8}{describe(device)}: {paths}{' (default)' * (device == default)}")
    if not gpus():
        out.print(f"{'cuda':<8}PyTorch sees no GPU")
    first, *details = _describe_plugin(sglang)
    out.print(f"{'sglang':<8}{first}")
    for line in details:
        out.print(f"{'':<8}{line}")


def _describe_plugin(sglang: Status | None) -> list[str]:
    if sglang is None:
        return ["not installed, so the plugin does nothing"]
    release = f"{sglang['version']}: " if sglang["version"] else ""
    if sglang["problem"]:
        return [f"{release}the plugin replaces nothing: {sglang['problem']}"]
    names: dict[str, list[str]] = {}
    for name, hook in sglang["hooks"].items():
        names.setdefault(f"{'csakit' if hook['applied'] else 'stock'} ({hook['detail']})", []).append(name)
    applied = sum(hook["applied"] for hook in sglang["hooks"].values())
    summary = f"{release}{applied} of {len(sglang['hooks'])} hooks applied"
    if applied and read_switch() == "auto" and not any(map(is_measured, gpus())):
        summary += f", but no GPU here takes the {MEASURED_ON} path, so every call runs the stock code"
    return [summary, *(f"{outcome}: {', '.join(group)}" for outcome, group in names.items())]
