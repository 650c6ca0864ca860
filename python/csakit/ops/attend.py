"""Sparse attention. `include/csakit/attend.h` has the full contract."""

from dataclasses import dataclass

import torch

from csakit.ops.formats import Format, as_table
from csakit.ops.library import native, new_like

SCALE = 512**-0.5


@dataclass(frozen=True)
class Entries:
    """A cache of 512-wide entries, and which of them each token attends to: give `indices`, or `page_table`."""

    cache: torch.Tensor
    """From `new_cache`, or plain bf16 `[rows, 512]`."""
    indices: torch.Tensor | None = None
    """int32 `[tokens, any width]` cache locations. Those outside the cache, such as -1, are skipped."""
    lengths: torch.Tensor | None = None
    """int32 `[tokens]`: how many indices count, by default all; or how many of its request's entries a token sees."""
    page_table: torch.Tensor | None = None
    """int32 `[requests, pages]`. It lists a request's first `lengths` entries."""
    last: int = 0
    """Above zero, only that many of the newest entries count, and each row of `page_table` is a ring."""
    format: Format = "fp8"
    page_size: int = 64

    def arguments(self) -> tuple[object, ...]:
        return self.cache, self.indices, self.lengths, self.page_table, self.page_size, self.last, self.format


NO_ENTRIES: tuple[object, ...] = None, None, None, None, 64, 0, "fp8"


def sparse_attention(
    queries: torch.Tensor,
    window: Entries | None = None,
    compressed: Entries | None = None,
    *,
    sink: torch.Tensor | None = None,
    scale: float = SCALE,
    requests: torch.Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-6,
    rotate: bool = False,
    unrotate: bool = False,
    positions: torch.Tensor | None = None,
    freqs: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    max_logits: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """One softmax over both lists of entries, for bf16 `[tokens, heads, 512]` queries. The result has their shape.

    `sink` is float32 `[heads]`. `requests` gives each token's row of the page tables; by default all requests have
    equally many tokens, in order. `normalize` folds in each head's RMSNorm, `rotate` the queries' RoPE and `unrotate`
    the output's inverse RoPE; the last two need `positions` and `freqs`. `lse` and `max_logits`, float32
    `[tokens, heads]`, receive the log-sum-exp and the largest of the scaled logits, without the sink.
    """
    if out is None:
        out = new_like(queries)
    native.sparse_attention(
        queries,
        sink,
        out,
        lse,
        max_logits,
        scale,
        normalize,
        rotate,
        unrotate,
        False,
        *(NO_ENTRIES if window is None else window.arguments()),
        *(NO_ENTRIES if compressed is None else compressed.arguments()),
        requests,
        None if freqs is None else as_table(freqs),
        positions,
        workspace,
        eps,
        batch_invariant,
    )
    return out
