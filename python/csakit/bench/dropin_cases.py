"""The inputs of the drop-ins' rows. A drop-in and its original take the same call, so each case is written once."""

from abc import abstractmethod
from types import ModuleType
from typing import cast

import torch

from csakit.bench import inputs
from csakit.bench.cases import Case, causal_lengths
from csakit.bench.inputs import K
from csakit.dropin import deep_gemm, deepseek_v4, dsv4, pypto
from csakit.layer.config import PAGE_SIZE
from csakit.layer.plain import as_turns
from csakit.layer.rotary import rotary_table
from csakit.ops.formats import new_cache, new_state, window_of

_WINDOW_PAGE = 256


class DropIn(Case):
    module: ModuleType = dsv4
    original: str | None = "sglang.kernels.ops.attention.dsv4"
    """The released module with the same names, if there is one."""

    def __call__(self, layer: int) -> None:
        self.call(self.module, layer)

    @abstractmethod
    def call(self, api: ModuleType, layer: int) -> object:
        """With the drop-in's module or the original."""


class _Step(DropIn):
    """`batch` requests of about 4096 tokens, spread over the phases of a group, each with `new` more or one."""

    def __init__(self, layers: int, device: torch.device, ratio: int, batch: int, new: int) -> None:
        super().__init__(layers, device)
        self.ratio, self.new, self.tokens = ratio, new, batch * (new or 1)
        self.slots = torch.arange(batch, device=device)
        self.seq_lens, self.new_lens = 4096 + new - self.slots % ratio, torch.full_like(self.slots, new or 1)
        self.context = (4096 + new) // _WINDOW_PAGE * _WINDOW_PAGE + _WINDOW_PAGE
        # All of a request's tokens share one page of the window cache, and so one ring.
        places = self.slots[:, None] * _WINDOW_PAGE + torch.arange(self.context, device=device) % _WINDOW_PAGE
        self.maps = places.int(), torch.arange(batch * _WINDOW_PAGE, device=device)

    def plan(self, api: ModuleType, on_host: bool = False) -> object:
        sizes = _WINDOW_PAGE, window_of(self.ratio)
        if not self.new:
            return api.CompressorDecodePlan.generate(self.ratio, self.slots, *self.maps, self.seq_lens, *sizes)
        lengths = [each.cpu() if on_host else each for each in (self.seq_lens, self.new_lens)]
        return api.CompressorPrefillPlan.generate(self.ratio, self.slots, *lengths, *self.maps, *sizes, self.tokens)


class Plan(_Step):
    """Planning from lengths on the device."""

    def call(self, api: ModuleType, layer: int) -> object:
        return self.plan(api)


class Pool(_Step):
    def __init__(self, layers: int, device: torch.device, ratio: int, batch: int, new: int, width: int) -> None:
        super().__init__(layers, device, ratio, batch, new)
        self.options = {"head_dim": width, "compress_ratio": ratio}
        self.states = inputs.copies(new_state(batch, ratio, width, device=device).normal_(), layers)
        self.rows = torch.randn(layers, self.tokens, self.states[0].shape[2], device=device).unbind()
        self.ape = torch.randn(window_of(ratio), width, device=device)
        self.planned = self.plan(dsv4, on_host=True)

    def call(self, api: ModuleType, layer: int) -> object:
        return api.compress_forward(self.states[layer], self.rows[layer], self.ape, self.planned, **self.options)


