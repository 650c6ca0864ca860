"""Element-wise comparisons whose messages locate the fault."""

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHOWN = 6


def bits(tensor):
    return tensor.view(_BITS[tensor.element_size()])


def expect_none(wrong, what, describe):
    """Fails if any of the mask is set, with its extent along each axis and `describe(index)` of some elements."""
    __tracebackhide__ = True
    if not wrong.any():
        return
    places = wrong.nonzero()
    lines = [f"{what}: {len(places)} of {wrong.numel()} elements are wrong, in shape {list(wrong.shape)}"]
    for axis, column in enumerate(places.T):
        hit = column.unique().tolist()
        lines.append(f"  axis {axis}: {len(hit)} indices from {hit[0]} to {hit[-1]}, starting {hit[:12]}")
    shown = places if len(places) <= _SHOWN else torch.cat([places[: _SHOWN - 1], places[-1:]])
    lines += [f"  {index}: {describe(tuple(index))}" for index in shown.tolist()]
    raise AssertionError("\n".join(lines))


def expect_same(got, wanted, what):
    """The same shape, dtype and bits."""
    __tracebackhide__ = True
    got, wanted = got.cpu(), wanted.cpu()
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (
        f"{what}: got {got.dtype} {list(got.shape)}, wanted {wanted.dtype} {list(wanted.shape)}"
    )
    if not torch.equal(bits(got), bits(wanted)):
        wrong = bits(got) != bits(wanted)
        expect_none(wrong, what, lambda at: f"got {got[at].item()!r}, wanted {wanted[at].item()!r}")


def expect_within(got, bounds, what):
    """Every element lies in its own interval. NaN lies in none."""
    __tracebackhide__ = True
    got = got.cpu().double()
    low, high = bounds
    assert got.shape == low.shape, f"{what}: got the shape {list(got.shape)}, wanted {list(low.shape)}"
    wrong = ~((low <= got) & (got <= high))
    expect_none(wrong, what, lambda at: f"got {got[at]:.9g}, wanted {low[at]:.9g} to {high[at]:.9g}")
