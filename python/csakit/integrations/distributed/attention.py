"""Attention over a sharded context.

Each rank attends to its own entries, with no sink, which gives an output o_r and a log-sum-exp l_r. The whole result is
the sum of o_r * exp(l_r) / (exp(sink) + the sum of all exp(l_r)).
"""

from dataclasses import replace

import torch

from csakit.integrations.distributed.rows import chunks, count_rows, cut, stated_requests
from csakit.integrations.distributed.shards import Shards
from csakit.ops.attend import SCALE, Entries, sparse_attention

_MERGE_BYTES = 6144
"""Covers the copies of one head's partial result that exist during a merge."""


def sharded_attention(
    shards: Shards,
    queries: torch.Tensor,
    window: Entries | None,
    compressed: Entries,
    *,
    sink: torch.Tensor | None = None,
    scale: float = SCALE,
    requests: torch.Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-6,
    rotate: bool = False,
    unrotate: bool = False,
    positions: torch.Tensor | None = None,
    freqs: torch.Tensor | None = None,
    split_heads: bool = False,
) -> torch.Tensor:
    """`sparse_attention` over the compressed entries of all ranks, with the window and the sink counted once.

    `compressed` is this rank's cache, with its locations from `sharded_topk`, or with its page table and the lengths of
    the whole context. Every rank passes a window, but only the last rank's entries are read. With `split_heads`,
    `queries`, `sink` and the result hold only this rank's heads, equally many on each; otherwise all, on every rank.
    """
    ranks = shards.ranks
    shared = {"queries": getattr(queries, "shape", None), "window": window is not None, "split_heads": split_heads}
    with ranks.checking("sharded_attention", **shared, scratch_bytes=shards.scratch_bytes):
        if compressed is None:
            raise ValueError("compressed is required; for a window alone, call sparse_attention")
        tokens = count_rows(
            queries=queries,
            window_indices=None if window is None else window.indices,
            window_lengths=None if window is None else window.lengths,
            compressed_indices=compressed.indices,
            compressed_lengths=compressed.lengths,
            requests=requests,
            positions=positions,
        )
        _check_heads(queries, sink)
        heads = queries.shape[1] * (shards.size if split_heads else 1)
        table = compressed.page_table if window is None or window.page_table is None else window.page_table
        requests = stated_requests(requests, table, tokens)
        compressed = _own_part(shards, compressed)
        if window is not None and shards.rank < shards.size - 1:
            window = _emptied(window)

        def attend(all_heads: torch.Tensor, rows: slice) -> torch.Tensor:
            """This rank's partial results, int32 `[rows, heads, 257]`: the bits of an output, then of its lse."""
            lse = all_heads.new_empty(all_heads.shape[:2], dtype=torch.float32)
            output = sparse_attention(
                all_heads.contiguous(),
                window and _cut(window, rows),
                _cut(compressed, rows),
                scale=scale,
                requests=cut(requests, rows),
                normalize=normalize,
                eps=eps,
                rotate=rotate,
                unrotate=unrotate,
                positions=cut(positions, rows),
                freqs=freqs,
                lse=lse,
            )
            return torch.cat([output.view(torch.int32), lse.view(torch.int32)[..., None]], 2)

        attend(queries.new_empty((0, heads, 512)), slice(0, 0))  # The operator checks the rest.

    def exchange(rows: slice) -> torch.Tensor:
        if not split_heads:
            return ranks.all_gather(attend(queries[rows], rows))
        partials = attend(ranks.all_gather(queries[rows]).transpose(0, 1).flatten(1, 2), rows)
        return ranks.all_to_all(partials.unflatten(1, (shards.size, -1)).transpose(0, 1))

    out = queries.new_empty(queries.shape)
    row_bytes = (shards.size * queries.shape[1] + heads) * _MERGE_BYTES
    for rows in chunks(slice(0, tokens), row_bytes, shards.scratch_bytes):
        out[rows] = _merge(exchange(rows), sink)
    return out


def _merge(partials: torch.Tensor, sink: torch.Tensor | None) -> torch.Tensor:
    outputs, lse = partials[..., :256].view(torch.bfloat16), partials[..., 256].view(torch.float32)
    logits = lse if sink is None else torch.cat([lse, sink.expand_as(lse[:1])])
    # The softmax is NaN where no rank has an entry and there is no sink. Such a token gets zeros.
    weights = logits.softmax(0)[: len(lse)].masked_fill_(lse == -torch.inf, 0)
    return (outputs * weights[..., None]).sum(0)


def _check_heads(queries: torch.Tensor, sink: torch.Tensor | None) -> None:
    if queries.dim() != 3 or queries.shape[2] != 512:
        raise ValueError(f"queries must have the shape [tokens, heads, 512], but is {list(queries.shape)}")
    if sink is None:
        return
    if sink.dtype != torch.float32:
        raise TypeError(f"sink must be float32, but is {sink.dtype}")
    if sink.shape != queries.shape[1:2]:
        raise ValueError(f"sink must have the shape [{queries.shape[1]}], like the heads, but is {list(sink.shape)}")
    if sink.device != queries.device:
        raise ValueError(f"sink is on {sink.device}, but queries is on {queries.device}")


def _own_part(shards: Shards, compressed: Entries) -> Entries:
    if compressed.last:
        raise ValueError(f"a sharded cache is no ring, so compressed_last must be 0, but is {compressed.last}")
    if compressed.page_table is None or compressed.lengths is None:
        return compressed
    return replace(compressed, lengths=shards.own_lengths(compressed.lengths, compressed.page_size))


def _emptied(window: Entries) -> Entries:
    """Lists nothing, but passes or fails the operator's checks just as `window` does."""
    if window.lengths is not None:
        return replace(window, lengths=torch.zeros_like(window.lengths))
    if window.indices is not None:
        return replace(window, lengths=window.indices.new_zeros(len(window.indices), dtype=torch.int32))
    return window


def _cut(entries: Entries, rows: slice) -> Entries:
    return replace(entries, indices=cut(entries.indices, rows), lengths=cut(entries.lengths, rows))
