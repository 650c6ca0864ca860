"""The rows of the benchmark: their names, shapes and work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

import torch

from csakit.bench import attention, cases, dropin_cases, layer_cases
from csakit.bench.inputs import DISTRIBUTIONS, HEADS, K
from csakit.bench.limits import Work
from csakit.bench.per_token import KINDS, PerToken
from csakit.bench.variant import USUAL, Variant
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, RATIOS
from csakit.ops.formats import Format, page_bytes

_FLOPS_PER_SCORE = 2 * HEADS * INDEX_WIDTH
_CPU_LAYERS = 8
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    layers: int
    """How many calls, each with its own weights and caches, take turns on a GPU."""
    kind: Callable[..., cases.Case]
    shape: tuple[object, ...]

    def case(self, device: torch.device) -> cases.Case:
        return self.kind(min(self.layers, _CPU_LAYERS) if device.type == "cpu" else self.layers, device, *self.shape)

    @property
    def heavy(self) -> bool:
        """Whether a CPU needs more than a few seconds for the row."""
        return self.work.bf16_flops + self.work.fp8_flops > 12e9 or self.work.bytes > 150e6


def _projection(ratio: int, hidden_size: int, tokens: int) -> Work:
    weights = hidden_size * (4 * (ENTRY_WIDTH + INDEX_WIDTH) if ratio == 4 else 2 * ENTRY_WIDTH)
    return Work(bytes=2 * weights, bf16_flops=2 * weights * tokens)


def _scoring(keys: int, scores: int, format: Format = "fp8") -> Work:
    return Work(bytes=keys * page_bytes(INDEX_WIDTH, format, 1), fp8_flops=scores * _FLOPS_PER_SCORE)


def index(batch: int, context: int, variant: Variant = USUAL) -> Row:
    keys = int(variant.lengths(batch, context).sum()) // 4
    work = _projection(4, variant.config.hidden_size, batch * variant.drafts)
    work += _scoring(keys, keys * variant.drafts, variant.format)
    return Row(f"index/{batch}x{context}{variant.suffix}", work, 20, cases.Index, (batch, context, variant))


def _attention(picks: torch.Tensor, heads: int, shared: bool = False) -> Work:
    """`picks` counts each token's compressed entries. Tokens that have none are padding."""
    entries = int((picks + picks.sign() * attention.WINDOW).sum())
    moved = (0 if shared else entries) * page_bytes(ENTRY_WIDTH, "fp8", 72) // 72 + len(picks) * heads * 4 * ENTRY_WIDTH
    return Work(bytes=moved, bf16_flops=entries * heads * 4 * ENTRY_WIDTH)


def attend(step: str, tokens: int, heads: int, k: int, variant: Variant = USUAL) -> Row:
    prefill = step == "prefill"
    work = _attention(variant.lengths(tokens, k), heads, shared=prefill)
    name = f"attend/{step}{tokens}/h{heads}k{k}{variant.suffix}"
    return Row(name, work, 4 if prefill else 20, attention.Attend, (prefill, tokens, heads, k, variant))


