"""Takes the place of a module's `forward`, and decides which calls are left to the stock code."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import DynamicCache

from csakit.integrations.transformers.cache import PagedLayer

KEYWORD = "csakit_padding"
"""Under this name the model tells its layers how it has decided: a `Padding`, or None for the stock code."""


class Forward:
    """It is an attribute of the module, so the module's class, names and saved files stay as they were."""

    def __init__(self, module: Any) -> None:  # noqa: ANN401 (its attributes differ among releases)
        # A device map wraps `forward` to move the arguments, and keeps the real one under this name.
        name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        present = getattr(module, name)
        self.module = module
        self.__wrapped__: Callable[..., Any] = present.__wrapped__ if isinstance(present, Forward) else present
        setattr(module, name, self)


def cache_among(options: dict[str, Any]) -> Any:  # noqa: ANN401 (whatever the caller gave)
    cache = options.get("cache")
    return options.get("past_key_values") if cache is None else cache


def reason_for_stock(
    module: Any,  # noqa: ANN401
    inputs: torch.Tensor | None,
    cache: Any,  # noqa: ANN401
    layers: Iterable[int],
    options: dict[str, Any],
) -> str | None:
    """What a call of the model or of an attention module has that csakit cannot serve."""
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (inputs, *module.parameters())
    ):
        return "it needs gradients; use torch.no_grad() if it does not"
    if options.get("output_attentions"):
        return "it asks for attention weights"
    if module.training and module.config.attention_dropout:
        return "it needs attention dropout"
    if options.get("is_causal") is False or options.get("cu_seq_lens_q") is not None:
        return "it asks for packed or bidirectional attention"
    if cache is None:
        return None
    if not isinstance(cache, DynamicCache):
        return f"its cache is a {type(cache).__name__}, not a DynamicCache"
    if any(cache.get_seq_length(number) and not isinstance(cache.layers[number], PagedLayer) for number in layers):
        return "its cache was filled by the stock attention"
    return None


def allow_stock(reason: str, cache: Any, layers: Iterable[int]) -> None:  # noqa: ANN401
    """The stock code cannot read what csakit has stored."""
    held = getattr(cache, "layers", [])
    if any(number < len(held) and isinstance(held[number], PagedLayer) for number in layers):
        raise RuntimeError(f"csakit filled this cache, but cannot serve the call, because {reason}")
    warnings.warn(f"csakit leaves this call to transformers' dense attention, because {reason}", stacklevel=2)
