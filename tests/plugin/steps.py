"""A step of `tests.compress.layer.Layer` as SGLang's planners would describe it, made by the reference planner."""

from typing import NamedTuple

import torch

from tests.core.harness import ints
from tests.reference import planner


class Described(NamedTuple):
    records: list[torch.Tensor]
    """The tensors of a decode or a prefill plan."""
    positions: torch.Tensor
    lengths: torch.Tensor
    page_table: torch.Tensor
    """A row for each token."""
    locations: torch.Tensor
    """int64, and 0 for a token that closes no entry."""


def describe(layer, step):
    def packed(records, padding):
        spare = len(step.inputs) - len(records) if step.padded else 0
        return ints(records + [padding] * spare).view(-1, len(padding)).view(torch.uint8)

    lengths = step.seq_lens, step.new_lens, layer.slots
    if step.new_lens is None:
        records = [packed(step.planner.decode(step.seq_lens, layer.slots), planner.DECODE_PADDING)]
    else:
        events, writes = step.planner.prefill(*lengths, step.drafts)
        records = [packed(events, planner.EVENT_PADDING), packed(writes, planner.WRITE_PADDING)]
    facts = planner.row_facts(layer.config.ratio, *lengths, len(step.inputs), layer.page_table, layer.config.page_size)
    positions, seen, requests, locations = facts.T.contiguous()
    return Described(records, positions, seen, layer.page_table[requests], locations.clamp(min=0).long())


def as_turns(freqs):
    return torch.view_as_complex(freqs.unflatten(1, (32, 2)))
