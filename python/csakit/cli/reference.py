"""What a layer's stages should give, in float64, and how far from that a correct result may lie.

Nothing here calls the library. An error has two parts. The format's is bounded channel by channel. What exceeds it
comes from float32 arithmetic, and is bounded in Euclidean length, which rotations and the Hadamard transform preserve.
"""

from typing import NamedTuple

import torch
from torch import nn

from csakit.layer import plain
from csakit.layer.attention import AttentionLayer
from csakit.layer.codes import ENTRY_GROUP, FP4_GROUP
from csakit.layer.compressor import Compressor
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, ROTARY_WIDTH, Rotary
from csakit.layer.rotary import rotary_frequencies
from csakit.ops.formats import Format

# Relative errors of one rounding. Tensor cores truncate, so float32's is a whole unit in the last place.
_FLOAT32 = 2.0**-23
_BF16 = 2.0**-8
_E4M3 = 2.0**-4
_FP8_TENSOR_CORE = 2.0**-13
# A rotation, a transform and a quantisation round fewer times than this.
_FINISHING_ROUNDINGS = 16
_WEIGHTS_AT_A_TIME = 1 << 20


class Expected(NamedTuple):
    values: torch.Tensor
    bound: torch.Tensor
    """For each channel."""
    slack: torch.Tensor
    """For each row: the most length by which its errors may exceed `bound`."""

    def admits(self, actual: torch.Tensor) -> bool:
        excess = ((actual - self.values).abs() - self.bound).clamp(min=0)
        return bool((excess.norm(dim=-1) <= self.slack).all())


def entries(
    compressor: Compressor, format: Format, rotary: Rotary, windows: torch.Tensor, numbers: torch.Tensor
) -> Expected:
    """The entries of these numbers, from the `[entries, 8 or 128, hidden size]` tokens that each one pools."""
    ratio, ape = compressor.ratio, compressor.ape.double()
    parts = [*_project(compressor.wkv.weight, windows), *_project(compressor.wgate.weight, windows)]
    if ratio == 4:
        parts, ape = [plain.overlap(each) for each in parts], plain.overlap(ape.repeat(2, 1))
    values, value_sizes, gates, gate_sizes = parts
    gates = gates + ape
    gates[numbers == 0, :-ratio] = -torch.inf
    pooled = plain.pool(values, gates)
    # A gate that is off by d moves the mean by d times its weight times its value's distance from the mean.
    sizes = value_sizes + (gate_sizes + ape.abs() + 1) * (values - pooled[:, None]).abs()
    pooled_error = _sum_error(windows.shape[-1]) * plain.pool(sizes, gates).norm(dim=-1)
    # The norm passes an error on twice: directly, and through the mean square.
    weight = compressor.norm.weight.double()
    gain = 2 * weight.abs().max() * (pooled.square().mean(-1) + compressor.eps).rsqrt()
    rows = plain.rotate(plain.normalise(pooled, weight, compressor.eps), _turns(rotary, ratio * numbers))
    return _quantised(rows, format, gain * pooled_error)


def window_entries(layer: AttentionLayer, format: Format, rows: torch.Tensor, positions: torch.Tensor) -> Expected:
    """From the `[tokens, 512]` rows of their projection."""
    rows = plain.normalise(rows.double(), layer.kv_norm.weight.double(), layer.config.eps)
    rows = plain.rotate(rows, _turns(layer.config.rotary_of(layer.ratio), positions))
    return _quantised(rows, format, _sum_error(ENTRY_WIDTH) * rows.norm(dim=-1))


