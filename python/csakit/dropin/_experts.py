"""SGLang's calls around the experts: routing by hash, SwiGLU and the dispatch buffers."""

import torch

from csakit.ops.moe import Routes, hash_route, mask_routes, prepare_dispatch, swiglu

_HASH_EPSILON = 1e-20


def hash_topk(
    router_logits: torch.Tensor,
    input_ids: torch.Tensor,
    tid2eid: torch.Tensor,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 1.0,
    scoring_func: str = "sqrtsoftplus",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and ids of each token's experts. Weights are divided by their sum plus 1e-20."""
    options = num_fused_shared_experts, routed_scaling_factor, scoring_func
    return _hash_topk(router_logits, input_ids, tid2eid, *options, _HASH_EPSILON)


def first_hash_topk(
    router_logits: torch.Tensor,
    input_ids: torch.Tensor,
    tid2eid: torch.Tensor,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 1.0,
    scoring_func: str = "sqrtsoftplus",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and ids of each token's experts. Routed weights add up to 1, however low the logits are."""
    options = num_fused_shared_experts, routed_scaling_factor, scoring_func
    return _hash_topk(router_logits, input_ids, tid2eid, *options, 0.0)


def mask_topk_ids(topk_ids: torch.Tensor, num_token_non_padded: torch.Tensor) -> None:
    """Sets the rows from the count on to -1. A count on the CPU is read at once, and one on a GPU by the kernel."""
    if num_token_non_padded.numel() != 1:
        raise ValueError(f"num_token_non_padded must have one element, but is {list(num_token_non_padded.shape)}")
    on_host = num_token_non_padded.is_cpu and not topk_ids.is_cpu
    mask_routes(topk_ids, int(num_token_non_padded) if on_host else num_token_non_padded)


def silu_and_mul_clamp(input: torch.Tensor, output: torch.Tensor, swiglu_limit: float) -> None:
    """SwiGLU of `[rows, 2 * width]`, with both branches limited."""
    swiglu(input, limit=swiglu_limit, out=output)


def silu_and_mul_masked_post_quant(
    input: torch.Tensor,
    output: torch.Tensor,
    output_scale: torch.Tensor,
    quant_group_size: int,
    masked_m: torch.Tensor,
    scale_ue8m0: bool = False,
    topk: int = 8,
    transposed: bool = False,
    swiglu_limit: float | None = None,
    swizzle: bool = False,
) -> None:
    """Quantised SwiGLU of each expert's first `masked_m` rows. All of them are written, whatever `topk` is."""
    _check_scales(output_scale, 3, scale_ue8m0, transposed)
    swiglu(
        input,
        limit=swiglu_limit,
        interleaved=swizzle,
        counts=masked_m,
        out=output,
        scales=output_scale.mT if transposed else output_scale,
        group_size=quant_group_size,
        power_of_two=scale_ue8m0,
    )


def silu_and_mul_contig_post_quant(
    input: torch.Tensor,
    output: torch.Tensor,
    output_scale: torch.Tensor,
    quant_group_size: int,
    scale_ue8m0: bool = False,
    transposed: bool = False,
    swiglu_limit: float | None = None,
    swizzle: bool = False,
    round_to_bf16: bool = False,
    rows_per_cta: int = 1,
) -> None:
    """Quantised SwiGLU of every row. The strides of `output_scale` say its order, and `rows_per_cta` is ignored."""
    _check_scales(output_scale, 2, scale_ue8m0, transposed)
    swiglu(
        input,
        limit=swiglu_limit,
        interleaved=swizzle,
        out=output,
        scales=output_scale,
        group_size=quant_group_size,
        power_of_two=scale_ue8m0,
        round_to_bf16=round_to_bf16,
    )


def mega_moe_pre_dispatch(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buf_x: torch.Tensor,
    buf_x_sf: torch.Tensor,
    buf_topk_idx: torch.Tensor,
    buf_topk_weights: torch.Tensor,
    quant_group_size: int = 32,
    *,
    shared_x_sf: torch.Tensor | None = None,
    shared_block_m: int = 0,
    copy_topk: bool = True,
    topk_weight_scale: float = 1.0,
    num_token_non_padded: torch.Tensor | None = None,
) -> None:
    """Fills the input buffers of DeepGEMM's Mega MoE. `buf_x` may be int8 or float8_e4m3fn."""
    if shared_x_sf is not None and shared_x_sf.dim() != 2:
        raise ValueError(f"shared_x_sf must have 2 dimensions, but is {list(shared_x_sf.shape)}")
    prepare_dispatch(
        x,
        buf_x.view(torch.float8_e4m3fn) if buf_x.dtype == torch.int8 else buf_x,
        buf_x_sf,
        Routes(topk_weights, topk_idx) if copy_topk else None,
        Routes(buf_topk_weights, buf_topk_idx) if copy_topk else None,
        group_size=quant_group_size,
        weight_scale=topk_weight_scale,
        count=num_token_non_padded,
        tiled_scales=None if shared_x_sf is None else shared_x_sf.T,
        tile_rows=shared_block_m,
    )


def _hash_topk(
    logits: torch.Tensor,
    token_ids: torch.Tensor,
    table: torch.Tensor,
    shared: int,
    scaling: float,
    scoring_func: str,
    epsilon: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    if scoring_func != "sqrtsoftplus":
        raise ValueError(f"scoring_func must be 'sqrtsoftplus', but is {scoring_func!r}")
    if shared and not scaling:
        raise ValueError("routed_scaling_factor must not be zero: shared experts are weighted by its inverse")
    weight = 1 / scaling if shared else 1.0
    return hash_route(logits, token_ids, table, shared_experts=shared, shared_weight=weight, epsilon=epsilon)


def _check_scales(scales: torch.Tensor, dims: int, scale_ue8m0: bool, transposed: bool) -> None:
    if transposed and not scale_ue8m0:
        raise ValueError("transposed needs scale_ue8m0")
    dtype = torch.int32 if transposed else torch.float32
    if scales.dtype != dtype:
        raise TypeError(f"output_scale must be {dtype} when transposed is {transposed}, but is {scales.dtype}")
    if scales.dim() != dims:
        raise ValueError(f"output_scale must have {dims} dimensions, but is {list(scales.shape)}")
