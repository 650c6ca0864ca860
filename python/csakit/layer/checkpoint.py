"""Loads one attention layer from a safetensors checkpoint, and reads nothing else of it."""

from os import PathLike
from pathlib import Path
from statistics import mode

import torch

from csakit.layer.attention import AttentionLayer
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, MAX_HEADS, MODELS, RATIOS, ModelConfig
from csakit.layer.config_file import ConfigFile
from csakit.layer.stored import StoredLayer, require_shape
from csakit.ops.library import Device
from csakit.ops.select import MAX_INDEX_HEADS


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
    stored = StoredLayer(path, layer)
    try:
        return _load(stored, layer, config_file, dtype, device, defaults)
    except ValueError as error:
        if (other := config_file.other_model()) is None:
            raise
        raise ValueError(f"{config_file.path} is that of a {other} model, not of DeepSeek-V4: {error}") from error


def _load(
    stored: StoredLayer,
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
        require_shape(stored.full_name(name), tensors[name], list(wanted.shape), notes.get(name, ""))
        weights[name] = stored.dequantised(name, tensors[name]).to(wanted.dtype, copy=True)
        if not weights[name].isfinite().all():
            raise ValueError(f"tensor {stored.full_name(name)} has values that are not finite")
    return blank.filled(weights, device)


def _ratio_of(layer: int, ratios: list[int] | None, stored: StoredLayer) -> int:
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
