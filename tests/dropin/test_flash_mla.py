import math

import pytest
import torch

from csakit.dropin import flash_mla
from tests.attend.cases import Attention, Listed
from tests.core.harness import compiled


def decode_case(heads, batch, queries=1, k=128):
    lengths = torch.tensor([k, 0, 77] * batch)[:batch].repeat_interleave(queries).tolist()
    window = Listed.by_indices("fp8", 128, [min(length, 128) for length in lengths], page_size=256)
    return Attention(heads, window, Listed.by_indices("fp8", k, lengths, page_size=64))


def decode_arguments(case, device, queries=1):
    def as_flash_mla(listed):
        entries = listed.on(device)
        cache = entries.cache[:, : 584 * entries.page_size].view(len(entries.cache), -1, 1, 584)
        return cache, entries.indices.unflatten(0, (-1, queries)), entries.lengths[::queries].contiguous()

    names = "k_cache", "indices", "topk_length", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
    lists = dict(zip(names, (part for listed in case.lists for part in as_flash_mla(listed)), strict=True))
    q, sink = case.queries.unflatten(0, (-1, queries)).to(device), case.options["sink"].to(device)
    return {"q": q, "attn_sink": sink, "block_table": None, "cache_seqlens": None, "head_dim_v": 512} | lists


def prefill_case(heads, tokens, width=256):
    return Attention(heads, None, Listed.by_indices("plain", width, ([width, 0, 77] * tokens)[:tokens], holes=0.1))


def prefill_arguments(case, device):
    entries = case.lists[1].on(device)
    lists = {"kv": entries.cache[:, None], "indices": entries.indices[:, None], "topk_length": entries.lengths}
    return {"q": case.queries.to(device), "sm_scale": 512**-0.5, "attn_sink": case.options["sink"].to(device)} | lists


@pytest.mark.parametrize(("heads", "queries"), [(64, 1), (8, 2)])
def test_decode(device, heads, queries):
    case = decode_case(heads, 3, queries)
    metadata, splits = flash_mla.get_mla_metadata()
    out, lse = flash_mla.flash_mla_with_kvcache(
        **decode_arguments(case, device, queries), tile_scheduler_metadata=metadata, num_splits=splits, use_legacy=True
    )
    assert (out.shape, lse.shape) == ((3, queries, heads, 512), (3, heads, queries))
    case.expect([out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)], empty_lse=torch.inf)


def test_prefill(device):
    case = prefill_case(64, 4)
    arguments = prefill_arguments(case, device)
    out, top, lse = flash_mla.flash_mla_sparse_fwd(**arguments)
    case.expect([out, lse, top], empty_lse=torch.inf)
    assert flash_mla.flash_mla_sparse_fwd(**arguments, return_log2_lse=False)[1:] == (None, None)
    _, top2, lse2 = flash_mla.flash_mla_sparse_fwd(**arguments, return_log2_lse=True)
    torch.testing.assert_close((top2 * math.log(2), lse2 * math.log(2)), (top, lse))


def test_both_compile_whole():
    case = decode_case(8, 3)
    decode = compiled(flash_mla.flash_mla_with_kvcache)
    out, _ = decode(**decode_arguments(case, "cpu"), tile_scheduler_metadata=None)
    case.expect([out[:, 0]])
    case = prefill_case(8, 3)
    prefill = compiled(flash_mla.flash_mla_sparse_fwd)
    case.expect(prefill(**prefill_arguments(case, "cpu"))[:1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": None}, "only sparse attention"),
        ({"head_dim_v": 576}, "head_dim_v"),
        ({"k_cache": torch.zeros(1, 64, 1, 656, dtype=torch.uint8)}, "k_cache must be a V4 cache"),
        ({"extra_k_cache": None}, "given together"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        flash_mla.flash_mla_with_kvcache(
            **decode_arguments(decode_case(8, 1), "cpu") | changes, tile_scheduler_metadata=None
        )
