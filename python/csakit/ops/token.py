"""Norms, RoPE and cache stores of single tokens. `include/csakit/token.h` has the full contracts."""

import torch

from csakit.ops.formats import Format, as_table
from csakit.ops.library import native, new_like


def rope(
    q: torch.Tensor,
    positions: torch.Tensor,
    freqs: torch.Tensor,
    *,
    k: torch.Tensor | None = None,
    inverse: bool = False,
) -> None:
    """Rotates the last 64 channels of `[tokens, heads, width]` heads in place, and those of `k` with them."""
    native.rope(q, k, as_table(freqs), positions, inverse)


def norm_rope(
    heads: torch.Tensor,
    positions: torch.Tensor,
    freqs: torch.Tensor,
    *,
    weight: torch.Tensor | None = None,
    eps: float | None = 1e-6,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """RMSNorm and then RoPE of `[tokens, heads, width]` heads, rounded to their dtype after each.

    `eps=None` skips the norm, but not `weight`. `out` may be `heads` itself, or float8_e4m3fn for an unscaled cast.
    """
    if out is None:
        out = new_like(heads)
    source = None if out is heads else heads
    native.norm_rope(source, out, weight, as_table(freqs), positions, eps or 0.0, eps is not None)
    return out


def store_entries(
    rows: torch.Tensor,
    cache: torch.Tensor,
    locations: torch.Tensor,
    *,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    positions: torch.Tensor | None = None,
    freqs: torch.Tensor | None = None,
    format: Format = "fp8",
    page_size: int = 64,
) -> None:
    """Codes `[tokens, 512]` or `[tokens, 128]` rows into a cache. A location outside it, such as -1, stores nothing.

    `weight` asks for RMSNorm first, and `positions` with `freqs` for RoPE after that. A window entry takes both.
    """
    table = None if freqs is None else as_table(freqs)
    native.store_entries(rows, cache, locations, weight, table, positions, format, page_size, eps)


def load_entries(
    cache: torch.Tensor, locations: torch.Tensor, *, page_size: int = 64, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Decodes entries of a 512-wide FP8 cache into `[tokens, 512]`, by default bf16. One outside it gives zeros."""
    if out is None:
        out = cache.new_empty(locations.numel(), 512, dtype=torch.bfloat16)
    native.load_entries(cache, locations, out, page_size)
    return out


def copy_entries(
    sources: torch.Tensor,
    targets: torch.Tensor,
    source_locations: torch.Tensor,
    target_locations: torch.Tensor,
    *,
    page_size: int = 64,
    flat_targets: bool = False,
    max_blocks: int = 0,
) -> None:
    """Copies the same 512-wide FP8 entries between the caches of many layers, such as a GPU's and pinned host ones.

    `sources` and `targets` hold each layer's `data_ptr()`, as int64 or uint64. A pair with a negative location is
    skipped; the addresses and all other locations are trusted. With `flat_targets`, target entry i is the 584 bytes
    from 584 i. Unless it is zero, `max_blocks` limits how many of a GPU's multiprocessors the copy occupies.
    """
    addresses = _signed(sources), _signed(targets)
    native.copy_entries(*addresses, source_locations, target_locations, page_size, flat_targets, max_blocks)


def _signed(addresses: torch.Tensor) -> torch.Tensor:
    return addresses.view(torch.int64) if addresses.dtype == torch.uint64 else addresses
