"""The peer on a GPU: SGLang 1.0.1's kernels with DeepGEMM and FlashMLA, overlapped as its server does."""

from collections.abc import Callable
from functools import partial, singledispatch
from importlib import import_module

import torch

from csakit.bench import attention, cases, dropin_cases, inputs
from csakit.bench.timing import Call
from csakit.layer import plain
from csakit.layer.config import PAGE_SIZE
from csakit.ops.attend import SCALE, Entries
from csakit.ops.select import weight_scale_for

deep_gemm = import_module("deep_gemm")
compress, norm_rope, topk = (
    import_module(f"sglang.kernels.ops.attention.dsv4.{name}") for name in ("compress", "norm_rope", "topk")
)

_WINDOW_PAGE = 256


@singledispatch
def call_for(case: cases.Case) -> Call | None:
    """The peer's way to do a case's work, if it has one."""
    return None


@call_for.register
def _(case: cases.Compress) -> Call | None:
    if case.variant.online:
        return None
    run = _compressors(case)
    if case.ratio != 4:
        return lambda layer: run(layer, 0)
    return cases.side_by_side(run, case.device)


@call_for.register
def _(case: cases.Index) -> Call | None:
    if case.variant.format != "fp8":
        return None
    run, select = _compressors(case), _selector(case.plan.lengths, case.table, case.out)
    prepare = _preparer(case, case.plan.positions.long().clamp(min=0))
    for_queries, for_main = torch.cuda.Stream(), torch.cuda.Stream()

    def step(layer: int) -> None:
        current = torch.cuda.current_stream()
        for_queries.wait_stream(current)
        for_main.wait_stream(current)
        with torch.cuda.stream(for_queries):
            codes, weights = prepare(layer)
        run(layer, 1)
        with torch.cuda.stream(for_main):
            run(layer, 0)
        current.wait_stream(for_queries)
        select(codes, weights.flatten(1), case.keys[layer])
        current.wait_stream(for_main)

    return step


@call_for.register
def _(case: attention.Core) -> Call | None:
    select, side = call_for.dispatch(cases.Index)(case), torch.cuda.Stream()
    turns, positions = plain.as_turns(case.freqs), case.plan.positions.long().clamp(min=0)
    queries, decoder = torch.empty_like(case.attentions[0].queries), _decoder()
    if select is None:
        return None

    def step(layer: int) -> None:
        given, current = case.attentions[layer], torch.cuda.current_stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            window = given.locations, given.window.cache, given.window.page_size
            norm_rope.fused_k_norm_rope_flashmla(given.rows, given.norm_weight, 1e-6, turns, positions, *window)
            norm_rope.fused_q_norm_rope(given.queries, queries, 1e-6, turns, positions)
        select(layer)
        current.wait_stream(side)
        out = decoder.bound(queries, given.sink, given.window, Entries(case.caches[layer][0], case.out))()[0][:, 0]
        norm_rope.fused_rope_inplace(out[..., -64:], None, turns, positions, True)

    return step


@call_for.register
def _(case: attention.Attend) -> Call:
    """FlashMLA takes at least 64 heads. In prefill it reads a bf16 copy of the caches, whose making is not timed."""
    tokens, heads, width = case.queries.shape
    queries, sink = (
        inputs.normal(tokens, max(heads, 64), width, device=case.device),
        case.sink.new_zeros(max(heads, 64)),
    )
    if not case.prefill:
        calls = _decoder().layers_of(case, queries, sink)
        return lambda layer: calls[layer]()
    rows, indices = case.as_rows()
    attend_rows = import_module("flash_mla").flash_mla_sparse_fwd
    return lambda layer: attend_rows(queries, rows[:, None], indices[:, None], SCALE, width, sink, use_legacy=True)


def _decoder() -> attention.FlashDecoder:
    return attention.FlashDecoder(import_module("flash_mla"))


@call_for.register
def _(case: cases.PagedSelect) -> Call | None:
    if case.variant.format != "fp8":
        return None
    select = _selector(case.lengths, case.table, case.out)
    return lambda layer: select(case.queries[layer].codes, case.queries[layer].weights, case.keys[layer])


