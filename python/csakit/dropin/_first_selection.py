"""SGLang's top-k calls and the scorer's schedule, under their first names and contracts."""

import torch

from csakit.dropin._selection import schedule, topk_transform_paged


def topk_transform_512(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    page_tables: torch.Tensor,
    out_page_indices: torch.Tensor,
    page_size: int,
    out_raw_indices: torch.Tensor | None = None,
) -> None:
    """`csakit.dropin.dsv4.topk_transform_paged`: k is the width of `out_page_indices`, and need not be 512."""
    topk_transform_paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def plan_topk_v2(seq_lens: torch.Tensor, static_threshold: int = 0) -> torch.Tensor:
    """Zeros in the plan's shape, int32 `[rows + 1, 4]`. They serve this module's `topk_transform_512_v2` alone."""
    return seq_lens.new_zeros((seq_lens.numel() + 1, 4), dtype=torch.int32)


def topk_transform_512_v2(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    page_tables: torch.Tensor,
    out_page_indices: torch.Tensor,
    page_size: int,
    metadata: torch.Tensor,
    out_raw_indices: torch.Tensor | None = None,
) -> None:
    """`topk_transform_512`. `metadata` is a hint, not read."""
    topk_transform_paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def get_paged_mqa_logits_metadata(seq_lens: torch.Tensor, page_size: int, num_sm: int) -> torch.Tensor:
    """The function of this name in `csakit.dropin.dsv4`, except that the first multiprocessors take the spare work."""
    return schedule(seq_lens, page_size, num_sm, remainder_last=False)
