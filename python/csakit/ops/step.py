"""A ratio-4 layer's whole step. `include/csakit/step.h` has the full contract."""

from dataclasses import dataclass

import torch

from csakit.ops.attend import SCALE, Entries
from csakit.ops.compress import Branch, Rounding, compress_arguments
from csakit.ops.library import native
from csakit.ops.plan import Plan
from csakit.ops.select import MAX_LENGTH, picks_for, weight_scale_for


@dataclass(frozen=True, kw_only=True)
class StepAttention:
    """Asks `decode_step` to store the window entries and to attend, with the query norm and both rotations."""

    queries: torch.Tensor
    """bf16 `[tokens, heads, 512]`, as projected."""
    rows: torch.Tensor
    """`[tokens, 512]` window entries, as projected."""
    norm_weight: torch.Tensor
    locations: torch.Tensor
    """Where the rows go in the window's cache."""
    window: Entries
    """Lists each token's own entry too."""
    output: torch.Tensor
    """Receives the result. It has the shape of `queries`."""
    sink: torch.Tensor | None = None
    lse: torch.Tensor | None = None
    scale: float = SCALE
    normalize: bool = True

    def arguments(self, main: Branch | None) -> tuple[object, ...]:
        if main is not None and main.format != self.window.format:
            raise ValueError(f"the window is {self.window.format}, but must be {main.format} like the main cache")
        heads = self.queries, self.sink, self.output, self.lse, None, self.scale, self.normalize, True, True, False
        cache, *listing, _ = self.window.arguments()
        return *heads, self.rows, self.norm_weight, cache, self.locations, *listing


def decode_step(
    hidden: torch.Tensor | None,
    queries: torch.Tensor,
    weights: torch.Tensor,
    plan: Plan,
    main: Branch | None,
    index: Branch,
    page_table: torch.Tensor,
    k: int,
    *,
    freqs: torch.Tensor,
    attention: StepAttention | None = None,
    weight_scale: float | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "serving",
    batch_invariant: bool = False,
    constant_weights: bool = False,
    max_length: int = MAX_LENGTH,
    out: torch.Tensor | None = None,
    positions_out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Writes both caches and returns the cache locations that each token attends to: int32 `[tokens, k]`.

    The result is that of `compress`, `prepare_queries` and `index_topk` in turn, which a GPU overlaps. `queries` and
    `weights` are raw, as `prepare_queries` takes them. `plan` was made with `page_table`; a prefill plan works too.
    `positions_out` receives the entry numbers. With `attention`, the tokens then attend to their window and to these
    entries. Passing a `workspace` saves a launch.
    """
    out = picks_for(queries, k, out)
    options = eps, rounding, batch_invariant, constant_weights
    native.decode_step(
        *compress_arguments(hidden, plan, main, index, freqs, None, workspace, *options),
        queries,
        weights,
        plan.positions,
        weight_scale_for(queries, weight_scale),
        plan.lengths,
        page_table,
        None if plan.writes is None else plan.requests,
        out,
        positions_out,
        max_length if plan.longest is None else min(max_length, plan.longest // plan.ratio),
        *(() if attention is None else attention.arguments(main)),
    )
    return out