@call_for.register
def _(case: cases.PrefillSelect) -> Call:
    starts = torch.zeros_like(case.lengths)

    def select(layer: int) -> None:
        codes, weights, _ = case.queries[layer]
        keys = case.keys, case.scales
        scores = deep_gemm.fp8_mqa_logits(codes, keys, weights, starts, case.lengths, False, len(case.keys))
        topk.topk_transform_ragged_v2(scores, case.lengths, out_offsets=starts, out_indices=case.out)

    return select


@call_for.register
def _(case: cases.Topk) -> Call:
    pick = _picker(case.lengths, case.table, case.out)
    return lambda layer: pick(case.scores[layer])


@call_for.register
def _(case: cases.PrepareQueries) -> Call:
    return _preparer(case, case.positions)


@call_for.register
def _(case: dropin_cases.DropIn) -> Call | None:
    return partial(case.call, import_module(case.original)) if case.original else None


def _preparer(
    case: cases.Index | cases.PrepareQueries, positions: torch.Tensor
) -> Callable[[int], tuple[torch.Tensor, torch.Tensor]]:
    turns, scale = plain.as_turns(case.freqs), weight_scale_for(case.queries[0], None)
    prepare = norm_rope.fused_q_indexer_rope_hadamard_quant
    return lambda layer: prepare(case.queries[layer], case.weights[layer], scale, turns, positions)


def _picker(lengths: torch.Tensor, table: torch.Tensor, out: torch.Tensor) -> Callable[[torch.Tensor], None]:
    plan = topk.plan_topk_v2(lengths)
    return lambda scores: topk.topk_transform_paged_v2(scores, lengths, table, out, PAGE_SIZE, plan)


def _selector(
    lengths: torch.Tensor, table: torch.Tensor, out: torch.Tensor
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]:
    # As in the server, each query has a row of the table, and padding has one key.
    table, lengths = table.repeat_interleave(len(lengths) // len(table), 0), lengths.clamp(min=1)
    pick, column, longest = _picker(lengths, table, out), lengths.view(-1, 1), table.shape[1] * PAGE_SIZE
    schedule = deep_gemm.get_paged_mqa_logits_metadata(column, PAGE_SIZE, deep_gemm.get_num_sms())

    def select(codes: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor) -> None:
        keys = cache.view(len(cache), PAGE_SIZE, 1, -1)
        pick(deep_gemm.fp8_paged_mqa_logits(codes[:, None], keys, weights, column, table, schedule, longest, False))

    return select


def _compressor_plan(case: cases.Compress) -> object:
    # The state is a ring for each request, so these two maps only have to be large enough.
    req_to_token = torch.zeros(case.batch, case.context, dtype=torch.int32, device=case.device)
    maps = req_to_token, torch.zeros(1, dtype=torch.int64, device=case.device)
    sizes, own_ring = (_WINDOW_PAGE, case.ring_size), case.ratio == 4
    if case.new == 1:
        return compress.CompressorDecodePlan.generate(
            case.ratio, case.slots, *maps, case.seq_lens.clamp(min=1), *sizes, use_req_ring=own_ring
        )
    lengths = case.seq_lens.cpu(), torch.full((case.batch,), case.new)
    return compress.CompressorPrefillPlan.generate(
        case.ratio, case.slots, *lengths, *maps, *sizes, case.batch * case.new, use_req_ring=own_ring
    )


def _compressors(case: cases.Compress) -> Callable[[int, int], None]:
    """Runs one compressor, given its layer and its number in the layer."""
    plan, turns, locations = _compressor_plan(case), plain.as_turns(case.freqs), case.locations.clamp(min=0)
    weights = case.stacked_weights()
    apes = [
        [plain.overlap(branch.ape.repeat(2, 1)) if case.ratio == 4 else branch.ape for branch in branches]
        for branches in case.branches
    ]

    def run(layer: int, number: int) -> None:
        branch, ape = case.branches[layer][number], apes[layer][number]
        rows = torch.mm(case.hidden[layer], weights[layer][number].T, out_dtype=torch.float32)
        pooled = compress.compress_forward(
            branch.state, rows, ape, plan, head_dim=ape.shape[1], compress_ratio=case.ratio
        )
        compress.compress_norm_rope_store(
            pooled,
            plan,
            norm_weight=branch.norm_weight,
            norm_eps=1e-6,
            freq_cis=turns,
            out_loc=locations,
            kvcache=branch.cache,
            page_size=branch.page_size,
        )

    return run
