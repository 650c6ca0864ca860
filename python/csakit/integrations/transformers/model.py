"""The `forward` of an accelerated `DeepseekV4Model`. It keeps the stock one from building masks."""

import inspect
from typing import Any

import numpy as np
import torch

from csakit.integrations.transformers.cache import PagedLayer
from csakit.integrations.transformers.forward import KEYWORD, Forward, allow_stock, cache_among, reason_for_stock
from csakit.integrations.transformers.padding import Padding

# The model takes a dictionary for masks that are ready.
_NO_MASKS = {"sliding_attention": None}


class ModelForward(Forward):
    def __call__(self, *arguments: object, **options: Any) -> Any:  # noqa: ANN401 (the stock signature)
        if arguments:
            options.update(zip(inspect.signature(self.__wrapped__).parameters, arguments, strict=False))
        embeds, mask, cache = options.get("inputs_embeds"), options.get("attention_mask"), cache_among(options)
        inputs, layers = options.get("input_ids") if embeds is None else embeds, range(len(self.module.layers))
        if inputs is None:
            return self.__wrapped__(**options)
        config = self.module.config
        asked = {name: options.get(name, getattr(config, name, None)) for name in ("output_attentions", "is_causal")}
        reason = reason_for_stock(self.module, inputs, cache, layers, options | asked)
        if not (mask is None or (isinstance(mask, torch.Tensor) and mask.dim() == 2)):
            reason = reason or "its attention_mask is not 2-D"
        if reason:
            allow_stock(reason, cache, layers)
            return self.__wrapped__(**options, **{KEYWORD: None})

        (batch, columns), first = inputs.shape[:2], _first_layer(cache)
        past, held = (0, []) if first is None else (first.cumulative_length, first.lengths())
        if past and len(held) != batch:
            raise ValueError(f"the cache holds a batch of {len(held)}, but the input has {batch}")
        if cache is not None and any(cache.get_seq_length(number) != past for number in layers):
            raise ValueError("the cache's layers differ in length, as they do after a call that failed")
        padding = Padding.from_mask(mask, batch, past, columns, held)
        padding.require_in_order(options.get("position_ids"), batch, past, held)
        result = self.__wrapped__(**options | {"attention_mask": _NO_MASKS, KEYWORD: padding})
        if cache is None and isinstance(result, dict):
            cache = cache_among(result)
        _end_with_newest_token(result[0], padding, _first_layer(cache))
        return result


def _first_layer(cache: Any) -> PagedLayer | None:  # noqa: ANN401
    return next((layer for layer in getattr(cache, "layers", [])[:1] if isinstance(layer, PagedLayer)), None)


def _end_with_newest_token(output: torch.Tensor, padding: Padding, first: PagedLayer | None) -> None:
    """`generate` continues from the last column, so in a row that is padded on the right it repeats the last token."""
    if (real := padding.real) is not None and not real[:, -1].all():
        rows = np.flatnonzero(real.any(1))
        output[rows, -1] = output[rows, real.shape[1] - 1 - real[rows, ::-1].argmax(1)]
        if first is not None and first.last_output is not None:
            rows = np.flatnonzero(~real.any(1))
            output[rows, -1] = first.last_output[rows]
    if first is not None:
        first.last_output = output[:, -1].clone()
