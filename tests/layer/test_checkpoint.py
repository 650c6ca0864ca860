import json
import re
from itertools import cycle

import pytest
import torch

from csakit.layer.checkpoint import load_layer
from csakit.layer.config import MODELS, Rotary
from tests.layer.checkpoints import (
    CONFIG,
    HEADS,
    HIDDEN,
    LAYER,
    NAMES,
    RANK,
    K,
    every_kind,
    named,
    random_weights,
    write,
)

PREFIX = f"layers.{LAYER}.attn."
PREFIXES = [PREFIX, f"model.{PREFIX}", f"layers.{LAYER}.self_attn.", f"model.layers.{LAYER}.self_attn."]


def assert_loads(path, weights=None):
    loaded = load_layer(path, LAYER).state_dict()
    torch.testing.assert_close(dict(loaded), weights or random_weights(), rtol=0, atol=0, check_dtype=False)


def refusal(path, *words, layer=LAYER):
    with pytest.raises(ValueError, match=".*".join(re.escape(str(word)) for word in words)):
        load_layer(path, layer)


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_names_and_dtypes(tmp_path, prefix, dtype):
    assert_loads(write(tmp_path, named({name: value.to(dtype) for name, value in random_weights().items()}, prefix)))


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.", "module._orig_mod.model."])
def test_a_model_saved_from_inside_a_wrapper_in_mixed_dtypes(tmp_path, wrapper):
    dtypes = cycle([torch.float16, torch.float64, torch.bfloat16, torch.float32])
    weights = {name: value.to(next(dtypes)) for name, value in random_weights().items()}
    assert_loads(write(tmp_path, named(weights, wrapper + PREFIX)))


@pytest.mark.parametrize("index", [True, False])
def test_shards(tmp_path, index):
    assert_loads(write(tmp_path, shards=3, index=index))


def test_one_file_in_place_of_a_folder(tmp_path):
    assert load_layer(str(write(tmp_path) / "model.safetensors"), LAYER).config.k == K


def test_symbolic_links(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(write(tmp_path / "blobs", shards=2).iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(str(number))))
    assert_loads(snapshot)
    (snapshot / "config.json").resolve().unlink()
    refusal(snapshot, "config.json", "no such file")


