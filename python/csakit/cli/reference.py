"""What a layer's stages should give, in float64, and how far from that a correct result may lie.

Nothing here calls the library. An error has two parts. The format's is bounded channel by channel. What exceeds it
comes from float32 arithmetic, and is bounded in Euclidean length, which rotations and the Hadamard transform preserve.
"""

from typing import NamedTuple

import torch
from torch import nn

from csakit.layer import plain
from csakit.layer.codes import ENTRY_GROUP, FP4_GROUP
from csakit.layer.compressor import Compressor
from csakit.layer.config import INDEX_WIDTH, ROTARY_WIDTH, Rotary
from csakit.layer.rotary import rotary_frequencies
from csakit.layer.selector import RATIO, Selector
from csakit.ops.formats import Format

# Relative errors of one rounding. Tensor cores truncate, so float32's is a whole unit in the last place.
_FLOAT32 = 2.0**-23
_BF16 = 2.0**-8
_E4M3 = 2.0**-4
_FP8_TENSOR_CORE = 2.0**-13
# A rotation, a transform and a quantisation round fewer times than this.
_FINISHING_ROUNDINGS = 16


class Expected(NamedTuple):
    values: torch.Tensor
    bound: torch.Tensor
    """For each channel."""
    slack: torch.Tensor
    """For each row: the most length by which its errors may exceed `bound`."""

    def admits(self, actual: torch.Tensor) -> bool:
        excess = ((actual - self.values).abs() - self.bound).clamp(min=0)
        return bool((excess.norm(dim=-1) <= self.slack).all())


def entries(compressor: Compressor, rotary: Rotary, windows: torch.Tensor, numbers: torch.Tensor) -> Expected:
    """The entries of these numbers, from the `[entries, 8, hidden size]` tokens that each one pools."""
    values, value_sizes = (plain.overlap(each) for each in _project(compressor.wkv, windows))
    gates, gate_sizes = (plain.overlap(each) for each in _project(compressor.wgate, windows))
    ape = plain.overlap(compressor.ape.double().repeat(2, 1))
    gates = gates + ape
    gates[numbers == 0, :RATIO] = -torch.inf
    pooled = plain.pool(values, gates)
    # A gate that is off by d moves the mean by d times its weight times its value's distance from the mean.
    sizes = value_sizes + (gate_sizes + ape.abs() + 1) * (values - pooled[:, None]).abs()
    pooled_error = _sum_error(windows.shape[-1]) * plain.pool(sizes, gates).norm(dim=-1)
    # The norm passes an error on twice: directly, and through the mean square.
    weight = compressor.norm.weight.double()
    gain = 2 * weight.abs().max() * (pooled.square().mean(-1) + compressor.eps).rsqrt()
    rows = plain.rotate(plain.normalise(pooled, weight, compressor.eps), _turns(rotary, RATIO * numbers))
    return _quantised(rows, compressor.format, gain * pooled_error)


def raw_queries(layer: Selector, hidden: torch.Tensor) -> tuple[Expected, Expected]:
    """The indexer's queries and head weights, as `[tokens, channels]`."""
    latent, latent_sizes = _project(layer.wq_a, hidden)
    weight, exact = layer.q_norm.weight.double(), hidden.new_zeros(len(hidden))
    scale = (latent.square().mean(-1, keepdim=True) + layer.config.eps).rsqrt() * weight.abs()
    queries, query_sizes = _project(layer.indexer.wq_b, plain.normalise(latent, weight, layer.config.eps))
    weights, weight_sizes = _project(layer.indexer.weights_proj, hidden)
    summing, rounding = _sum_error(hidden.shape[-1]), torch.finfo(layer.wq_a.weight.dtype).eps / 2
    carried = 2 * summing * (latent_sizes * scale) @ layer.indexer.wq_b.weight.double().abs().T
    # Both products round their results. The norm rounds twice, and its mean square carries the first rounding again.
    query_bound = carried + (5 * rounding + _sum_error(latent.shape[-1])) * query_sizes
    return Expected(queries, query_bound, exact), Expected(weights, (rounding + summing) * weight_sizes, exact)


def weighted_queries(
    rotary: Rotary, queries: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor, format: Format
) -> Expected:
    """Each head's query as it is scored, times its weight, from raw `[tokens, heads, 128]` queries."""
    rows = plain.rotate(queries.double(), _turns(rotary, positions)[:, None])
    # FP4 queries are rounded to their own dtype before the transform, and after it.
    error = torch.finfo(queries.dtype).eps * rows.norm(dim=-1) * (format == "fp4")
    values, bound, slack = _quantised(rows, format, error)
    weights = weights.double() * (INDEX_WIDTH * weights.shape[-1]) ** -0.5
    return Expected(values * weights[..., None], bound * weights.abs()[..., None], slack * weights.abs())


def scores(query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, format: Format) -> Expected:
    """One token's scores, from its quantised `[heads, 128]` query and the quantised keys, whose products are exact."""
    rounding = (INDEX_WIDTH + len(weights)) * _FLOAT32
    if keys.is_cuda and format != "bf16":
        rounding += 4 * _FP8_TENSOR_CORE  # It adds 32 products at a time.
    sizes = keys.abs() @ (weights.abs() @ query.abs())
    return Expected(plain.scores(query[None], weights[None], keys)[0], rounding * sizes, keys.new_zeros(()))


def _project(linear: nn.Linear, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A product, and the sum of the magnitudes of its terms."""
    weight = linear.weight.double()
    return rows @ weight.T, rows.abs() @ weight.abs().T


def _sum_error(terms: int) -> float:
    """Of a float32 sum, relative to the magnitudes of its terms. Roundings of mixed sign add up as the square root."""
    return float(terms**0.5 + _FINISHING_ROUNDINGS) * _FLOAT32


def _turns(rotary: Rotary, positions: torch.Tensor) -> torch.Tensor:
    angles = positions.double().outer(rotary_frequencies(rotary).to(positions.device))
    return torch.complex(angles.cos(), angles.sin())


def _quantised(rows: torch.Tensor, format: Format, error: torch.Tensor) -> Expected:
    """Rotated rows as a cache holds them, if `error` is the length by which they may be off before that."""
    is_index = rows.shape[-1] == INDEX_WIDTH
    if is_index:
        rows = rows @ plain.hadamard_matrix(INDEX_WIDTH, rows.dtype).to(rows.device)
    sizes = rows.abs()

    def scale(group: int, largest_code: float) -> torch.Tensor:
        """An upper bound, since rounding up to a power of two at most doubles a scale."""
        largest: torch.Tensor = sizes.unflatten(-1, (-1, group)).amax(-1).clamp(min=1e-4)
        return largest.repeat_interleave(group, -1).mul(2 / largest_code)

    if format == "bf16":
        bound = _BF16 * sizes
    elif format == "fp4":
        # Codes are half a unit apart up to 2. Beyond that the worst cases are 2.5 and 5, which lose a fifth.
        bound = torch.maximum(scale(FP4_GROUP, 6) / 4, sizes / 5)
    else:
        # Subnormal codes are 2^-9 apart. Wide entries pass through bf16 first, and their rotary part stays there.
        bound = _E4M3 * sizes + 2.0**-10 * scale(INDEX_WIDTH if is_index else ENTRY_GROUP, 448)
        if not is_index:
            bound[..., -ROTARY_WIDTH:] = 0
            bound += _BF16 * (1 + _E4M3) * sizes
    # The bound moves with the rows that it is taken at, but by less than they do.
    return Expected(rows, bound, 2 * (error + _FINISHING_ROUNDINGS * _FLOAT32 * rows.norm(dim=-1)))
