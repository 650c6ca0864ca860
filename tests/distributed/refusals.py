"""Bad input raises on every rank, so that none is left waiting."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from csakit.integrations.distributed import Shards, SplitRows, sharded_attention, sharded_topk
from tests.attend.cases import Attention, Listed
from tests.distributed.context import expect_picks, own_entries, own_heads, own_keys
from tests.distributed.split import own_queries
from tests.distributed.watch import Exchanges, place
from tests.select.cases import Scoring


def expect_refusals(call, arguments, faults):
    messages = []
    for change, kind, message in faults:
        with Exchanges() as seen, pytest.raises(kind, match=message) as raised:
            call(**arguments | change)
        assert seen.count == 0, message
        messages.append(str(raised.value))
    if dist.is_initialized():
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, messages)
        assert all(each == messages for each in everyones), everyones


def selection_refuses(device):
    """Only the first rank has entries, or rows."""
    shards, whole = Shards(), Scoring("fp8", [9] * 4, 2, heads=8, page_size=16).arguments(device) | {"k": 4}
    queries, lengths = whole["queries"], whole["lengths"]
    faults = [
        ({"k": 0}, ValueError, "k must be between 1 and 4096, but is 0"),
        ({"page_size": 24}, ValueError, "page_size must be a power of two"),
        ({"max_length": -1}, ValueError, "max_length must be between"),
        ({"lengths": lengths[:3]}, ValueError, "lengths has .*3"),
        ({"lengths": lengths.float()}, TypeError, "lengths must be int32 or int64"),
        ({"lengths": [9] * 4}, TypeError, "lengths must be a tensor"),
        ({"requests": lengths[:1]}, ValueError, "requests has .*1"),
        ({"page_table": whole["page_table"].long()}, TypeError, "page_table must be an int32 tensor"),
        ({"page_table": whole["page_table"][[0, 0, 1]]}, ValueError, "3 rows, which does not divide the 4 tokens"),
        ({"keys": whole["keys"].float()}, TypeError, "keys must be"),
    ]
    half = ({"queries": queries._replace(weights=queries.weights.half())}, TypeError, "weights must be float32")
    expect_refusals(sharded_topk, own_keys(shards, whole) | {"shards": shards}, [*faults, half])

    split = SplitRows(4, device=device)
    faults += [
        ({"queries": queries}, ValueError, "queries has 4 rows, but the split has share = 8"),
        ({"positions_out": lengths.new_empty(4, 5)}, ValueError, "positions_out must have k = 4 columns"),
        ({"positions_out": torch.empty(4, 4, device=device)}, TypeError, "positions_out must be int32"),
    ]
    expect_refusals(split.index_topk, own_queries(split, whole), faults)
    expect_refusals(split.gather, {}, [({"tensor": lengths}, ValueError, "4 rows, but the split has share = 8")])


def attention_refuses(device):
    """Only the last rank reads the window, but all check it."""
    shards = Shards()
    case = Attention(6, Listed.by_table("fp8", [5, 9], [0, 1], 2, last=8), Listed.by_indices("fp8", 8, [8, 3]))
    whole = own_entries(shards, case, device)
    for arguments in (whole, own_heads(shards, whole)):
        queries, window, compressed, sink = (arguments[name] for name in ("queries", "window", "compressed", "sink"))
        faults = [
            ({"queries": queries.float()}, TypeError, "queries must be bfloat16"),
            ({"queries": queries[..., :64]}, ValueError, r"queries must have the shape \[tokens, heads, 512\]"),
            ({"queries": queries.repeat(1, 65, 1), "sink": None}, ValueError, "heads must be between 1 and 128"),
            ({"sink": sink[:1]}, ValueError, "sink must have the shape"),
            ({"sink": sink.double()}, TypeError, "sink must be float32"),
            ({"rotate": True}, ValueError, "a rotation needs freqs and positions"),
            ({"window": replace(window, lengths=None)}, ValueError, "window_page_table needs window_lengths"),
            ({"window": replace(window, lengths=window.lengths.long())}, TypeError, "window_lengths must be int32"),
            ({"window": replace(window, lengths=window.lengths[:1])}, ValueError, "window_lengths has tokens = 1"),
            ({"window": replace(window, last=33)}, ValueError, "window_last is 33"),
            ({"compressed": replace(compressed, last=4)}, ValueError, "compressed_last must be 0"),
            ({"compressed": None}, ValueError, "compressed is required"),
        ]
        expect_refusals(sharded_attention, arguments | {"shards": shards}, faults)


def verifying_ranks_share_one_ranks_fault(device):
    rank, size = place()
    shards, whole = Shards(verify=True), Scoring("fp8", [90] * 4, 2, heads=8, page_size=16).arguments(device)
    own, split, odd = own_keys(shards, whole), SplitRows(4, device=device, verify=True), rank == 1
    entries = own_entries(shards, Attention(6, None, Listed.by_indices("fp8", 8, [8, 3])), device)
    if size > 1:
        with pytest.raises(TypeError, match=r"sharded_topk on rank 1: .*keys must be"):
            sharded_topk(shards, **own | {"keys": own["keys"].float()} if odd else own, k=4)
        with pytest.raises(ValueError, match="agree on k: rank 0 has 4, but rank 1 has 5"):
            sharded_topk(shards, **own, k=4 + odd)
        with pytest.raises(ValueError, match="agree on k: rank 0 has 4, but rank 1 has 5"):
            split.index_topk(**own_queries(split, whole), k=4 + odd)
        with pytest.raises(ValueError, match="agree on split_heads"):
            sharded_attention(shards, **entries, split_heads=odd)
        with pytest.raises(ValueError, match="agree on the call"):
            sharded_attention(shards, **entries) if odd else sharded_topk(shards, **own, k=4)
    expect_picks(shards, whole, 4)


CHECKS = [selection_refuses, attention_refuses, verifying_ranks_share_one_ranks_fault]