def test_other_tensors_and_shards_are_not_read(tmp_path):
    others = [f"layers.{LAYER}0.attn.wq_a.weight", f"mtp.0.{PREFIX}wq_a.weight", f"{PREFIX}freqs", "head.weight"]
    write(tmp_path, named(random_weights()) | {name: torch.tensor(torch.nan) for name in others}, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"] | {"layers.3.attn.wq_a.weight": "absent.safetensors"}
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_loads(tmp_path)


def with_fp8(prefix, suffix, dtype):
    """Tensors with two FP8 matrices, whose last blocks are ragged, and the weights that they stand for."""
    weights, generator = random_weights(), torch.Generator().manual_seed(2)
    tensors = named(weights, prefix)
    for name in ("wq_a.weight", "indexer.wq_b.weight"):
        codes = (weights[name] * 512).to(torch.float8_e4m3fn)
        exponents = torch.randint(115, 122, [-(-size // 128) for size in codes.shape], generator=generator)
        scales = 2.0 ** (exponents - 127.0)
        (stored,) = named({name: None}, prefix)
        tensors[stored] = codes
        tensors[stored.removesuffix("weight") + suffix] = (scales if dtype.is_floating_point else exponents).to(dtype)
        weights[name] = codes.float() * torch.kron(scales, torch.ones(128, 128))[: len(codes), : codes.shape[1]]
    return tensors, weights


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("suffix", ["scale", "weight_scale_inv"])
@pytest.mark.parametrize("prefix", [PREFIXES[0], PREFIXES[3]])
def test_fp8_block_scales(tmp_path, prefix, suffix, dtype):
    tensors, weights = with_fp8(prefix, suffix, dtype)
    assert_loads(write(tmp_path, tensors, shards=3), weights)


@pytest.mark.parametrize(
    ("scale", "complaint"),
    [
        (None, "missing"),
        (torch.ones(1, 2), "[2, 2]"),
        (torch.ones(2, 2, dtype=torch.int32), "int32"),
        (torch.full((2, 2), 255, dtype=torch.uint8), "not finite"),
    ],
)
def test_bad_scale_is_named(tmp_path, scale, complaint):
    tensors = with_fp8(PREFIX, "scale", torch.uint8)[0] | {f"{PREFIX}wq_a.scale": scale}
    write(tmp_path, {name: value for name, value in tensors.items() if value is not None})
    refusal(tmp_path, f"{PREFIX}wq_a.scale", complaint)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("prefix", [PREFIXES[0], PREFIXES[3]])
def test_missing_tensor_is_named_as_the_checkpoint_would(tmp_path, prefix, name):
    weights = random_weights()
    (full_name,) = named({name: weights.pop(name)}, prefix)
    refusal(write(tmp_path, named(weights, prefix)), full_name, "missing")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("config", [CONFIG, None], ids=["config", "inferred"])
def test_misshapen_tensor_is_named(tmp_path, config, name):
    weights = random_weights()
    for wrong in (weights[name][..., :-1], weights[name][None], weights[name].sum()):
        write(tmp_path, named(weights | {name: wrong.contiguous()}), config)
        # Only the width of wo_a tells the number of groups.
        wanted = [list(weights[name].shape)] if config or name != "wo_a.weight" else []
        refusal(tmp_path, PREFIX + name, "shape", *wanted)


@pytest.mark.parametrize(
    ("value", "complaint"), [(torch.full((RANK,), torch.inf), "not finite"), (torch.ones(RANK).int(), "int32")]
)
def test_bad_values_are_named(tmp_path, value, complaint):
    refusal(write(tmp_path, named(random_weights() | {"q_norm.weight": value})), f"{PREFIX}q_norm.weight", complaint)


@pytest.mark.parametrize("file", ["model-2-of-2.safetensors", "model.safetensors.index.json", "config.json"])
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_truncated_file_is_named(tmp_path, file, kept):
    path = write(tmp_path, shards=2) / file
    path.write_bytes(path.read_bytes()[:kept])
    refusal(tmp_path, path)


@pytest.mark.parametrize(
    ("kind", "config", "names"),
    [
        ("llama", {"head_dim": 128}, [f"model.layers.{LAYER}.self_attn.{part}_proj.weight" for part in "qkvo"]),
        ("deepseek_v3", {}, [f"model.layers.{LAYER}.self_attn.q_{part}_proj.weight" for part in "ab"]),
        ("gpt2", {}, [f"h.{LAYER}.attn.c_attn.weight"]),
    ],
)
def test_another_model_is_named(tmp_path, kind, config, names):
    write(tmp_path, {name: torch.ones(8, 8) for name in names}, {"model_type": kind} | config)
    refusal(tmp_path, "config.json", f"a {kind} model, not of DeepSeek-V4", f"layers.{LAYER}.")


def test_v4s_tensors_load_under_any_model_type(tmp_path):
    assert_loads(write(tmp_path, config=CONFIG | {"model_type": "my_fine_tune"}))


def test_files_of_other_formats_are_named(tmp_path):
    torch.save(named(random_weights()), tmp_path / "pytorch_model.bin")
    refusal(tmp_path, "no .safetensors file")
    refusal(tmp_path / "pytorch_model.bin", "pytorch_model.bin", "torch.save")
    for content, complaint in (
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n", "Git LFS pointer"),
        (b"GGUF\x03\0\0\0" + bytes(64), "GGUF"),
        (b"<!DOCTYPE html><title>Not found</title>", "header"),
    ):
        (tmp_path / "model.safetensors").write_bytes(content)
        refusal(tmp_path, "model.safetensors", complaint)


def test_missing_files_are_named(tmp_path):
    refusal(tmp_path / "absent", "absent", "no such file")
    refusal(tmp_path, "no .safetensors file")
    (write(tmp_path, shards=2) / "model-2-of-2.safetensors").unlink()
    refusal(tmp_path, PREFIX, "model-2-of-2.safetensors", "no such file")


def test_tensor_in_two_files_is_refused(tmp_path):
    shard = write(tmp_path, shards=2, index=False) / "model-1-of-2.safetensors"
    (tmp_path / "copy.safetensors").write_bytes(shard.read_bytes())
    refusal(tmp_path, "twice", "copy.safetensors")


@pytest.mark.parametrize("config", [CONFIG, None], ids=["config", "inferred"])
def test_every_kind_of_layer(tmp_path, config):
    write(tmp_path, every_kind(), config)
    for number, ratio in ((0, 0), (3, 128)):
        layer = load_layer(tmp_path, number)
        assert layer.ratio == ratio
        torch.testing.assert_close(dict(layer.state_dict()), random_weights(ratio), rtol=0, atol=0, check_dtype=False)
    refusal(tmp_path, "no layer 4", layer=4)


def test_the_window_norm_as_save_pretrained_names_it(tmp_path):
    tensors = named(random_weights())
    tensors[f"{PREFIX}norm.weight"] = tensors.pop(f"{PREFIX}kv_norm.weight")
    assert_loads(write(tmp_path, tensors))


def test_without_a_config_tensors_give_sizes_and_v4_the_rest(tmp_path):
    config = load_layer(write(tmp_path, config=None), LAYER).config
    assert (config.hidden_size, config.query_rank, config.index_heads) == (HIDDEN, RANK, HEADS)
    assert (config.heads, config.groups, config.output_rank) == (2, 2, 24)
    assert (config.k, config.eps, config.rotary) == (512, 1e-6, Rotary())
    assert load_layer(tmp_path, LAYER, defaults=MODELS["pro"]).config.k == 1024


YARN = {"factor": 8, "original_max_position_embeddings": 512, "beta_fast": 16, "beta_slow": 2}
SCALED, UNSCALED = Rotary(5e4, 8, 512, 16, 2), Rotary(5e4, factor=1)


@pytest.mark.parametrize(
    ("keys", "rotary"),
    [
        ({"rope_theta": 1e4, "rope_scaling": {"type": "yarn", **YARN}}, SCALED),
        ({"rope_parameters": {"main": {}, "compress": {"rope_type": "yarn", "rope_theta": 5e4, **YARN}}}, SCALED),
        ({"rope_parameters": {"main": {}, "compress": {"rope_type": "default", "rope_theta": 5e4}}}, UNSCALED),
        ({"model_type": "deepseek_v4"}, UNSCALED),
        ({"rope_scaling": None}, UNSCALED),
        ({"dim": HIDDEN, "rope_factor": 8, "original_seq_len": 512, "beta_fast": 16, "beta_slow": 2}, SCALED),
        ({"dim": HIDDEN, "rope_factor": 8, "original_seq_len": 0}, UNSCALED),
        ({}, Rotary(5e4)),
    ],
)
def test_rotary_keys(tmp_path, keys, rotary):
    assert load_layer(write(tmp_path, config={"compress_rope_theta": 5e4, **keys}), LAYER).config.rotary == rotary


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("head_dim", 256, "head_dim"),
        ("index_head_dim", 64, "index_head_dim"),
        ("qk_rope_head_dim", 32, "qk_rope_head_dim"),
        ("index_topk", 0, "index_topk"),
        ("index_topk", 5000, "index_topk"),
        ("index_topk", "many", "index_topk"),
        ("index_n_heads", 1.5, "index_n_heads"),
        ("num_attention_heads", 129, "num_attention_heads"),
        ("o_groups", 3, "o_groups"),
        ("compress_ratios", [0, 0, 2], "ratio 2"),
        ("compress_ratios", 4, "compress_ratios"),
        ("layer_types", ["full_attention"], "layer_types"),
        ("rope_scaling", {"type": "llama3"}, "rope_type"),
        ("rope_scaling", {"type": "yarn", "attention_factor": 1.3}, "attention_factor"),
        ("hidden_size", 1 << 30, "wq_a.weight"),
    ],
)
def test_bad_config_is_named(tmp_path, key, value, complaint):
    refusal(write(tmp_path, config=CONFIG | {key: value}), complaint)
