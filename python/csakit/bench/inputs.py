"""Random inputs, made on the device that uses them."""

from collections.abc import Callable

import torch

from csakit.layer.config import INDEX_WIDTH, MODELS, PAGE_SIZE
from csakit.ops.formats import Format
from csakit.ops.select import Queries, index_scores

HEADS = MODELS["flash"].index_heads
K = MODELS["flash"].k


def normal(*shape: int, device: torch.device) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def copies(tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    return [tensor, *(tensor.clone() for _ in range(count - 1))]


def page_table(lengths: torch.Tensor, capacity: int, page_size: int = PAGE_SIZE) -> torch.Tensor:
    """Scattered pages. The last of request r is page r, so a cache that a decode step only writes can end there."""
    batch, device = len(lengths), lengths.device
    older = torch.arange(-(-capacity // page_size), device=device) < (lengths[:, None] - 1) // page_size
    table = torch.arange(batch, dtype=torch.int32, device=device)[:, None].repeat(1, older.shape[1])
    table[older] = batch + torch.randperm(int(older.sum()), dtype=torch.int32, device=device)
    return table


def pages_in(table: torch.Tensor) -> int:
    return int(table.max()) + 1


def codes(*shape: int, format: Format, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 or FP4 vectors of the indexer's width, and their scales."""
    if format == "fp8":
        values = normal(*shape, INDEX_WIDTH, device=device).to(torch.float8_e4m3fn)
        return values, torch.rand(shape, device=device) + 0.5
    values = torch.randint(256, (*shape, INDEX_WIDTH // 2), dtype=torch.uint8, device=device)
    exponents = torch.randint(125, 128, (*shape, 4), dtype=torch.uint8, device=device)
    return values, exponents.view(torch.int32)[..., 0]


def queries(tokens: int, format: Format, device: torch.device) -> Queries:
    values, scales = codes(tokens, HEADS, format=format, device=device)
    return Queries(values, 0.01 * torch.randn(tokens, HEADS, device=device), scales if format == "fp4" else None)


def key_cache(pages: int, format: Format, device: torch.device) -> torch.Tensor:
    values, scales = codes(pages, PAGE_SIZE, format=format, device=device)
    return torch.cat([values.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)


def _scored(like: torch.Tensor) -> torch.Tensor:
    rows, length = like.shape
    keys, scales = codes(length, format="fp8", device=like.device)
    lengths = torch.full((rows,), length, dtype=torch.int32, device=like.device)
    return index_scores(queries(rows, "fp8", like.device), keys, lengths, key_scales=scales)


# Each turns standard normal scores into scores that are hard for some way of selecting.
DISTRIBUTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda scores: scores,
    "scored": _scored,
    "clustered": lambda scores: scores.where(torch.rand_like(scores) < 0.2, 64 + torch.rand_like(scores) / 4),
    "plateau": lambda scores: (scores - scores.topk(K // 4 + 1).values[:, -1:]).relu(),
    "equal": torch.ones_like,
    "rising": lambda scores: scores.sort().values,
    "rounded": lambda scores: scores.bfloat16().float(),
}
