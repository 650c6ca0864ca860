"""SGLang's per-token calls: RoPE, norms, the indexer's queries, cache stores and copies, and the fp32 product."""

from typing import Literal

import torch

from csakit.dropin._layout import check_layout
from csakit.ops.select import prepare_queries
from csakit.ops.token import copy_entries, load_entries, norm_rope, rope, store_entries

_WIDTHS = {"flashmla": 512, "indexer": 128}
_OFFLOAD_BLOCKS = 4


def fused_rope_inplace(
    q: torch.Tensor, k: torch.Tensor | None, freqs_cis: torch.Tensor, positions: torch.Tensor, inverse: bool = False
) -> None:
    """Rotates `[tokens, heads, 64]` in place."""
    rope(q, positions, freqs_cis.contiguous(), k=k, inverse=inverse)


fused_rope = fused_rope_inplace


def fused_norm_rope_inplace(
    kv: torch.Tensor, weight: torch.Tensor, eps: float, freq_cis: torch.Tensor, positions: torch.Tensor
) -> None:
    """Normalises and rotates as many rows of `[rows, width]` as there are positions."""
    if kv.dim() != 2:
        raise ValueError(f"kv must have the shape [rows, width], but is {list(kv.shape)}")
    heads = kv[: positions.numel(), None]
    norm_rope(heads, positions, freq_cis, weight=weight, eps=eps, out=heads)


def fused_q_norm_rope(
    q_input: torch.Tensor, q_output: torch.Tensor, eps: float | None, freqs_cis: torch.Tensor, positions: torch.Tensor
) -> None:
    """Normalises each head, unless `eps` is None, and rotates it."""
    norm_rope(q_input, positions, freqs_cis, eps=eps, out=q_output)


def fused_q_indexer_rope_hadamard_quant(
    q_input: torch.Tensor, weight: torch.Tensor, weight_scale: float, freqs_cis: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 queries, and `[tokens, heads, 1]` weights that include their scales."""
    queries = prepare_queries(q_input, weight, positions, freqs_cis, weight_scale=weight_scale)
    return queries.codes, queries.weights.unsqueeze(2)


def fused_q_indexer_rope_hadamard_fp4_quant(
    q_input: torch.Tensor, weight: torch.Tensor, weight_scale: float, freqs_cis: torch.Tensor, positions: torch.Tensor
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    """FP4 queries as int8 with their packed scales, and `[tokens, heads, 1]` weights."""
    queries = prepare_queries(q_input, weight, positions, freqs_cis, weight_scale=weight_scale, format="fp4")
    assert queries.scales is not None
    return (queries.codes.view(torch.int8), queries.scales), queries.weights.unsqueeze(2)


def fused_k_norm_rope_flashmla(
    kv: torch.Tensor,
    kv_weight: torch.Tensor,
    eps: float,
    freqs_cis: torch.Tensor,
    positions: torch.Tensor,
    out_loc: torch.Tensor,
    kvcache: torch.Tensor,
    page_size: int,
    layout: str = "v4",
    q: torch.Tensor | None = None,
) -> None:
    """Normalises and rotates `[tokens, 512]`, and stores it in an FP8 cache."""
    check_layout(layout)
    if q is not None:
        raise ValueError("q must be None: only SGLang's ROCm kernel takes it")
    _check_width("kv", kv, _WIDTHS["flashmla"])
    store_entries(
        kv, kvcache, out_loc, weight=kv_weight, eps=eps, positions=positions, freqs=freqs_cis, page_size=page_size
    )


def fused_store_cache(
    input: torch.Tensor,
    cache: torch.Tensor,
    indices: torch.Tensor,
    *,
    page_size: int,
    type: Literal["flashmla", "indexer"],
    layout: str = "v4",
    freqs_cis: torch.Tensor | None = None,
) -> None:
    """Stores rows, as they are, in an FP8 cache."""
    check_layout(layout)
    if freqs_cis is not None:
        raise ValueError("freqs_cis must be None: the V4 layout takes rotated rows")
    if type not in _WIDTHS:
        raise ValueError(f"type must be one of {', '.join(_WIDTHS)}, but is {type!r}")
    _check_width("input", input, _WIDTHS[type])
    store_entries(input, cache, indices, page_size=page_size)


def dequantize_k_cache_paged_dsv4(
    quant_k_cache: torch.Tensor,
    page_table_1_flattened: torch.Tensor,
    page_size: int,
    out: torch.Tensor | None = None,
    layout: str = "v4",
) -> torch.Tensor:
    """The entries at some locations, as bf16 `[tokens, 1, 512]`. The cache may be a view of any dtype."""
    check_layout(layout)
    if out is None:
        out = quant_k_cache.new_empty((page_table_1_flattened.numel(), 1, _WIDTHS["flashmla"]), dtype=torch.bfloat16)
    if out.dim() != 3 or out.shape[1] != 1:
        raise ValueError(f"out must have the shape [tokens, 1, 512], but is {list(out.shape)}")
    load_entries(quant_k_cache.view(torch.uint8), page_table_1_flattened, page_size=page_size, out=out[:, 0])
    return out


def hisparse_offload_to_host(
    gpu_ptrs: torch.Tensor, cpu_ptrs: torch.Tensor, gpu_indices: torch.Tensor, cpu_indices: torch.Tensor
) -> None:
    """Copies entries of every layer from 64-entry pages to flat host buffers, on at most four multiprocessors."""
    copy_entries(gpu_ptrs, cpu_ptrs, gpu_indices, cpu_indices, flat_targets=True, max_blocks=_OFFLOAD_BLOCKS)


def transfer_cache_dsv4_mla(
    src_ptrs: torch.Tensor,
    dst_ptrs: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    block_size: int = 1024,
) -> None:
    """Copies entries of every layer between caches of 64-entry pages. `block_size` is ignored."""
    copy_entries(src_ptrs, dst_ptrs, src_indices, dst_indices)


def linear_bf16_fp32(x: torch.Tensor, y: torch.Tensor, *, hpc_kernel_min_m: int | None = None) -> torch.Tensor:
    """`x @ y.T` in float32, by torch's own product. `hpc_kernel_min_m` is ignored."""
    if x.dim() != 2 or y.dim() != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(f"x and y must be [M, K] and [N, K], but are {list(x.shape)} and {list(y.shape)}")
    if x.device != y.device:
        raise ValueError(f"x is on {x.device}, but y is on {y.device}")
    if not (x.is_floating_point() and y.is_floating_point()):
        raise TypeError(f"x and y must be floating, but are {x.dtype} and {y.dtype}")
    if x.is_cuda and x.dtype == y.dtype == torch.bfloat16:
        return torch.mm(x, y.T, out_dtype=torch.float32)
    return torch.mm(x.float(), y.float().T)


def _check_width(name: str, rows: torch.Tensor, width: int) -> None:
    if rows.shape[1:] != (width,):
        raise ValueError(f"{name} must have the shape [tokens, {width}], but is {list(rows.shape)}")
