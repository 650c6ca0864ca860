"""FlashMLA's sparse attention over V4 caches, for 1 to 128 heads and any list width."""

from dataclasses import dataclass

import torch

from csakit.ops.attend import NO_ENTRIES, SCALE, Entries
from csakit.ops.library import native, new_like

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_WIDTH = 512
_ENTRY_BYTES = 584
_LOG2_E = 1.4426950408889634
# No norm and no rotations, and an infinite log-sum-exp for a query without entries.
_FLAGS = False, False, False, True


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
    batch, drafts, heads, _ = q.shape
    window, extra = _paged("k_cache", batch, drafts, k_cache, indices, topk_length), NO_ENTRIES
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        extra = _paged("extra_k_cache", batch, drafts, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    queries = q.flatten(0, 1)
    out, lse = new_like(queries), q.new_empty(batch * drafts, heads, dtype=torch.float32)
    scale = SCALE if softmax_scale is None else softmax_scale
    rest = {"batch_invariant": True} if enable_batch_invariant else {}
    native.sparse_attention(queries, attn_sink, out, lse, None, scale, *_FLAGS, *window, *extra, **rest)
    return out.view_as(q), lse.view(batch, drafts, heads).mT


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
    out = new_like(q)
    top, lse = (None if return_log2_lse is False else q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    entries = Entries(kv[:, 0], indices[:, 0], topk_length).arguments()
    native.sparse_attention(q, attn_sink, out, lse, top, sm_scale, *_FLAGS, *NO_ENTRIES, *entries)
    if return_log2_lse and top is not None and lse is not None:
        return out, top * _LOG2_E, lse * _LOG2_E
    return out, top, lse


def _paged(
    name: str, batch: int, drafts: int, cache: torch.Tensor, indices: torch.Tensor, lengths: torch.Tensor | None
) -> tuple[object, ...]:
    """What `Entries.arguments` would give."""
    shape = tuple(cache.shape)
    if shape[2:] != (1, _ENTRY_BYTES) or cache.element_size() != 1:
        raise ValueError(f"{name} must be a V4 cache, bytes of [pages, page size, 1, 584], but is {list(shape)}")
    if indices.shape[:-1] != (batch, drafts):
        raise ValueError(f"the indices of {name} must be [{batch}, {drafts}, width], not {list(indices.shape)}")
    if lengths is not None and drafts != 1:
        lengths = lengths.repeat_interleave(drafts)
    codes = cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)
    return codes.view(shape[0], shape[1] * _ENTRY_BYTES), indices.flatten(0, 1), lengths, None, shape[1], 0, "fp8"
