"""Workspaces that are kept from call to call, which saves a GPU the launch that zeroes a new one."""

from collections.abc import Callable

import torch

from csakit.ops.library import workspace, workspace_bytes


class Scratch:
    """For calls that run in turn. Those on one device share the largest workspace that any has needed so far."""

    def __init__(self) -> None:
        self._largest: dict[torch.device, torch.Tensor] = {}

    def fitting(self, calls: Callable[[], object], device: torch.device) -> torch.Tensor | None:
        """A workspace for `calls()`, or None if they must allocate their own. Keep it as long as a graph uses it."""
        size, largest = workspace_bytes(calls), self._largest.get(device)
        if largest is not None and len(largest) >= size:
            return largest
        # One made during a capture would be zeroed only when that graph is replayed, and others might use it first.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        # Tensors that were made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._largest[device] = workspace(size, device)
        return self._largest[device]
