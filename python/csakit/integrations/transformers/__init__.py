"""Runs the attention of transformers' DeepSeek-V4 models on csakit. docs/transformers.md is the manual."""

from typing import TypeVar, get_args

from torch import nn
from transformers import DeepseekV4Model

from csakit.integrations.transformers.attention import AttentionForward
from csakit.integrations.transformers.model import ModelForward
from csakit.integrations.transformers.settings import Settings
from csakit.ops.formats import Format

__all__ = ["accelerate"]

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, cache: Format = "bf16") -> Model:
    """Replaces the `forward` of a loaded model's attention, in place, and returns the model. No weight changes.

    `cache` is the format of what attention stores: "bf16" keeps the model's results to bf16 precision, "fp8" is the
    serving format, and "fp4" is that with FP4 indexer keys. Calling it again changes the format of later caches.
    """
    if cache not in get_args(Format):
        raise ValueError(f"cache must be one of {', '.join(get_args(Format))}, but is {cache!r}")
    bases = (
        [each for each in model.modules() if isinstance(each, DeepseekV4Model)] if isinstance(model, nn.Module) else []
    )
    if not bases:
        raise TypeError(f"accelerate takes a model that holds a DeepseekV4Model, but got {type(model).__name__}")
    for base, settings in [(base, Settings(base, cache)) for base in bases]:
        ModelForward(base)
        for number, layer in enumerate(base.layers):
            AttentionForward(layer.get_submodule("self_attn"), settings, number)
    return model
