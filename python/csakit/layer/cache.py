"""The caches and state of many requests, for all the layers of a model. docs/layer.md is the manual."""

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any, get_args

import torch

from csakit.layer.codes import read_pages
from csakit.layer.ledger import PAGE_TOKENS, Ledger, pages_for
from csakit.layer.staging import Staging
from csakit.layer.step import Step
from csakit.layer.storage import WINDOW_PAGE, Capacity, Layer, Storage
from csakit.ops.formats import Format
from csakit.ops.library import Device, backends


class PagedCache:
    """Room for `tokens` tokens, shared by at most `requests` requests, in each of `layers`.

    A request is a number from `add` or `fork`. It takes room in pages of 256 tokens and grows to at most `context`, by
    default the model's maximum. Its last `drafts` tokens can be rolled back. `format` is "fp8", "bf16", or "fp4", which
    is FP8 with FP4 indexer keys; `keys` overrides the format of those. The device is that of the layers' weights.

    A method that raises, as with `CacheFullError`, leaves every request as it was.
    """

    def __init__(
        self,
        layers: Layer | Iterable[Layer],
        tokens: int,
        requests: int = 16,
        *,
        context: int | None = None,
        drafts: int = 0,
        format: Format = "fp8",
        keys: Format | None = None,
        device: Device | None = None,
    ) -> None:
        listed = list(layers) if isinstance(layers, Iterable) else [layers]
        if not listed or len(set(listed)) < len(listed):
            raise ValueError("a cache needs at least one layer, and each only once")
        for name, value in (("format", format), ("keys", keys or format)):
            if value not in get_args(Format):
                raise ValueError(f"{name} must be one of {', '.join(get_args(Format))}, but is {value!r}")
        self.format: Format = "bf16" if format == "bf16" else "fp8"
        self.key_format: Format = keys or format
        self.device = _device_of(listed, device)
        self._layers, self._ledger = listed, Ledger()
        self._capacity = Capacity(0, 0, 0, 0, max(layer.config.window for layer in listed))
        self._storages: dict[Layer, Storage] = {}
        self._newest: Step | None = None
        if context is None:
            context = min(pages_for(tokens) * PAGE_TOKENS, *(layer.config.max_context for layer in listed))
        self.grow(tokens=tokens, requests=requests, context=context, drafts=drafts)

    @property
    def requests(self) -> list[int]:
        return list(self._ledger.requests)

    @property
    def free_tokens(self) -> int:
        """The room in pages that no request uses."""
        return len(self._ledger.free_pages) * PAGE_TOKENS

    @property
    def nbytes(self) -> int:
        """Of the windows, entries, keys and compressor state. Only entries and keys depend on `tokens`."""
        return sum(
            storage.window.cache.nbytes + sum(pool.cache.nbytes + pool.state.nbytes for pool in storage.compressed)
            for storage in self._storages.values()
        )

    def length(self, request: int) -> int:
        return self._ledger[request].length

    def add(self) -> int:
        """A new, empty request."""
        return self._ledger.add()

    def free(self, request: int) -> None:
        self._ledger.free(request)
        self._outdate()

    def fork(self, request: int) -> int:
        """A new request with the same tokens. The two share all pages but those that either can still change."""
        name, shared = self._ledger.fork(request)
        self._outdate()
        parent, child = self._ledger[request], self._ledger[name]
        pages = zip(*(self._ledger.pages(each)[shared:].tolist() for each in (parent, child)), strict=True)
        pairs = [(source, target) for source, target in pages]
        for storage in self._storages.values():
            storage.copy_request(parent.slot, child.slot, pairs)
        return name

    def rollback(self, request: int, tokens: int) -> None:
        """Forgets a request's last `tokens` tokens. It can go back `drafts` tokens from the longest it has been."""
        self._ledger.rollback(request, tokens)
        self._outdate()

    def extend(self, counts: Mapping[int, int], into: Step | None = None) -> Step:
        """Gives each of these requests that many more tokens. Every layer must then run the step that is returned.

        The step's rows are the new tokens of the first request, then those of the second, and so on. `into` is a step
        from `reusable_step`, to be overwritten.
        """
        spans = self._ledger.spans(counts)
        new = [span.end - span.begin for span in spans]
        longest = max(new, default=1)
        if into is None:
            _require_step_size(sum(new))
            staging = Staging(spans, self._capacity, self.device) if longest > self._capacity.ring_room else None
            context = max((span.end for span in spans), default=0)
            into = self._step(batch=len(spans), tokens=sum(new), longest=longest, context=context, staging=staging)
        elif not into.reusable or into.storages is not self._storages:
            raise ValueError("into must come from this cache's reusable_step, and from after the cache last grew")
        elif len(spans) > into.batch or longest > into.longest:
            raise ValueError(
                f"the step was made for {into.batch} requests of {into.longest} new tokens, "
                f"but there are {len(spans)}, with up to {longest}"
            )
        self._ledger.extend(counts)
        self._outdate()
        into.describe(spans, self._ledger)
        self._newest = into
        return into

    def reusable_step(self, requests: int, tokens: int = 1) -> Step:
        """An empty step for up to `requests` requests of up to `tokens` new tokens, whose memory never moves.

        Layers that run it can be captured in a CUDA graph. Fill it with `extend(..., into=step)` before each replay.
        They take `requests * tokens` rows, of which those past the new tokens are padding.
        """
        if index(requests) < 1 or not 1 <= index(tokens) <= self._capacity.ring_room:
            raise ValueError(
                f"a reusable step needs 1 or more requests of 1 to {self._capacity.ring_room} tokens, "
                f"not {requests} of {tokens}"
            )
        _require_step_size(requests * tokens)
        context = self._capacity.context
        step = self._step(batch=requests, tokens=requests * tokens, longest=tokens, context=context, reusable=True)
        step.describe([], self._ledger)
        return step

    def grow(
        self,
        *,
        tokens: int | None = None,
        requests: int | None = None,
        context: int | None = None,
        drafts: int | None = None,
    ) -> None:
        """Raises these limits, where they are higher, and keeps the requests. Steps and graphs must be made anew."""
        for name, value in (("tokens", tokens), ("requests", requests), ("context", context), ("drafts", drafts)):
            if value is not None and not (least := int(name != "drafts")) <= index(value) <= _MOST[name]:
                raise ValueError(f"{name} must be between {least} and {_MOST[name]}, but is {value}")
        wanted = requests or 0, pages_for(tokens or 0), context or 0, drafts or 0, 0
        capacity = Capacity(*map(max, self._capacity, wanted))
        if capacity == self._capacity:
            return
        # Tensors that were made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            formats = self.format, self.key_format
            storages = {layer: Storage(layer, capacity, *formats, self.device) for layer in self._layers}
        for layer, old in self._storages.items():
            storages[layer].take_over(old, list(self._ledger.requests.values()))
        self._ledger.grow(capacity.requests, capacity.pages, capacity.context, capacity.drafts)
        self._capacity, self._storages = capacity, storages
        self._outdate()

    def entries(self, layer: Layer, request: int) -> torch.Tensor:
        """A request's compressed entries, decoded: float32 `[length // ratio, 512]`."""
        return self._read(layer, request, 0, "compressed entries")

    def keys(self, layer: Layer, request: int) -> torch.Tensor:
        """Its indexer keys, which have been through the Hadamard transform: float32 `[length // 4, 128]`."""
        return self._read(layer, request, 1, "indexer keys")

    def window(self, layer: Layer, request: int) -> torch.Tensor:
        """The window entries that its last token sees, oldest first: float32 `[at most 128, 512]`."""
        owner, pool, ring = self._ledger[request], self._storages[layer].window, self._capacity.window_pages
        rows = read_pages(pool, pool.cache[owner.slot * ring : (owner.slot + 1) * ring])
        positions = torch.arange(max(owner.length - layer.config.window, 0), owner.length, device=self.device)
        return rows[positions % (ring * WINDOW_PAGE)]

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a step would lose the views that tie its fields to its buffer.
        return vars(self) | {"_newest": None}

    def _read(self, layer: Layer, request: int, number: int, what: str) -> torch.Tensor:
        owner, pools = self._ledger[request], self._storages[layer].compressed
        if number >= len(pools):
            raise ValueError(f"a layer of ratio {layer.ratio} has no {what}")
        pages = torch.from_numpy(self._ledger.pages(owner)).to(self.device)
        return read_pages(pools[number], pools[number].cache[pages])[: owner.length // layer.ratio]

    def _step(self, **shape: Any) -> Step:  # noqa: ANN401 (Step's own keywords)
        with torch.inference_mode(False):
            return Step(self._storages, self._capacity, self.device, **shape)

    def _outdate(self) -> None:
        if self._newest is not None:
            self._newest.outdated = True


# Cache locations and positions are int32.
_MOST = {"tokens": 1 << 32, "requests": 1 << 20, "context": 1 << 30, "drafts": 1024}
_MOST_STEP_TOKENS = 1 << 22


def _require_step_size(tokens: int) -> None:
    if tokens > _MOST_STEP_TOKENS:
        raise ValueError(f"a step takes at most {_MOST_STEP_TOKENS} tokens, but this one has {tokens}: use chunks")


def _device_of(layers: list[Layer], given: Device | None) -> torch.device:
    weights = (each for layer in layers if isinstance(layer, torch.nn.Module) for each in layer.parameters())
    devices = {each.device for each in weights} if given is None else {torch.empty(0, device=given).device}
    if len(devices) != 1:
        raise ValueError(f"a cache lives on one device, but the layers are on {sorted(map(str, devices))}")
    (device,) = devices
    if not backends(device):
        raise ValueError(f"this build of csakit has no kernels for {device}")
    return device
