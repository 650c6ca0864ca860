"""Rows of fresh shapes: every feature of every family, once small and once large."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from csakit.bench import rows
from csakit.bench.inputs import DISTRIBUTIONS
from csakit.bench.per_token import KINDS
from csakit.bench.rows import Row
from csakit.bench.variant import USUAL, Variant
from csakit.layer.config import MODELS, RATIOS

_PRO = Variant(model="pro", k=MODELS["pro"].k)
_SPREADS = [Variant(spread="ragged"), Variant(spread="empty"), Variant(spread="skewed")]
_LENGTHS = [USUAL, *_SPREADS, Variant(roomy=True)]
_KS = [Variant(k=1024), Variant(k=2048)]


class _Draws:
    """Sizes whose logarithm is uniform, in a range for small calls or in one for large calls."""

    def __init__(self, seed: str, large: bool) -> None:
        self.random, self.large = Random(f"{seed} {large}"), large

    def size(self, least: int, middle: int, most: int) -> int:
        low, high = (middle, most) if self.large else (least, middle)
        return round(float(low * (high / low) ** self.random.random()))

    def batch(self, variant: Variant = USUAL) -> int:
        return self.size(1 if variant.spread == "even" else 4, 16, 200)

    def keys(self) -> int:
        return self.size(600, 8192, 50_000)

    def drafts(self) -> Variant:
        return Variant(drafts=self.random.randint(2, 8))


def _steps(draw: _Draws) -> Iterator[Row]:
    for variant in (*_LENGTHS, _PRO, Variant(k=2048), Variant(format="fp4"), draw.drafts()):
        batch, context = draw.batch(variant), 4 * draw.size(1024, 8192, 24_000)
        yield rows.index(batch, context, variant)
        yield rows.core(batch, context, variant)


def _compressors(draw: _Draws) -> Iterator[Row]:
    for ratio in (4, 128):
        online = [Variant(online=True)] if ratio == 128 else []
        for variant in (USUAL, *online):
            for model in MODELS.values():
                yield rows.compress(ratio, model.hidden_size, "decode", draw.size(1, 32, 400), variant)
                yield rows.compress(ratio, model.hidden_size, "prefill", draw.size(20, 600, 8000), variant)
        for variant in (Variant(spread="empty"), draw.drafts()):
            yield rows.compress(ratio, MODELS["flash"].hidden_size, "decode", draw.batch(variant), variant)


def _selection(draw: _Draws) -> Iterator[Row]:
    for variant in (*_LENGTHS, *_KS, Variant(format="fp4"), draw.drafts()):
        yield rows.select_decode(draw.batch(variant), draw.keys(), variant)
    for variant in (USUAL, *_KS):
        yield rows.select_prefill(draw.size(20, 600, 6000), draw.size(2048, 8192, 50_000), variant)


def _topk(draw: _Draws) -> Iterator[Row]:
    for variant in (*_LENGTHS, *_KS):
        yield rows.topk(draw.size(4, 32, 1000), draw.size(2100, 16_384, 100_000), variant=variant)
    for name in DISTRIBUTIONS:
        row = rows.topk(draw.batch(), draw.size(2100, 16_384, 262_144), name)
        yield replace(row, name=f"{row.name}/{name}")


def _attention(draw: _Draws) -> Iterator[Row]:
    for heads in (8, 16, 32, 64, 128):
        yield rows.attend("decode", draw.batch(), heads, draw.random.choice((512, 1024, 2048)))
        yield rows.attend("prefill", draw.size(20, 400, 3000), heads, draw.random.choice((512, 1024)))
    for variant in _LENGTHS[1:]:
        yield rows.attend("decode", draw.batch(variant), 64, 64 * draw.size(2, 8, 64), variant)


def _dropins(draw: _Draws) -> Iterator[Row]:
    yield from rows.dropin_compressor(draw.batch(), 0)
    yield from rows.dropin_compressor(draw.size(1, 4, 12), draw.size(2, 100, 1000))
    yield from rows.dropin_selection(draw.batch(), draw.keys() // 64 * 64)
    yield rows.dropin_attention(draw.batch())


def _tokens(draw: _Draws) -> Iterator[Row]:
    yield rows.prepare_queries(draw.size(2, 64, 4096))
    yield from (rows.per_token(name, draw.size(2, 64, 4096)) for name in KINDS)


def _layers(draw: _Draws) -> Iterator[Row]:
    for ratio in RATIOS:
        yield rows.layer(ratio, "prefill", draw.size(1, 3, 8), draw.size(20, 300, 2000), Variant(spread="ragged"))
        for variant in (Variant(spread="ragged"), Variant(spread="ragged", roomy=True), _PRO):
            yield rows.layer(ratio, "decode", draw.size(1, 8, 48), draw.size(300, 2048, 6000), variant)


def sweep(seed: int) -> list[Row]:
    """The same rows for the same seed. A family's shapes do not depend on the other families."""
    families = _steps, _compressors, _selection, _topk, _attention, _dropins, _tokens, _layers
    draws = [(family, _Draws(f"{seed} {family.__name__}", large)) for family in families for large in (False, True)]
    return list({row.name: row for family, draw in draws for row in family(draw)}.values())
