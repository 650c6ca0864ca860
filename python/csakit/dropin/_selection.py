"""SGLang's top-k calls and the scorer's schedule. Picks come out ascending, and ties keep the lower position."""

import torch

from csakit.ops.library import native
from csakit.ops.select import topk as native_topk

SUPPORTED_GROUP_TOPK = (128, 160, 192, 224, 256, 512)


def topk_transform_paged(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    page_tables: torch.Tensor | None,
    out_page_indices: torch.Tensor,
    page_size: int,
    out_raw_indices: torch.Tensor | None = None,
) -> None:
    """Fills each row of `out_page_indices` with the cache locations of its best scores, then -1.

    `out_raw_indices` receives the positions, as does `out_page_indices` if there are no `page_tables`.
    """
    native_topk(
        scores,
        _width(out_page_indices, "out_page_indices"),
        seq_lens,
        page_table=page_tables,
        page_size=page_size,
        out=out_page_indices,
        positions_out=out_raw_indices,
    )


def topk_transform_paged_v2(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    page_tables: torch.Tensor | None,
    out_page_indices: torch.Tensor,
    page_size: int,
    metadata: torch.Tensor,
    out_raw_indices: torch.Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """`topk_transform_paged`, which is always deterministic. `metadata` and `trigger_at_entry` are hints, not read."""
    topk_transform_paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def topk_transform_ragged_v2(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    out_offsets: torch.Tensor,
    out_indices: torch.Tensor,
    row_starts: torch.Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Picks among the `seq_lens` scores from `row_starts`, counts positions from there and adds `out_offsets`."""
    k = _width(out_indices, "out_indices")
    native_topk(scores, k, seq_lens, starts=row_starts, offsets=out_offsets, out=out_indices)


def plan_topk_v2(
    seq_lens: torch.Tensor, static_threshold: int = -1, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The plan that SGLang's own `topk_transform_paged_v2` needs: int32 `[rows + 1, 2]`.

    That call reads no plan for a single row or for more than 512, so none is written then.
    """
    if out is None:
        out = seq_lens.new_empty((seq_lens.numel() + 1, 2), dtype=torch.int32)
    if 1 < seq_lens.numel() <= 512 or out.shape != (seq_lens.numel() + 1, 2):  # The operator refuses other shapes.
        native.plan_topk(seq_lens, out, static_threshold)
    return out


def fast_kpool_topk_transform_fused(
    score: torch.Tensor,
    lengths: torch.Tensor,
    kpool: int,
    topk: int,
    page_table: torch.Tensor | None = None,
    topk_indices_offset: torch.Tensor | None = None,
    row_starts: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    page_table_row_index: torch.Tensor | None = None,
) -> torch.Tensor:
    """The `topk` tokens of each row's best pools, one score standing for `kpool` tokens; then the open pool's; then -1.

    `lengths` counts whole pools, and `seq_lens` adds the open one. `page_table` has an entry for every token.
    """
    if kpool < 2 or topk % kpool != 0 or topk // kpool not in SUPPORTED_GROUP_TOPK:
        raise ValueError(
            f"topk must be one of {SUPPORTED_GROUP_TOPK} times a pool size above 1, but is {topk} for pools of {kpool}"
        )
    if page_table is not None and topk_indices_offset is not None:
        raise ValueError("give page_table or topk_indices_offset, not both")
    if page_table is None and page_table_row_index is not None:
        raise ValueError("page_table_row_index needs a page_table")
    return native_topk(
        score,
        topk // kpool,
        lengths,
        starts=row_starts,
        page_table=page_table,
        page_size=1,
        requests=page_table_row_index,
        offsets=topk_indices_offset,
        pool=kpool,
        seq_lens=seq_lens,
    )


def get_paged_mqa_logits_metadata(seq_lens: torch.Tensor, page_size: int, num_sm: int) -> torch.Tensor:
    """The schedule that DeepGEMM's own `fp8_paged_mqa_logits` needs, for one query a row: int32 `[num_sm + 1, 2]`."""
    return schedule(seq_lens, page_size, num_sm, remainder_last=True)


def schedule(seq_lens: torch.Tensor, page_size: int, num_sm: int, *, remainder_last: bool) -> torch.Tensor:
    if page_size not in (64, 128):
        raise ValueError(f"the page size must be 64 or 128, but is {page_size}")
    if num_sm < 1:
        raise ValueError(f"the number of multiprocessors must be positive, but is {num_sm}")
    if seq_lens.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"seq_lens must have one length a row, but is {list(seq_lens.shape)}: "
            "csakit.dropin.deep_gemm has the schedule for several"
        )
    entries = seq_lens.new_empty((num_sm + 1, 2), dtype=torch.int32)
    native.schedule_scores(seq_lens.flatten(), entries, remainder_last)
    return entries


def _width(indices: torch.Tensor, name: str) -> int:
    if indices.dim() != 2:
        raise ValueError(f"{name} must have the shape [rows, k], but is {list(indices.shape)}")
    return indices.shape[1]
