"""A wrong argument raises an error that names it, before anything is written."""

import pytest
import torch

import csakit
from tests.core.calls import CALLS, record

ONE_OF_EACH = [name for name in CALLS if not name.endswith("-long")]


def expect_refused(call, changes, error, message):
    __tracebackhide__ = True
    with pytest.raises(error, match=message):
        call.operator(**call.arguments | changes)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_any_tensor_of_a_wrong_dtype_rank_or_stride(device, name):
    call = record(name, device)
    before = call.copy()
    for argument, tensor in call.tensors.items():
        expect_refused(
            call, {argument: tensor.new_empty(tensor.shape, dtype=torch.int16)}, TypeError, f"{argument} must"
        )
        expect_refused(call, {argument: tensor[None]}, ValueError, f"{argument} must have the shape")
        if tensor.dim() > 1 and tensor.shape[-1] > 1:
            strided = tensor.new_empty((*tensor.shape, 2))[..., 0]
            expect_refused(call, {argument: strided}, ValueError, f"{argument} must have unit stride")
    call.expect_same_as(before, "after refused calls")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_any_tensor_on_the_wrong_device(cuda, name):
    call = record(name, cuda)
    before = call.copy()
    for argument, tensor in call.tensors.items():
        expect_refused(call, {argument: tensor.cpu()}, ValueError, r"is on (cpu|cuda:0), but")
    call.expect_same_as(before, "after refused calls")


def shorter(tensor):
    return tensor[:-1]


def narrower(tensor):
    return tensor[..., :-16]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "argument", "change", "message"),
    [
        ("plan-decode", "slots", shorter, "slots has batch = 2, but seq_lens has batch = 3"),
        ("plan-decode", "events", shorter, "events"),
        ("plan-prefill", "full_to_state", None, "full_to_state"),
        ("plan-prefill", "page_size", 48, "page_size must be a power of two"),
        ("compress-rows-decode", "index_rows", shorter, "index_rows has tokens = 2"),
        ("compress-rows-decode", "index_rows", narrower, "index_rows must have 512 columns"),
        ("compress-rows-decode", "index_rows", misaligned, "index_rows must start at a multiple of 16"),
        ("compress-rows-decode", "index_ape", shorter, "index_ape"),
        ("compress-rows-decode", "index_state", narrower, "index_state"),
        ("compress-rows-decode", "index_cache", narrower, "index_cache"),
        ("compress-rows-decode", "index_format", "fp4", "index_cache"),
        ("compress-rows-decode", "index_format", "fp6", "format"),
        ("compress-rows-decode", "index_norm_weight", None, "index_norm_weight"),
        ("compress-rows-decode", "main_format", "fp4", "fp4 needs width 128"),
        ("compress-rows-decode", "freqs", None, "freqs"),
        ("compress-rows-decode", "rounding", "up", "rounding"),
        ("compress-rows-decode", "eps", -1.0, "eps"),
        ("compress-rows-decode", "ratio", 128, "main_state"),
        ("compress-hidden-prefill", "index_wgate", None, "index_wgate"),
        ("compress-hidden-prefill", "index_wkv", narrower, "index_wkv has hidden_size = 56"),
        ("compress-hidden-prefill", "locations", shorter, "locations has tokens"),
        ("prepare_queries", "positions", shorter, "positions has tokens = 4"),
        ("prepare_queries", "code_scales", None, "FP4"),
        ("prepare_queries", "freqs", narrower, "freqs must have the shape"),
        ("index_scores-paged", "keys", narrower, "keys"),
        ("index_scores-paged", "requests", None, "give requests"),
        ("index_scores-paged", "scores", shorter, "scores has tokens = 2"),
        ("index_scores-contiguous", "key_scales", None, "key_scales"),
        ("topk-short", "k", 0, "k must be between 1 and 4096"),
        ("topk-short", "k", 4097, "k must be between 1 and 4096"),
        ("topk-short", "k", 63, "indices must have 127 columns"),
        ("topk-short", "pool", 0, "pool"),
        ("topk-short", "page_table", None, "requests needs a page_table"),
        ("topk-short", "lengths", shorter, "lengths has rows = 2, but scores has rows = 3"),
        ("index_topk-short", "max_length", -1, "max_length"),
        ("decode_step-short", "index_cache", None, "index_cache"),
        ("decode_step-short", "max_length", -1, "max_length"),
        ("decode_step-short", "weights", shorter, "weights has tokens = 2"),
        ("decode_step-short", "workspace", lambda tensor: tensor[:4200], "workspace needs at least"),
        ("rope", "k", narrower, "k has width = 56, but q has width = 72"),
        ("rope", "freqs", lambda tensor: tensor[:0], "freqs is empty"),
        ("norm_rope", "input", misaligned, "input must start at a multiple of 16"),
        ("norm_rope", "weight", narrower, "weight has width = 496"),
        ("norm_rope", "eps", -1.0, "eps"),
        ("store_entries", "freqs", None, "freqs and positions must be given together"),
        ("store_entries", "page_size", 256, "cache"),
        ("store_entries", "format", "fp4", "fp4 needs width 128"),
        ("store_entries", "locations", shorter, "locations has tokens = 2"),
        ("hash_route", "token_ids", shorter, "token_ids has tokens = 2"),
        ("hash_route", "epsilon", -1.0, "epsilon"),
        ("swiglu-plain", "input", narrower, "twice as wide"),
        ("swiglu-plain", "input", misaligned, "input must start at a multiple of 16"),
        ("swiglu-plain", "limit", float("nan"), "limit must be a number"),
        ("swiglu-quantized", "scales", None, "takes scales"),
        ("swiglu-quantized", "scales", lambda tensor: tensor.int(), "needs power_of_two"),
        ("swiglu-quantized", "group_size", 64, "scales must have the shape"),
        ("swiglu-quantized", "group_size", 256, "group_size must be 32, 64 or 128"),
        ("prepare_dispatch", "ids", None, "given together"),
        ("prepare_dispatch", "group_size", 64, "scales must have 1 columns"),
        ("prepare_dispatch", "tile_rows", 0, "tile_rows"),
        ("prepare_dispatch", "tiled_scales", narrower, "needs room for 128 rows"),
    ],
)
def test_arguments_that_do_not_fit_each_other(name, argument, change, message):
    call = record(name, torch.device("cpu"))
    before = call.copy()
    expect_refused(
        call, {argument: change(call.arguments[argument]) if callable(change) else change}, ValueError, message
    )
    call.expect_same_as(before, "after the refused call")


def test_the_fixture_takes_the_path_it_names(device, request):
    assert csakit.backend(device) == request.node.callspec.id


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("CSAKIT_BACKEND", "avx3")
    with pytest.raises(ValueError, match="CSAKIT_BACKEND names 'avx3'"):
        csakit.topk(torch.zeros(1, 4), 2)
