"""Finds a layer's tensors in a checkpoint, under any of the names that they are saved with, and decodes them."""

import re
from pathlib import Path

import torch

from csakit.layer.codes import powers_of_two
from csakit.layer.files import open_tensors, tensor_files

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


class StoredLayer:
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
        require_shape(self._prefix + scale_name, scales, [-(-size // _BLOCK) for size in tensor.shape])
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


def require_shape(full_name: str, tensor: torch.Tensor, shape: list[int], note: str = "") -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"tensor {full_name} must have the shape {shape}{note}, but has {list(tensor.shape)}")
