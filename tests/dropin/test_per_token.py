"""SGLang's per-token and expert calls. tests/token and tests/moe try the operators under them at length."""

import pytest
import torch

from csakit.dropin import deepseek_v4, dsv4
from tests.core.harness import captured, compiled, ints
from tests.dropin.expected import expect_right
from tests.dropin.per_token import CALLS, Call, junk, normal
from tests.reference.compare import expect_same
from tests.token.caches import Caches

CPU = torch.device("cpu")
every_call = pytest.mark.parametrize("name", CALLS)


@every_call
def test_matches_the_reference(device, name):
    call = Call(name, device)
    expect_right(call, call.run(getattr(dsv4, call.function)))


@every_call
def test_compiles(name):
    torch.manual_seed(0)
    call = Call(name, CPU)
    expect_right(call, call.run(compiled(getattr(dsv4, call.function))))


@every_call
def test_a_graph_replays_on_other_positions_locations_and_counts(cuda, name):
    call, results = Call(name, cuda), []
    function = getattr(dsv4, call.function)
    call.run(function)
    replay = captured(lambda: results.extend(call.run(function)))
    later = Call(name, cuda)
    for argument, memory in call.memory.items():
        memory.copy_(later.memory[argument])
    call.given = later.given
    replay()
    expect_right(call, results)


def test_the_first_module_shares_the_calls_that_have_not_changed():
    unchanged = {name.partition("-")[0] for name in CALLS} - {"hash_topk", "dequantize_k_cache_paged_dsv4"}
    unchanged.remove("fused_q_indexer_rope_hadamard_fp4_quant")
    assert all(getattr(deepseek_v4, name) is getattr(dsv4, name) for name in unchanged)
    assert deepseek_v4.fused_rope is dsv4.fused_rope_inplace


@pytest.mark.parametrize(("api", "weight"), [(deepseek_v4, 0.25), (dsv4, 0.0)], ids=["first", "1.0"])
def test_hash_weights_when_every_score_underflows(device, api, weight):
    inputs = torch.full((1, 8), -200.0), torch.tensor([0]), ints([[3, 1, 4, 1]])
    weights, ids = api.hash_topk(*(tensor.to(device) for tensor in inputs))
    assert (weights.tolist(), ids.tolist()) == ([[weight] * 4], [[3, 1, 4, 1]])


def test_rope_takes_a_strided_table(device):
    call = Call("fused_rope_inplace", device)
    table = call.arguments["freqs_cis"]
    call.arguments["freqs_cis"] = torch.cat([table, table[:, :1]], 1)[:, :32]
    expect_right(call, call.run(deepseek_v4.fused_rope))


def test_the_product_takes_a_float32_weight(device):
    call = Call("linear_bf16_fp32", device, {"x": normal(5, 64), "y": torch.randn(7, 64)})
    expect_right(call, call.run(dsv4.linear_bf16_fp32))


@pytest.mark.parametrize("count", [ints([[2]]), torch.tensor(2)], ids=["int32", "int64"])
def test_a_count_may_stay_on_the_host(device, count):
    ids = torch.ones(4, 1, dtype=torch.int32, device=device)
    dsv4.mask_topk_ids(ids, count)
    assert ids.flatten().tolist() == [1, 1, -1, -1]


def test_masked_rows_past_what_topk_promises_are_written(device):
    call = Call("silu_and_mul_masked_post_quant", device)
    call.arguments["topk"] = 1
    call.given["masked_m"].fill_(8), call.arguments["masked_m"].fill_(8)
    expect_right(call, call.run(dsv4.silu_and_mul_masked_post_quant))


def test_dispatch_may_leave_the_routes_alone(device):
    call = Call("mega_moe_pre_dispatch", device)
    dsv4.mega_moe_pre_dispatch(**call.arguments, copy_topk=False)
    for name in ("buf_topk_idx", "buf_topk_weights"):
        expect_same(call[name], call.given[name], name)
    assert not call["buf_x"].equal(call.given["buf_x"])


def test_dequantising_into_a_slice(device):
    call, out = Call("dequantize_k_cache_paged_dsv4", device), junk(torch.bfloat16, 37, 3, 512).to(device)[:, 1:2]
    assert dsv4.dequantize_k_cache_paged_dsv4(**call.arguments, out=out) is out
    expect_right(call, [out])


@pytest.mark.parametrize(
    ("copy", "page_size"), [(deepseek_v4.hisparse_offload_to_host, None), (dsv4.transfer_cache_dsv4_mla, 64)]
)
def test_offload(device, copy, page_size):
    sources, targets = Caches(3, 256, 64, device), Caches(3, 256, page_size, device, host=True)
    here, there = torch.randperm(256)[:99] - 1, torch.randperm(256)[:99] - 1
    copy(sources.addresses, targets.addresses, here.to(device), there.to(device))
    targets.expect_copied(sources, here, there)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fused_norm_rope_inplace", {"kv": normal(4, 512)}, "positions has tokens = 37"),
        ("fused_norm_rope_inplace", {"kv": normal(512)}, "kv must have the shape"),
        ("fused_norm_rope_inplace", {"kv": normal(37, 96), "weight": normal(96)}, "multiple of 64"),
        ("fused_q_norm_rope", {"q_input": normal(37, 8, 513)[..., 1:]}, "multiple of 16 bytes"),
        ("fused_k_norm_rope_flashmla", {"layout": "v41"}, "layout must be V4"),
        ("fused_k_norm_rope_flashmla", {"q": normal(37, 8, 512)}, "q must be None"),
        ("fused_k_norm_rope_flashmla", {"kv": normal(37, 128)}, r"kv must have the shape \[tokens, 512\]"),
        ("fused_store_cache-flashmla", {"layout": "v41_fp4"}, "layout must be V4"),
        ("fused_store_cache-flashmla", {"freqs_cis": torch.zeros(37, 64)}, "freqs_cis must be None"),
        ("fused_store_cache-flashmla", {"type": "indexer"}, r"input must have the shape \[tokens, 128\]"),
        ("fused_store_cache-flashmla", {"type": "window"}, "type must be one of"),
        ("dequantize_k_cache_paged_dsv4", {"layout": "v41"}, "layout must be V4"),
        ("dequantize_k_cache_paged_dsv4", {"out": normal(37, 512)}, "out must have the shape"),
        ("linear_bf16_fp32", {"y": normal(24, 504)}, r"\[M, K\] and \[N, K\]"),
        ("linear_bf16_fp32", {"y": normal(24, 512).int()}, "must be floating"),
        ("hash_topk", {"scoring_func": "softmax"}, "scoring_func"),
        ("hash_topk", {"routed_scaling_factor": 0.0}, "must not be zero"),
        ("mask_topk_ids", {"num_token_non_padded": ints([1, 2])}, "one element"),
        ("silu_and_mul_masked_post_quant", {"transposed": True}, "transposed needs scale_ue8m0"),
        ("silu_and_mul_contig_post_quant-packed", {"transposed": False}, "output_scale must be torch.float32"),
        ("silu_and_mul_contig_post_quant", {"output_scale": torch.zeros(37 * 8)}, "2 dimensions"),
        ("mega_moe_pre_dispatch", {"x": normal(49, 768), "copy_topk": False}, "has room for 48"),
        ("mega_moe_pre_dispatch-shared", {"shared_block_m": 0}, "tile_rows"),
    ],
)
def test_what_is_refused_writes_nothing(name, changes, message):
    call = Call(name, CPU)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(dsv4, call.function)(**call.arguments | changes)
    for argument in call.memory:
        expect_same(call[argument], call.given[argument], argument)
