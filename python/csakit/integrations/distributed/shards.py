"""Which rank holds which of a request's entries."""

import torch
import torch.distributed as dist

from csakit.integrations.distributed.ranks import Ranks
from csakit.integrations.distributed.rows import require_table


class Shards:
    """Deals every request's pages to the ranks of `group` in turn: page p is page `p // size` of rank `p % size`.

    A rank's page table lists only its own pages, while lengths and positions count the whole context. A call takes as
    many tokens at a time as fit in `scratch_bytes`, which must be the same on every rank. With `verify`, ranks compare
    the outcome of their checks before each call; that waits for the device, so it cannot be captured in a graph.
    """

    def __init__(
        self, group: "dist.ProcessGroup | None" = None, *, scratch_bytes: int = 256 << 20, verify: bool = False
    ) -> None:
        if scratch_bytes < 1:
            raise ValueError(f"scratch_bytes must be positive, but is {scratch_bytes}")
        self.ranks = Ranks(group, verify)
        self.rank, self.size, self.scratch_bytes = self.ranks.rank, self.ranks.size, scratch_bytes

    def own_pages(self, pages: int) -> int:
        """How many of a request's first `pages` pages this rank holds."""
        return len(range(self.rank, pages, self.size))

    def plan_table(self, page_table: torch.Tensor) -> torch.Tensor:
        """This rank's table as the planners take it: with -1, which stores nothing, for the other ranks' pages."""
        require_table(page_table)
        whole = page_table.new_full((*page_table.shape, self.size), -1)
        whole[..., self.rank] = page_table
        return whole.flatten(1)

    def own_lengths(self, lengths: torch.Tensor, page_size: int = 64) -> torch.Tensor:
        """How many of a request's first `lengths` entries this rank holds."""
        if lengths.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"lengths must be int32 or int64, but is {lengths.dtype}")
        if not 1 <= page_size <= 1 << 20 or page_size & (page_size - 1):
            raise ValueError(f"page_size must be a power of two up to 2^20, but is {page_size}")
        lengths, turn = lengths.clamp(min=0), self.size * page_size
        return lengths // turn * page_size + (lengths % turn - self.rank * page_size).clamp(0, page_size)

    def context_positions(self, own_positions: torch.Tensor, page_size: int = 64) -> torch.Tensor:
        """Where entries of this rank lie in their request's whole context."""
        return (own_positions // page_size * self.size + self.rank) * page_size + own_positions % page_size
