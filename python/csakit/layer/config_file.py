"""Reads a checkpoint's config.json, in transformers' keys or in those of DeepSeek's inference code."""

import math
from pathlib import Path
from typing import Any

from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, MODELS, ROTARY_WIDTH, ModelConfig, Rotary
from csakit.layer.files import is_listed, read_object

RATIO_OF_KIND = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class ConfigFile:
    """A missing file is an empty one. A value that csakit cannot serve is a `ValueError` that names its key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = read_object(path) if is_listed(path) else {}

    def model(self, sizes: dict[str, int], defaults: ModelConfig | None) -> ModelConfig:
        """The file's values. Those that it lacks come from the arguments, or from the V4 model of that hidden size."""
        hidden_size = self._count(sizes["hidden_size"], "hidden_size", "dim")
        if defaults is None:
            defaults = next((each for each in MODELS.values() if each.hidden_size == hidden_size), MODELS["flash"])
        self._require(ENTRY_WIDTH, "head_dim")
        self._require(INDEX_WIDTH, "index_head_dim")
        self._require(ROTARY_WIDTH, "qk_rope_head_dim", "rope_head_dim")
        self._require(ROTARY_WIDTH / ENTRY_WIDTH, "partial_rotary_factor")
        return ModelConfig(
            hidden_size=hidden_size,
            query_rank=self._count(sizes["query_rank"], "q_lora_rank"),
            index_heads=self._count(sizes["index_heads"], "index_n_heads"),
            k=self._count(defaults.k, "index_topk"),
            eps=self._number(defaults.eps, "rms_norm_eps", "norm_eps"),
            max_context=self._count(defaults.max_context, "max_position_embeddings"),
            rotary=self._rotary(defaults.rotary),
            window_rotary=self._window_rotary(defaults.window_rotary),
            heads=self._count(sizes["heads"], "num_attention_heads", "n_heads"),
            groups=self._count(sizes["groups"], "o_groups"),
            output_rank=self._count(sizes["output_rank"], "o_lora_rank"),
            window=self._count(defaults.window, "sliding_window", "window_size"),
        )

    def other_model(self) -> str | None:
        """The file's `model_type`, if it has one that is not V4's."""
        kind = str(self._values.get("model_type", "deepseek_v4"))
        return None if kind.startswith("deepseek_v4") else kind

    def ratios(self) -> list[int] | None:
        """Each layer's compression ratio, if the file says. Zero stands for a layer with only a window."""
        if (kinds := self._typed("layer_types", list)) is not None:
            rates = RATIO_OF_KIND | (self._typed("compress_rates", dict) or {})
            key, ratios = "layer_types", [rates.get(str(kind)) for kind in kinds]
        elif (listed := self._typed("compress_ratios", list)) is not None:
            key, ratios = "compress_ratios", listed
        else:
            return None
        known = [ratio for ratio in ratios if isinstance(ratio, int)]
        if len(known) < len(ratios):
            raise ValueError(f"{self.path}: {key} lists a kind of layer that V4 does not have")
        return known[: self._count(len(known) or 1, "num_hidden_layers", "n_layers")]

    def _window_rotary(self, defaults: Rotary) -> Rotary:
        theta = self._number(defaults.theta, "rope_theta", above=1)
        if isinstance(main := (self._typed("rope_parameters", dict) or {}).get("main"), dict):
            if (kind := main.get("rope_type", "default")) != "default":
                raise ValueError(f"{self.path}: the main rope_type must be default, as in V4, but is {kind!r}")
            theta = self._number(theta, "rope_theta", within=main, above=1)
        return Rotary(theta, factor=1)

    def _rotary(self, defaults: Rotary) -> Rotary:
        theta = self._number(defaults.theta, "compress_rope_theta", above=1)
        if self._values.get("original_seq_len") == 0:
            return Rotary(theta, factor=1)
        if "model_type" not in self._values and not {"rope_parameters", "rope_scaling"} & self._values.keys():
            yarn = self._values
        else:
            yarn = self._typed("rope_parameters", dict) or self._typed("rope_scaling", dict) or {}
            if isinstance(yarn.get("compress"), dict):
                yarn = yarn["compress"]
                theta = self._number(theta, "rope_theta", within=yarn, above=1)
            kind = yarn.get("rope_type", yarn.get("type", "default"))
            if kind == "default":
                return Rotary(theta, factor=1)
            if kind != "yarn":
                raise ValueError(f"{self.path}: rope_type must be default or yarn, but is {kind!r}")
            self._require(1, "attention_factor", within=yarn)
        context_keys = "original_max_position_embeddings", "original_seq_len"
        return Rotary(
            theta,
            self._number(defaults.factor, "factor", "rope_factor", within=yarn),
            self._count(defaults.original_context, *context_keys, within=yarn),
            self._number(defaults.beta_fast, "beta_fast", within=yarn),
            self._number(defaults.beta_slow, "beta_slow", within=yarn),
        )

    def _typed(self, key: str, kind: type) -> Any:  # noqa: ANN401 (JSON)
        value = self._values.get(key)
        if value is not None and not isinstance(value, kind):
            raise ValueError(f"{self.path}: {key} must be a {kind.__name__}, but is {value!r}")
        return value

    def _number(self, default: float, *keys: str, within: dict[str, Any] | None = None, above: float = 0) -> float:
        """The value of the first of `keys` that is set."""
        values = self._values if within is None else within
        key = next((key for key in keys if values.get(key) is not None), keys[0])
        value = default if values.get(key) is None else values[key]
        if isinstance(value, bool) or not isinstance(value, int | float) or not above < value < math.inf:
            raise ValueError(f"{self.path}: {key} must be a number above {above}, but is {value!r}")
        return value

    def _count(self, default: int, *keys: str, within: dict[str, Any] | None = None) -> int:
        value = self._number(default, *keys, within=within)
        if value % 1 or value >= 1 << 31:
            raise ValueError(f"{self.path}: {' or '.join(keys)} must be a whole number below 2^31, but is {value}")
        return int(value)

    def _require(self, only: float, *keys: str, within: dict[str, Any] | None = None) -> None:
        if (value := self._number(only, *keys, within=within)) != only:
            raise ValueError(f"{self.path}: {' or '.join(keys)} must be {only}, as in V4, but is {value}")