def core(batch: int, context: int, variant: Variant = USUAL) -> Row:
    picks = (variant.lengths(batch, context) // 4).clamp(max=variant.k).repeat(variant.drafts)
    work = index(batch, context, variant).work + Work(bytes=_attention(picks, variant.config.heads).bytes)
    return Row(f"core/{batch}x{context}{variant.suffix}", work, 20, attention.Core, (batch, context, variant))


def layer(ratio: int, step: str, batch: int, context: int, variant: Variant = USUAL) -> Row:
    """The limit counts only the projections."""
    config = variant.config
    dense = config.hidden_size * (config.query_rank + ENTRY_WIDTH + config.groups * config.output_rank)
    dense += config.heads * ENTRY_WIDTH * (config.query_rank + config.output_rank)
    dense += config.index_heads * (INDEX_WIDTH * config.query_rank + config.hidden_size) if ratio == 4 else 0
    tokens = int(variant.lengths(batch, context).sum()) if step == "prefill" else batch * variant.drafts
    work = Work(2 * dense, 2 * dense * tokens) + (_projection(ratio, config.hidden_size, tokens) if ratio else Work())
    kind = layer_cases.LayerPrefill if step == "prefill" else layer_cases.LayerDecode
    return Row(
        f"layer/r{ratio}/{step}{batch}x{context}{variant.suffix}", work, 4, kind, (ratio, batch, context, variant)
    )


def compress(ratio: int, hidden_size: int, step: str, tokens: int, variant: Variant = USUAL) -> Row:
    name = f"compress/{'pair' if ratio == 4 else 'r128'}/h{hidden_size}/{step}{tokens}{variant.suffix}"
    rows = tokens * variant.drafts
    work = _projection(ratio, hidden_size, rows) + Work(bytes=2 * hidden_size * rows)
    requests = (4096, tokens, 0) if step == "decode" else (1024 + tokens, 1, tokens)
    return Row(name, work, 8 if tokens > 512 else 40, cases.Compress, (ratio, hidden_size, *requests, variant))


def compress_apart(hidden_size: int, tokens: int) -> Row:
    pair = compress(4, hidden_size, "decode", tokens)
    shape = hidden_size, 4096, tokens
    return replace(pair, name=pair.name.replace("pair", "apart"), kind=cases.CompressApart, shape=shape)


def select_decode(batch: int, keys: int, variant: Variant = USUAL) -> Row:
    live = int(variant.lengths(batch, keys).sum())
    work = _scoring(live, live * variant.drafts, variant.format)
    layers = max(4, min(40, (2 << 30) // work.bytes))
    return Row(f"select/decode/{batch}x{keys}{variant.suffix}", work, layers, cases.PagedSelect, (batch, keys, variant))


def select_prefill(tokens: int, keys: int, variant: Variant = USUAL) -> Row:
    work = _scoring(keys, int(cases.causal_lengths(tokens, keys).sum()))
    return Row(f"select/prefill/{tokens}x{keys}{variant.suffix}", work, 2, cases.PrefillSelect, (tokens, keys, variant))


def topk(rows: int, length: int, distribution: str = "normal", variant: Variant = USUAL) -> Row:
    cached = rows < 4096
    shape, work = (rows, length, distribution, cached, variant), Work(4 * int(variant.lengths(rows, length).sum()))
    return Row(f"topk/{rows}x{length}{variant.suffix}", work, 20 if cached else 2, cases.Topk, shape)


def prepare_queries(tokens: int) -> Row:
    read, written = 2 * (INDEX_WIDTH + 1), INDEX_WIDTH + 4
    work = Work(bytes=tokens * HEADS * (read + written))
    return Row(f"q_indexer/{tokens}", work, 4 if tokens > 512 else 40, cases.PrepareQueries, (tokens,))


def _dropin(name: str, work: Work, kind: type[dropin_cases.DropIn], *shape: object) -> Row:
    return Row(f"dropin/{name}", work, 4 if work.bytes > 20e6 or work.fp8_flops else 40, kind, shape)


def dropin_compressor(batch: int, new: int) -> list[Row]:
    """A decode step of `batch` requests, or `new` tokens for each."""
    tokens = batch * (new or 1)
    step = f"prefill{batch}x{new}" if new else f"decode{batch}"
    made = [_dropin(f"plan/{step}", Work(bytes=24 * tokens), dropin_cases.Plan, 4, batch, new)]
    for ratio, width in ((4, ENTRY_WIDTH), (4, INDEX_WIDTH), (128, ENTRY_WIDTH)):
        name, shape = f"r{ratio}w{width}/{step}", (batch, new, width)
        pooling = Work(bytes=4 * tokens * width * (4 if ratio == 4 else 2))
        made.append(_dropin(f"pool/{name}", pooling, dropin_cases.Pool, ratio, *shape))
        if ratio == 4:
            made.append(_dropin(f"store/{name}", Work(bytes=5 * width * tokens // 4), dropin_cases.Store, 4, *shape))
            made.append(_dropin(f"first/{name}", pooling, dropin_cases.FirstInterface, *shape))
    return made


def dropin_pypto(ratio: int, width: int, batch: int, hidden_size: int) -> Row:
    weights = hidden_size * width * (4 if ratio == 4 else 2)
    work = Work(bytes=2 * weights, bf16_flops=4 * weights * batch)
    return _dropin(f"pypto/r{ratio}w{width}/{batch}x2", work, dropin_cases.Pypto, ratio, width, batch, hidden_size)


def dropin_selection(rows: int, length: int) -> list[Row]:
    shape, name, keys = (rows, length), f"{rows}x{length}", rows * length
    return [
        _dropin(f"schedule/{name}", Work(bytes=4 * rows), dropin_cases.Schedule, *shape),
        _dropin(f"plan_topk/{name}", Work(bytes=12 * rows), dropin_cases.PlanTopk, *shape),
        _dropin(f"kpool/{name}", Work(bytes=4 * keys), dropin_cases.Kpool, *shape),
        _dropin(f"scores/paged/{name}", _scoring(keys, keys), dropin_cases.PagedScores, *shape),
    ]


def dropin_contiguous_scores(tokens: int, keys: int, by_key: bool) -> Row:
    work = _scoring(2 * keys, 2 * int(cases.causal_lengths(tokens, keys).sum()))
    name = f"scores/{'by_key' if by_key else 'contiguous'}/2x{tokens}x{keys}"
    return _dropin(name, work, dropin_cases.ContiguousScores, tokens, keys, by_key)


def dropin_attention(tokens: int) -> Row:
    native = attend("decode", tokens, HEADS, K)
    return replace(native, name=f"dropin/attend/decode{tokens}", kind=attention.AttendDropIn, shape=(tokens, HEADS, K))


def per_token(name: str, tokens: int) -> Row:
    kind = KINDS[name]
    return Row(
        f"{name}/{tokens}", Work(bytes=tokens * kind.token_bytes), 4 if tokens > 512 else 40, PerToken, (kind, tokens)
    )


def _pairs(shapes: Mapping[_Key, Sequence[int]]) -> list[tuple[_Key, int]]:
    return [(first, second) for first, seconds in shapes.items() for second in seconds]


def _beyond(case: str, row: Row) -> Row:
    return replace(row, name=f"beyond/{case}/{row.shape[0]}x{row.shape[1]}")


_STEPS = {1: (8192, 32768, 131072, 1048576), 16: (32768, 131072), 64: (32768, 131072), 256: (32768,)}
_COMPRESSIONS = {
    4096: {"decode": (1, 16, 64, 256), "prefill": (512, 8192)},
    7168: {"decode": (1, 64), "prefill": (8192,)},
}
_DECODES = {1: (2048, 8192, 32768, 262144), 16: (8192, 32768), 64: (8192, 32768), 256: (8192,)}
_PREFILLS = {512: (8192,), 8192: (2048, 8192, 32768), 2048: (262144,)}
_ATTENTIONS = {"decode": (1, 16, 64, 256), "prefill": (512, 8192)}
_TOPKS = {
    1: (2048, 8192, 32768, 262144),
    16: (8192, 32768, 262144),
    **dict.fromkeys((64, 256, 4096), (8192, 32768)),
}

ROWS = [
    *(index(*shape) for shape in _pairs(_STEPS)),
    *(core(*shape) for shape in _pairs(_STEPS)),
    *(
        compress(ratio, hidden_size, *step)
        for hidden_size, steps in _COMPRESSIONS.items()
        for step in _pairs(steps)
        for ratio in (4, 128)
    ),
    *(compress_apart(4096, tokens) for tokens in (1, 16, 64)),
    *(select_decode(*shape) for shape in _pairs(_DECODES)),
    *(select_prefill(*shape) for shape in _pairs(_PREFILLS)),
    *(topk(*shape) for shape in _pairs(_TOPKS)),
    *(attend(*step, *shape) for shape in ((64, 512), (128, 1024)) for step in _pairs(_ATTENTIONS)),
    *(attend(*step, heads, 512) for heads in (8, 16, 32) for step in (("decode", 64), ("prefill", 8192))),
    *(prepare_queries(tokens) for tokens in (1, 64, 8192)),
    *(row for step in ((1, 0), (64, 0), (64, 4), (1, 8192)) for row in dropin_compressor(*step)),
    *(dropin_pypto(*kind, 64, 4096) for kind in ((4, ENTRY_WIDTH), (4, INDEX_WIDTH), (128, ENTRY_WIDTH))),
    *(row for shape in ((1, 32768), (64, 8192)) for row in dropin_selection(*shape)),
    *(dropin_contiguous_scores(512, 8192, by_key) for by_key in (False, True)),
    *(dropin_attention(tokens) for tokens in (1, 64)),
    *(layer(ratio, *step) for ratio in RATIOS for step in (("decode", 1, 8192), ("prefill", 1, 8192))),
    *(per_token(name, tokens) for name in KINDS for tokens in (1, 64, 8192)),
    _beyond("drafts4", select_decode(16, 32768, Variant(drafts=4))),
    _beyond("fp4", select_decode(64, 32768, Variant(format="fp4"))),
    _beyond("scratch256MiB", select_prefill(8192, 262144)),
    *(_beyond(f"topk/{name}", topk(*shape, name)) for shape in ((8, 262144), (64, 32768)) for name in DISTRIBUTIONS),
]


def matching(patterns: Sequence[str], rows: Sequence[Row] = ROWS) -> list[Row]:
    """The rows that any of the glob patterns names, or all of them without patterns."""
    for pattern in patterns:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            raise ValueError(f"no row matches {pattern!r}; --list shows their names")
    return [row for row in rows if any(fnmatchcase(row.name, pattern) for pattern in patterns or ["*"])]
