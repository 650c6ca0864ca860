"""Plans a step of the compressor. `include/csakit/compress.h` has the full contract."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from csakit.ops.formats import window_of
from csakit.ops.library import Device, native

MAX_TOKENS = 1 << 24


@dataclass(frozen=True)
class Plan:
    """One step's records, for every layer of one ratio, and what is known about each input row."""

    ratio: int
    online: bool
    events: torch.Tensor
    writes: torch.Tensor | None
    """None in a decode step."""
    positions: torch.Tensor
    lengths: torch.Tensor
    """The entries that each row sees."""
    requests: torch.Tensor
    locations: torch.Tensor | None
    """Where each row's entry goes, or -1. None if the plan was made without a page table."""
    longest: int | None = None
    """The longest request's tokens, for a prefill planned without `tokens`."""

    def to(self, device: Device) -> Self:
        """The same plan on another device."""
        moved: dict[str, Any] = {n: v.to(device) for n, v in vars(self).items() if isinstance(v, torch.Tensor)}
        return replace(self, **moved)


def plan_decode(
    ratio: int,
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    page_size: int = 64,
    ring_size: int | None = None,
    online: bool = False,
    slot_offset: int = 0,
    req_to_token: torch.Tensor | None = None,
    full_to_state: torch.Tensor | None = None,
    window_page_size: int = 256,
    out: Plan | None = None,
) -> Plan:
    """Plans one new token for each request, on the device of its arguments.

    `seq_lens` counts that token; zero or less marks padding. `slots` gives each request's place in the state, and
    `page_table` (int32 `[batch, pages]`) its cache pages. `req_to_token` and `full_to_state` keep ratio-4 state in the
    pages of a window cache instead, so that a cached prefix can be resumed. `out` is an earlier plan of the same
    shapes and options, whose tensors are overwritten.
    """
    if (plan := out) is None:
        events = seq_lens.new_empty((seq_lens.numel(), 16), dtype=torch.uint8)
        plan = _blank_plan(ratio, online, events, None, seq_lens.numel(), page_table is not None)
    native.plan(
        seq_lens=seq_lens,
        slots=slots,
        req_to_token=req_to_token,
        full_to_state=full_to_state,
        page_table=page_table,
        ring_size=ring_size or 0,
        page_size=page_size,
        window_page_size=window_page_size,
        slot_offset=slot_offset,
        **_outputs(plan),
    )
    return plan


def plan_prefill(
    ratio: int,
    seq_lens: torch.Tensor,
    new_lens: torch.Tensor,
    slots: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    tokens: int | None = None,
    drafts: int = 0,
    page_size: int = 64,
    ring_size: int | None = None,
    online: bool = False,
    slot_offset: int = 0,
    req_to_token: torch.Tensor | None = None,
    full_to_state: torch.Tensor | None = None,
    window_page_size: int = 256,
    out: Plan | None = None,
) -> Plan:
    """Plans `new_lens` new tokens for each request: a prefill chunk, or drafts to verify. See `plan_decode`.

    `tokens` is the number of input rows, which may exceed the sum of `new_lens`. If it is given, the plan's shapes do
    not depend on the lengths and a GPU does not wait, so the call can be captured in a graph.

    `drafts` is the most draft tokens in a request. Afterwards, continue from any accepted length. A ring needs
    `drafts <= ring_size - window + 2`. Online state needs a `slot_offset`, and `accept_drafts`.
    """
    rows = int(new_lens.clamp(min=0).sum()) if tokens is None else tokens
    if not 0 <= rows <= MAX_TOKENS:
        raise ValueError(f"plan: tokens must be between 0 and {MAX_TOKENS}, but is {rows}")
    if ratio <= 0:
        raise ValueError(f"plan: ratio must be 4 or 128, but is {ratio}")
    batch = seq_lens.numel()
    if online:
        most_writes = rows if drafts else batch
    else:
        page_tails = 0 if req_to_token is None else 4 * (rows // max(window_page_size, 1) + 2 * batch)
        most_writes = batch * ((ring_size or window_of(ratio)) + 2) + page_tails
    events = seq_lens.new_empty((min(rows, rows // ratio + batch), 16), dtype=torch.uint8)
    writes = seq_lens.new_empty((min(rows, max(most_writes, 0)), 16 if online else 8), dtype=torch.uint8)
    counts = seq_lens.new_empty(2, dtype=torch.int32)
    if out is not None and tokens is None:
        raise ValueError("plan: out needs tokens, which fixes the plan's shapes")
    plan = out or _blank_plan(ratio, online, events, writes, rows, page_table is not None)
    native.plan(
        seq_lens=seq_lens,
        new_lens=new_lens,
        slots=slots,
        req_to_token=req_to_token,
        full_to_state=full_to_state,
        page_table=page_table,
        counts=counts,
        tokens=rows,
        ring_size=ring_size or 0,
        page_size=page_size,
        window_page_size=window_page_size,
        drafts=drafts,
        slot_offset=slot_offset,
        **_outputs(plan),
    )
    if tokens is not None:
        return plan
    event_count, write_count = counts.tolist()
    longest = int(plan.positions.max()) + 1 if rows else 0
    return replace(plan, events=events[:event_count], writes=writes[:write_count], longest=longest)


def accept_drafts(state: torch.Tensor, slots: torch.Tensor, accepted: torch.Tensor, slot_offset: int) -> None:
    """Makes online state that of each request's first `accepted` drafts. Ring state needs no such call."""
    state[slots] = state[slots + accepted * slot_offset]


def _blank_plan(
    ratio: int, online: bool, events: torch.Tensor, writes: torch.Tensor | None, rows: int, paged: bool
) -> Plan:
    def per_row() -> torch.Tensor:
        return events.new_empty(rows, dtype=torch.int32)

    return Plan(ratio, online, events, writes, per_row(), per_row(), per_row(), per_row() if paged else None)


def _outputs(plan: Plan) -> dict[str, object]:
    return {
        "ratio": plan.ratio,
        "online": plan.online,
        "events": plan.events,
        "writes": plan.writes,
        "positions": plan.positions,
        "lengths": plan.lengths,
        "requests": plan.requests,
        "locations": plan.locations,
    }
