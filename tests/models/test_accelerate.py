"""An accelerated model's `forward` and `generate`."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import csakit
from tests.core.harness import on_best_paths
from tests.layer.cases import expect_close
from tests.models.small import CACHE, HIDDEN, PAD, new_cache, padded, random_tokens, small_model, transformers

# isort: split
from csakit.integrations.transformers import accelerate
from csakit.integrations.transformers.cache import CHUNK_TOKENS

pytestmark = pytest.mark.filterwarnings("error:csakit leaves")

GENERATE = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def prompts(device):
    """Long enough to discard entries, and about to close a group of 128 and a page, or none of these."""
    return [random_tokens(length, device=device) for length in (251, 124, 2)]


def logits_alone(model, tokens):
    return model(tokens[None], use_cache=False).logits[0]


@on_best_paths
@pytest.mark.parametrize("window", [128, 20])
def test_default_keeps_the_logits(device, window, monkeypatch):
    monkeypatch.setitem(CHUNK_TOKENS, device.type, 170)
    model, tokens = small_model(device, index_topk=512, sliding_window=window), random_tokens(2, 300, device=device)
    wanted = model(tokens).logits
    assert accelerate(model) is model
    expect_close(model(tokens).logits, wanted, "the logits")
    cache = {CACHE: transformers.DynamicCache()}
    parts = [model(part, **cache).logits for part in tokens.split([254, 1, 1, 1, 43], 1)]
    expect_close(torch.cat(parts, 1), wanted, "the logits of a cut run")


@on_best_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_model_is_as_close_to_float32_as_before(device, dtype):
    model, tokens = small_model(device, index_topk=512).to(dtype), random_tokens(1, 400, device=device)
    exact = copy.deepcopy(model).float()(tokens).logits
    in_bf16 = copy.deepcopy(model).bfloat16()
    allowed = (in_bf16(tokens).logits - in_bf16.float()(tokens).logits).norm()
    cache = new_cache(accelerate(model))
    ours = torch.cat([model(part, **cache).logits for part in tokens.split([397, 1, 1, 1], 1)], 1)
    assert ours.dtype == dtype
    assert (ours - exact).norm() <= allowed


@on_best_paths
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_equal_their_own_runs(device, side, monkeypatch):
    monkeypatch.setitem(CHUNK_TOKENS, device.type, 200)
    model, rows = accelerate(small_model(device, index_topk=64)), prompts(device)
    tokens, mask = padded([*rows, rows[0][:0]], side)
    logits = model(tokens, mask).logits
    assert logits.isfinite().all()
    for number, row in enumerate(rows):
        expect_close(logits[number, mask[number].bool()], logits_alone(model, row), f"row {number}")


@on_best_paths
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 100}, {"use_cache": False}],
    ids=["greedy", "sampling", "chunks", "no cache"],
)
def test_generate_continues_each_row_as_if_alone(device, side, options):
    model, rows = accelerate(small_model(device)), prompts(device)
    tokens, mask = padded(rows, side)
    result = model.generate(tokens, attention_mask=mask, **GENERATE, **options)
    logits, copies = torch.stack(result.logits, 1), options.get("num_return_sequences", 1)
    for number, new in enumerate(result.sequences[:, -9:]):
        alone = logits_alone(model, torch.cat([rows[number // copies], new[:-1]]))
        expect_close(logits[number], alone[-9:], f"sequence {number}")


@on_best_paths
@pytest.mark.parametrize("side", ["left", "right"])
def test_every_beam_has_the_logits_of_its_own_tokens(device, side):
    model, rows = accelerate(small_model(device)), prompts(device)
    tokens, mask = padded(rows, side)
    result = model.generate(tokens, attention_mask=mask, num_beams=3, num_return_sequences=3, **GENERATE)
    logits, beams = torch.stack(result.logits), result.beam_indices.long()
    assert (beams.diff(dim=1)[:, 1:] != 0).any(), "no beam ever changed its place"
    for number, new in enumerate(result.sequences[:, -9:]):
        alone = logits_alone(model, torch.cat([rows[number // 3], new[:-1]]))
        expect_close(logits[range(9), beams[number]], alone[-9:], f"beam {number}")


def test_assisted_generation_rolls_back():
    model, row = accelerate(small_model()), random_tokens(25).repeat(10)
    if getattr(model, "_is_stateful", False):
        pytest.skip("this release has no assisted generation for V4")
    result = model.generate(row[None], prompt_lookup_num_tokens=8, **GENERATE)
    expect_close(torch.cat(result.logits), logits_alone(model, result.sequences[0, :-1])[-9:], "the logits")


def test_a_cache_can_be_copied_cropped_repeated_and_reset():
    model, tokens = accelerate(small_model()), random_tokens(1, 700)
    wanted, cache = model(tokens).logits, model(tokens[:, :200])[CACHE]
    model(tokens[:, 200:201], **{CACHE: cache})
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    twin = copy.deepcopy(cache)
    cache.activate_past_recording()
    model(torch.cat([tokens[:, 201:250], random_tokens(1, 10)], 1), **{CACHE: cache})
    cache.crop(-10)
    cache.batch_repeat_interleave(2)
    expect_close(model(tokens[[0, 0], 250:], **{CACHE: cache}).logits, wanted[[0, 0], 250:], "after a crop")
    expect_close(model(tokens[:, 201:202], **{CACHE: twin}).logits, wanted[:, 201:202], "the copy")
    twin.reset()
    expect_close(model(tokens[:, :9], **{CACHE: twin}).logits, wanted[:, :9], "after a reset")


def test_a_cache_from_inference_mode_continues_outside_it():
    model, tokens = accelerate(small_model()), random_tokens(1, 12)
    with torch.inference_mode():
        cache = model(tokens[:, :10])[CACHE]
        model(tokens[:, 10:11], **{CACHE: cache})
    expect_close(model(tokens[:, 11:], **{CACHE: cache}).logits, model(tokens).logits[:, 11:], "the logits")


class Largest(TorchDispatchMode):
    """The most elements in any tensor that an operator returns."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if torch.is_tensor(result) and result.dtype != torch.uint8:
            self.elements = max(self.elements, result.numel())
        return result


