"""`sglang.jit_kernel.kpool_topk_transform`: top-k over pools of tokens."""

import torch

from csakit.dropin import _selection
from csakit.dropin._selection import SUPPORTED_GROUP_TOPK

__all__ = ["SUPPORTED_GROUP_TOPK", "fast_kpool_topk_transform_fused"]


def fast_kpool_topk_transform_fused(
    score: torch.Tensor,
    lengths: torch.Tensor,
    pool_size: int,
    topk: int,
    page_table: torch.Tensor | None = None,
    topk_indices_offset: torch.Tensor | None = None,
    row_starts: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    page_table_row_index: torch.Tensor | None = None,
) -> torch.Tensor:
    """The function of this name in `csakit.dropin.dsv4`, where `pool_size` is called `kpool`."""
    return _selection.fast_kpool_topk_transform_fused(
        score, lengths, pool_size, topk, page_table, topk_indices_offset, row_starts, seq_lens, page_table_row_index
    )
