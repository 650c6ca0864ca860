"""Both seams, reached from SGLang's modules after its loader has run."""

from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import pytest
import torch

from csakit.integrations.sglang import policy
from csakit.integrations.sglang.calls import Calls
from tests.plugin.steps import STEPS, select
from tests.reference.compare import expect_same

CORE, INDEX, SELECT = SEAMS = "forward_core_compressor", "forward_indexer_compressor", "forward_c4_indexer"


@pytest.mark.parametrize(
    "options",
    [{}, {"index": "fp4", "state_dtype": torch.bfloat16}, {"ratio": 128, "lengths": (255, 3, 126)}],
    ids=["ratio 4", "fp4", "ratio 128"],
)
def test_each_compressor_is_one_call(server, options):
    server.load("on")
    attention = server.Attention(**options)
    for step in STEPS:
        attention.begin(**step)
        for seam in (INDEX, CORE) if attention.ratio == 4 else (CORE,):
            with server.csakit_calls() as calls:
                attention.call(seam)
            assert calls == ["compress"]
        attention.layer.finish(attention.step)


def test_scores_and_topk_are_one_call(server):
    server.load("on")
    attention = server.Attention()
    for step in STEPS:
        attention.begin(**step)
        assert select(server, attention) == ["prepare_queries", "compress", "index_topk"]
        attention.call(CORE)
        attention.layer.finish(attention.step)


def test_the_indexer_keeps_its_streams_and_can_skip_its_compressor(server):
    server.load("on")
    attention = server.Attention()
    attention.begin()
    assert select(server, attention, skip_compressor=True) == ["prepare_queries", "index_topk"]

    attention.begin()
    current, ready = mock.Mock(), mock.Mock()
    attention.indexer.alt_streams = for_queries, _ = mock.Mock(), mock.Mock()
    with mock.patch.multiple(torch.cuda, current_stream=lambda: current, stream=nullcontext):
        calls = select(server, attention, enable_multi_stream=True, q_lora_ready=ready)
    assert calls == ["compress", "prepare_queries", "index_topk"]
    for_queries.wait_event.assert_any_call(ready)
    current.wait_stream.assert_called_once_with(for_queries)


def test_inputs_may_be_padded_beyond_the_metadata(server):
    server.load("on")
    attention = server.Attention()
    attention.begin("EXTEND", [5, 2, 3])
    attention.x, attention.q_lora = (torch.cat([rows, rows * torch.nan]) for rows in (attention.x, attention.q_lora))
    assert select(server, attention) == ["prepare_queries", "compress", "index_topk"]
    attention.call(CORE)
    attention.layer.finish(attention.step)


def test_metadata_may_be_padded_beyond_the_inputs(server):
    server.load("on")
    attention = server.Attention()
    attention.begin("EXTEND", [5, 2, 3], rows=16)
    attention.x = attention.x[:10]
    attention.call(SELECT)
    attention.call(CORE)
    attention.layer.finish(attention.step)
    for picks in (attention.core.c4_sparse_page_indices, attention.core.c4_sparse_raw_indices):
        assert (picks[:10] >= -1).all()
        assert (picks[10:] == -7).all()


def test_an_idle_batch_does_nothing(server):
    server.load("on")
    attention = server.Attention()
    attention.begin("IDLE")
    attention.backend.forward_metadata = None
    with server.csakit_calls() as calls:
        for seam in SEAMS:
            attention.call(seam)
    assert calls == []


def _gather_across_ranks(attention):
    attention.batch.attn_cp_metadata = object()


def _quantise(attention):
    attention.compressor.wkv_gate.weight.data = attention.compressor.wkv_gate.weight.to(torch.float8_e4m3fn)
    del attention.indexer.compressor.wkv_gate.weight


def _keep_online_state(attention):
    attention.pool.get_attention_compress_states(0).online = True


def _unify_caches(attention):
    attention.pool._unified_kv = True


def _offload(attention):
    attention.backend.hisparse_coordinator = object()


def _capture_indices(attention):
    import_module("sglang.srt.state_capturer.indexer_topk").set_global_indexer_capturer(object())


def _choose_topk(attention):
    attention.backend.dsa_topk_backend = type(attention.backend.dsa_topk_backend).FLASHINFER


def _shorten_metadata(attention):
    attention.core.c4_sparse_page_indices = attention.core.c4_sparse_page_indices[:2]


def _add_heads(attention):
    attention.indexer.n_local_heads = 128


def _halve_precision(attention):
    attention.x = attention.x.half()


def _be_deterministic(attention):
    import_module("sglang.srt.batch_invariant_ops.batch_invariant_ops")._batch_invariant_MODE = True