def test_nothing_dense_is_built(monkeypatch):
    """The hidden streams are the largest tensor. One row's mask would be 16 times as large, and its scores 4 times."""
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", 256)
    model = accelerate(small_model())
    tokens, mask = padded([random_tokens(4096), random_tokens(5)], "left")
    with Largest() as largest:
        model.generate(tokens, attention_mask=mask, max_new_tokens=2)
    assert largest.elements == 2 * 4096 * model.config.hc_mult * HIDDEN


def test_a_decode_step_never_waits_for_the_gpu(cuda):
    model, hidden = accelerate(small_model(cuda).bfloat16()), torch.randn(2, 1, HIDDEN, device=cuda).bfloat16()
    cache = model(random_tokens(2, 254, device=cuda))[CACHE]
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [layer.self_attn(hidden, None, None, None, cache)[0] for layer in [*model.model.layers] * 4]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(outputs).isfinite().all()


def test_a_module_on_its_own_takes_the_stock_arguments():
    model, (tokens, mask), calls = small_model(), padded(prompts("cpu"), "left"), []
    module = model.model.layers[0].self_attn
    hook = module.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
    model(tokens, mask, use_cache=False)
    hook.remove()
    module.register_forward_hook(lambda _, __, result: calls.append(result[0]))
    accelerate(model)(tokens, mask)
    (arguments, options), wanted = calls
    assert module(*arguments, **options)[0].equal(wanted)


def test_weights_and_saved_files_are_unchanged(tmp_path):
    model, tokens = small_model(), random_tokens(1, 150)
    model.save_pretrained(tmp_path / "before")
    before = {name: value.data_ptr() for name, value in model.state_dict().items()}
    wanted = accelerate(accelerate(model, "fp4"))(tokens).logits
    assert {name: value.data_ptr() for name, value in model.state_dict().items()} == before
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()
    loaded = transformers.DeepseekV4ForCausalLM.from_pretrained(tmp_path / "after").requires_grad_(False)
    expect_close(accelerate(loaded)(tokens).logits, wanted, "the reloaded model")


def test_a_copy_has_its_own_weights_and_later_changes_count():
    model, tokens = accelerate(small_model(index_topk=512)), random_tokens(1, 40)
    wanted, twin, stock = model(tokens).logits, copy.deepcopy(model), small_model(index_topk=512)
    for each in (twin, stock):
        each.model.layers[0].self_attn.sinks.add_(3)
    expect_close(twin(tokens).logits, stock(tokens).logits, "the changed copy")
    assert model(tokens).logits.equal(wanted)