def projections(layer: AttentionLayer, hidden: torch.Tensor) -> dict[nn.Linear, Expected]:
    """The `[tokens, channels]` result of each dense projection that attention and the indexer take."""
    latent, latent_sizes = _project(layer.wq_a.weight, hidden)
    weight, exact = layer.q_norm.weight.double(), hidden.new_zeros(len(hidden))
    scale = (latent.square().mean(-1, keepdim=True) + layer.config.eps).rsqrt() * weight.abs()
    summing, rounding = _sum_error(hidden.shape[-1]), torch.finfo(layer.wq_a.weight.dtype).eps / 2

    def from_hidden(linear: nn.Linear) -> Expected:
        values, sizes = _project(linear.weight, hidden)
        return Expected(values, (rounding + summing) * sizes, exact)

    def from_latent(linear: nn.Linear) -> Expected:
        normalised = plain.normalise(latent, weight, layer.config.eps)
        # Both products round their results. The norm rounds twice, and its mean square carries the first again.
        errors = 2 * summing * latent_sizes * scale + (5 * rounding + _sum_error(len(weight))) * normalised.abs()
        return Expected(*_project(linear.weight, normalised, errors), exact)

    found: dict[nn.Linear, Expected] = {layer.wq_b: from_latent(layer.wq_b), layer.wkv: from_hidden(layer.wkv)}
    if (indexer := layer.indexer) is not None:
        found |= {indexer.wq_b: from_latent(indexer.wq_b), indexer.weights_proj: from_hidden(indexer.weights_proj)}
    return found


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


def attention(layer: AttentionLayer, query: torch.Tensor, entries: torch.Tensor, position: int) -> Expected:
    """One token's `[heads, 512]` output, from its raw bf16 query and the stored entries that it attends to."""
    query, turns = (
        query.double(),
        _turns(layer.config.rotary_of(layer.ratio), query.new_tensor([position], dtype=torch.long)),
    )
    factor = (ENTRY_WIDTH * (query.square().mean(1, keepdim=True) + layer.config.eps)).rsqrt()
    # The rotated query is rounded to bf16. Where float32's error can tip that, either neighbour is right.
    turned, doubt = plain.rotate(query, turns), 4 * _FLOAT32 * _spread_over_pairs(query.abs())
    low, high = ((turned + sign * doubt).bfloat16().double() for sign in (-1, 1))
    logits = (low + high) / 2 @ entries.T * factor
    errors = ((high - low) / 2 + 128 * _FLOAT32 * turned.abs()) @ entries.abs().T * factor
    weights = torch.cat([logits, layer.attn_sink.double()[:, None]], 1).softmax(1)[:, :-1]
    # A weight moves with its own logit and with the sum of all, and is rounded to bf16.
    share = (errors + errors.amax(1, keepdim=True)).expm1() + _BF16 + (128 + len(entries) / 8) * _FLOAT32
    values = plain.rotate(weights @ entries, turns.conj())
    bound = _spread_over_pairs((weights * share + 2.0**-120) @ entries.abs())
    return Expected(values, bound + _BF16 * (values.abs() + bound), values.new_zeros(()))


def output(layer: AttentionLayer, heads: torch.Tensor) -> Expected:
    """The layer's bf16 result, from attention's `[tokens, heads * 512]`."""
    groups, rounding = layer.config.groups, torch.finfo(layer.wo_a.weight.dtype).eps / 2
    parts = map(_project, layer.wo_a.weight.chunk(groups), heads.double().chunk(groups, 1))
    middle, sizes = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    # A GPU may round partial sums of a product too, so each rounding is taken of the magnitudes of the terms.
    first, second = (rounding + _sum_error(linear.in_features) for linear in (layer.wo_a, layer.wo_b))
    values, bound = _project(layer.wo_b.weight, middle, first * sizes + second * middle.abs())
    return Expected(values, bound + _BF16 * (values.abs() + bound), values.new_zeros(()))


def _spread_over_pairs(sizes: torch.Tensor) -> torch.Tensor:
    """A rotation can move all of a pair's length into either of its channels."""
    kept, pairs = sizes.tensor_split([-ROTARY_WIDTH], -1)
    return torch.cat([kept, pairs.unflatten(-1, (-1, 2)).norm(dim=-1).repeat_interleave(2, -1)], -1)


def _project(
    weight: torch.Tensor, rows: torch.Tensor, sizes: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A product, and the sum of the magnitudes of its terms. `sizes` stands in for the magnitudes of `rows`."""
    sizes, values, sums = rows.abs() if sizes is None else sizes, [], []
    for part in weight.split(max(_WEIGHTS_AT_A_TIME // weight.shape[1], 1)):
        block = part.to(torch.float64, copy=True)
        values.append(rows @ block.T)
        sums.append(sizes @ block.abs_().T)
    return torch.cat(values, -1), torch.cat(sums, -1)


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
