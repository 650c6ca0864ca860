"""A ratio-4 layer's whole step. `include/csakit/step.h` has the full contract."""

import torch

from csakit.ops.compress import Branch, Rounding, compress_arguments
from csakit.ops.library import native
from csakit.ops.plan import Plan
from csakit.ops.select import MAX_LENGTH, picks_for, weight_scale_for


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
    weight_scale: float | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "serving",
    batch_invariant: bool = False,
    max_length: int = MAX_LENGTH,
    out: torch.Tensor | None = None,
    positions_out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Writes both caches and returns the cache locations that each token attends to: int32 `[tokens, k]`.

    The result is that of `compress`, `prepare_queries` and `index_topk` in turn, which a GPU overlaps. `queries` and
    `weights` are raw, as `prepare_queries` takes them. `plan` was made with `page_table`; a prefill plan works too.
    `positions_out` receives the entry numbers. Passing a `workspace` saves a launch.
    """
    out = picks_for(queries, k, out)
    native.decode_step.default(
        **compress_arguments(hidden, plan, main, index, freqs, None),
        workspace=workspace,
        eps=eps,
        rounding=rounding,
        batch_invariant=batch_invariant,
        queries=queries,
        weights=weights,
        positions=plan.positions,
        weight_scale=weight_scale_for(queries, weight_scale),
        lengths=plan.lengths,
        page_table=page_table,
        requests=None if plan.writes is None else plan.requests,
        indices=out,
        picked_positions=positions_out,
        max_length=max_length if plan.longest is None else min(max_length, plan.longest // plan.ratio),
    )
    return out