def test_adapted_projections_and_unaligned_weights():
    """An adapter is a module around a projection. Weights that are mapped from a file start at any multiple of 8."""

    class Doubled(torch.nn.Linear):
        def forward(self, rows):
            return 2 * super().forward(rows)

    model, tokens = small_model(index_topk=512).bfloat16(), random_tokens(1, 140)
    twin = copy.deepcopy(model)
    twin.model.layers[0].self_attn.compressor.gate_proj.weight.mul_(2)
    model.model.layers[0].self_attn.compressor.gate_proj.__class__ = Doubled
    for value in model.parameters():
        value.data = value.new_empty(value.numel() + 4)[4:].view_as(value).copy_(value)
    expect_close(accelerate(model)(tokens).logits, accelerate(twin)(tokens).logits, "the logits", share=2**-4)


def test_gradients_are_those_of_the_stock_code():
    stock, tokens = small_model().requires_grad_(True), random_tokens(1, 140)
    model = accelerate(copy.deepcopy(stock))
    stock(tokens, labels=tokens).loss.backward()
    with pytest.warns(UserWarning, match="needs gradients"):
        model(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(*([value.grad for value in each.parameters()] for each in (model, stock)))
    assert model.model.layers[0].self_attn.sinks.grad.any()

    embeds = torch.randn(1, 9, HIDDEN, requires_grad=True)
    model = accelerate(small_model(mlp_layer_types=["moe"] * 3))
    with pytest.warns(UserWarning, match="needs gradients"):
        model(inputs_embeds=embeds).logits.sum().backward()
    assert embeds.grad.any()
    model.enable_input_require_grads()
    with pytest.raises(RuntimeError, match="no gradients"):
        model(tokens)


def test_attention_weights_come_from_the_stock_code():
    model, tokens = small_model(), random_tokens(1, 20)
    wanted = model(tokens, output_attentions=True)
    with pytest.warns(UserWarning, match="attention weights"):
        result = accelerate(model)(tokens, output_attentions=True)
    torch.testing.assert_close(result.attentions, wanted.attentions)
    with pytest.warns(UserWarning, match="filled by the stock"):
        model(tokens, **{CACHE: result[CACHE]})
    with pytest.raises(RuntimeError, match="csakit filled this cache"):
        model(tokens, output_attentions=True, **{CACHE: model(tokens)[CACHE]})
    assert len(model(tokens, output_hidden_states=True, return_dict=False)[-1]) == 4


def test_calls_that_would_mean_something_else_are_refused():
    model, tokens = accelerate(small_model()), random_tokens(2, 8)
    cache, mask = {CACHE: model(tokens)[CACHE]}, torch.ones(2, 16, dtype=torch.long)
    for options, complaint in (
        ({"position_ids": torch.arange(8)[None] % 4}, "packed"),
        ({"position_ids": torch.arange(8)[None] + 5}, "shifted"),
        ({"attention_mask": mask[:, :8], **cache}, r"must be \[2, 16\]"),
        ({"attention_mask": mask.index_fill(1, torch.tensor([3]), PAD), **cache}, "cached columns"),
    ):
        with pytest.raises(ValueError, match=complaint):
            model(tokens, **options)
    with pytest.raises(ValueError, match="batch of 2"):
        model(tokens[:1], **cache)
    expect_close(model(tokens, mask, **cache).logits, model(tokens.repeat(1, 2)).logits[:, 8:], "the logits")


def test_models_that_it_cannot_serve_are_refused():
    with pytest.raises(TypeError, match="DeepseekV4Model"):
        csakit.integrations.transformers.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="int8"):
        accelerate(small_model(), "int8")
    for changes, complaint in (({"head_dim": 256}, "head_dim"), ({"compress_rate_csa": 8}, "rate of compressed")):
        with pytest.raises(ValueError, match=complaint):
            accelerate(small_model(**changes))


def test_the_timing_script_runs(capsys, monkeypatch):
    script = Path(__file__).parents[2] / "tools/time_transformers.py"
    if not script.exists():
        pytest.skip("the tools are not here")
    monkeypatch.setattr(sys, "argv", [str(script), "--small"])
    assert runpy.run_path(str(script))["main"]() == 0
    assert capsys.readouterr().out.count("decode:") == 4
