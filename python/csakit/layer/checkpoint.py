"""Loads one attention layer from a safetensors checkpoint, and reads nothing else of it."""

import re
from os import PathLike
from pathlib import Path
from statistics import mode

import torch

from csakit.layer.attention import AttentionLayer
from csakit.layer.codes import powers_of_two
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, MAX_HEADS, MAX_INDEX_HEADS, MODELS, RATIOS, ModelConfig
from csakit.layer.config_file import ConfigFile
from csakit.layer.files import open_tensors, tensor_files
from csakit.ops.library import Device

_BLOCK = 128
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Models that were saved from inside DistributedDataParallel or torch.compile have the last two prefixes.
_NAME = re.compile(r"(?:model\.|module\.|_orig_mod\.)*layers\.(\d+)\.(attn|self_attn)\.(.+)")

_COMPRESSOR_NAMES = {
    "wkv.weight": "kv_proj.weight",
    "wgate.weight": "gate_proj.weight",
    "ape": "position_bias",
    "norm.weight": "kv_norm.weight",
}
# From DeepSeek's names, which `save_pretrained` writes but for one, to those of transformers' modules.
_MODULE_NAMES = {
    "wq_a.weight": "q_a_proj.weight",
    "q_norm.weight": "q_a_norm.weight",
    "wq_b.weight": "q_b_proj.weight",
    "wkv.weight": "kv_proj.weight",
    "kv_norm.weight": "kv_norm.weight",
    "wo_a.weight": "o_a_proj.weight",
    "wo_b.weight": "o_b_proj.weight",
    "attn_sink": "sinks",
    "indexer.wq_b.weight": "compressor.indexer.q_b_proj.weight",
    "indexer.weights_proj.weight": "compressor.indexer.scorer.weights_proj.weight",
    **{f"compressor.{ours}": f"compressor.{theirs}" for ours, theirs in _COMPRESSOR_NAMES.items()},
    **{f"indexer.compressor.{ours}": f"compressor.indexer.{theirs}" for ours, theirs in _COMPRESSOR_NAMES.items()},
}
_SAVED_NAMES = {"kv_norm.weight": "norm.weight"}


def load_layer(
    checkpoint: str | PathLike[str],
    layer: int,
    *,
    dtype: torch.dtype | None = None,
    device: Device = "cpu",
    defaults: ModelConfig | None = None,
) -> AttentionLayer:
    """Layer number `layer` of a checkpoint's folder, or of its one file.

    Sizes come from config.json, or else from the tensors. What neither tells comes from `defaults`, or else from the V4
    model of that hidden size. Whatever is wrong with the checkpoint is a `ValueError` that names the file or tensor.
    """
    path = Path(checkpoint)
    config_file = ConfigFile((path if path.is_dir() else path.parent) / "config.json")
    stored = _StoredLayer(path, layer)
    try:
        return _load(stored, layer, config_file, dtype, device, defaults)
    except ValueError as error:
        if (other := config_file.other_model()) is None:
            raise
        raise ValueError(f"{config_file.path} is that of a {other} model, not of DeepSeek-V4: {error}") from error


def _load(
    stored: "_StoredLayer",
    layer: int,
    config_file: ConfigFile,
    dtype: torch.dtype | None,
    device: Device,
    defaults: ModelConfig | None,
) -> AttentionLayer:
    ratio = _ratio_of(layer, config_file.ratios(), stored)
    tensors = {
        name: stored.read(name) for name in AttentionLayer.blank(MODELS["flash"], ratio, dtype, device).state_dict()
    }
    blank = AttentionLayer.blank(config_file.model(_sizes_of(tensors), defaults), ratio, dtype, device)
    # Only two tensors tell each of these sizes, so without a config either of them may be the wrong one.
    head_weights = stored.full_name("indexer.weights_proj.weight")
    notes = {
        "indexer.wq_b.weight": f" ({INDEX_WIDTH} rows for each row of {head_weights})",
        "attn_sink": f" (one for each {ENTRY_WIDTH} rows of {stored.full_name('wq_b.weight')})",
        "wo_b.weight": f" (a column for each row of {stored.full_name('wo_a.weight')})",
    }
    weights = {}
    for name, wanted in blank.state_dict().items():
        _require_shape(stored.full_name(name), tensors[name], list(wanted.shape), notes.get(name, ""))
        weights[name] = stored.dequantised(name, tensors[name]).to(wanted.dtype, copy=True)
        if not weights[name].isfinite().all():
            raise ValueError(f"tensor {stored.full_name(name)} has values that are not finite")
    return blank.filled(weights, device)


