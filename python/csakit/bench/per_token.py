"""The inputs of the per-token and expert rows. csakit and its peers are all called through SGLang's signatures."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

from csakit.bench.dropin_cases import DropIn
from csakit.bench.inputs import normal
from csakit.dropin import dsv4
from csakit.layer import plain
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, MODELS, PAGE_SIZE, ROTARY_WIDTH
from csakit.layer.rotary import rotary_table
from csakit.ops.formats import new_cache

# V4-Flash, with its experts spread over eight devices.
_HEADS, _HIDDEN = 64, MODELS["flash"].hidden_size
_EXPERTS, _LOCAL_EXPERTS, _ROUTES, _EXPERT_WIDTH, _VOCABULARY, _LIMIT = 256, 32, 6, 2048, 129280, 10.0
_WINDOW_PAGE, _GROUP, _DISPATCH_GROUP, _DISPATCH_ROWS, _COPIED_LAYERS = 256, 128, 32, 1024, 21
_ENTRY_BYTES, _EPS, _FP8 = 584, 1e-6, torch.float8_e4m3fn

Arguments = Callable[[], tuple[object, ...]]
"""Makes one layer's positional arguments. Inputs are new each time; tables and scratch outputs are shared."""


class PerToken(DropIn):
    def __init__(self, layers: int, device: torch.device, kind: "Kind", tokens: int) -> None:
        super().__init__(layers, device)
        self.kind, self.tokens, self.held = kind, tokens, list[torch.Tensor]()
        self.positions = torch.arange(tokens, device=device)
        self.turns = plain.as_turns(rotary_table(tokens, device=device))
        make = kind.arguments(self)
        self.arguments = [make() for _ in range(layers)]
        self.original = f"sglang.kernels.ops.{kind.module}"

    def call(self, api: ModuleType, layer: int) -> object:
        return getattr(api, self.kind.function)(*self.arguments[layer], **self.kind.keywords)

    def normal(self, *shape: int) -> torch.Tensor:
        return normal(*shape, device=self.device)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def below(self, bound: int, *shape: int) -> torch.Tensor:
        return torch.randint(bound, shape, dtype=torch.int32, device=self.device)

    def cache(self, page_size: int) -> torch.Tensor:
        return new_cache(self.tokens // page_size + 1, ENTRY_WIDTH, "fp8", page_size, self.device)


class Kind(NamedTuple):
    function: str
    module: str
    """Where SGLang has the function, under `sglang.kernels.ops`."""
    token_bytes: int
    arguments: Callable[[PerToken], Arguments]
    keywords: dict[str, object] = {}  # noqa: RUF012 (a tuple's default, never changed)


def _q_norm_rope(case: PerToken) -> Arguments:
    shape = case.tokens, _HEADS, ENTRY_WIDTH
    return lambda: (case.normal(*shape), case.empty(torch.bfloat16, *shape), _EPS, case.turns, case.positions)


def _kv_norm_rope(case: PerToken) -> Arguments:
    weight = torch.ones(ENTRY_WIDTH, dtype=torch.bfloat16, device=case.device)
    return lambda: (case.normal(case.tokens, ENTRY_WIDTH), weight, _EPS, case.turns, case.positions)


def _rope(case: PerToken) -> Arguments:
    shape = case.tokens, _HEADS, ENTRY_WIDTH
    return lambda: (case.normal(*shape)[..., -ROTARY_WIDTH:], None, case.turns, case.positions, True)


def _q_indexer(case: PerToken) -> Arguments:
    shape = case.tokens, _HEADS
    return lambda: (case.normal(*shape, INDEX_WIDTH), case.normal(*shape), 0.1, case.turns, case.positions)


def _k_store(case: PerToken) -> Arguments:
    rows, target = _kv_norm_rope(case), (case.positions.int(), case.cache(_WINDOW_PAGE), _WINDOW_PAGE)
    return lambda: (*rows(), *target)


def _store(case: PerToken) -> Arguments:
    cache = case.cache(PAGE_SIZE)
    return lambda: (case.normal(case.tokens, ENTRY_WIDTH), cache, case.positions)


def _load(case: PerToken) -> Arguments:
    rows, out = case.normal(case.tokens, ENTRY_WIDTH), case.empty(torch.bfloat16, case.tokens, 1, ENTRY_WIDTH)
    cache = case.cache(PAGE_SIZE)
    dsv4.fused_store_cache(rows, cache, case.positions, page_size=PAGE_SIZE, type="flashmla")
    return lambda: (cache.clone(), case.positions, PAGE_SIZE, out)


def _transfer(case: PerToken) -> Arguments:
    """Between caches on the device, so that the link to the host does not hide the kernel."""

    def addresses() -> torch.Tensor:
        case.held.append(case.cache(PAGE_SIZE).repeat(_COPIED_LAYERS, 1, 1))
        return torch.tensor([cache.data_ptr() for cache in case.held[-1]], dtype=torch.uint64).to(case.device)

    return lambda: (addresses(), addresses(), case.positions, torch.randperm(case.tokens, device=case.device))


def _hash_topk(case: PerToken) -> Arguments:
    logits, table = case.normal(case.tokens, _EXPERTS).float(), case.below(_EXPERTS, _VOCABULARY, _ROUTES)
    return lambda: (logits, case.positions, table)


def _mask_topk(case: PerToken) -> Arguments:
    count = torch.tensor(case.tokens // 2, dtype=torch.int32, device=case.device)
    return lambda: (case.below(_EXPERTS, case.tokens, _ROUTES), count)


def _swiglu(case: PerToken) -> Arguments:
    rows = _ROUTES * case.tokens
    out = case.empty(torch.bfloat16, rows, _EXPERT_WIDTH)
    return lambda: (case.normal(rows, 2 * _EXPERT_WIDTH), out, _LIMIT)


def _quantized(case: PerToken, *rows: int) -> Arguments:
    outputs = case.empty(_FP8, *rows, _EXPERT_WIDTH), case.empty(torch.float32, *rows, _EXPERT_WIDTH // _GROUP)
    return lambda: (case.normal(*rows, 2 * _EXPERT_WIDTH), *outputs, _GROUP)


def _swiglu_masked(case: PerToken) -> Arguments:
    counts = case.below(_LOCAL_EXPERTS, _ROUTES * case.tokens).bincount(minlength=_LOCAL_EXPERTS).int()
    capacity = max(int(counts.max()), min(case.tokens, 64))
    tensors, topk = _quantized(case, _LOCAL_EXPERTS, capacity), -(-_ROUTES * case.tokens // capacity)
    return lambda: (*tensors(), counts, False, topk)


def _pre_dispatch(case: PerToken) -> Arguments:
    routes = case.below(_EXPERTS, case.tokens, _ROUTES), case.normal(case.tokens, _ROUTES).float()
    widths = {_FP8: _HIDDEN, torch.int32: _HIDDEN // _DISPATCH_GROUP // 4, torch.int64: _ROUTES, torch.float32: _ROUTES}
    buffers = [case.empty(dtype, max(case.tokens, _DISPATCH_ROWS), width) for dtype, width in widths.items()]
    return lambda: (case.normal(case.tokens, _HIDDEN), *routes, *buffers)


_ATTENTION, _ACTIVATION, _MOE = "attention.dsv4", "activation.silu_and_mul_clamp", "moe.dsv4"
_ANGLE_BYTES, _SECTOR_BYTES = 4 * ROTARY_WIDTH, 32
_QUANTIZED_BYTES = _ROUTES * (5 * _EXPERT_WIDTH + 4 * _EXPERT_WIDTH // _GROUP)
_FP4_HEAD_BYTES = 2 * (INDEX_WIDTH + 1) + INDEX_WIDTH // 2 + 8

KINDS = {
    "q_norm_rope": Kind("fused_q_norm_rope", _ATTENTION, 4 * _HEADS * ENTRY_WIDTH, _q_norm_rope),
    "kv_norm_rope": Kind("fused_norm_rope_inplace", _ATTENTION, 4 * ENTRY_WIDTH + _ANGLE_BYTES, _kv_norm_rope),
    "rope": Kind("fused_rope_inplace", _ATTENTION, 4 * _HEADS * ROTARY_WIDTH, _rope),
    "q_indexer_fp4": Kind("fused_q_indexer_rope_hadamard_fp4_quant", _ATTENTION, _HEADS * _FP4_HEAD_BYTES, _q_indexer),
    "k_store": Kind("fused_k_norm_rope_flashmla", _ATTENTION, 2 * ENTRY_WIDTH + _ENTRY_BYTES + _ANGLE_BYTES, _k_store),
    "cache_store": Kind(
        "fused_store_cache",
        _ATTENTION,
        2 * ENTRY_WIDTH + _ENTRY_BYTES,
        _store,
        {"page_size": PAGE_SIZE, "type": "flashmla"},
    ),
    "cache_load": Kind(
        "dequantize_k_cache_paged_dsv4", f"{_ATTENTION}.dequant_k_cache", 2 * ENTRY_WIDTH + _ENTRY_BYTES, _load
    ),
    "cache_copy": Kind("transfer_cache_dsv4_mla", "kvcache.hisparse", 2 * _COPIED_LAYERS * _ENTRY_BYTES, _transfer),
    "hash_topk": Kind("hash_topk", _MOE, 8 + (_ROUTES + 1) * _SECTOR_BYTES + 8 * _ROUTES, _hash_topk),
    "mask_topk": Kind("mask_topk_ids", _MOE, 2 * _ROUTES, _mask_topk),
    "swiglu": Kind("silu_and_mul_clamp", _ACTIVATION, 6 * _ROUTES * _EXPERT_WIDTH, _swiglu),
    "swiglu_quant": Kind(
        "silu_and_mul_contig_post_quant",
        _ACTIVATION,
        _QUANTIZED_BYTES,
        lambda case: _quantized(case, _ROUTES * case.tokens),
        {"swiglu_limit": _LIMIT},
    ),
    "swiglu_masked": Kind(
        "silu_and_mul_masked_post_quant", _MOE, _QUANTIZED_BYTES, _swiglu_masked, {"swiglu_limit": _LIMIT}
    ),
    "pre_dispatch": Kind(
        "mega_moe_pre_dispatch", _MOE, 3 * _HIDDEN + _HIDDEN // _DISPATCH_GROUP + 20 * _ROUTES, _pre_dispatch
    ),
}
