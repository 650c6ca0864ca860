"""A process group, and the exchanges that this package makes on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """The ranks of `group`, by default all. Where `torch.distributed` is not initialised, this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None", verify: bool) -> None:
        self._group, self._verify = group, verify
        self._alone = group is None and not (dist.is_available() and dist.is_initialized())
        self.rank = 0 if self._alone else dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")
        self.size = 1 if self._alone else dist.get_world_size(group)

    def all_gather(self, mine: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked."""
        if self._alone or not mine.numel():
            return mine.expand(self.size, *mine.shape)
        everyones = mine.new_empty((self.size, *mine.shape))
        dist.all_gather_into_tensor(_bytes(everyones), _bytes(mine), self._group)
        return everyones

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Sends `parts[r]` to rank r, and stacks what arrives."""
        if self._alone:
            return parts
        arrived = parts.new_empty(parts.shape)
        dist.all_to_all_single(_bytes(arrived), _bytes(parts), group=self._group)
        return arrived

    @contextmanager
    def checking(self, call: str, **shared: object) -> Iterator[None]:
        """Surrounds a call's checks. When verifying, all ranks raise if one does, or if `shared` values differ."""
        verify = self._verify and not self._alone
        fault = None
        try:
            yield
        except (TypeError, ValueError) as error:
            fault = (TypeError if isinstance(error, TypeError) else ValueError), str(error)
            if not verify:
                raise fault[0](f"{call}: {error}") from None
        if not verify:
            return
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, (fault, {"the call": call} | shared), self._group)
        for rank, (fault, values) in enumerate(reports):
            if fault is not None:
                raise fault[0](f"{values['the call']} on rank {rank}: {fault[1]}")
        for rank, (_, values) in enumerate(reports):
            for name, first in reports[0][1].items():
                if values[name] != first:
                    raise ValueError(
                        f"ranks must agree on {name}: rank 0 has {first}, but rank {rank} has {values[name]}"
                    )


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Flat bytes suit every back end, whatever the dtype. A contiguous tensor is not copied."""
    return tensor.contiguous().view(-1).view(torch.uint8)
