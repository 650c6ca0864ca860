"""Workspaces that are kept from call to call, which saves a GPU the launch that zeroes a new one."""

from collections.abc import Callable

import torch

from csakit.ops.library import workspace, workspace_bytes


class Scratch:
    """For calls that run in turn. Each kind of call keeps the workspace that it first got, since a graph may hold it.

    `largest` has each device's largest so far, which later kinds share if it suffices. Others may share that too.
    """

    def __init__(self, largest: dict[torch.device, torch.Tensor] | None = None) -> None:
        self.largest = {} if largest is None else largest
        self._kept: dict[object, torch.Tensor] = {}

    def fitting(
        self, kind: object, calls: Callable[[], object], device: torch.device, least: int = 0
    ) -> torch.Tensor | None:
        """A workspace for `calls()`, or None if they must allocate their own. A new one has `least` bytes or more.

        `kind` stands for all that their size depends on.
        """
        if kind not in self._kept:
            size = workspace_bytes(calls)
            if device not in self.largest or len(self.largest[device]) < size:
                # One made in a capture would be zeroed only when that graph is replayed, and others might come first.
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return None
                # Tensors that were made in inference mode could not be written outside it.
                with torch.inference_mode(False):
                    self.largest[device] = workspace(max(size, least), device)
            self._kept[kind] = self.largest[device]
        return self._kept[kind]
