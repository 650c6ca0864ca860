"""FlashMLA's sparse attention over V4 caches, for 1 to 128 heads and any list width."""

from dataclasses import dataclass

import torch

from csakit.ops.attend import SCALE, Entries
from csakit.ops.library import native

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_WIDTH = 512
_ENTRY_BYTES = 584
_LOG2_E = 1.4426950408889634


@dataclass
class FlashMLASchedMeta:
    """Empty, because the kernels divide their work themselves. It cannot go stale."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention of `[batch, queries, heads, 512]` queries over `[pages, page size, 1, 584]` caches.

    Returns the output, in the shape of `q`, and the log-sum-exp without the sink, `[batch, heads, queries]`. It is +inf
    for a query without entries.
    """
    if indices is None or causal or is_fp8_kvcache is False or descale_q is not None or descale_k is not None:
        raise ValueError("only sparse attention over FP8 caches is served: give indices, and no causal or descale")
    if kv_format not in (None, "V4"):
        raise ValueError(f"only V4 caches are served, but kv_format is {kv_format!r}")
    if q.dim() != 4 or head_dim_v != _WIDTH:
        raise ValueError(f"q must be [batch, queries, heads, 512] and head_dim_v 512: {list(q.shape)}, {head_dim_v}")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    lists = _paged("k_cache", q, k_cache, indices, topk_length).arguments("window_")
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        extra = _paged("extra_k_cache", q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        lists |= extra.arguments("compressed_")
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    native.sparse_attention(
        q.flatten(0, 1),
        attn_sink,
        out.flatten(0, 1),
        lse.flatten(0, 1),
        scale=SCALE if softmax_scale is None else softmax_scale,
        infinite_empty_lse=True,
        batch_invariant=enable_batch_invariant,
        **lists,
    )
    return out, lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Attention of `[tokens, heads, 512]` queries over the bf16 rows of `kv`, which is `[rows, 1, 512]`.

    Returns the output, the largest logits and the log-sum-exp. The last two are in natural units, in base 2 if
    `return_log2_lse` is True, and None if it is False.
    """
    if kv.shape[1:] != (1, _WIDTH) or d_v != _WIDTH:
        raise ValueError(f"kv must have the shape [rows, 1, 512] and d_v be 512, but they are {list(kv.shape)}, {d_v}")
    if indices.dim() != 3 or indices.shape[1] != 1:
        raise ValueError(f"indices must have the shape [tokens, 1, width], but is {list(indices.shape)}")
    out = q.new_empty(q.shape)
    top, lse = (None if return_log2_lse is False else q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    entries = Entries(kv[:, 0], indices[:, 0], topk_length).arguments("compressed_")
    native.sparse_attention(q, attn_sink, out, lse, top, sm_scale, infinite_empty_lse=True, **entries)
    if return_log2_lse and top is not None and lse is not None:
        return out, top * _LOG2_E, lse * _LOG2_E
    return out, top, lse


def _paged(
    name: str, q: torch.Tensor, cache: torch.Tensor, indices: torch.Tensor, lengths: torch.Tensor | None
) -> Entries:
    if cache.shape[2:] != (1, _ENTRY_BYTES) or cache.element_size() != 1:
        raise ValueError(f"{name} must be a V4 cache, bytes of [pages, page size, 1, 584], but is {list(cache.shape)}")
    if indices.shape[:-1] != q.shape[:2]:
        raise ValueError(f"the indices of {name} must be [{len(q)}, {q.shape[1]}, width], not {list(indices.shape)}")
    if lengths is not None and q.shape[1] != 1:
        lengths = lengths.repeat_interleave(q.shape[1])
    pages, page_size = cache.shape[:2]
    codes = cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)
    return Entries(codes.view(pages, page_size * _ENTRY_BYTES), indices.flatten(0, 1), lengths, page_size=page_size)
