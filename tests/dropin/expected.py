"""What each call of `per_token` must give. Every check takes the finished call, its first arguments and its results."""

import torch

from tests.reference import experts, indexer, numbers, tokens
from tests.reference.bounds import UNIT, Bounds
from tests.reference.cache import Layout
from tests.reference.compare import expect_same, expect_within


def _table(complex_table):
    return torch.view_as_real(complex_table).flatten(1)


def _bytes(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def fused_rope_inplace(call, given):
    for name in "qk":
        wanted = tokens.rope(given[name], _table(given["freqs_cis"]), given["positions"], given["inverse"])
        expect_within(call[name].flatten(0, 1), wanted, name)
    return ["q", "k"]


def fused_norm_rope_inplace(call, given):
    count, rotary = len(given["positions"]), (_table(given["freq_cis"]), given["positions"])
    expect_within(call["kv"][:count], tokens.norm_rope(given["kv"][:count, None], *rotary, given["weight"]), "kv")
    expect_same(call["kv"][count:], given["kv"][count:], "rows without a position")
    return ["kv"]


def fused_q_norm_rope(call, given):
    wanted = tokens.norm_rope(given["q_input"], _table(given["freqs_cis"]), given["positions"], eps=given["eps"])
    got = call["q_output"].flatten(0, 1)
    expect_within(got, wanted if got.dtype == torch.bfloat16 else wanted.through(numbers.nearest_e4m3), "q_output")
    return ["q_output"]


def _expect_queries(given, format, codes, scales):
    wanted = indexer.queries(given["q_input"], given["positions"], _table(given["freqs_cis"]), format, True)
    Layout(format, 128).expect_coded(torch.cat([_bytes(codes), _bytes(scales)], 2).flatten(0, 1), wanted, "queries")
    return []


def _head_weights(given):
    return given["weight"][..., None].double() * torch.tensor(given["weight_scale"]).item()


def fused_q_indexer_rope_hadamard_quant(call, given, codes, weights):
    assert (codes.dtype, weights.dtype, weights.shape) == (torch.float8_e4m3fn, torch.float32, (*codes.shape[:2], 1))
    return _expect_queries(given, "fp8", codes, (weights.cpu() / _head_weights(given)).float())


def fused_q_indexer_rope_hadamard_fp4_quant(call, given, codes, scales, weights):
    assert (codes.dtype, scales.dtype, weights.dtype) == (torch.int8, torch.int32, torch.float32)
    expect_within(weights, Bounds.around(_head_weights(given)).widened(1), "weights")
    return _expect_queries(given, "fp4", codes, scales[..., None])


def _expect_stored(call, given, name, locations, wanted):
    layout = Layout("fp8", wanted.low.shape[1], given["page_size"])
    places, got = layout.places(locations), call[name].clone()
    layout.expect_coded(got[places], wanted, "entries")
    got[places] = given[name][places]
    expect_same(got, given[name], "bytes of no stored entry")
    return [name]


def fused_k_norm_rope_flashmla(call, given):
    wanted = tokens.entries(given["kv"], given["kv_weight"], 1e-6, _table(given["freqs_cis"]), given["positions"])
    return _expect_stored(call, given, "kvcache", given["out_loc"], wanted)


def fused_store_cache(call, given):
    return _expect_stored(call, given, "cache", given["indices"], tokens.entries(given["input"]))


def dequantize_k_cache_paged_dsv4(call, given, rows):
    layout = Layout("fp8", 512)
    entries = _bytes(given["quant_k_cache"])[layout.places(given["page_table_1_flattened"])]
    expect_same(rows, layout.values(entries).bfloat16()[:, None], "rows")
    return []


def linear_bf16_fp32(call, given, product):
    x, y = given["x"].double(), given["y"].double()
    assert product.dtype == torch.float32
    expect_within(product, Bounds.around(x @ y.T, x.shape[1] * UNIT * x.abs() @ y.abs().T), "the product")
    return []


def hash_topk(call, given, weights, ids):
    wanted = experts.hash_route(given["router_logits"], given["input_ids"], given["tid2eid"], 1, 1 / 1.5, 1e-20)
    expect_within(weights, wanted[0], "weights")
    expect_same(ids, wanted[1], "ids")
    return []


def mask_topk_ids(call, given):
    wanted = given["topk_ids"].clone()
    wanted[given["num_token_non_padded"] :] = -1
    expect_same(call["topk_ids"], wanted, "topk_ids")
    return ["topk_ids"]


def silu_and_mul_clamp(call, given):
    expect_within(call["output"], experts.swiglu(given["input"], 10).rounded(torch.bfloat16), "output")
    return ["output"]


def _expect_activated(given, rows, codes, scales):
    wanted = experts.swiglu(rows, given["swiglu_limit"], given.get("swizzle", False))
    wanted = wanted.rounded(torch.bfloat16) if given.get("round_to_bf16") else wanted
    experts.expect_quantized(codes, scales, wanted, 128, given.get("scale_ue8m0", False))
    return ["output", "output_scale"]


def silu_and_mul_masked_post_quant(call, given):
    used = torch.arange(given["input"].shape[1]) < given["masked_m"][:, None]
    scales, before = (
        each["output_scale"].mT if "transposed" in given else each["output_scale"] for each in (call, given)
    )
    expect_same(scales[~used], before[~used], "the scales of unused rows")
    expect_same(_bytes(call["output"])[~used], _bytes(given["output"])[~used], "unused rows")
    return _expect_activated(given, given["input"][used], _bytes(call["output"])[used], scales[used])


def silu_and_mul_contig_post_quant(call, given):
    return _expect_activated(given, given["input"], call["output"], call["output_scale"])


def mega_moe_pre_dispatch(call, given):
    count, real = len(given["x"]), int(given.get("num_token_non_padded", len(given["x"])))
    hidden = torch.where(torch.arange(count)[:, None] < real, given["x"], 0)
    experts.expect_quantized(call["buf_x"][:count], call["buf_x_sf"][:count], Bounds.around(hidden), 32, True)
    for name in ("buf_x", "buf_x_sf"):
        expect_same(call[name][count:], given[name][count:], f"{name} past the tokens")
    ids, weights = torch.full_like(given["buf_topk_idx"], -1), torch.zeros_like(given["buf_topk_weights"])
    ids[:real], weights[:real] = (
        given["topk_idx"][:real],
        given["topk_weights"][:real] * given.get("topk_weight_scale", 1),
    )
    expect_same(call["buf_topk_idx"], ids, "buf_topk_idx")
    expect_same(call["buf_topk_weights"], weights, "buf_topk_weights")
    if "shared_x_sf" in given:
        wanted = given["shared_x_sf"].clone()
        wanted[[experts.tiled_row(token, given["shared_block_m"]) for token in range(count)]] = call["buf_x_sf"][:count]
        expect_same(call["shared_x_sf"], wanted, "shared_x_sf")
    return ["buf_x", "buf_x_sf", "buf_topk_idx", "buf_topk_weights", "shared_x_sf"]


def expect_right(call, results):
    """The check of the call's function names what it writes. No other memory may have changed."""
    written = globals()[call.function](call, call.given, *results)
    for name, memory in call.memory.items():
        tensor, got = call.given[name], memory.to("cpu", copy=True)
        if name in written:
            got.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)
        expect_same(got, torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()), f"the memory of {name}")
