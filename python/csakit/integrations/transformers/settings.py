"""What csakit reads from a model besides its weights."""

from dataclasses import dataclass
from typing import Any

import torch

from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, ROTARY_WIDTH, ModelConfig
from csakit.layer.config_file import RATIO_OF_KIND
from csakit.layer.rotary import Angles, shared_angles
from csakit.ops.formats import Format


@dataclass(eq=False)
class LayerShape:
    """Stands for an attention module in a `PagedCache`, which can then be copied without the weights."""

    config: ModelConfig
    ratio: int
    angles: Angles


class Settings:
    """Refuses a `DeepseekV4Model` that csakit cannot serve, with a `ValueError` that names the reason."""

    def __init__(self, model: Any, format: Format) -> None:  # noqa: ANN401 (its attributes differ among releases)
        config, self._rotary = model.config, model.rotary_emb
        self.format: Format = format
        for name, value, only in (
            ("head_dim", config.head_dim, ENTRY_WIDTH),
            ("index_head_dim", config.index_head_dim, INDEX_WIDTH),
            *((f"the rate of {kind}", rate, RATIO_OF_KIND.get(kind)) for kind, rate in config.compress_rates.items()),
            *(
                (f"the {label} rotary width", 2 * len(self._frequencies(label)), ROTARY_WIDTH)
                for label in ("main", "compress")
            ),
            *(
                (f"the {label} attention_factor", getattr(self._rotary, f"{label}_attention_scaling"), 1)
                for label in ("main", "compress")
            ),
        ):
            if value != only:
                raise ValueError(f"{name} must be {only}, as in DeepSeek-V4, but is {value}")
        for kind in self._rotary.rope_type.values():
            if "dynamic" in kind or kind == "longrope":
                raise ValueError(f"rope_type must have fixed frequencies, as in DeepSeek-V4, but is {kind!r}")
        if any(hasattr(each, "device_mesh") for layer in model.layers for each in layer.self_attn.parameters()):
            raise ValueError("the attention's weights must be whole, but they are sharded among devices")
        self._config = ModelConfig(
            hidden_size=config.hidden_size,
            query_rank=config.q_lora_rank,
            index_heads=config.index_n_heads,
            k=config.index_topk,
            eps=config.rms_norm_eps,
            heads=config.num_attention_heads,
            groups=config.o_groups,
            output_rank=config.o_lora_rank,
            window=config.sliding_window,
        )
        self._ratios = [RATIO_OF_KIND[kind] for kind in config.layer_types]
        self._angles: dict[str, tuple[torch.Tensor, Angles]] = {}

    def shape(self, layer: int) -> LayerShape:
        # The frequencies are the model's own, which casting it to bf16 rounds.
        label = "compress" if self._ratios[layer] else "main"
        frequencies = self._frequencies(label)
        if label not in self._angles or self._angles[label][0] is not frequencies:
            self._angles[label] = frequencies, shared_angles(tuple(frequencies.tolist()))
        return LayerShape(self._config, self._ratios[layer], self._angles[label][1])

    def _frequencies(self, label: str) -> torch.Tensor:
        frequencies: torch.Tensor = getattr(self._rotary, f"{label}_inv_freq")
        return frequencies