class Store(_Step):
    def __init__(self, layers: int, device: torch.device, ratio: int, batch: int, new: int, width: int) -> None:
        super().__init__(layers, device, ratio, batch, new)
        self.planned = self.plan(dsv4, on_host=True)
        self.rows = torch.randn(
            layers, len(cast(tuple[int, torch.Tensor], self.planned)[1]), width, device=device
        ).unbind()
        self.caches = inputs.copies(new_cache(self.tokens // PAGE_SIZE + 1, width, device=device), layers)
        self.options = {
            "norm_weight": torch.ones(width, device=device),
            "norm_eps": 1e-6,
            "freq_cis": as_turns(rotary_table(self.context, device=device)),
            "out_loc": torch.arange(self.tokens, device=device) // (ratio if new else 1),
            "page_size": PAGE_SIZE,
        }

    def call(self, api: ModuleType, layer: int) -> object:
        return api.compress_norm_rope_store(self.rows[layer], self.planned, kvcache=self.caches[layer], **self.options)


class FirstInterface(Pool):
    """The addresses, pooling, norm and rotation of SGLang's first interface, at ratio 4."""

    module, original = deepseek_v4, None

    def __init__(self, layers: int, device: torch.device, batch: int, new: int, width: int) -> None:
        super().__init__(layers, device, 4, batch, new, width)
        new_lens = self.new_lens.cpu() if new else None
        self.token_plan = deepseek_v4.compress_plan(4, self.tokens, self.seq_lens.cpu(), new_lens, device)
        self.finishing = torch.ones(width, device=device), 1e-6, as_turns(rotary_table(self.context, device=device))

    def call(self, api: ModuleType, layer: int) -> object:
        pages, extra = api.triton_create_paged_compress_data(
            compress_ratio=4,
            is_overlap=True,
            swa_page_size=_WINDOW_PAGE,
            ring_size=8,
            req_pool_indices=self.slots,
            seq_lens=self.seq_lens,
            extend_seq_lens=self.new_lens,
            req_to_token=self.maps[0],
            full_to_swa_index_mapping=self.maps[1],
        )
        addresses = pages, self.token_plan, extra if self.new else extra[:, 2:3]
        kv = api.compress_forward(self.states[layer], self.rows[layer], self.ape, *addresses, **self.options)
        return api.compress_fused_norm_rope_inplace(kv, *self.finishing, self.token_plan)


class Pypto(DropIn):
    """Two tokens for each request, at V4-Flash's hidden size."""

    module, original = pypto, None

    def __init__(self, layers: int, device: torch.device, ratio: int, width: int, batch: int, hidden_size: int) -> None:
        super().__init__(layers, device)
        fields, slots = width * (2 if ratio == 4 else 1), torch.arange(batch, dtype=torch.int32, device=device)
        self.hidden = self._normal_per_layer(batch, 2, hidden_size)
        self.states = torch.randn(layers, 2, batch, 128, fields, device=device).unbind()
        self.weights = self._normal_per_layer(2, fields, hidden_size)
        angles = inputs.normal(2, min(2 * batch, 2 * batch // ratio + batch), 64, device=device)
        self.tables = *[slots[:, None].repeat(1, 32)] * 2, *angles
        matrix = inputs.normal(width, width, device=device)
        ape = torch.randn(ratio, fields, device=device)
        self.rest = ape, matrix[0], matrix, 4094 - slots % ratio, ratio, 64, width == 128

    def call(self, api: ModuleType, layer: int) -> object:
        given = *self.states[layer], *self.tables, *self.weights[layer]
        return api.compressor_pypto(self.hidden[layer], *given, *self.rest)


class _Lengths(DropIn):
    def __init__(self, layers: int, device: torch.device, rows: int, length: int) -> None:
        super().__init__(layers, device)
        self.lengths = torch.full((rows,), length, dtype=torch.int32, device=device)


class Schedule(_Lengths):
    def call(self, api: ModuleType, layer: int) -> object:
        return api.get_paged_mqa_logits_metadata(self.lengths, PAGE_SIZE, 132)


class PlanTopk(_Lengths):
    def call(self, api: ModuleType, layer: int) -> object:
        return api.plan_topk_v2(self.lengths)


class Kpool(_Lengths):
    """Pools of four tokens, from scores that were just written."""

    original = "sglang.kernels.ops.attention.dsa.kpool_topk_transform"

    def __init__(self, layers: int, device: torch.device, rows: int, length: int) -> None:
        super().__init__(layers, device, rows, length)
        self.scores = torch.randn(rows, length, device=device)

    def call(self, api: ModuleType, layer: int) -> object:
        return api.fast_kpool_topk_transform_fused(self.scores, self.lengths, 4, 4 * K)


class PagedScores(_Lengths):
    module, original = deep_gemm, "deep_gemm"

    def __init__(self, layers: int, device: torch.device, batch: int, keys: int) -> None:
        super().__init__(layers, device, batch, keys)
        self.width, self.table = keys, inputs.page_table(self.lengths, keys)
        cache = inputs.key_cache(self.table.numel(), "fp8", device)
        self.keys = inputs.copies(cache.view(len(cache), PAGE_SIZE, 1, -1), layers)
        self.queries, self.lengths = inputs.queries(batch, "fp8", device), self.lengths[:, None]
        parts = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        self.schedule = deep_gemm.get_paged_mqa_logits_metadata(self.lengths, PAGE_SIZE, parts)

    def call(self, api: ModuleType, layer: int) -> object:
        given = self.queries.codes[:, None], self.keys[layer], self.queries.weights, self.lengths, self.table
        return api.fp8_paged_mqa_logits(*given, self.schedule, self.width, False)


class ContiguousScores(DropIn):
    """The last `tokens` queries of each of two sequences. `by_key` asks for a clean column for each key of both."""

    module, original = deep_gemm, "deep_gemm"

    def __init__(self, layers: int, device: torch.device, tokens: int, keys: int, by_key: bool) -> None:
        super().__init__(layers, device)
        codes, weights, _ = inputs.queries(2 * tokens, "fp8", device)
        starts = torch.arange(2 * tokens, dtype=torch.int32, device=device) // tokens * keys
        ends = starts + causal_lengths(tokens, keys).repeat(2).to(device)
        both = inputs.codes(2 * keys, format="fp8", device=device)
        self.arguments = codes, both, weights, starts, ends, by_key, 0 if by_key else keys

    def call(self, api: ModuleType, layer: int) -> object:
        return api.fp8_mqa_logits(*self.arguments)
