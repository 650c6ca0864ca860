"""Rows of scores that mislead one way of selecting or another. Each takes the row's length and k."""

import torch


def _scattered(background, values):
    background[torch.randperm(len(background))[: len(values)]] = values[: len(background)]
    return background


def _any_bits(n, k):
    return torch.randint(-(2**31), 2**31, (n,), dtype=torch.int32).view(torch.float32)


def _crowded_bin(n, k):
    row = torch.where(torch.rand(n) < 0.8, 64 + torch.rand(n) / 4, torch.randn(n))
    return _scattered(row, 100 + torch.rand(k // 2))


def _specials(n, k):
    values = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 3.4e38, -3.4e38, 0.0, -0.0])
    return _scattered(torch.randn(n), values.repeat(k // 8 + 1))


def _late_winners(n, k):
    row = torch.ones(n)
    row[n - k // 3 :] = 2
    return row


def _one_run(n, k):
    row = torch.randn(n)
    row[n // 3 : n // 3 + k + k // 2] += 20
    return row


def _every(step, shift):
    """Even sampling sees only the raised or lowered scores, or none of them."""
    return lambda n, k: torch.randn(n) + shift * (torch.arange(n) % step == 0)


DISTRIBUTIONS = {
    "normal": lambda n, k: torch.randn(n),
    "uniform": lambda n, k: torch.rand(n),
    "negative hump": lambda n, k: torch.randn(n) / 2 - 4.5,
    "normal in bf16": lambda n, k: torch.randn(n).bfloat16().float(),
    "narrow band": lambda n, k: 1 + torch.randperm(n) * 2.0**-23,
    "narrow negative band": lambda n, k: -1000 - torch.randperm(n) * 2.0**-14,
    "last bit only": lambda n, k: 1 + torch.randint(2, (n,)) * 2.0**-23,
    "tiny": lambda n, k: torch.randn(n) * 2.0**-40,
    "subnormal": lambda n, k: torch.randint(1 << 20, (n,), dtype=torch.int32).view(torch.float32),
    "above fp16": lambda n, k: 1e5 + torch.rand(n) * 1e30,
    "any bits": _any_bits,
    "crowded bin": _crowded_bin,
    "winners above zeros": lambda n, k: _scattered(torch.zeros(n), 1 + torch.rand(k // 4)),
    "winners after ties": _late_winners,
    "both zeros": lambda n, k: _scattered(torch.randn(n).sign() * 0, torch.randn(k)),
    "few values": lambda n, k: torch.randint(-3, 4, (n,)).float(),
    "all equal": lambda n, k: torch.full((n,), -2.5),
    "rising": lambda n, k: torch.arange(n).float(),
    "falling": lambda n, k: -torch.arange(n).float(),
    "one run": _one_run,
    "every 16th high": _every(16, 10),
    "every 256th high": _every(256, 10),
    "every 4th low": _every(4, -10),
    "specials": _specials,
    "half NaN": lambda n, k: torch.where(torch.rand(n) < 0.5, torch.nan, torch.inf),
    "all NaN": lambda n, k: (_any_bits(n, k).view(torch.int32) | 0x7FC00000).view(torch.float32),
    "all -inf": lambda n, k: torch.full((n,), -torch.inf),
    "mostly -inf": lambda n, k: _scattered(torch.full((n,), -torch.inf), torch.randn(k - k // 8)),
}
