"""Arguments with a row for each token. An operator sees only some of the rows, so it cannot check their number."""

from collections.abc import Iterator

import torch


def count_rows(**tensors: torch.Tensor | None) -> int:
    """The number of rows, which all that are given must share."""
    counts = {}
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, but is {type(tensor).__name__}")
        if not tensor.dim():
            raise ValueError(f"{name} must have a row for each token, but is a scalar")
        counts[name] = len(tensor)
    first, tokens = next(iter(counts.items()))
    for name, count in counts.items():
        if count != tokens:
            raise ValueError(f"{name} has tokens = {count}, but {first} has tokens = {tokens}")
    return tokens


def require_table(page_table: torch.Tensor) -> None:
    if not isinstance(page_table, torch.Tensor) or page_table.dtype != torch.int32:
        raise TypeError(f"page_table must be an int32 tensor, but is {getattr(page_table, 'dtype', page_table)}")
    if page_table.dim() != 2:
        raise ValueError(f"page_table must have the shape [requests, pages], but is {list(page_table.shape)}")


def stated_requests(requests: torch.Tensor | None, page_table: torch.Tensor | None, tokens: int) -> torch.Tensor | None:
    """Spells out the operators' default, equally many rows for each request, which a part of the rows would break."""
    if page_table is None:
        return requests
    require_table(page_table)
    if requests is not None or not tokens:
        return requests
    batch = len(page_table)
    if not batch or tokens % batch:
        raise ValueError(f"page_table has {batch} rows, which does not divide the {tokens} tokens; give requests")
    return torch.arange(tokens, dtype=torch.int32, device=page_table.device) // (tokens // batch)


def chunks(rows: slice, row_bytes: int, most_bytes: int) -> Iterator[slice]:
    """Cuts rows into runs that take at most `most_bytes`, or one row."""
    step = max(most_bytes // row_bytes, 1)
    return (slice(first, min(first + step, rows.stop)) for first in range(rows.start, rows.stop, step))


def cut(tensor: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
    return None if tensor is None else tensor[rows].contiguous()
