"""The indexer: queries, scores and selection. `include/csakit/select.h` has the full contracts."""

from typing import NamedTuple

import torch

from csakit.ops.formats import Format, as_table
from csakit.ops.library import native

MAX_INDEX_HEADS = 64
MAX_TOPK = 4096
MAX_LENGTH = 1 << 30

_CODES = {"fp8": (torch.float8_e4m3fn, 128), "fp4": (torch.uint8, 64), "bf16": (torch.bfloat16, 128)}


class Queries(NamedTuple):
    """Indexer queries, ready for scoring. The dtype of `codes` says their format, which the keys must share."""

    codes: torch.Tensor
    """`[tokens, heads, 128]` in float8_e4m3fn or bf16, or uint8 `[tokens, heads, 64]` for FP4."""
    weights: torch.Tensor
    """float32 `[tokens, heads]`."""
    scales: torch.Tensor | None = None
    """FP4 only: int32 `[tokens, heads]`, four exponents each."""


def prepare_queries(
    queries: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    freqs: torch.Tensor,
    *,
    weight_scale: float | None = None,
    format: Format = "fp8",
    hadamard: bool = True,
) -> Queries:
    """Rotates, transforms and quantises `[tokens, heads, 128]` queries, and scales their `[tokens, heads]` weights.

    `weight_scale` defaults to V4's, `(128 * heads) ** -0.5`.
    """
    if format not in _CODES:
        raise ValueError(f"prepare_queries: format must be one of {', '.join(_CODES)}, but is {format!r}")
    dtype, width = _CODES[format]
    heads = queries.shape[:2]
    codes = queries.new_empty(*heads, width, dtype=dtype)
    head_weights = queries.new_empty(heads, dtype=torch.float32)
    scales = torch.empty_like(head_weights, dtype=torch.int32) if format == "fp4" else None
    raw = queries, weights, positions, weight_scale_for(queries, weight_scale)
    native.prepare_queries(*raw, as_table(freqs), codes, scales, head_weights, hadamard)
    return Queries(codes, head_weights, scales)


def index_scores(
    queries: Queries,
    keys: torch.Tensor,
    lengths: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    page_size: int = 64,
    requests: torch.Tensor | None = None,
    key_scales: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
    max_length: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each query's scores for its first `lengths` keys: float32 `[tokens, max_length]`, undefined past the length.

    With `page_table`, `keys` is an indexer cache, and `requests` gives each query's row of the table; by default every
    request has equally many queries, in order. Without it, `keys` has a row of codes per key, `key_scales` their
    scales, and `starts` each query's first key. `max_length` defaults to all the keys that the arguments can reach.
    """
    if out is None:
        if max_length is None:
            max_length = len(keys) if page_table is None else page_table.shape[-1] * page_size
        if not 0 <= max_length <= MAX_LENGTH:
            raise ValueError(
                f"index_scores: max_length and page_size must give between 0 and {MAX_LENGTH} keys, not {max_length}"
            )
        out = keys.new_empty(lengths.numel(), max_length, dtype=torch.float32)
    inputs = _inputs(queries, keys, key_scales, lengths, starts, page_table, requests, page_size)
    native.index_scores(*inputs, out)
    return out


def topk(
    scores: torch.Tensor,
    k: int,
    lengths: torch.Tensor | None = None,
    *,
    starts: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int = 64,
    requests: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    pool: int = 1,
    seq_lens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    positions_out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Positions of each row's `k` largest scores: int32 `[rows, k]`, ascending, then -1.

    Ties keep the lower position and NaN ranks highest. A row is `scores[row, start : start + length]`, and positions
    count from its start. `page_table` maps them to cache locations, or `offsets` is added to them; `positions_out`
    receives them unmapped. With `pool`, a score stands for that many tokens and all are listed, and `seq_lens` appends
    the tokens of the open pool.
    """
    if out is None:
        if not 1 <= pool <= MAX_TOPK:
            raise ValueError(f"topk: pool must be between 1 and {MAX_TOPK}, but is {pool}")
        out = new_picks(scores, k, pool, 0 if seq_lens is None else pool - 1)
    native.topk(
        scores,
        lengths,
        starts,
        page_table,
        requests,
        offsets,
        seq_lens,
        out,
        positions_out,
        workspace,
        k,
        page_size,
        pool,
    )
    return out


def index_topk(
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
    out: torch.Tensor | None = None,
    positions_out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """`index_scores` followed by `topk`, bit for bit: cache locations if the keys are paged, else positions.

    Scores live in `workspace`, as many rows at a time as fit; without one the call allocates at most 256 MiB. A row
    takes 4.25 bytes for each key that the arguments can reach, or that `max_length` allows.
    """
    out = picks_for(queries.codes, k, out)
    inputs = _inputs(queries, keys, key_scales, lengths, starts, page_table, requests, page_size)
    native.index_topk(*inputs, out, positions_out, max_length, workspace)
    return out


def weight_scale_for(queries: torch.Tensor, given: float | None) -> float:
    if given is not None:
        return given
    return float((128 * max(queries.shape[1], 1)) ** -0.5) if queries.dim() > 1 else 1.0


def new_picks(rows: torch.Tensor, k: int, pool: int = 1, tail: int = 0) -> torch.Tensor:
    if not 1 <= k <= MAX_TOPK:
        raise ValueError(f"k must be between 1 and {MAX_TOPK}, but is {k}")
    return rows.new_empty(*rows.shape[:1], k * pool + tail, dtype=torch.int32)


def picks_for(rows: torch.Tensor, k: int, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return new_picks(rows, k)
    if out.shape[-1:] != (k,):
        raise ValueError(f"out must have k = {k} columns, but is {list(out.shape)}")
    return out


def _inputs(
    queries: Queries,
    keys: torch.Tensor,
    key_scales: torch.Tensor | None,
    lengths: torch.Tensor,
    starts: torch.Tensor | None,
    page_table: torch.Tensor | None,
    requests: torch.Tensor | None,
    page_size: int,
) -> tuple[object, ...]:
    """The arguments that both scoring operators start with, in their order."""
    codes, weights, scales = queries
    return codes, scales, weights, keys, key_scales, lengths, starts, page_table, requests, page_size
