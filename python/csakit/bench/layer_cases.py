"""The cases that call a whole `AttentionLayer`, with its dense projections."""

from dataclasses import replace

import torch

from csakit.bench import inputs
from csakit.bench.cases import Case
from csakit.bench.variant import Variant
from csakit.layer.attention import AttentionLayer
from csakit.layer.cache import PagedCache
from csakit.layer.ledger import PAGE_TOKENS

_CHUNK = 8192


class _Layer(Case):
    """One layer serves every call, since its weights are several times the size of any cache memory."""

    def __init__(
        self, layers: int, device: torch.device, ratio: int, batch: int, context: int, variant: Variant
    ) -> None:
        super().__init__(layers, device)
        self.layer = AttentionLayer(replace(variant.config, k=variant.k), ratio, device=device)
        room = int(variant.lengths(batch, context).sum()) + batch * (PAGE_TOKENS + variant.drafts)
        longest, drafts = variant.capacity(context + variant.drafts), variant.drafts - 1
        self.cache = PagedCache(self.layer, room, batch, context=longest, drafts=drafts, format=variant.format)

    def _hidden(self, tokens: int) -> torch.Tensor:
        return inputs.normal(tokens, self.layer.config.hidden_size, device=self.device)


class LayerDecode(_Layer):
    """A reusable step, after a real prefill of every request."""

    def __init__(
        self, layers: int, device: torch.device, ratio: int, batch: int, context: int, variant: Variant
    ) -> None:
        super().__init__(layers, device, ratio, batch, context, variant)
        for length in filter(None, variant.lengths(batch, context).tolist()):
            request = self.cache.add()
            for begin in range(0, length, _CHUNK):
                tokens = min(_CHUNK, length - begin)
                self.layer(self._hidden(tokens), self.cache.extend({request: tokens}))
        step = self.cache.reusable_step(batch, variant.drafts)
        self.step = self.cache.extend(dict.fromkeys(self.cache.requests, variant.drafts), into=step)
        self.hidden = self._hidden(step.tokens)

    def __call__(self, layer: int) -> None:
        self.layer(self.hidden, self.step)


class LayerPrefill(_Layer):
    """New requests in one step, with the cache's bookkeeping."""

    capturable = False

    def __init__(
        self, layers: int, device: torch.device, ratio: int, batch: int, context: int, variant: Variant
    ) -> None:
        super().__init__(layers, device, ratio, batch, context, variant)
        self.counts = list(filter(None, variant.lengths(batch, context).tolist()))
        self.hidden = self._hidden(sum(self.counts))

    def __call__(self, layer: int) -> None:
        self.layer(self.hidden, self.cache.extend({self.cache.add(): count for count in self.counts}))
        for request in self.cache.requests:
            self.cache.free(request)
