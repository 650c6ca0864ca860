"""What the prefill planners of both SGLang interfaces share: how long a plan is, and where it is made."""

from typing import NamedTuple

import torch

from csakit.ops.library import native


class Prefill(NamedTuple):
    events: torch.Tensor
    writes: torch.Tensor
    staged: torch.Tensor | None
    """The pinned copy of host lengths, if they went to a GPU."""


def plan_prefill(
    seq_lens: torch.Tensor,
    extend_lens: torch.Tensor,
    tokens: int,
    device: torch.device,
    *,
    padded: bool,
    slots: torch.Tensor | None = None,
    maps: tuple[torch.Tensor, torch.Tensor] | None = None,
    write_bytes: int = 8,
    **options: object,
) -> Prefill:
    """Plans on `device` without waiting for it. `maps` is `req_to_token` and `full_to_state`, and `options` the rest.

    Host lengths are checked and counted on the host, and unless `padded` each list is as long as its records.
    """
    if tokens < 0:
        raise ValueError(f"num_q_tokens must not be negative, but is {tokens}")
    if extend_lens.device != seq_lens.device:
        raise ValueError(f"extend_lens is on {extend_lens.device}, but seq_lens is on {seq_lens.device}")
    on_host, staged = seq_lens.device.type == "cpu", None
    event_count = write_count = tokens
    if on_host and not (padded and device.type == "cpu"):
        counts = _count(seq_lens, extend_lens, tokens, maps is not None, options)
        if not padded:
            if (total := int(extend_lens.sum())) != tokens:
                raise ValueError(f"extend_lens adds up to {total}, but num_q_tokens is {tokens}")
            event_count, write_count = counts
    if on_host and device.type != "cpu":
        staged = torch.stack([seq_lens, extend_lens]).pin_memory()
        seq_lens, extend_lens = staged.to(device, non_blocking=True)
    events = torch.empty((event_count, 16), dtype=torch.uint8, device=device)
    writes = torch.empty((write_count, write_bytes), dtype=torch.uint8, device=device)
    req_to_token, full_to_state = maps or (None, None)
    native.plan(
        seq_lens,
        extend_lens,
        slots,
        req_to_token,
        full_to_state,
        events=events,
        writes=writes,
        tokens=tokens,
        **options,
    )
    return Prefill(events, writes, staged)


def _count(
    seq_lens: torch.Tensor, extend_lens: torch.Tensor, tokens: int, paged: bool, options: dict[str, object]
) -> list[int]:
    counts = seq_lens.new_empty(2, dtype=torch.int32)
    # The counts depend on whether the state is paged, but not on where its pages are.
    maps = (counts.new_empty(0, 0), counts.new_empty(0)) if paged else (None, None)
    native.plan(seq_lens, extend_lens, None, *maps, counts=counts, tokens=tokens, **options)
    return counts.tolist()


def check_same_kind(plan: tuple[object, ...], other: tuple[object, ...]) -> None:
    """For `copy_`. The other plan may be SGLang's own."""
    kinds = [(type(each).__name__, each[0]) for each in (plan, other)]
    if kinds[0] != kinds[1]:
        raise ValueError("other must be a {} of ratio {}, but is a {} of ratio {}".format(*kinds[0], *kinds[1]))
