"""Routing by hash, SwiGLU and the experts' quantisation."""

import torch

from tests.reference import numbers
from tests.reference.bounds import UNIT, Bounds
from tests.reference.compare import expect_within


def hash_route(logits, token_ids, table, shared_experts=0, shared_weight=1.0, epsilon=0.0):
    """Bounds of the weights, and the ids."""
    tokens, experts = logits.shape
    listed = (token_ids >= 0) & (token_ids < len(table))
    ids = table[torch.where(listed, token_ids, 0).long()]
    ids = torch.where(listed[:, None] & (ids >= 0) & (ids < experts), ids, -1)
    scores = torch.logaddexp(logits.double().gather(1, ids.clamp(min=0).long()), torch.tensor(0.0)).sqrt() * (ids >= 0)
    total = (scores.sum(1, keepdim=True) + epsilon).clamp(min=1e-300)
    weights = scores / total
    # A score is the root of a float32, which underflows at 2^-126. Without an epsilon the largest is at least e^-10.
    lost = ids.shape[1] * 2.0**-63 / (total if epsilon else total.clamp(min=4e-5))
    # Moving very low logits rounds them to a multiple of 2^-17, and a score takes half of that error.
    operations = 16 + ids.shape[1] + 128 * (total < 1e-3)
    radius = torch.cat([(operations * UNIT * weights + lost) * (ids >= 0), torch.zeros(tokens, shared_experts)], 1)
    weights = torch.cat([weights, torch.full((tokens, shared_experts), shared_weight)], 1)
    shared_ids = torch.arange(experts, experts + shared_experts, dtype=torch.int32).expand(tokens, -1)
    return Bounds.around(weights, radius), torch.cat([ids, shared_ids], 1)


def swiglu(rows, limit=None, interleaved=False):
    """Of `[rows, 2 * width]`, before any rounding of the result."""
    rows = rows.bfloat16().double()
    gate, up = (
        (part.flatten(1) for part in rows.unflatten(1, (-1, 2, 8)).unbind(2)) if interleaved else rows.chunk(2, 1)
    )
    if limit is not None:
        limit = torch.tensor(limit).bfloat16().item()
        gate = torch.where(gate.isnan(), limit, gate.clamp(max=limit))
        up = torch.where(up.isnan(), -limit, up.clamp(-limit, limit))
    value = gate * gate.sigmoid() * up
    # An exponential's argument is rounded twice, and results below 2^-126 may be flushed.
    operations = 12 + 2 * (-gate).clamp(min=0)
    return Bounds.around(value, operations * UNIT * value.abs() + 2.0**-125 * (gate * up).abs())


def scale_values(scales, groups):
    """`[rows, groups]`, from float32 scales or packed exponents."""
    scales = scales.cpu()
    if scales.dtype == torch.float32:
        return scales.double()
    return numbers.from_ue8m0(torch.stack([scales >> 8 * i & 255 for i in range(4)], 2).flatten(1)[:, :groups])


def expect_quantized(codes, scales, bounds, group_size, power_of_two):
    """The `[rows, width]` codes and their scales are those of some values within `bounds`."""
    __tracebackhide__ = True
    groups = bounds.through(lambda end: end.unflatten(1, (-1, group_size)))
    scales = scale_values(scales, groups.low.shape[1])
    wanted = groups.magnitude().through(lambda end: end.amax(2).float().clamp(min=1e-10).double() / 448)
    scaled = groups.through(lambda end: (end / scales[..., None]).flatten(1))
    if power_of_two:
        wanted = wanted.through(numbers.power_of_two_above)
    else:
        # A product with a rounded constant; then that, an approximate reciprocal and two more products.
        wanted, scaled = wanted.widened(2), scaled.widened(7)
    expect_within(scales, wanted, "scales [row, group]")
    values = numbers.from_e4m3(codes.cpu().view(torch.uint8))
    expect_within(values, scaled.through(numbers.nearest_e4m3), "codes [row, column]")


def tiled_row(token, tile_rows):
    """Where a token's scales lie among a shared expert's."""
    tile, place = divmod(token, tile_rows)
    block, rest = divmod(place, 128)
    return (tile * -(-tile_rows // 128) + block) * 128 + rest % 32 * 4 + rest // 32
