"""Single operators, called by SGLang's names after its loader has run."""

import inspect
import math
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from csakit.dropin import dsv4
from csakit.integrations.sglang.hooks import HOOKS
from tests.core.harness import ints
from tests.dropin.expected import expect_right
from tests.dropin.per_token import CALLS, Call
from tests.dropin.sequences import Sequences, Store
from tests.dropin.test_deep_gemm import contiguous_arguments, expect_logits, paged_arguments
from tests.dropin.test_flash_mla import decode_arguments, decode_case, prefill_arguments, prefill_case
from tests.dropin.test_selection import check_paged
from tests.plugin.steps import STEPS, select
from tests.reference import indexer
from tests.reference.compare import expect_same
from tests.select.cases import Scoring
from tests.token.caches import Caches

CPU = torch.device("cpu")


def test_replacements_have_the_defaults_of_their_targets(server):
    def contract(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    for hook in HOOKS:
        assert contract(hook.replacement) == contract(server.named(hook.name)), hook.name


@pytest.mark.parametrize("options", [{}, {"ratio": 128, "lengths": (255, 3, 126)}], ids=["ratio 4", "ratio 128"])
def test_the_stock_compressor_runs_on_csakits_operators(server, options):
    server.unhook("forward_core_compressor", "forward_indexer_compressor")
    server.load("on")
    attention = server.Attention(**options)
    for step in STEPS:
        attention.begin(**step)
        for seam in ["forward_core_compressor"] + ["forward_indexer_compressor"] * (attention.ratio == 4):
            with server.csakit_calls() as calls:
                attention.call(seam)
            assert calls == ["compress", "finish_entries"]
        attention.layer.finish(attention.step)


@pytest.mark.parametrize("second_version", [False, True])
def test_the_stock_indexer_runs_on_csakits_operators(server, second_version):
    server.unhook("forward_c4_indexer")
    server.load("on")
    attention = server.Attention()
    for step in STEPS:
        attention.begin(**step)
        with (
            server.envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.override(False),
            server.envs.SGLANG_OPT_USE_TOPK_V2.override(second_version),
        ):
            assert select(server, attention) == ["prepare_queries", "compress", "index_scores", "topk"]
        attention.call("forward_core_compressor")
        attention.layer.finish(attention.step)


def test_online_state_passes_through_the_compressors_halves(server):
    server.load("on")
    package = import_module("sglang.kernels.ops.attention.dsv4")
    case, store = Sequences(CPU, "online-128", 512), Store(CPU, "fp8", 512, 400)
    for new_lens in ([127, 130, 3], None):
        step = case.step(new_lens)
        plan = (package.CompressorPrefillPlan if new_lens else package.CompressorDecodePlan)(
            *case.plan(dsv4, step.seq_lens, new_lens)
        )
        pooled = case.forward(package, step.rows, plan, out=case.new_out(len(plan[1])))
        case.expect_pooled(pooled, step, step.compact)
        store.arguments["out_loc"] = store.locations[: len(step.rows)]
        package.compress_norm_rope_store(pooled, plan, **store.arguments, layout=server.KVLayout.V4)
        store.expect_stored(pooled, step, 128)


def test_every_topk(server):
    server.load("on")
    names = SimpleNamespace(**{hook.name: server.named(hook.name) for hook in HOOKS})
    scores, lengths, starts = torch.randn(3, 900), ints([700, 30, 600]), ints([3, 41, 200])

    def second_version(*arguments):
        names.topk_transform_paged_v2(*arguments[:5], dsv4.plan_topk_v2(lengths), *arguments[5:], deterministic=True)

    for call in (names.topk_transform_paged, second_version):
        check_paged(call, CPU, scores, lengths.tolist())

    wanted = indexer.topk(torch.stack([row.roll(-int(s)) for row, s in zip(scores, starts, strict=True)]), 128, lengths)
    out = torch.zeros(3, 128, dtype=torch.int32)
    names.topk_transform_ragged_v2(scores, lengths, out_offsets=starts, out_indices=out, row_starts=starts)
    expect_same(out, torch.where(wanted < 0, -1, wanted + starts[:, None]), "ragged picks")

    tokens = names.fast_kpool_topk_transform_fused(score=scores, lengths=lengths, kpool=2, topk=256, row_starts=starts)
    pairs = torch.where(wanted[..., None] < 0, -1, 2 * wanted[..., None] + ints([0, 1]))
    expect_same(tokens, pairs.flatten(1), "pooled picks")


def test_both_scorers(server):
    server.load("on")
    deep_gemm = import_module("deep_gemm")
    paged = Scoring("fp8", [300, 0, 64], 1)
    expect_logits(paged, deep_gemm.fp8_paged_mqa_logits(*paged_arguments(paged, CPU), None, 320, False), False)
    ragged = Scoring("fp8", [299, 300, 70], [0, 0, 1], page_size=None)
    *leading, starts, ends = contiguous_arguments(ragged, CPU)
    expect_logits(ragged, deep_gemm.fp8_mqa_logits(*leading, ks=starts, ke=ends, max_seqlen_k=320), False)


def test_per_token_and_expert_calls(server):
    server.load("on")
    torch.manual_seed(0)
    # The product is torch's own in both packages, so it has no hook.
    for name in (name for name in CALLS if name != "linear_bf16_fp32"):
        call = Call(name, CPU)
        with server.csakit_calls() as calls:
            results = call.run(server.named(call.function))
        assert calls, f"{name} did not reach csakit"
        expect_right(call, results)


def test_offload(server):
    server.load("on")
    sources, targets = Caches(3, 256, 64, CPU), Caches(3, 256, 64, CPU, host=True)
    here, there = torch.randperm(256)[:99], torch.randperm(256)[:99]
    server.named("transfer_cache_dsv4_mla")(sources.addresses, targets.addresses, here, there)
    targets.expect_copied(sources, here, there)


def test_decode_attention(server):
    server.load("on")
    attend, case = server.named("flash_mla_with_kvcache"), decode_case(64, 3)
    arguments = decode_arguments(case, CPU) | {"tile_scheduler_metadata": SimpleNamespace(), "is_fp8_kvcache": True}
    out, lse = attend(**arguments, softmax_scale=512**-0.5, use_legacy=True)
    case.expect([out[:, 0], lse[..., 0]], empty_lse=torch.inf)

    stock = server.flash_mla.flash_mla_with_kvcache
    stock.assert_not_called()
    other_model = {"k_cache": torch.zeros(1, 64, 1, 656, dtype=torch.uint8)}
    for changes in ({"heads_per_group": 8}, {"indices": None}, other_model):
        assert attend(**arguments | changes) is stock.return_value


@pytest.mark.parametrize(("options", "unit"), [({}, math.log(2)), ({"use_legacy": False}, 1)], ids=["base 2", "base e"])
def test_prefill_attention(server, options, unit):
    server.load("on")
    case = prefill_case(64, 4)
    out, top, lse = server.named("flash_mla_sparse_fwd")(**prefill_arguments(case, CPU), d_v=512, **options)
    case.expect([out, lse * unit, top * unit], empty_lse=torch.inf)


def test_the_stock_kernel_gets_what_a_drop_in_refuses(server):
    stock = server.stub_stock("compress_norm_rope_store")
    server.load("on")
    case, store = Sequences(CPU, "ring-4", 512), Store(CPU, "fp8", 512, 3)
    kv, plan, before = torch.randn(3, 512), case.plan(dsv4, [4, 8, 12]), store.arguments["kvcache"].clone()
    for options in ({"layout": server.KVLayout.V41}, {"fp8_2buff": True}, {"a_new_keyword": 1}):
        server.named("compress_norm_rope_store")(kv, plan, **store.arguments, **options)
        (call,) = stock.call_args_list
        assert call.args[0] is kv
        assert call.kwargs.keys() == store.arguments.keys() | options.keys()
        stock.reset_mock()
    expect_same(store.arguments["kvcache"], before, "the cache")


def test_a_missing_package_costs_only_its_own_hooks(server):
    server.uninstall("deep_gemm")
    (line,) = server.load("on")
    assert "not fp8_paged_mqa_logits: ModuleNotFoundError" in line
    assert "topk_transform_paged (forced on)" in line
