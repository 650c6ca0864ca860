"""DeepGEMM's indexer scores, for FP8 heads of 128 channels, and its schedule."""

import torch

from csakit.dropin._selection import schedule
from csakit.ops.library import native

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]

_ROW_ALIGNMENT = 256


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """The schedule that DeepGEMM's own `fp8_paged_mqa_logits` needs: int32 `[num_sms + 1, 2]`.

    `context_lens` is `[batch, queries]`. Every two queries of a request make one pass over the last one's keys.
    """
    if indices is not None:
        raise ValueError("indices asks for the schedule of a Blackwell-only kernel, which csakit does not make")
    if context_lens.dim() != 2:
        raise ValueError(f"context_lens must have the shape [batch, queries], but is {list(context_lens.shape)}")
    passes = context_lens[:, -1:].expand(-1, (context_lens.shape[1] + 1) // 2)
    return schedule(passes.flatten(), block_kv, num_sms, remainder_last=True)


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Scores of `[batch, queries, heads, 128]` queries over paged keys: float32 `[batch * queries, max_context_len]`.

    Columns from a row's length on are -inf with `clean_logits`, and otherwise undefined. `schedule_meta` and `indices`
    are hints, not read.
    """
    if q.dim() != 4 or q.shape[3] != 128:
        raise ValueError(f"q must have the shape [batch, queries, heads, 128], but is {list(q.shape)}")
    if kv_cache.shape[2:] != (1, 132):
        raise ValueError(f"kv_cache must have the shape [pages, page size, 1, 132], but is {list(kv_cache.shape)}")
    if context_lens.shape != q.shape[:2] or block_table.shape[:1] != q.shape[:1]:
        raise ValueError(
            f"for q of {list(q.shape)}, context_lens must be {list(q.shape[:2])} and block_table have {len(q)} rows, "
            f"but they are {list(context_lens.shape)} and {list(block_table.shape)}"
        )
    queries = q.flatten(0, 1)
    logits = _new_logits(queries, max_context_len, "max_context_len")
    native.index_scores(
        queries=queries,
        weights=weights,
        keys=kv_cache.flatten(1),
        lengths=context_lens.flatten(),
        page_table=block_table,
        page_size=kv_cache.shape[1],
        scores=logits,
        clean=clean_logits,
    )
    return logits


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """Scores of `[tokens, heads, 128]` queries over the keys from each one's start to its end.

    `kv` is the keys' codes and scales. The float32 result has a column for every key or, given `max_seqlen_k`, that
    many from each row's start. The other columns are -inf with `clean_logits`, and otherwise undefined.
    """
    if q.dim() != 3 or q.shape[2] != 128:
        raise ValueError(f"q must have the shape [tokens, heads, 128], but is {list(q.shape)}")
    keys, scales = kv
    logits = _new_logits(q, max_seqlen_k or len(keys), "max_seqlen_k")
    native.index_scores(
        queries=q,
        weights=weights,
        keys=keys,
        key_scales=scales,
        lengths=cu_seq_len_k_end,
        starts=cu_seq_len_k_start,
        scores=logits,
        clean=clean_logits,
        ends=True,
        by_key=max_seqlen_k == 0,
    )
    return logits


def _new_logits(queries: torch.Tensor, width: int, name: str) -> torch.Tensor:
    if queries.dtype != torch.float8_e4m3fn:
        raise TypeError(f"q must be float8_e4m3fn, but is {queries.dtype}")
    if width < 0:
        raise ValueError(f"{name} must not be negative, but is {width}")
    stride = -(-width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    # Whole rows are allocated, since SGLang's top-k reads and writes a little past a row's length.
    logits = queries.new_empty(queries.shape[0], stride, dtype=torch.float32)
    return logits if width == stride else logits[:, :width]
