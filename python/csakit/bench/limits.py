"""The least time in which a device can do some work."""

from dataclasses import dataclass
from functools import cache

import torch

from csakit.bench.timing import microseconds


@dataclass(frozen=True)
class Work:
    """The bytes that must move, and the arithmetic of the products, by the format that they can run in."""

    bytes: int = 0
    bf16_flops: int = 0
    fp8_flops: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.bf16_flops + other.bf16_flops, self.fp8_flops + other.fp8_flops)


@dataclass(frozen=True)
class Rates:
    """Per second."""

    bytes: float
    bf16_flops: float
    fp8_flops: float

    def limit(self, work: Work) -> float:
        """In microseconds."""
        arithmetic = work.bf16_flops / self.bf16_flops + work.fp8_flops / self.fp8_flops
        return 1e6 * max(work.bytes / self.bytes, arithmetic)


H100 = Rates(bytes=3.0e12, bf16_flops=800e12, fp8_flops=1600e12)


def rates_of(device: torch.device) -> Rates:
    """Fixed for the H100, so that published limits do not move. Measured elsewhere."""
    if device.type == "cpu":
        flops = cpu_product()[1]
        return Rates(_copy_rate(device), flops, flops)
    if "H100 80GB HBM3" in torch.cuda.get_device_name(device):
        return H100
    flops = _product_rate(8192, torch.bfloat16, device)
    has_fp8 = torch.cuda.get_device_capability(device) >= (8, 9)
    return Rates(_copy_rate(device), flops, 2 * flops if has_fp8 else flops)


@cache
def cpu_product() -> tuple[torch.dtype, float]:
    """The dtype in which torch multiplies matrices fastest on this CPU, and that rate."""
    rates = {dtype: _product_rate(768, dtype, torch.device("cpu")) for dtype in (torch.float32, torch.bfloat16)}
    return max(rates.items(), key=lambda item: item[1])


def _copy_rate(device: torch.device) -> float:
    source, target = torch.ones(2, 64 << 20, device=device)
    return 2e6 * int(source.nbytes) / microseconds(lambda _: target.copy_(source), 4, device)


def _product_rate(size: int, dtype: torch.dtype, device: torch.device) -> float:
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    return 2e6 * size * size * size / microseconds(lambda _: torch.mm(left, right.T, out=product), 2, device)
