"""`csakit info`."""

import json
from importlib.metadata import version
from typing import Annotated

import torch
import typer

from csakit.cli.devices import choose_device, describe, gpus
from csakit.cli.output import console
from csakit.ops.library import backend, backends


def info(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show the devices, and the code path that each one takes."""
    versions = {"csakit": version("csakit"), "torch": str(torch.__version__)}
    default = choose_device(None)
    devices = {device: backend(device) if backends(device) else None for device in (torch.device("cpu"), *gpus())}
    if as_json:
        listed = [
            {"device": str(device), "name": describe(device), "backend": path, "backends": backends(device)}
            for device, path in devices.items()
        ]
        print(json.dumps({**versions, "default_device": str(default), "devices": listed}))
        return
    out = console()
    out.print(", ".join(f"{name} {number}" for name, number in versions.items()), style="bold")
    for device, path in devices.items():
        paths = f"path {path}, of {', '.join(backends(device))}" if path else "this build has no kernels for it"
        out.print(f"{device!s:<8}{describe(device)}: {paths}{' (default)' * (device == default)}")
    if not gpus():
        out.print(f"{'cuda':<8}PyTorch sees no GPU")
