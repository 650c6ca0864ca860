"""The hidden states of a run, a few tokens at a time, so that a long context takes no more memory than a short one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch

from csakit.layer.files import open_tensors

_NAME = "hidden_states"
_VALUES_AT_A_TIME = 1 << 24


@dataclass
class Hidden(ABC):
    batch: int
    tokens: int
    width: int
    batched: bool
    """Whether results have a batch dimension."""

    @abstractmethod
    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """These tokens of every request: bf16 `[batch, stop - start, width]`."""


class SeededHidden(Hidden):
    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        # Seed 0 makes the weights.
        generator = torch.Generator(device).manual_seed(start + 1)
        return torch.randn(self.batch, stop - start, self.width, generator=generator, device=device).bfloat16()


class StoredHidden(Hidden):
    """The tensor `hidden_states` of a safetensors file. All of it is validated at once."""

    def __init__(self, path: Path, width: int) -> None:
        with open_tensors(path) as file:
            if _NAME not in (names := file.keys()):
                raise ValueError(f"tensor {_NAME} is missing from {path}, which has {', '.join(names[:4]) or 'none'}")
            stored = file.get_slice(_NAME)
            shape, dtype = stored.get_shape(), stored.get_dtype()
        subject = f"tensor {_NAME} in {path}"
        if len(shape) not in (2, 3) or shape[-1] != width:
            raise ValueError(f"{subject} must be [tokens, {width}] or [batch, tokens, {width}], but is {shape}")
        if 0 in shape:
            raise ValueError(f"{subject} is empty: its shape is {shape}")
        if dtype not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{subject} must be BF16, F16, F32 or F64, but is {dtype}")
        super().__init__(shape[0] if len(shape) == 3 else 1, shape[-2], width, batched=len(shape) == 3)
        self._path = path
        step = max(1, _VALUES_AT_A_TIME // (self.batch * width))
        for start in range(0, self.tokens, step):
            finite = self.read(start, min(start + step, self.tokens), torch.device("cpu")).isfinite().all(2)
            if not finite.all():
                request, token = (~finite).nonzero()[0].tolist()
                raise ValueError(f"{subject} is not finite in bf16, at token {start + token} of request {request}")

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        with open_tensors(self._path) as file:
            stored = file.get_slice(_NAME)
            rows: torch.Tensor = stored[:, start:stop] if self.batched else stored[start:stop][None]
        # A copy, because the file need not align its data as the kernels do.
        return rows.to(device, torch.bfloat16, copy=True)