class _StoredLayer:
    """The attention tensors of one layer, by their names within it."""

    def __init__(self, checkpoint: Path, layer: int) -> None:
        self._checkpoint = checkpoint
        self._found: dict[str, list[tuple[str, Path]]] = {}
        self._prefix, self._module_names = f"layers.{layer}.attn.", False
        for full_name, file in tensor_files(checkpoint):
            if (match := _NAME.fullmatch(full_name)) and int(match[1]) == layer:
                self._found.setdefault(match[3], []).append((full_name, file))
                self._prefix, self._module_names = full_name[: match.start(3)], match[2] == "self_attn"

    def __bool__(self) -> bool:
        return bool(self._found)

    def has_part(self, part: str) -> bool:
        return any(part in name.split(".") for name in self._found)

    def full_name(self, name: str) -> str:
        return self._prefix + self._stored_name(name)

    def read(self, name: str) -> torch.Tensor:
        return self._read(self._stored_name(name))

    def dequantised(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` itself, or its product with its block scales if it is FP8."""
        if tensor.dtype in _FLOATS:
            return tensor
        if tensor.dtype != torch.float8_e4m3fn or tensor.dim() != 2:
            raise ValueError(f"tensor {self.full_name(name)} must hold floating-point values, but is {tensor.dtype}")
        stem = self._stored_name(name).removesuffix(".weight")
        choices = [f"{stem}.scale", f"{stem}.weight_scale_inv"]
        scale_name = next((each for each in choices if each in self._found), choices[self._module_names])
        scales = self._read(scale_name)
        _require_shape(self._prefix + scale_name, scales, [-(-size // _BLOCK) for size in tensor.shape])
        if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales = powers_of_two(scales)
        elif scales.dtype not in _FLOATS:
            raise ValueError(f"tensor {self._prefix}{scale_name} must hold UE8M0 or floats, but is {scales.dtype}")
        if not scales.isfinite().all():
            raise ValueError(f"tensor {self._prefix}{scale_name} has values that are not finite")
        rows, columns = tensor.shape
        return tensor.float() * scales.repeat_interleave(_BLOCK, 0)[:rows].repeat_interleave(_BLOCK, 1)[:, :columns]

    def _stored_name(self, name: str) -> str:
        """The name that the checkpoint has for a tensor, or would have."""
        choices = name, _MODULE_NAMES[name], _SAVED_NAMES.get(name, name)
        return next((each for each in choices if each in self._found), choices[self._module_names])

    def _read(self, stored_name: str) -> torch.Tensor:
        if stored_name not in self._found:
            raise ValueError(f"tensor {self._prefix}{stored_name} is missing from {self._checkpoint}")
        (full_name, path), *others = self._found[stored_name]
        if others:
            raise ValueError(f"tensor {full_name} is stored twice, in {path} and in {others[0][1]}")
        try:
            with open_tensors(path) as file:
                tensor: torch.Tensor = file.get_tensor(full_name)
        except ValueError as error:
            raise ValueError(f"tensor {full_name}: {error}") from error
        return tensor


def _ratio_of(layer: int, ratios: list[int] | None, stored: _StoredLayer) -> int:
    if ratios is not None:
        if not 0 <= layer < len(ratios):
            raise ValueError(f"the checkpoint has no layer {layer}: it has {len(ratios)}, counted from 0")
        if ratios[layer] not in RATIOS:
            raise ValueError(f"layer {layer} has ratio {ratios[layer]}, but V4 has only 4, 128 and a plain window")
        return ratios[layer]
    if not stored:
        raise ValueError(f"the checkpoint has no layer {layer}: no tensor is named layers.{layer}.attn.*")
    if stored.has_part("indexer"):
        return 4
    if not stored.has_part("compressor"):
        return 0
    return 4 if stored.read("compressor.ape").shape[:1] == (4,) else 128


def _require_shape(full_name: str, tensor: torch.Tensor, shape: list[int], note: str = "") -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"tensor {full_name} must have the shape {shape}{note}, but has {list(tensor.shape)}")


def _sizes_of(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    """Each size is the one that most tensors agree on, so that an error blames the odd one."""

    def sizes(axis: int, *names: str) -> list[int]:
        matrices = (tensors[f"{name}.weight"] for name in names if f"{name}.weight" in tensors)
        return [matrix.shape[axis] for matrix in matrices if matrix.dim() == 2 and matrix.numel()]

    flash = MODELS["flash"]
    hidden_sizes = [*sizes(1, "wq_a", "wkv", "compressor.wkv", "compressor.wgate"), *sizes(0, "wo_b")]
    ranks = [*sizes(0, "wq_a"), *sizes(1, "wq_b", "indexer.wq_b"), tensors["q_norm.weight"].numel()]
    index_heads = [*sizes(0, "indexer.weights_proj"), *(rows // INDEX_WIDTH for rows in sizes(0, "indexer.wq_b"))]
    counts = [
        *(rows // ENTRY_WIDTH for rows in sizes(0, "wq_b") if not rows % ENTRY_WIDTH),
        tensors["attn_sink"].numel(),
    ]
    heads = next((count for count in counts if 1 <= count <= MAX_HEADS), flash.heads)
    channels = heads * ENTRY_WIDTH
    groups = next((channels // size for size in sizes(1, "wo_a") if not channels % size), flash.groups)
    output_ranks = (size // groups for size in [*sizes(0, "wo_a"), *sizes(1, "wo_b")] if not size % groups)
    return {
        "hidden_size": mode([*hidden_sizes, flash.hidden_size]),
        "query_rank": mode([*filter(None, ranks), flash.query_rank]),
        "index_heads": mode([*(count for count in index_heads if 1 <= count <= MAX_INDEX_HEADS), flash.index_heads]),
        "heads": heads,
        "groups": groups,
        "output_rank": next(output_ranks, flash.output_rank),
    }
