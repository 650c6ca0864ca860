"""SGLang's first compressor interface, whose plans name tokens and whose calls bring the state's addresses."""

import os
from typing import Literal, NamedTuple

import torch

from csakit.dropin._compressor import check_pooling
from csakit.dropin._planning import check_same_kind, plan_prefill
from csakit.ops.formats import as_table
from csakit.ops.library import native


class CompressorDecodePlan(NamedTuple):
    """Requests whose length is zero or less are padding."""

    compress_ratio: int
    seq_lens: torch.Tensor

    @property
    def is_decode(self) -> Literal[True]:
        return True

    def copy_(self, other: "CompressorDecodePlan") -> None:
        check_same_kind(self, other)
        self.seq_lens.copy_(other.seq_lens)


class CompressorPrefillPlan(NamedTuple):
    """The tokens that close a group, and those that the state keeps, each by request and then by position."""

    compress_ratio: int
    compress_plan: torch.Tensor
    write_plan: torch.Tensor

    @property
    def is_decode(self) -> Literal[False]:
        return False

    def copy_(self, other: "CompressorPrefillPlan") -> None:
        check_same_kind(self, other)
        self.compress_plan.copy_(other.compress_plan)
        self.write_plan.copy_(other.write_plan)

    @staticmethod
    def generate(
        compress_ratio: int,
        num_q_tokens: int,
        seq_lens: torch.Tensor,
        extend_lens: torch.Tensor,
        device: torch.device,
        use_cuda_graph: bool = False,
    ) -> "CompressorPrefillPlan":
        """With `use_cuda_graph`, or lengths on a GPU, both lists are padded to `num_q_tokens` records.

        For online state only `use_cuda_graph` pads them, and without it the lengths are copied to the host.
        """
        device, online = torch.device(device), _is_online(compress_ratio)
        on_host = device.type == "cpu" or (online and not use_cuda_graph)
        closing, kept, _ = plan_prefill(
            _as_ints(seq_lens.cpu() if on_host else seq_lens),
            _as_ints(extend_lens.cpu() if on_host else extend_lens),
            num_q_tokens,
            device,
            padded=use_cuda_graph,
            write_bytes=16,
            ratio=compress_ratio,
            online=online,
            records="tokens",
        )
        return CompressorPrefillPlan(compress_ratio, closing, kept)


def compress_plan(
    compress_ratio: int,
    num_q_tokens: int,
    seq_lens: torch.Tensor,
    extend_lens: torch.Tensor | None,
    device: torch.device,
) -> CompressorDecodePlan | CompressorPrefillPlan:
    """A prefill's plan or, without `extend_lens`, a decode's."""
    if extend_lens is not None:
        return CompressorPrefillPlan.generate(compress_ratio, num_q_tokens, seq_lens, extend_lens, device)
    if num_q_tokens != len(seq_lens):
        raise ValueError(f"a decode has a token for each of the {len(seq_lens)} requests, but has {num_q_tokens}")
    return CompressorDecodePlan(compress_ratio, seq_lens.to(device))


def compress_forward(
    kv_score_buffer: torch.Tensor,
    kv_score_input: torch.Tensor,
    ape: torch.Tensor,
    indices: torch.Tensor,
    plan: CompressorDecodePlan | CompressorPrefillPlan | None = None,
    extra_data: torch.Tensor | None = None,
    *,
    head_dim: int,
    compress_ratio: int,
    out: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    extend_lens: torch.Tensor | None = None,
) -> torch.Tensor:
    """Updates the state, and pools each group that closes into the row of its last token. Other rows are not written.

    `indices` and `extra_data` address the state as `include/csakit/compress_tokens.h` says of `pages` and `extra`. The
    state keeps no more than the next step needs, so it can neither undo drafts nor resume an earlier prefix.
    """
    tokens, online = len(kv_score_input), _is_online(compress_ratio)
    if plan is None:
        if seq_lens is None:
            raise ValueError("give a plan or seq_lens")
        plan = compress_plan(compress_ratio, tokens, seq_lens, extend_lens, kv_score_input.device)
    check_pooling(kv_score_input, head_dim, compress_ratio, plan.compress_ratio)
    if compress_ratio == 4 and extra_data is None:
        kv_score_buffer = _ring_pages(kv_score_buffer)
    elif compress_ratio == 128 and plan.is_decode:
        extra_data = None
    events, writes = _address(plan, tokens, indices, extra_data, online)
    if out is None:
        out = kv_score_input.new_empty((tokens, head_dim))
    native.compress(
        events=events,
        writes=writes,
        main_rows=kv_score_input,
        main_ape=ape.float(),
        main_state=kv_score_buffer,
        main_pooled=out,
        ratio=compress_ratio,
        online=online,
    )
    return out


