"""The compressor. `include/csakit/compress.h` has the full contract."""

from dataclasses import dataclass
from typing import Literal

import torch

from csakit.ops.formats import Format, as_table
from csakit.ops.library import native
from csakit.ops.plan import Plan

Rounding = Literal["serving", "reference"]


@dataclass(frozen=True, kw_only=True)
class Branch:
    """One of a layer's compressors: its weights or its projected rows, its state, and where its entries go."""

    state: torch.Tensor
    """From `new_state`. Updated in place."""
    ape: torch.Tensor
    """float32, as checkpoints hold it or in window order."""
    wkv: torch.Tensor | None = None
    wgate: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    """`[tokens, kv then score]`, in place of hidden states and weights."""
    norm_weight: torch.Tensor | None = None
    cache: torch.Tensor | None = None
    """From `new_cache`. Without it the call stops after pooling."""
    pooled: torch.Tensor | None = None
    """Receives the pooled row of each of the plan's events."""
    format: Format = "fp8"
    page_size: int = 64
    hadamard: bool = True
    """Whether 128-wide entries are transformed. Queries must match."""

    def arguments(self) -> tuple[object, ...]:
        return (
            self.rows,
            self.wkv,
            self.wgate,
            self.ape,
            self.norm_weight,
            self.state,
            self.pooled,
            self.cache,
            self.format,
            self.page_size,
            self.hadamard,
        )


_NO_BRANCH = (*[None] * 8, "fp8", 64, True)


def compress(
    hidden: torch.Tensor | None,
    plan: Plan,
    main: Branch | None = None,
    index: Branch | None = None,
    *,
    freqs: torch.Tensor | None = None,
    locations: torch.Tensor | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "serving",
    batch_invariant: bool = False,
    constant_weights: bool = False,
    workspace: torch.Tensor | None = None,
) -> None:
    """Updates the state and stores the entries that this step closes, for one or both compressors of a layer.

    `hidden` is bf16 `[tokens, hidden size]`, or None if the branches bring projected rows. `freqs` is the layer's
    rotary table. `locations` replaces the plan's. With `batch_invariant`, a token's projection has the same bits in
    any batch. `constant_weights` promises that no work still pending on the stream writes `wkv` or `wgate`, so that
    Hopper can read them while the kernel ahead runs.
    """
    options = eps, rounding, batch_invariant, constant_weights
    native.compress(*compress_arguments(hidden, plan, main, index, freqs, locations, workspace, *options))


def compress_arguments(
    hidden: torch.Tensor | None,
    plan: Plan,
    main: Branch | None,
    index: Branch | None,
    freqs: torch.Tensor | None,
    locations: torch.Tensor | None,
    workspace: torch.Tensor | None,
    eps: float,
    rounding: Rounding,
    batch_invariant: bool,
    constant_weights: bool,
) -> tuple[object, ...]:
    """The arguments of the compressor's operator, which those of `decode_step` start with."""
    if freqs is not None and plan.longest is not None and len(freqs) < plan.longest:
        raise ValueError(f"freqs has {len(freqs)} positions, but a request has {plan.longest} tokens")
    return (
        hidden,
        plan.events,
        plan.writes,
        plan.locations if locations is None else locations,
        None if freqs is None else as_table(freqs),
        *(_NO_BRANCH if main is None else main.arguments()),
        *(_NO_BRANCH if index is None else index.arguments()),
        workspace,
        plan.ratio,
        eps,
        rounding,
        plan.online,
        batch_invariant,
        constant_weights,
    )
