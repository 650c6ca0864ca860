"""A step of `tests.compress.layer.Layer` as SGLang's planners would describe it, and checks of its picks."""

from typing import NamedTuple
from unittest import mock

import torch

from tests.core.harness import ints
from tests.reference import indexer, planner
from tests.reference.cache import Layout
from tests.reference.compare import expect_same

STEPS = [
    {"mode": "DECODE"},
    {"mode": "EXTEND", "new_lens": [5, 270, 0]},
    {"mode": "TARGET_VERIFY", "new_lens": [4, 4, 4], "rows": 16, "drafts": 4},
    {"mode": "DECODE", "idle": [1]},
]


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


def expect_picks(attention, codes, weights):
    """Each row has its best keys, as far as fp32 can tell them apart."""
    found, core, layout = attention.described, attention.core, Layout("fp8", 128)
    cache = attention.layer.compressors[1].cache.tensor
    keys = layout.values(cache[layout.places(torch.arange(len(cache) * 64))])
    positions = torch.full_like(core.c4_sparse_page_indices, -1)
    for row, length in enumerate(found.lengths.tolist()):
        places = indexer.locations(torch.arange(length)[None], found.page_table[row, None], 64)[0]
        picked = torch.isin(places, core.c4_sparse_page_indices[row])
        assert picked.sum() == min(length, positions.shape[1])
        positions[row, : picked.sum()] = picked.nonzero()[:, 0]
        if not picked.all():
            query = codes[row].double(), weights[row, :, 0].double()
            scores = indexer.scores(*query, keys[places], indexer.FP32_SCORE_ERROR)
            assert scores.high[picked].min() >= scores.low[~picked].max(), f"row {row} lacks one of its best keys"
    expect_same(core.c4_sparse_page_indices, indexer.locations(positions, found.page_table, 64), "picks")
    if core.c4_sparse_raw_indices is not None:
        expect_same(core.c4_sparse_raw_indices, positions, "picked positions")


def select(server, attention, **options):
    """Runs the indexer, checks its picks, and returns the csakit operators that ran."""
    compute_q, prepared = attention.indexer.compute_q, []

    def spy(*arguments):
        prepared.extend(compute_q(*arguments))
        return prepared

    with server.csakit_calls() as calls, mock.patch.object(attention.indexer, "compute_q", spy):
        attention.call("forward_c4_indexer", **options)
    expect_picks(attention, *prepared)
    return calls