def compress_fused_norm_rope_inplace(
    kv: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    freq_cis: torch.Tensor,
    plan: CompressorDecodePlan | CompressorPrefillPlan,
) -> None:
    """Normalises and rotates the rows that `compress_forward` wrote."""
    closing, seq_lens = (None, plan[1]) if plan.is_decode else (plan[1], None)
    native.finish_tokens(kv, closing, seq_lens, as_table(freq_cis), weight, plan.compress_ratio, eps)


def triton_create_paged_compress_data(
    *,
    compress_ratio: int,
    is_overlap: bool,
    swa_page_size: int,
    ring_size: int,
    req_pool_indices: torch.Tensor,
    seq_lens: torch.Tensor,
    extend_seq_lens: torch.Tensor,
    req_to_token: torch.Tensor,
    full_to_swa_index_mapping: torch.Tensor,
    block: int = 128,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A prefill's `indices` and `extra_data`, for state in the window cache's pages. `block` is a hint, not read.

    A `ring_size` of 1 means online state.
    """
    batch = req_pool_indices.numel()
    indices = req_pool_indices.new_empty(batch, dtype=torch.int32)
    extra_data = indices.new_empty((batch, 4 if is_overlap else 1))
    table = req_to_token.int()
    native.page_tokens(
        _as_ints(seq_lens),
        _as_ints(extend_seq_lens),
        _as_ints(req_pool_indices),
        table if table.stride(-1) == 1 else table.contiguous(),
        _as_ints(full_to_swa_index_mapping),
        indices,
        extra_data,
        compress_ratio,
        ring_size,
        swa_page_size,
    )
    return indices, extra_data.squeeze(1)


def _is_online(ratio: int) -> bool:
    return ratio == 128 and os.environ.get("SGLANG_OPT_USE_ONLINE_COMPRESS", "").lower() in ("1", "true", "yes", "y")


def _as_ints(values: torch.Tensor) -> torch.Tensor:
    return values.int() if values.dtype in (torch.uint8, torch.int8, torch.int16) else values


def _ring_pages(state: torch.Tensor) -> torch.Tensor:
    if state.dim() != 3 or state.shape[1] != 8 or (len(state) > 1 and state.stride(0) != 8 * state.stride(1)):
        raise ValueError(
            f"without extra_data, kv_score_buffer must be [rings, 8, columns] with no gap between rings, "
            f"but is {list(state.shape)} with strides {list(state.stride())}"
        )
    return state.view(2 * len(state), 4, state.shape[2])


def _address(
    plan: CompressorDecodePlan | CompressorPrefillPlan,
    tokens: int,
    pages: torch.Tensor,
    extra: torch.Tensor | None,
    online: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The events and the writes of the `compress` operator."""
    if extra is not None and extra.dim() == 1:
        extra = extra[:, None]
    common = {"pages": pages, "extra": extra, "ratio": plan.compress_ratio, "online": online}
    if plan.is_decode:
        events = pages.new_empty((tokens, 16), dtype=torch.uint8)
        native.address_tokens(seq_lens=plan.seq_lens, events=events, **common)
        return events, None
    events = pages.new_full((tokens, 16), 0xFF, dtype=torch.uint8)
    writes = events.new_empty((len(plan.write_plan), 16 if online else 8))
    native.address_tokens(plan.compress_plan, plan.write_plan, events=events, writes=writes, **common)
    return events, writes
