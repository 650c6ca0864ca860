"""SGLang's present compressor interface, whose plans hold the state's addresses."""

from typing import Literal, NamedTuple

import torch

from csakit.dropin._layout import check_layout
from csakit.dropin._planning import check_same_kind, plan_prefill
from csakit.ops.formats import Format, as_table
from csakit.ops.library import native


class CompressorDecodePlan(NamedTuple):
    """A record for each request. Requests whose length is zero or less are padding."""

    compress_ratio: int
    plan_d: torch.Tensor

    @property
    def is_decode(self) -> Literal[True]:
        return True

    def copy_(self, other: "CompressorDecodePlan") -> None:
        check_same_kind(self, other)
        self.plan_d.copy_(other.plan_d)

    @staticmethod
    def generate(
        compress_ratio: int,
        req_pool_indices: torch.Tensor,
        req_to_token: torch.Tensor,
        full_to_state: torch.Tensor,
        seq_lens: torch.Tensor,
        swa_page_size: int,
        ring_size: int,
        use_req_ring: bool = False,
    ) -> "CompressorDecodePlan":
        """Ratio-4 state lives in the window cache's pages, unless `use_req_ring` gives each request a ring."""
        paged = compress_ratio == 4 and not use_req_ring
        return _plan_decode(
            compress_ratio,
            seq_lens,
            req_pool_indices,
            req_to_token=req_to_token if paged else None,
            full_to_state=full_to_state if paged else None,
            window_page_size=swa_page_size,
            ring_size=ring_size,
        )

    @staticmethod
    def generate_legacy(
        compress_ratio: int, req_pool_indices: torch.Tensor, seq_lens: torch.Tensor
    ) -> "CompressorDecodePlan":
        """Each request has a ring of one window."""
        return _plan_decode(compress_ratio, seq_lens, req_pool_indices)

    @staticmethod
    def generate_online(
        seq_lens: torch.Tensor, req_pool_indices: torch.Tensor, req_to_token: torch.Tensor, state_slot_offset: int = 0
    ) -> "CompressorDecodePlan":
        """Ratio 128, with each request's running softmax in state row `req_pool_indices + state_slot_offset`."""
        return _plan_decode(128, seq_lens, req_pool_indices, online=True, slot_offset=state_slot_offset)


class CompressorPrefillPlan(NamedTuple):
    """The groups that close, and the rows that the state keeps, each by request and then by position.

    With lengths on a GPU, or with `use_cuda_graph`, both are padded to `num_q_tokens` records.
    """

    compress_ratio: int
    plan_c: torch.Tensor
    plan_w: torch.Tensor
    pin_buffer: torch.Tensor | None = None

    @property
    def is_decode(self) -> Literal[False]:
        return False

    def copy_(self, other: "CompressorPrefillPlan") -> None:
        check_same_kind(self, other)
        self.plan_c.copy_(other.plan_c)
        self.plan_w.copy_(other.plan_w)

    @staticmethod
    def generate(
        compress_ratio: int,
        req_pool_indices: torch.Tensor,
        seq_lens: torch.Tensor,
        extend_lens: torch.Tensor,
        req_to_token: torch.Tensor,
        full_to_state: torch.Tensor,
        swa_page_size: int,
        ring_size: int,
        num_q_tokens: int,
        use_cuda_graph: bool = False,
        use_req_ring: bool = False,
    ) -> "CompressorPrefillPlan":
        """The state is addressed as in `CompressorDecodePlan.generate`."""
        planned = plan_prefill(
            seq_lens,
            extend_lens,
            num_q_tokens,
            req_pool_indices.device,
            padded=use_cuda_graph,
            slots=req_pool_indices,
            maps=(req_to_token, full_to_state) if compress_ratio == 4 and not use_req_ring else None,
            ratio=compress_ratio,
            window_page_size=swa_page_size,
            ring_size=ring_size,
        )
        return CompressorPrefillPlan(compress_ratio, *planned)

    @staticmethod
    def generate_legacy(
        compress_ratio: int,
        req_pool_indices: torch.Tensor,
        seq_lens: torch.Tensor,
        extend_lens: torch.Tensor,
        num_q_tokens: int,
        device: torch.device,
        use_cuda_graph: bool = False,
    ) -> "CompressorPrefillPlan":
        """Each request has a ring of one window. The plan goes to the device of `req_pool_indices`."""
        planned = plan_prefill(
            seq_lens,
            extend_lens,
            num_q_tokens,
            req_pool_indices.device,
            padded=use_cuda_graph,
            slots=req_pool_indices,
            ratio=compress_ratio,
            records="legacy",
        )
        return CompressorPrefillPlan(compress_ratio, *planned)

    @staticmethod
    def generate_online(
        seq_lens: torch.Tensor,
        extend_lens: torch.Tensor,
        req_pool_indices: torch.Tensor,
        req_to_token: torch.Tensor,
        num_q_tokens: int,
        use_cuda_graph: bool = False,
        state_slot_offset: int = 0,
    ) -> "CompressorPrefillPlan":
        """Ratio 128. Reads state row `req_pool_indices`, and writes `state_slot_offset` rows past it.

        Only `use_cuda_graph` pads this plan. Without it, lengths on a GPU are copied to the host.
        """
        counted_on = seq_lens.device if use_cuda_graph else torch.device("cpu")
        planned = plan_prefill(
            seq_lens.to(counted_on, torch.int64),
            extend_lens.to(counted_on, torch.int64),
            num_q_tokens,
            req_pool_indices.device,
            padded=use_cuda_graph,
            slots=req_pool_indices.long(),
            write_bytes=16,
            ratio=128,
            online=True,
            slot_offset=state_slot_offset,
        )
        return CompressorPrefillPlan(128, *planned)


