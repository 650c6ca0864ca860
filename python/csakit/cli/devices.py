"""The `--device` option."""

import platform
from typing import Annotated

import torch
import typer

from csakit.ops.library import backend, backends

DeviceOption = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. By default a GPU, if one is usable."),
]


def gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]


def choose_device(name: str | None) -> torch.device:
    """The device that the option names, made current."""
    devices = {str(gpu): gpu for gpu in gpus()} | {"cpu": torch.device("cpu")}
    name = next(each for each, device in devices.items() if backends(device)) if name is None else name
    device = devices.get("cuda:0" if name == "cuda" else name)
    if device is None:
        reason = "PyTorch sees no such GPU" if name.startswith("cuda") else "unknown device"
        raise ValueError(f"--device {name}: {reason}; choose from {', '.join(devices)}")
    if not backends(device):
        raise ValueError(f"--device {name}: {refusal(device)}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def refusal(device: torch.device) -> str | None:
    """Why csakit cannot use a device, if it cannot."""
    try:
        backend(device)
    except RuntimeError as error:
        return str(error)
    return None


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
