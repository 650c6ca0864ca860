"""SGLang's per-token and expert calls in PyTorch, as far as the benchmark uses them.

They return their results, and so are spared filling buffers and scattering bytes over pages.
"""

import torch
from torch import Tensor
from torch.nn import functional

from csakit.layer import plain
from csakit.layer.config import ROTARY_WIDTH

FP8 = torch.float8_e4m3fn
# Looking codes up is several times as fast as torch's conversion from FP8.
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float()

Coded = tuple[Tensor, Tensor]


def quantise(rows: Tensor, power_of_two: bool = False, least: float = 1e-4) -> Coded:
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=least) / torch.finfo(FP8).max
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return (rows / scales).to(FP8), scales[..., 0]


def rotate(rows: Tensor, turns: Tensor) -> Tensor:
    """Complex products are the faster eagerly, but the compiler cannot fuse them."""
    if not torch.compiler.is_compiling():
        return plain.rotate(rows, turns)
    kept, pairs = rows.tensor_split([-2 * turns.shape[-1]], -1)
    (cosines, sines), (a, b) = (
        torch.view_as_real(turns.resolve_conj()).unbind(-1),
        pairs.unflatten(-1, (-1, 2)).unbind(-1),
    )
    return torch.cat([kept, torch.stack([a * cosines - b * sines, a * sines + b * cosines], -1).flatten(-2)], -1)


def fused_rope_inplace(q: Tensor, k: None, turns: Tensor, positions: Tensor, inverse: bool) -> Tensor:
    return q.copy_(rotate(q.float(), turns[positions, None].conj() if inverse else turns[positions, None]))


def fused_q_norm_rope(q: Tensor, out: Tensor | None, eps: float, turns: Tensor, positions: Tensor) -> Tensor:
    heads = functional.rms_norm(q, q.shape[-1:], eps=eps)
    fused_rope_inplace(heads[..., -ROTARY_WIDTH:], None, turns, positions, False)
    return heads


def fused_norm_rope_inplace(kv: Tensor, weight: Tensor, eps: float, turns: Tensor, positions: Tensor) -> Tensor:
    rows = functional.rms_norm(kv, kv.shape[-1:], weight, eps)
    fused_rope_inplace(rows[:, None, -ROTARY_WIDTH:], None, turns, positions, False)
    return rows


def fused_store_cache(rows: Tensor, *target: object, **layout: object) -> Coded:
    return quantise(rows[:, :-ROTARY_WIDTH].float().unflatten(1, (-1, 64)), power_of_two=True)


def fused_k_norm_rope_flashmla(
    kv: Tensor, weight: Tensor, eps: float, turns: Tensor, positions: Tensor, *target: object
) -> Coded:
    return fused_store_cache(rotate(plain.normalise(kv.float(), weight, eps), turns[positions]))


def dequantize_k_cache_paged_dsv4(cache: Tensor, locations: Tensor, page_size: int, out: Tensor) -> Tensor:
    at, (data, scales, _) = (
        (locations // page_size, locations % page_size),
        cache.tensor_split([576 * page_size, 584 * page_size], 1),
    )
    entries, exponents = data.unflatten(1, (page_size, -1))[at], scales.unflatten(1, (page_size, -1))[at]
    values = FP8_VALUES.index_select(0, entries[:, :448].int().flatten()).view(-1, 7, 64)
    values *= (exponents[:, :7, None].float() - 127).exp2()
    return torch.cat([values.flatten(1).bfloat16(), entries[:, 448:].view(torch.bfloat16)], 1)


def hash_topk(logits: Tensor, token_ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    ids = table[token_ids]
    scores = functional.softplus(logits.gather(1, ids.long())).sqrt()
    return scores / scores.sum(1, keepdim=True), ids


def mask_topk_ids(ids: Tensor, count: Tensor) -> Tensor:
    return ids[int(count) :].fill_(-1)


def silu_and_mul_clamp(rows: Tensor, out: Tensor | None, limit: float) -> Tensor:
    gates, ups = rows.chunk(2, -1)
    return functional.silu(gates.clamp(max=limit)) * ups.clamp(-limit, limit)


def silu_and_mul_contig_post_quant(
    rows: Tensor, codes: Tensor, scales: Tensor, group: int, swiglu_limit: float
) -> Coded:
    return quantise(silu_and_mul_clamp(rows.float(), None, swiglu_limit).unflatten(1, (-1, group)), least=1e-10)


def silu_and_mul_masked_post_quant(
    rows: Tensor, codes: Tensor, scales: Tensor, group: int, counts: Tensor, *hints: object, swiglu_limit: float
) -> Coded:
    used = rows[torch.arange(rows.shape[1]) < counts[:, None]]
    return silu_and_mul_contig_post_quant(used, codes, scales, group, swiglu_limit)


def mega_moe_pre_dispatch(hidden: Tensor, *routes_and_buffers: Tensor) -> Coded:
    return quantise(hidden.float().unflatten(1, (-1, 32)), power_of_two=True, least=1e-10)
