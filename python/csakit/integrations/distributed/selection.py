"""Exact top-k over a sharded context.

A rank's entries keep their order, so each of the context's k best is among the k best of the rank that holds it, ties
included. Ranks exchange those candidates, sort them by position, and run `topk` again: it alone decides what is best.
"""

from typing import NamedTuple

import torch

from csakit.integrations.distributed.rows import chunks, count_rows, cut, require_table, stated_requests
from csakit.integrations.distributed.shards import Shards
from csakit.ops.select import MAX_LENGTH, Queries, index_scores, new_picks, topk

_ABSENT = 2**31 - 1
"""The position of a missing candidate. With a score of minus infinity, it loses to every real one."""
_MERGE_BYTES = 64
"""Covers the copies of a candidate that exist during a merge, the sort's included."""


class ShardPicks(NamedTuple):
    positions: torch.Tensor
    """int32 `[tokens, k]`, the same on every rank: positions in the whole context, ascending, then -1."""
    locations: torch.Tensor
    """int32 `[tokens, k]`: the cache locations of those that this rank holds, in the same order, then -1."""
    counts: torch.Tensor
    """int32 `[tokens]`: how many this rank holds. As `Entries.lengths`, it spares attention the rest of the row."""


def sharded_topk(
    shards: Shards,
    queries: Queries,
    keys: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    page_table: torch.Tensor,
    *,
    page_size: int = 64,
    requests: torch.Tensor | None = None,
    max_length: int = MAX_LENGTH,
) -> ShardPicks:
    """`index_topk` over the keys of all ranks, with exactly the positions that one device would pick.

    `keys` and `page_table` are this rank's. All other arguments are the same on every rank: `lengths` and `max_length`
    count the whole context.
    """
    shared = {"tokens": getattr(lengths, "shape", None), "k": k, "page_size": page_size, "max_length": max_length}
    with shards.ranks.checking("sharded_topk", **shared, scratch_bytes=shards.scratch_bytes):
        codes, weights, scales = queries
        tokens = count_rows(queries=codes, weights=weights, query_scales=scales, lengths=lengths, requests=requests)
        require_table(page_table)
        requests = stated_requests(requests, page_table, tokens)
        if not 0 <= max_length <= MAX_LENGTH:
            raise ValueError(f"max_length must be between 0 and {MAX_LENGTH}, but is {max_length}")
        picks = ShardPicks(new_picks(codes, k), new_picks(codes, k), codes.new_empty(tokens, dtype=torch.int32))
        allowed = int(shards.own_lengths(torch.tensor(max_length, device="cpu"), page_size))
        reach = min(page_table.shape[1] * page_size, allowed)
        own_lengths = shards.own_lengths(lengths, page_size).clamp(max=reach)
        # Whole pages keep the rows aligned. A rank without any still needs a column to read for absent candidates.
        width = max(-(-reach // page_size), 1) * page_size

        def score(rows: slice) -> torch.Tensor:
            return index_scores(
                Queries(codes[rows].contiguous(), weights[rows].contiguous(), cut(scales, rows)),
                keys,
                own_lengths[rows],
                page_table,
                page_size=page_size,
                requests=cut(requests, rows),
                max_length=width,
            )

        score(slice(0, 0))  # The operator checks the rest.

    def select(rows: slice) -> torch.Tensor:
        """This rank's candidates, int32 `[rows, 3, k]`: positions in the context, scores' bits and cache locations."""
        scores = score(rows)
        positions = new_picks(scores, k)
        locations = topk(
            scores,
            k,
            own_lengths[rows],
            page_table=page_table,
            page_size=page_size,
            requests=cut(requests, rows),
            positions_out=positions,
        )
        absent = positions < 0
        best = scores.gather(1, positions.clamp(min=0).long()).masked_fill_(absent, -torch.inf)
        positions = shards.context_positions(positions, page_size).masked_fill_(absent, _ABSENT)
        return torch.stack([positions, best.view(torch.int32), locations], 1)

    # Only the inner chunks may depend on this rank's table: every rank must make the same exchanges.
    half = shards.scratch_bytes // 2
    for rows in chunks(slice(0, tokens), (shards.size + 1) * k * _MERGE_BYTES, half):
        candidates = torch.cat([select(part) for part in chunks(rows, 4 * width, half)])
        _merge(shards, candidates, ShardPicks(*(output[rows] for output in picks)))
    return picks


def _merge(shards: Shards, candidates: torch.Tensor, out: ShardPicks) -> None:
    k = candidates.shape[2]
    positions, bits = shards.ranks.all_gather(candidates[:, :2]).permute(2, 1, 0, 3).flatten(2)
    positions, order = positions.sort(1)
    best = topk(bits.gather(1, order).view(torch.float32), k).long()
    positions = positions.gather(1, best)
    absent = positions == _ABSENT
    out.positions.copy_(positions.masked_fill_(absent, -1))

    # Moves this rank's winners to the front. The others go to a spare column.
    column = order.gather(1, best) - shards.rank * k
    foreign = absent | (column < 0) | (column >= k)
    counted = (~foreign).cumsum(1)
    locations = candidates[:, 2].gather(1, column.masked_fill_(foreign, 0))
    packed = locations.new_full((len(locations), 1 + k), -1).scatter_(1, counted.masked_fill(foreign, 0), locations)
    out.locations.copy_(packed[:, 1:])
    out.counts.copy_(counted[:, -1])
