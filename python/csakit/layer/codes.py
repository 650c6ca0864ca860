"""Reads quantised values back, in plain PyTorch. docs/formats.md gives the layouts."""

from typing import Protocol

import torch

from csakit.layer.config import ENTRY_WIDTH, ROTARY_WIDTH
from csakit.ops.formats import Format

ENTRY_GROUP = 64
FP4_GROUP = 32

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Coding(Protocol):
    format: Format
    width: int
    page_size: int


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """The values of UE8M0 bytes, which are float32's exponent field."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def fp4_values(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Decodes uint8 `[..., 64]` codes with their `[..., 4]` exponents."""
    table = torch.tensor([*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)], device=codes.device)
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return values * powers_of_two(scales).repeat_interleave(FP4_GROUP, -1)


def read_pages(coding: Coding, pages: torch.Tensor) -> torch.Tensor:
    """The entries on some pages of a cache, in order: float32 `[pages * page size, width]`."""
    format, width, size = coding.format, coding.width, coding.page_size

    def regions(data_bytes: int, scale_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        data, scales, _ = pages.tensor_split([size * data_bytes, size * (data_bytes + scale_bytes)], 1)
        return data.reshape(-1, data_bytes), scales.reshape(-1, scale_bytes)

    if format == "bf16":
        return pages.reshape(-1, 2 * width).view(torch.bfloat16).float()
    if format == "fp4":
        return fp4_values(*regions(width // 2, width // FP4_GROUP))
    if width != ENTRY_WIDTH:
        codes, scales = regions(width, 4)
        return codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)
    coded = width - ROTARY_WIDTH
    data, exponents = regions(coded + 2 * ROTARY_WIDTH, width // ENTRY_GROUP)
    scales = powers_of_two(exponents).repeat_interleave(ENTRY_GROUP, 1)[:, :coded]
    values = data[:, :coded].view(torch.float8_e4m3fn).float() * scales
    return torch.cat([values, data[:, coded:].view(torch.bfloat16).float()], 1)
