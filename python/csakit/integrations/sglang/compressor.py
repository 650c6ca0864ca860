"""The seam around a compressor: projection, pooling, norm, RoPE, quantisation and store become one call."""

from functools import partial

import torch

from csakit.integrations.sglang.calls import Call
from csakit.integrations.sglang.hook import Stock, refuse_if, step_of
from csakit.layer.scratch import Scratch
from csakit.ops.formats import Format, as_table
from csakit.ops.library import native

# A row takes at most 2 KiB of a GPU's workspace for its pooled entry. Its projection takes up to 64 KiB.
_KEPT_ROWS, _KEPT_BYTES = 256, 17 << 20


def details(call: Call, /, forward_batch: Stock, compressor: Stock, **_: object) -> Call:
    return call._replace(step=step_of(forward_batch), ratio=compressor.ratio)


def forward_compressor(self: Stock, x: torch.Tensor, forward_batch: Stock, layer_id: int, compressor: Stock) -> None:
    """`self` is SGLang's attention backend."""
    if forward_batch.forward_mode.is_idle():
        return
    refuse_if(forward_batch.attn_cp_metadata is not None, "context parallelism, which gathers projected rows")
    weight = getattr(compressor.wkv_gate, "weight", None)
    if weight is None or weight.dtype != torch.bfloat16:
        raise ValueError("it does not serve quantised weights")
    state = compressor.get_state_pool(self)
    refuse_if(state.online, "online state")
    cache, format, page_size = _destination(self, layer_id, compressor)

    ratio = compressor.ratio
    plan, locations = self._get_paged_compress_metadata(ratio), self._get_out_loc(ratio)
    events, writes = (plan.plan_d, None) if plan.is_decode else (plan.plan_c, plan.plan_w)
    # Either may have been padded beyond the rows that the plan names.
    rows = min(len(x), len(locations))
    wkv, wgate = weight.detach().chunk(2)
    call = partial(
        native.compress,
        hidden=x[:rows],
        events=events,
        writes=writes,
        locations=locations[:rows],
        freqs=as_table(compressor.freqs_cis),
        main_wkv=wkv,
        main_wgate=wgate,
        main_ape=compressor.ape.detach().view(-1, compressor.head_dim),
        main_norm_weight=compressor.norm.weight.detach(),
        main_state=state.kv_score_buffer.kv_score.unflatten(0, (-1, ratio)),
        main_cache=cache.view(torch.uint8),
        main_format=format,
        main_page_size=page_size,
        ratio=ratio,
        eps=compressor.norm.variance_epsilon,
        constant_weights=True,
    )
    workspace = None
    # Keeping one spares a small call on a GPU the launch that zeroes a new one.
    if x.is_cuda and max(rows, len(events)) <= _KEPT_ROWS:
        kind = rows, len(events), None if writes is None else len(writes), ratio, format, weight.shape
        workspace = _scratch_of(self, compressor).fitting(kind, call, x.device, _KEPT_BYTES)
    call(workspace=workspace)


def _destination(backend: Stock, layer_id: int, compressor: Stock) -> tuple[torch.Tensor, Format, int]:
    """The compressor's cache, with its format and page size."""
    pool = backend.token_to_kv_pool
    if compressor.is_in_indexer:
        format: Format = "fp4" if backend.enable_deepseek_v4_fp4_indexer else "fp8"
        return pool.get_index_k_with_scale_buffer(layer_id), format, pool.get_index_k_page_size(compressor.ratio)
    refuse_if(pool._unified_kv or pool.uniform_fp8, "unified and uniform FP8 caches")
    refuse_if(hasattr(pool.layer_mapping[layer_id].compress_kv_pool, "translate_loc_to_hisparse_device"), "HiSparse")
    refuse_if(pool.get_extra_key_layout(layer_id).value != "v4", "cache layouts other than V4")
    return pool.get_extra_key_buffer(layer_id), "fp8", pool.get_extra_key_page_size(layer_id)


def _scratch_of(backend: Stock, compressor: Stock) -> Scratch:
    """A backend runs one layer at a time, but that layer's two compressors at once, so it keeps one for each."""
    name = "_csakit_index_scratch" if compressor.is_in_indexer else "_csakit_main_scratch"
    if not hasattr(backend, name):
        setattr(backend, name, Scratch())
    scratch: Scratch = getattr(backend, name)
    return scratch
