"""The indexer's queries, scores and selection."""

import numpy as np
import torch

from tests.reference import rows
from tests.reference.bounds import UNIT, Bounds

FP32_SCORE_ERROR = 2 * UNIT * (128 + 64 + 4)
"""A sum over channels and one over heads, on hardware that may truncate instead of rounding."""
FP8_SCORE_ERROR = 2.0**-10
"""Hopper's FP8 tensor cores keep about 13 bits while they sum."""


def queries(raw, positions, freqs, format, hadamard):
    """Bounds on each head just before it is coded: `[tokens * heads, 128]`."""
    between = raw.dtype if format == "fp4" else torch.float32
    heads = Bounds.around(raw.flatten(0, 1))
    heads = rows.rotate(heads, freqs, positions.repeat_interleave(raw.shape[1])).rounded(between)
    return rows.hadamard(heads).rounded(between) if hadamard else heads


def scores(query, weights, keys, error):
    """One `[heads, 128]` query against `[n, 128]` keys, within `error` of the sum of the terms' magnitudes."""
    value = weights @ (query @ keys.T).nan_to_num(0).clamp(min=0)
    return Bounds.around(value, error * (keys.abs() @ (weights.abs() @ query.abs())).nan_to_num(0))


def best(row, k):
    """Positions of a vector's k largest scores, ascending."""
    if len(row) <= k:
        return np.arange(len(row))
    ranks = np.nan_to_num(row.double().numpy(), nan=np.inf, posinf=1e300, neginf=-1e300)
    threshold = np.partition(ranks, -k)[-k]
    winners, ties = np.flatnonzero(ranks > threshold), np.flatnonzero(ranks == threshold)
    return np.sort(np.concatenate([winners, ties[: k - len(winners)]]))


def window(width, length, start=0):
    """The columns that a row's length and start leave of `width`."""
    return slice(start, min(start + max(length, 0), width)) if 0 <= start < width else slice(0, 0)


def topk(scores, k, lengths=None, starts=None, pool=1, seq_lens=None):
    """Unmapped picks, padded with -1."""
    count, width = scores.shape
    picks = np.full((count, k * pool + (0 if seq_lens is None else pool - 1)), -1, dtype=np.int32)
    for i, row in enumerate(scores):
        row = row[window(width, width if lengths is None else int(lengths[i]), 0 if starts is None else int(starts[i]))]
        tokens = (best(row, k)[:, None] * pool + np.arange(pool)).ravel()
        if seq_lens is not None:
            tokens = np.concatenate([tokens, len(row) * pool + np.arange(max(int(seq_lens[i]), 0) % pool)])
        picks[i, : len(tokens)] = tokens
    return torch.from_numpy(picks)


def locations(positions, page_table, page_size, requests=None):
    """`[rows, n]` positions as cache locations; -1 for what the table does not map into 31 bits."""
    batch, width = page_table.shape
    if requests is None:
        requests = torch.arange(batch).repeat_interleave(len(positions) // batch)
    requests, columns = requests.long()[:, None], positions.long() // page_size
    mapped = page_table[requests.clamp(0, batch - 1), columns.clamp(0, width - 1)].long() * page_size
    mapped += positions % page_size
    sound = (requests >= 0) & (requests < batch) & (columns >= 0) & (columns < width) & (mapped >= 0) & (mapped < 2**31)
    return torch.where(sound, mapped, -1).int()
