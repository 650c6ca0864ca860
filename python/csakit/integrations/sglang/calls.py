"""Calls, by what the host knows of them. A graph replays a hook's choice, so none of it is a tensor's contents."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Step = Literal["decode", "verify", "prefill", "idle"]


class Call(NamedTuple):
    """Only the seams know more than the device and the rows."""

    device: torch.device
    rows: int
    step: Step | None = None
    ratio: int | None = None
    keys: int = 0
    """The most that a row can have, which in a graph follows from the server's context length."""


@dataclass(frozen=True)
class Calls:
    """A set of calls. None stands for any value."""

    step: Step | None = None
    least_rows: int = 1
    most_rows: int | None = None
    ratio: int | None = None
    least_keys: int = 0

    def __contains__(self, call: Call) -> bool:
        return (
            self.step in (None, call.step)
            and self.ratio in (None, call.ratio)
            and self.least_rows <= call.rows
            and (self.most_rows is None or call.rows <= self.most_rows)
            and self.least_keys <= call.keys
        )

    def __str__(self) -> str:
        most = "or more" if self.most_rows is None else f"to {self.most_rows}"
        ratio = f" at ratio {self.ratio}" if self.ratio else ""
        keys = f" with room for {self.least_keys} keys" if self.least_keys else ""
        return f"{self.step or 'calls'} of {self.least_rows} {most} rows{ratio}{keys}"