def _compile(attention):
    torch.compiler.is_compiling = lambda: True


UNSERVED = {
    "context parallelism": ((CORE, INDEX), {}, _gather_across_ranks),
    "quantised weights": ((CORE, INDEX), {}, _quantise),
    "fp16 hidden states": ((CORE, INDEX), {}, _halve_precision),
    "online state": ((CORE,), {"ratio": 128}, _keep_online_state),
    "unified cache": ((CORE,), {}, _unify_caches),
    "uniform FP8 cache": ((CORE,), {"dsv4_attn_backend": "trtllm"}, None),
    "V4.1 layout": ((CORE,), {"pool": {"kv_layout": "v41"}}, None),
    "HiSparse": ((CORE, SELECT), {"pool": {"enable_hisparse": True}}, _offload),
    "FP4 indexer": ((SELECT,), {"index": "fp4"}, None),
    "index capture": ((SELECT,), {}, _capture_indices),
    "another top-k": ((SELECT,), {}, _choose_topk),
    "short metadata": ((SELECT,), {}, _shorten_metadata),
    "128 heads": ((SELECT,), {}, _add_heads),
    "deterministic inference": (SEAMS, {}, _be_deterministic),
    "torch.compile": (SEAMS, {}, _compile),
}


@pytest.mark.parametrize("configuration", UNSERVED)
def test_the_stock_code_gets_what_csakit_does_not_serve(server, configuration):
    seams, options, change = UNSERVED[configuration]
    stock = {seam: server.stub_stock(seam) for seam in seams}
    server.load("on")
    attention = server.Attention(lengths=(7, 3, 38), **options)
    attention.begin()
    if change:
        change(attention)
    before = attention.layer.contents()
    for seam in seams:
        assert attention.call(seam) is stock[seam].return_value
        (call,) = stock[seam].call_args_list
        assert call.args[0] is attention.backend
        assert call.kwargs.get("x", call.args[1:2] and call.args[1]) is attention.x
    for name, got in attention.layer.contents().items():
        expect_same(got, before[name], name)
    assert (attention.core.c4_sparse_page_indices == -7).all()


def test_a_fault_after_the_compressor_has_run_is_not_a_fallback(server):
    stock = server.stub_stock(SELECT)
    server.load("on")
    attention = server.Attention()
    attention.begin()
    attention.core.c4_sparse_page_indices = attention.core.c4_sparse_page_indices.long()
    with pytest.raises(RuntimeError, match=r"indices must be int32.*CSAKIT_SGLANG=off"):
        attention.call(SELECT)
    stock.assert_not_called()


def test_by_default_only_calls_measured_to_be_faster_are_taken(server):
    policy.FASTER.update({seam: [Calls("decode", least_rows=3, most_rows=4)] for seam in SEAMS})
    stock = {seam: server.stub_stock(seam) for seam in SEAMS}
    server.load("auto")

    def left_to_stock(requests, *step):
        attention = server.Attention(lengths=[7] * requests)
        attention.begin(*step)
        attention.indexer.compute_q = _zero_queries
        return [attention.call(seam) is stock[seam].return_value for seam in SEAMS]

    assert left_to_stock(3) == [True] * 3
    policy.is_measured = lambda device: True
    for requests, left in {2: True, 3: False, 4: False, 5: True}.items():
        assert left_to_stock(requests) == [left] * 3
    for mode in ("EXTEND", "TARGET_VERIFY"):
        assert left_to_stock(1, mode, [4]) == [True] * 3
    assert left_to_stock(3, "IDLE") == [True] * 3


def test_the_table_tells_ratios_and_context_lengths_apart(server):
    policy.FASTER[CORE] = [Calls(most_rows=3, ratio=4), Calls(most_rows=2, ratio=128)]
    policy.is_measured = lambda device: True
    stock = {seam: server.stub_stock(seam) for seam in (CORE, SELECT)}
    server.load("auto")
    for ratio, requests, left in [(128, 2, False), (128, 3, True), (4, 4, True), (4, 3, False)]:
        attention = server.Attention(ratio, [7] * requests)
        attention.begin()
        assert (attention.call(CORE) is stock[CORE].return_value) == left

    attention.indexer.compute_q = _zero_queries
    room = attention.described.page_table.shape[1] * 64
    for least_keys, left in {room + 1: True, room: False}.items():
        policy.FASTER[SELECT] = [Calls(least_keys=least_keys)]
        assert (attention.call(SELECT) is stock[SELECT].return_value) == left


def _zero_queries(q_lora, *_):
    return torch.zeros(len(q_lora), 64, 128, dtype=torch.float8_e4m3fn), torch.zeros(len(q_lora), 64, 1)
