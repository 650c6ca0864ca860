"""Allocates caches and compressor state. docs/formats.md gives the layouts."""

from typing import Literal

import torch

from csakit.ops.library import Device

Format = Literal["fp8", "bf16", "fp4"]

_ENTRY_BYTES = {("fp8", 512): 584, ("bf16", 512): 1024, ("fp8", 128): 132, ("bf16", 128): 256, ("fp4", 128): 68}


def window_of(ratio: int) -> int:
    """The tokens that one entry pools."""
    return 8 if ratio == 4 else ratio


def page_bytes(width: int, format: Format = "fp8", page_size: int = 64) -> int:
    """The size of a cache page that holds `page_size` entries of `width` channels."""
    if (format, width) not in _ENTRY_BYTES:
        raise ValueError(f"there is no {format!r} cache of width {width}: choose from {list(_ENTRY_BYTES)}")
    size = page_size * _ENTRY_BYTES[format, width]
    return -(-size // 576) * 576 if (format, width) == ("fp8", 512) else size


def new_cache(
    pages: int, width: int, format: Format = "fp8", page_size: int = 64, device: Device = "cpu"
) -> torch.Tensor:
    """A zeroed cache, uint8 `[pages, page bytes]`."""
    return torch.zeros(pages, page_bytes(width, format, page_size), dtype=torch.uint8, device=device)


def new_state(
    slots: int,
    ratio: int,
    width: int,
    *,
    ring_size: int | None = None,
    online: bool = False,
    dtype: torch.dtype = torch.float32,
    device: Device = "cpu",
) -> torch.Tensor:
    """One compressor's state for `slots` requests. `ring_size` and `online` must match the plans'."""
    if online:
        return torch.zeros(slots, 1, 3 * width, dtype=dtype, device=device)
    pages = slots * (ring_size or window_of(ratio)) // ratio
    return torch.zeros(pages, ratio, (4 if ratio == 4 else 2) * width, dtype=dtype, device=device)


def as_table(freqs: torch.Tensor) -> torch.Tensor:
    """Rotary angles as float32 `[positions, 64]`. They may be given as complex64 `[positions, 32]` too."""
    if freqs.dtype == torch.complex64 and freqs.stride()[-1:] == (1,):
        return freqs.view(torch.float32)
    return torch.view_as_real(freqs).flatten(-2) if freqs.is_complex() else freqs
