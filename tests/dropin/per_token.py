"""Sound calls of the per-token and expert drop-ins, with V4's shapes and layouts."""

import torch

from csakit.dropin import dsv4
from tests.reference.cache import Layout
from tests.reference.rows import random_freqs

FP8 = torch.float8_e4m3fn
TOKENS = 37


def normal(*shape):
    return torch.randn(shape).bfloat16()


def junk(dtype, *shape):
    """Finite in every dtype."""
    return torch.randint(1, 64, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def _rotary(table="freqs_cis"):
    return {table: torch.view_as_complex(random_freqs(50).view(50, 32, 2)), "positions": torch.randint(50, (TOKENS,))}


def _indexer():
    return {"q_input": normal(TOKENS, 64, 128), "weight": normal(TOKENS, 64), "weight_scale": 0.011, **_rotary()}


def _cache(width, page_size):
    return junk(torch.uint8, 3, Layout("fp8", width, page_size).page_bytes)


def _store(type, width):
    rows = {"input": normal(TOKENS, width), "cache": _cache(width, 64), "indices": torch.randperm(192)[:TOKENS]}
    return {**rows, "page_size": 64, "type": type}


def _window():
    rows = {"kv": normal(TOKENS, 1536)[:, 1024:], "kv_weight": normal(512), "eps": 1e-6, **_rotary()}
    return {**rows, "out_loc": torch.randperm(768)[:TOKENS].int(), "kvcache": _cache(512, 256), "page_size": 256}


def _dequantize():
    cache = _cache(512, 64)
    dsv4.fused_store_cache(normal(192, 512), cache, torch.arange(192), page_size=64, type="flashmla")
    locations = torch.randint(192, (TOKENS,), dtype=torch.int32)
    return {"quant_k_cache": cache.view(torch.bfloat16), "page_table_1_flattened": locations, "page_size": 64}


def _hash():
    routing = {"input_ids": torch.randint(99, (TOKENS,)), "tid2eid": torch.randint(256, (99, 6), dtype=torch.int32)}
    shared = {"num_fused_shared_experts": 1, "routed_scaling_factor": 1.5}
    return {"router_logits": 4 * torch.randn(TOKENS, 256), **routing, **shared}


def _quantized(rows, scales, **options):
    tensors = {"input": 5 * normal(*rows, 2048), "output": junk(FP8, *rows, 1024), "output_scale": scales}
    return {**tensors, "quant_group_size": 128, "swiglu_limit": 10.0, **options}


def _masked(scales, **options):
    return _quantized((6, 8), scales, masked_m=torch.randint(9, (6,), dtype=torch.int32), topk=6, **options)


def _dispatch(dtype, **options):
    routes = {"topk_idx": torch.randint(-1, 256, (TOKENS, 6), dtype=torch.int32), "topk_weights": torch.rand(TOKENS, 6)}
    buffers = {"buf_x": junk(dtype, 48, 768), "buf_x_sf": junk(torch.int32, 48, 8)[:, :6]}
    buffers.update(buf_topk_idx=junk(torch.int64, 48, 6), buf_topk_weights=junk(torch.float32, 48, 6))
    return {"x": normal(TOKENS, 768), **routes, **buffers, **options}


def _count():
    return torch.randint(1, TOKENS, (), dtype=torch.int32)


_PACKED = {"scale_ue8m0": True, "transposed": True, "swizzle": True}

# A function's name, and after a dash the variant.
_MAKERS = {
    "fused_rope_inplace": lambda: (
        {"q": normal(TOKENS, 9, 512)[:, :8, -64:], "k": normal(TOKENS, 1, 64), "inverse": True} | _rotary()
    ),
    "fused_norm_rope_inplace": lambda: (
        {"kv": normal(TOKENS + 3, 512), "weight": normal(512), "eps": 1e-6} | _rotary("freq_cis")
    ),
    "fused_q_norm_rope": lambda: (
        {"q_input": normal(TOKENS, 8, 512), "q_output": normal(TOKENS, 16, 512)[:, 8:], "eps": 1e-6} | _rotary()
    ),
    "fused_q_norm_rope-fp8": lambda: (
        {"q_input": normal(TOKENS, 8, 512), "q_output": junk(FP8, TOKENS, 8, 512), "eps": None} | _rotary()
    ),
    "fused_q_indexer_rope_hadamard_quant": _indexer,
    "fused_q_indexer_rope_hadamard_fp4_quant": _indexer,
    "fused_k_norm_rope_flashmla": _window,
    "fused_store_cache-flashmla": lambda: _store("flashmla", 512),
    "fused_store_cache-indexer": lambda: _store("indexer", 128),
    "dequantize_k_cache_paged_dsv4": _dequantize,
    "linear_bf16_fp32": lambda: {"x": normal(TOKENS, 1024)[:, 256:768], "y": normal(24, 512)},
    "hash_topk": _hash,
    "mask_topk_ids": lambda: {"topk_ids": junk(torch.int32, TOKENS, 12)[:, :9], "num_token_non_padded": _count()},
    "silu_and_mul_clamp": lambda: {"input": 5 * normal(TOKENS, 512), "output": normal(TOKENS, 256), "swiglu_limit": 10},
    "silu_and_mul_masked_post_quant": lambda: _masked(junk(torch.float32, 6, 8, 8)),
    "silu_and_mul_masked_post_quant-packed": lambda: _masked(junk(torch.int32, 6, 2, 8), **_PACKED),
    "silu_and_mul_contig_post_quant": lambda: _quantized([TOKENS], junk(torch.float32, TOKENS, 8)),
    "silu_and_mul_contig_post_quant-packed": lambda: _quantized(
        [TOKENS], junk(torch.int32, 2, 40).T[:TOKENS], **_PACKED
    ),
    "silu_and_mul_contig_post_quant-rounded": lambda: _quantized(
        [TOKENS], junk(torch.float32, 8, 40).T[:TOKENS], round_to_bf16=True, rows_per_cta=2
    ),
    "mega_moe_pre_dispatch": lambda: _dispatch(torch.int8),
    "mega_moe_pre_dispatch-shared": lambda: _dispatch(
        FP8,
        shared_x_sf=junk(torch.int32, 6, 384).T,
        shared_block_m=16,
        topk_weight_scale=1.5,
        num_token_non_padded=_count(),
    ),
}
CALLS = list(_MAKERS)


def _flat(results):
    if torch.is_tensor(results):
        return [results]
    return [tensor for part in results or () for tensor in _flat(part)]


class Call:
    """`given` are the arguments on the CPU. `arguments` are copies on the device, as views of copies where they are."""

    def __init__(self, name, device, given=None):
        self.function = name.partition("-")[0]
        self.given = _MAKERS[name]() if given is None else given
        self.arguments, self.memory = dict(self.given), {}
        for argument, tensor in self.given.items():
            if torch.is_tensor(tensor):
                storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
                whole = self.memory[argument] = storage.to(device, copy=True)
                self.arguments[argument] = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def run(self, function):
        """Returns the results, as a flat list."""
        return _flat(function(**self.arguments))

    def __getitem__(self, argument):
        return self.arguments[argument].cpu()