def _plan_decode(ratio: int, seq_lens: torch.Tensor, slots: torch.Tensor, **options: object) -> CompressorDecodePlan:
    events = slots.new_empty((seq_lens.numel(), 16), dtype=torch.uint8)
    native.plan(seq_lens, None, slots, events=events, ratio=ratio, **options)
    return CompressorDecodePlan(ratio, events)


def compress_forward(
    kv_score_buffer: torch.Tensor,
    kv_score_input: torch.Tensor,
    ape: torch.Tensor,
    plan: CompressorDecodePlan | CompressorPrefillPlan,
    *,
    head_dim: int,
    compress_ratio: int,
    out: torch.Tensor | None = None,
    is_online: bool = False,
) -> torch.Tensor:
    """Updates the state and pools the groups that close: row i of the result belongs to record i of `plan[1]`.

    Rows whose record closes nothing are not written.
    """
    check_pooling(kv_score_input, head_dim, compress_ratio, plan.compress_ratio)
    if out is None:
        out = kv_score_input.new_empty((plan[1].shape[0], head_dim))
    native.compress(
        events=plan[1],
        writes=None if plan.is_decode else plan.plan_w,
        main_rows=kv_score_input,
        main_ape=ape.to(kv_score_input.dtype).float(),
        main_state=kv_score_buffer,
        main_pooled=out,
        ratio=compress_ratio,
        online=is_online,
    )
    return out


def check_pooling(kv_score_input: torch.Tensor, head_dim: int, ratio: int, planned_ratio: int) -> None:
    if ratio != planned_ratio:
        raise ValueError(f"compress_ratio is {ratio}, but the plan's is {planned_ratio}")
    if head_dim not in (128, 512):
        raise ValueError(f"head_dim must be 128 or 512, but is {head_dim}")
    columns = (4 if ratio == 4 else 2) * head_dim
    if kv_score_input.shape[1:] != (columns,):
        raise ValueError(f"kv_score_input must have the shape [tokens, {columns}], but is {list(kv_score_input.shape)}")


def compress_norm_rope_store(
    kv: torch.Tensor,
    plan: CompressorDecodePlan | CompressorPrefillPlan,
    *,
    norm_weight: torch.Tensor,
    norm_eps: float,
    freq_cis: torch.Tensor,
    out_loc: torch.Tensor,
    kvcache: torch.Tensor,
    page_size: int,
    use_fp4: bool = False,
    bf16_store: bool = False,
    kvcache_scale: torch.Tensor | None = None,
    rope_cache: tuple[torch.Tensor, torch.Tensor] | None = None,
    fp4_k_write_metadata: object = None,
    layout: str = "v4",
    fp8_2buff: bool = False,
    kvcache_rope: torch.Tensor | None = None,
) -> None:
    """Normalises, rotates, quantises and stores the rows of `compress_forward` whose group closes.

    An entry goes to the `out_loc` of its closing token, if the cache holds that location. 128-wide entries get the
    Hadamard transform, and `bf16_store` does not apply to them. `kvcache_scale`, `rope_cache` and
    `fp4_k_write_metadata` serve ROCm alone, and are not read.
    """
    check_layout(layout)
    if fp8_2buff:
        raise ValueError("fp8_2buff is a cache layout that csakit does not serve: only V4's paged ones are")
    wide_format: Format = "bf16" if bf16_store and kv.shape[-1:] != (128,) else "fp8"
    native.finish_entries(
        kv,
        plan[1],
        out_loc,
        as_table(freq_cis),
        norm_weight.to(kv.dtype),
        kvcache,
        "fp4" if use_fp4 else wide_format,
        page_size,
        plan.compress_ratio,
        norm_eps,
        plan.is_decode,
    )
