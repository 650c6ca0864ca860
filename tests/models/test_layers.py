"""Each kind of layer against transformers' own in float32, token by token, where top-k discards entries."""

from types import SimpleNamespace

import pytest
import torch

import csakit
from tests.layer.cases import expect_close
from tests.models.small import HIDDEN, RATIOS, new_cache, random_tokens, small_model

# isort: split
from csakit.integrations.transformers import accelerate

TOKENS, K = 900, 32
CUTS = {"whole": [TOKENS], "cut": [3, 250, 1, 1, 1, 1, 70, 129, 436, *[1] * 8]}
SEEN = torch.arange(1, TOKENS + 1) // 4


def call_attention(model, number, hidden, picks=None, **options):
    """What one attention module makes of `hidden`, with the other arguments that the model gives it."""
    layer, seen = model.model.layers[number], SimpleNamespace()
    hooks = [
        layer.input_layernorm.register_forward_hook(lambda *_: hidden[None]),
        layer.self_attn.register_forward_hook(lambda _, __, result: setattr(seen, "output", result[0][0])),
    ]
    if picks is not None:
        indexer = layer.self_attn.compressor.indexer
        hooks += [
            indexer.scorer.register_forward_hook(lambda _, __, scores: setattr(seen, "scores", scores[0])),
            indexer.register_forward_hook(lambda *_: picks[None].long()),
        ]
    model(random_tokens(1, len(hidden), device=hidden.device), **options)
    for hook in hooks:
        hook.remove()
    return seen


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    model, folder = small_model(index_topk=K), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return SimpleNamespace(model=model, folder=folder, hidden=torch.randn(TOKENS, HIDDEN).bfloat16().float())


def run_layer(theirs, ratio, cuts, device, format="bf16"):
    layer = csakit.load_layer(theirs.folder, RATIOS.index(ratio), dtype=torch.float32, device=device)
    cache = csakit.PagedCache(layer, TOKENS, format=format)
    request, picks = cache.add(), torch.empty(TOKENS, K, dtype=torch.int32, device=device)
    outputs = [
        layer(rows, cache.extend({request: len(rows)}), chosen if ratio == 4 else None)
        for rows, chosen in zip(theirs.hidden.to(device).split(cuts), picks.split(cuts), strict=True)
    ]
    return torch.cat(outputs), picks.cpu() if ratio == 4 else None


def expect_best(picks, scores):
    """Picks differ from the best only by less than the error that bf16 queries and keys give a score.

    That error is about 2^-8 of the scores' root mean square. The bound is eight times as much.
    """
    visible = torch.arange(scores.shape[1]) < SEEN[:, None]
    picked = torch.zeros(TOKENS, scores.shape[1] + 1, dtype=torch.bool).scatter_(1, picks.long() + 1, True)[:, 1:]
    assert picked.sum(1).equal(SEEN.clamp(max=K))
    assert not (picked & ~visible).any()
    lowest_pick = scores.where(picked, torch.inf).amin(1)
    highest_other = scores.where(visible & ~picked, -torch.inf).amax(1)
    assert (highest_other - lowest_pick <= 2**-5 * scores.square().mean(1).sqrt()).all()


@pytest.mark.parametrize("cuts", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("ratio", RATIOS)
def test_layer_matches_transformers(theirs, device, ratio, cuts):
    """A pick near rank k may go either way, so transformers attends to the same picks, which its scores then judge."""
    output, picks = run_layer(theirs, ratio, cuts, device)
    wanted = call_attention(theirs.model, RATIOS.index(ratio), theirs.hidden, picks)
    expect_close(output, wanted.output, "the output")
    if ratio == 4:
        expect_best(picks, wanted.scores)


@pytest.mark.parametrize("ratio", RATIOS)
def test_fp8_entries_stay_within_their_error(theirs, device, ratio):
    """E4M3 moves a channel by 2.5% on average, once as a key and once as a value. The bound is eight times that."""
    output, picks = run_layer(theirs, ratio, CUTS["cut"], device, "fp8")
    wanted = call_attention(theirs.model, RATIOS.index(ratio), theirs.hidden, picks)
    expect_close(output, wanted.output, "the output", share=8 * 0.025 * 2**0.5)


@pytest.mark.parametrize("format", ["bf16", "fp8", "fp4"])
@pytest.mark.parametrize("ratio", RATIOS)
def test_accelerated_module_matches_the_layer(theirs, device, ratio, format):
    model, cuts = accelerate(small_model(device, index_topk=K), format), [500, 1, 1, 398]
    cache, hidden = new_cache(model), theirs.hidden.to(device)
    output = torch.cat(
        [call_attention(model, RATIOS.index(ratio), rows, **cache).output for rows in hidden.split(cuts)]
    )
    wanted, _ = run_layer(theirs, ratio, cuts, device, format)
    # The compressors' sums have another order, which can tip a pick.
    errors = (output - wanted).abs().amax(1) / wanted.square().mean(1).sqrt()
    assert (~(errors <= 2**-5)).sum() <= (TOKENS // 200 if ratio == 4 else 0)
