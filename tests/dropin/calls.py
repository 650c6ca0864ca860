"""Calls of the operators that only the drop-ins use, for the checks that every operator gets."""

import torch

from csakit.dropin import deepseek_v4, dsv4
from csakit.ops.library import native
from tests.core.harness import ints
from tests.dropin.blocks import Blocks
from tests.dropin.sequences import Sequences, Store
from tests.reference.rows import random_freqs


def _finish(device):
    plan = Sequences(device, "ring-4", capacity=1).plan(dsv4, [9, 4, 7], [9, 1, 4])
    kv, store = torch.randn(len(plan[1]), 512).to(device), Store(device, "fp8", 512, 14)
    return lambda: dsv4.compress_norm_rope_store(kv, plan, **store.arguments)


def _lengths(device):
    return ints([70000, 0, 300, 90000]).to(device)


def _token_plan(device):
    return deepseek_v4.compress_plan(4, 14, ints([9, 4, 7]), ints([9, 1, 4]), device)


def _address(device):
    _, closing, kept = _token_plan(device)
    given = ints([1, 3, 5]), ints([[0, 0, 0, 8], [2, 2, 2, 0], [4, 4, 4, 4]])
    outputs = torch.zeros(14, 16, dtype=torch.uint8), torch.zeros(len(kept), 8, dtype=torch.uint8)
    return lambda: native.address_tokens(closing, kept, None, *(t.to(device) for t in (*given, *outputs)))


def _page(device):
    slots, req_to_token, full_to_state = Sequences(device, "paged-4", capacity=1).tables
    return lambda: deepseek_v4.triton_create_paged_compress_data(
        compress_ratio=4,
        is_overlap=True,
        swa_page_size=256,
        ring_size=8,
        req_pool_indices=slots,
        seq_lens=ints([9, 4, 7]).to(device),
        extend_seq_lens=ints([9, 1, 4]).to(device),
        req_to_token=req_to_token,
        full_to_swa_index_mapping=full_to_state,
    )


def _finish_tokens(device):
    kv, weight, freqs = (tensor.to(device) for tensor in (torch.randn(14, 128), torch.randn(128), random_freqs(9)))
    plan = _token_plan(device)
    return lambda: deepseek_v4.compress_fused_norm_rope_inplace(kv, weight, 1e-6, freqs, plan)


def _blocks(device):
    given = Blocks(device, 4, True, [3, 126, 8], 2).arguments
    states = [given[name].nan_to_num() for name in ("kv_state", "score_state")]
    tables = [given[name] for name in ("kv_block_table", "score_block_table", "ape", "weight")]
    rows, entries = torch.randn(3, 2, 512).to(device), torch.zeros(3, 128, dtype=torch.bfloat16, device=device)
    finishing = given["cos"][:3], given["sin"][:3], given["hadamard"]
    return lambda: native.compress_blocks(rows, given["start_pos"], *states, *tables, *finishing, entries)


MAKERS = {
    "finish_entries": _finish,
    "schedule_scores": lambda device: lambda: dsv4.get_paged_mqa_logits_metadata(_lengths(device), 64, 7),
    "plan_topk": lambda device: lambda: dsv4.plan_topk_v2(_lengths(device)),
    "address_tokens": _address,
    "page_tokens": _page,
    "finish_tokens": _finish_tokens,
    "compress_blocks": _blocks,
}
