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
    native.compress(
        **compress_arguments(hidden, plan, main, index, freqs, locations),
        workspace=workspace,
        eps=eps,
        rounding=rounding,
        batch_invariant=batch_invariant,
        constant_weights=constant_weights,
    )


def compress_arguments(
    hidden: torch.Tensor | None,
    plan: Plan,
    main: Branch | None,
    index: Branch | None,
    freqs: torch.Tensor | None,
    locations: torch.Tensor | None,
) -> dict[str, object]:
    """What `compress` and `decode_step` both pass to their operators."""
    if freqs is not None and plan.longest is not None and len(freqs) < plan.longest:
        raise ValueError(f"freqs has {len(freqs)} positions, but a request has {plan.longest} tokens")
    arguments: dict[str, object] = {
        "hidden": hidden,
        "events": plan.events,
        "writes": plan.writes,
        "locations": plan.locations if locations is None else locations,
        "freqs": None if freqs is None else as_table(freqs),
        "ratio": plan.ratio,
        "online": plan.online,
    }
    for prefix, branch in (("main_", main), ("index_", index)):
        if branch is not None:
            arguments.update({prefix + name: value for name, value in vars(branch).items()})
    return arguments
