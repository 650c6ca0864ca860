"""A prefill's query rows, split across ranks that all hold the same keys."""

import torch
import torch.distributed as dist

from csakit.integrations.distributed.ranks import Ranks
from csakit.integrations.distributed.rows import count_rows, stated_requests
from csakit.ops.library import Device
from csakit.ops.select import MAX_LENGTH, Queries, index_topk, new_picks

_BLOCK = 8
"""Up to this many neighbouring rows share one read of their keys."""


class SplitRows:
    """Deals a step's `tokens` rows to the ranks of `group`. One split serves every layer of the step.

    Blocks of eight rows go to the ranks in turn. Causal lengths grow with the row, so every rank gets the same work to
    within a block for each request, and nobody needs to read the lengths. All ranks get `share` rows, padded with the
    last one. `verify` is that of `Shards`.
    """

    def __init__(
        self, tokens: int, group: "dist.ProcessGroup | None" = None, *, device: Device = "cpu", verify: bool = False
    ) -> None:
        if tokens < 0:
            raise ValueError(f"tokens must not be negative, but is {tokens}")
        self._ranks = ranks = Ranks(group, verify)
        turns = -(-tokens // (ranks.size * _BLOCK))
        self.tokens, self.share = tokens, turns * _BLOCK
        rows = torch.arange(ranks.size * self.share, device=device)
        mine = rows.view(turns, ranks.size, _BLOCK)[:, ranks.rank].flatten()
        self._rows, self._padding = mine.clamp(max=tokens - 1), mine >= tokens
        self._order = rows.view(ranks.size, turns, _BLOCK).transpose(0, 1).flatten()[:tokens]

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's `share` of a tensor that has a row for each token."""
        self._require("tensor", tensor, "tokens")
        return _pick(tensor, self._rows)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undoes `take`: every rank brings its `share` of rows, and gets all `tokens` in order."""
        shared = {"tensor": (getattr(tensor, "shape", None), getattr(tensor, "dtype", None)), "tokens": self.tokens}
        with self._ranks.checking("SplitRows.gather", **shared):
            self._require("tensor", tensor, "share")
        return self._gather(tensor)

    def index_topk(
        self,
        queries: Queries,
        keys: torch.Tensor,
        lengths: torch.Tensor,
        k: int,
        page_table: torch.Tensor | None = None,
        *,
        page_size: int = 64,
        requests: torch.Tensor | None = None,
        key_scales: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
        max_length: int = MAX_LENGTH,
        positions_out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`csakit.index_topk` of all tokens, bit for bit and on every rank, of which each scores only its share.

        `queries` holds this rank's share, so that it can be projected from `take`. All other arguments cover every
        token and are the same on every rank. That includes `page_table`, since ranks exchange cache locations.
        """
        shared = {"tokens": self.tokens, "k": k, "positions_out": positions_out is not None}
        with self._ranks.checking("SplitRows.index_topk", **shared):
            self._require("queries", queries[0], "share")
            given = {"lengths": lengths, "requests": requests, "starts": starts, "positions_out": positions_out}
            for name, tensor in given.items():
                if tensor is not None:
                    self._require(name, tensor, "tokens")
            if positions_out is not None and positions_out.dtype != torch.int32:
                raise TypeError(f"positions_out must be int32, but is {positions_out.dtype}")
            if positions_out is not None and positions_out.shape[1:] != (k,):
                raise ValueError(f"positions_out must have k = {k} columns, but is {list(positions_out.shape)}")
            if lengths.dim() != 1:
                raise ValueError(f"lengths must have the shape [tokens], but is {list(lengths.shape)}")
            requests = stated_requests(requests, page_table, self.tokens)
            positions = None if positions_out is None else new_picks(queries[0], k)
            # A rank with nothing but padding calls too, and so meets the same checks.
            picks = index_topk(
                queries,
                keys,
                self.take(lengths).masked_fill_(self._padding, 0),
                k,
                page_table,
                page_size=page_size,
                requests=None if requests is None else self.take(requests),
                key_scales=key_scales,
                starts=None if starts is None else self.take(starts),
                max_length=max_length,
                positions_out=positions,
                workspace=workspace,
            )
        if positions_out is not None and positions is not None:
            positions_out.copy_(self._gather(positions))
        return self._gather(picks)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return _pick(self._ranks.all_gather(tensor).flatten(0, 1), self._order)

    def _require(self, name: str, tensor: torch.Tensor, extent: str) -> None:
        rows, wanted = count_rows(**{name: tensor}), getattr(self, extent)
        if rows != wanted:
            raise ValueError(f"{name} has {rows} rows, but the split has {extent} = {wanted}")
        if tensor.device != self._rows.device:
            raise ValueError(f"{name} is on {tensor.device}, but the split is on {self._rows.device}")


def _pick(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() == 1:  # Not every torch indexes FP8.
        return tensor.view(torch.uint8).index_select(0, rows).view(tensor.dtype)
    return tensor.index_select(0, rows)
