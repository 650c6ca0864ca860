"""The seam around the indexer: scores and top-k become one call."""

from importlib import import_module

import torch

from csakit.integrations.sglang.calls import Call
from csakit.integrations.sglang.hook import Stock, refuse_if, step_of
from csakit.ops.select import MAX_INDEX_HEADS, MAX_TOPK, Queries, index_topk


def details(call: Call, /, self: Stock, forward_batch: Stock, **_: object) -> Call:
    step = step_of(forward_batch)
    keys = 0 if step == "idle" else self.forward_metadata.indexer_metadata.max_compressed_seq_len
    return call._replace(step=step, keys=keys)


def forward_c4_indexer(
    self: Stock,
    x: torch.Tensor,
    q_lora: torch.Tensor,
    c4_indexer: Stock,
    forward_batch: Stock,
    alt_streams: list[torch.cuda.Stream] | None = None,
    enable_multi_stream: bool = False,
    q_lora_ready: torch.cuda.Event | None = None,
    skip_compressor: bool = False,
    q_lora_quant: object = None,
) -> None:
    """`self` is SGLang's attention backend, which still prepares the queries and runs the indexer's compressor."""
    if forward_batch.forward_mode.is_idle():
        return
    core, paging = self.forward_metadata.core_metadata, self.forward_metadata.indexer_metadata
    picks, raw_picks = core.c4_sparse_page_indices, core.c4_sparse_raw_indices
    rows = min(len(x), len(q_lora), len(core.positions))
    per_row = paging.compressed_seq_lens, paging.page_table, picks, picks if raw_picks is None else raw_picks
    refuse_if(any(len(tensor) < rows for tensor in per_row), "metadata with fewer rows than the queries")
    refuse_if(c4_indexer.n_local_heads > MAX_INDEX_HEADS or picks.shape[1] > MAX_TOPK, "so many heads or picks")
    refuse_if(c4_indexer.use_fp4_indexer, "the FP4 indexer")
    refuse_if(self.hisparse_coordinator is not None, "HiSparse")
    refuse_if(not self.dsa_topk_backend.is_sgl_kernel(), "a top-k backend that the user chose")
    capturer = import_module("sglang.srt.state_capturer.indexer_topk").get_global_indexer_capturer()
    refuse_if(capturer is not None, "index capture")

    inputs = x[:rows], q_lora[:rows], c4_indexer, core.positions[:rows], forward_batch
    try:
        if enable_multi_stream:
            codes, weights = self._forward_prepare_multi_stream(*inputs, alt_streams, q_lora_ready)
        else:
            quantised = q_lora_quant if len(q_lora) == rows else None
            codes, weights = self._forward_prepare_normal(*inputs, skip_compressor, quantised)
        index_topk(
            Queries(codes, weights.squeeze(2)),
            self.token_to_kv_pool.get_index_k_with_scale_buffer(c4_indexer.layer_id),
            paging.compressed_seq_lens[:rows].flatten(),
            picks.shape[1],
            paging.page_table[:rows],
            page_size=paging.compressed_page_size,
            out=picks[:rows],
            positions_out=None if raw_picks is None else raw_picks[:rows],
        )
    except (ValueError, TypeError) as error:
        # Too late to refuse: the stock code would run the compressor again, on state that has moved on.
        raise RuntimeError(f"csakit's indexer failed: {error}. CSAKIT_SGLANG=off turns the plugin off") from error
