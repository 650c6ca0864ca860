"""The `forward` of an accelerated `DeepseekV4Attention`."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import DynamicLayer

from csakit.integrations.transformers.cache import PagedLayer
from csakit.integrations.transformers.forward import KEYWORD, Forward, allow_stock, cache_among, reason_for_stock
from csakit.integrations.transformers.padding import Padding
from csakit.integrations.transformers.parts import Parts
from csakit.integrations.transformers.settings import Settings


class AttentionForward(Forward):
    def __init__(self, module: nn.Module, settings: Settings, number: int) -> None:
        super().__init__(module)
        self._settings, self._number = settings, number
        self._parts: WeakKeyDictionary[PagedLayer, Parts] = WeakKeyDictionary()

    def __call__(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: object = None,
        position_ids: torch.Tensor | None = None,
        attention_mask: object = None,
        *rest: object,
        **options: Any,  # noqa: ANN401
    ) -> Any:  # noqa: ANN401 (the stock result)
        cache, (batch, columns, _) = rest[0] if rest else cache_among(options), hidden_states.shape
        alone, padding = KEYWORD not in options, options.pop(KEYWORD, None)
        if alone:
            if reason := reason_for_stock(self.module, hidden_states, cache, [self._number], options):
                allow_stock(reason, cache, [self._number])
            else:
                padding = Padding.from_dense(attention_mask, batch, columns)
        if padding is None:
            return self.__wrapped__(hidden_states, position_embeddings, position_ids, attention_mask, *rest, **options)
        if hidden_states.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "csakit's attention has no gradients, but a hook inside the model made its input need them"
            )
        stored = self._stored_in(cache)
        # A decode step must not wait for the device.
        if alone and columns > 1:
            padding.require_in_order(position_ids, batch, stored.cumulative_length, stored.lengths())
        return self._attend(hidden_states, stored, padding), None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _parts=WeakKeyDictionary())

    def _stored_in(self, cache: Any) -> PagedLayer:  # noqa: ANN401
        """Takes over the cache's empty layer. Without a cache, the storage lasts for this call."""
        layers = [] if cache is None else cache.layers
        while len(layers) <= self._number:
            layers.append(DynamicLayer())
        if not isinstance(stored := layers[self._number], PagedLayer):
            shape, recording = self._settings.shape(self._number), getattr(stored, "record_past", False)
            stored = layers[self._number] = PagedLayer(shape, self._settings.format, recording, layers)
        return stored

    def _attend(self, hidden: torch.Tensor, stored: PagedLayer, padding: Padding) -> torch.Tensor:
        batch, columns, size = hidden.shape
        # Finding and casting the weights would be a large part of a decode step.
        if columns > 1 or (parts := self._parts.get(stored)) is None:
            parts = self._parts[stored] = Parts(self.module, stored.shape, hidden)
        rows, places, output, start = hidden.reshape(-1, size), None, None, 0
        if padding.real is not None:
            places = torch.from_numpy(np.flatnonzero(padding.real)).to(hidden.device, non_blocking=True)
        for step in stored.steps(batch, columns, padding, hidden.device) if len(rows) else ():
            if step.tokens == len(rows):
                output = parts.run(rows.contiguous(), step)
                continue
            chunk = slice(start, start := start + step.tokens)
            taken = chunk if places is None else places[chunk]
            result = parts.run(rows[taken].contiguous(), step)
            output = result.new_zeros(rows.shape) if output is None else output
            output[taken] = result
        return torch.zeros_like(hidden) if output is None else output.view(batch, columns, size)
