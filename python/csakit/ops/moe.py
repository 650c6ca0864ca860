"""The steps around a mixture of experts. `include/csakit/moe.h` has the full contracts."""

from typing import NamedTuple

import torch

from csakit.ops.library import native

MAX_ROUTES = 32


class Routes(NamedTuple):
    """The experts of each token."""

    weights: torch.Tensor
    """float32 `[tokens, routes]`."""
    ids: torch.Tensor
    """`[tokens, routes]`; -1 is no expert."""


def hash_route(
    logits: torch.Tensor,
    token_ids: torch.Tensor,
    table: torch.Tensor,
    *,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
    epsilon: float = 0.0,
) -> Routes:
    """Routes each token to the experts in row `token_ids[token]` of `table`, and then to the shared ones.

    A weight is sqrt(softplus) of the expert's logit, divided by the sum of those and `epsilon`.
    """
    if not 0 <= shared_experts <= MAX_ROUTES:
        raise ValueError(f"hash_route: shared_experts must be between 0 and {MAX_ROUTES}, but is {shared_experts}")
    width = (table.shape[-1] if table.dim() else 0) + shared_experts
    weights = logits.new_empty(token_ids.numel(), width, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    native.hash_route(logits, token_ids, table, weights, ids, shared_weight, epsilon)
    return Routes(weights, ids)


def mask_routes(ids: torch.Tensor, count: torch.Tensor | int) -> None:
    """Sets rows `count` and on of int32 `[tokens, routes]` to -1. A tensor is read when the kernel runs."""
    if isinstance(count, torch.Tensor):
        native.mask_routes(ids, count.flatten() if count.dim() else count[None])
    else:
        native.mask_routes(ids, None, count)


def swiglu(
    input: torch.Tensor,
    *,
    limit: float | None = None,
    interleaved: bool = False,
    counts: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    group_size: int = 128,
    power_of_two: bool = False,
    round_to_bf16: bool = False,
) -> torch.Tensor:
    """silu(gate) * up of `[rows, 2 * width]`, or of the first `counts` rows of each of `[experts, rows, 2 * width]`.

    A row is its gates and then its ups, or alternating runs of eight if `interleaved`. `limit` caps gates and clamps
    ups. With `scales` the result is float8_e4m3fn. They are float32 `[..., rows, width / group_size]`, or int32 with
    four exponents each, which needs `power_of_two`; either may be row-major or column-major.
    """
    if input.dim() not in (2, 3):
        raise ValueError(f"swiglu: input must have 2 or 3 dimensions, but is {list(input.shape)}")
    if out is None:
        dtype = input.dtype if scales is None else torch.float8_e4m3fn
        out = input.new_empty(*input.shape[:-1], input.shape[-1] // 2, dtype=dtype)
    transposed = False
    if scales is not None and scales.dim() > 1 and scales.stride(-1) != 1:
        scales, transposed = scales.mT, True
    tensors = input, out, scales
    if input.dim() == 2:
        tensors = input[None], out[None], None if scales is None else scales[None]
    activation = limit is not None, limit or 0.0, interleaved
    native.swiglu(*tensors, counts, *activation, group_size, power_of_two, transposed, round_to_bf16)
    return out


def prepare_dispatch(
    hidden: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    routes: Routes | None = None,
    routes_out: Routes | None = None,
    *,
    group_size: int = 32,
    weight_scale: float = 1.0,
    count: torch.Tensor | None = None,
    tiled_scales: torch.Tensor | None = None,
    tile_rows: int = 0,
) -> None:
    """Fills the input buffers of a fused mixture of experts, such as DeepGEMM's Mega MoE.

    bf16 `hidden` is quantised into the first rows of float8_e4m3fn `codes` and int32 `scales`, four exponents each.
    `routes` are copied to `routes_out`, whose ids are int64, and its other rows become -1 and 0. Tokens from `count`
    on are padding. `tiled_scales` gets a transposed copy of the scales, in tiles of `tile_rows` tokens.
    """
    weights, ids = routes or (None, None)
    weights_out, ids_out = routes_out or (None, None)
    count = None if count is None else count.flatten()
    native.prepare_dispatch(
        hidden,
        codes,
        scales,
        ids,
        weights,
        ids_out,
        weights_out,
        count,
        tiled_scales,
        tile_rows,
        group_size,
        weight_scale,
    )
