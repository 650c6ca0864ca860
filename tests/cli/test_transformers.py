"""`csakit run --checkpoint` against transformers' own compressor and indexer, on a model that transformers saved."""

import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cli.command import command
from tests.core.harness import on_best_paths

transformers = pytest.importorskip("transformers")

TOKENS, HIDDEN, HEADS, K = 8203, 64, 64, 512
ENTRIES = TOKENS // 4
SEEN = torch.arange(1, TOKENS + 1) // 4
CHOOSING = SEEN > K
HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]) / math.sqrt(128)
BF16 = 2.0**-8


def new_model():
    config = transformers.DeepseekV4Config(
        vocab_size=32,
        hidden_size=HIDDEN,
        moe_intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        q_lora_rank=48,
        n_routed_experts=2,
        num_experts_per_tok=1,
        o_groups=1,
        o_lora_rank=16,
        index_n_heads=HEADS,
        index_topk=K,
        compress_ratios=[128, 4],
        rope_scaling={"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
    )
    model = transformers.DeepseekV4ForCausalLM(config).requires_grad_(False)
    # The usual initial values, ones and zeros, would hide a norm or a bias that is lost. bf16 holds these exactly.
    for name, value in model.model.layers[1].self_attn.named_parameters():
        noise = torch.randn_like(value)
        scale = 1 if "position_bias" in name else value.shape[-1] ** -0.5
        value.copy_((1 + noise / 8 if value.dim() == 1 else noise * scale).bfloat16())
    return model


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """The saved model and its input, and what transformers makes of them in float32."""
    torch.manual_seed(0)
    folder, model, hidden = tmp_path_factory.mktemp("model"), new_model(), torch.randn(1, TOKENS, HIDDEN).bfloat16()
    model.save_pretrained(folder, max_shard_size="1MB")
    save_file({"hidden_states": hidden[0]}, folder / "hidden.safetensors")
    attention, cache = model.model.layers[1].self_attn, transformers.DynamicCache(config=model.config)
    indexer, seen = attention.compressor.indexer, SimpleNamespace(folder=folder, scores=[], picks=[], queries=[])

    def keep_scores(scorer, arguments, scores):
        seen.queries.append(arguments[0][0] @ HADAMARD)
        seen.keys = arguments[1][0]
        seen.scores.append(torch.nn.functional.pad(scores[0], (0, ENTRIES - scores.shape[2])))

    indexer.scorer.register_forward_hook(keep_scores)
    indexer.register_forward_hook(lambda _, arguments, picks: seen.picks.append(as_mask(picks[0])))
    for positions in torch.arange(TOKENS).split(64):
        rows = hidden[:, positions].float()
        entries, _ = attention.compressor(rows, attention.q_a_norm(attention.q_a_proj(rows)), positions[None], cache, 1)
    seen.entries, seen.picks = entries[0, 0], torch.cat(seen.picks)
    seen.scores = torch.cat(seen.scores).masked_fill(torch.arange(ENTRIES) >= SEEN[:, None], -torch.inf)[CHOOSING]
    seen.queries = torch.cat(seen.queries)[CHOOSING]
    seen.weights = indexer.scorer.weights_proj(hidden[0, CHOOSING].float()) / math.sqrt(128 * HEADS)
    return seen


def as_mask(indices):
    return torch.zeros(len(indices), ENTRIES + 1, dtype=torch.bool).scatter_(1, indices.long() + 1, True)[:, 1:]


def floor_to_power_of_two(values):
    return values.clamp(min=1e-30).log2().floor().exp2()


def spacing(values, format, group=128):
    """The distance between the two codes of a format that enclose each value."""
    sizes = values.abs().unflatten(-1, (-1, 32 if format == "fp4" else group))
    if format == "bf16":
        return floor_to_power_of_two(sizes).flatten(-2) / 128
    scales = sizes.amax(-1, keepdim=True) / (6 if format == "fp4" else 448)
    if format == "fp4" or group == 64:
        scales = scales.log2().ceil().exp2()
    least, steps = (1, 2) if format == "fp4" else (2**-6, 8)
    return (floor_to_power_of_two((sizes / scales).clamp(min=least)) * scales / steps).flatten(-2)


def assert_within_format(ours, exact, format, group, rounded_first):
    """Half the format's spacing, plus what can move a value before it is coded.

    That is float32's error, which is mostly that of transformers' angles: up to three roundings of a product as large
    as the position. It moves a whole row by at most that share of its fastest pair, and the transform spreads it.
    """
    fastest = exact[:, -64:].unflatten(1, (32, 2)).norm(dim=2) * 160000 ** (-torch.arange(32) / 32)
    moved = 3 * 2.0**-24 * 4 * torch.arange(ENTRIES) * fastest.norm(dim=1) + HIDDEN * 2.0**-23 * exact.norm(dim=1)
    exact = exact @ HADAMARD if exact.shape[1] == 128 else exact
    moved = moved[:, None] + rounded_first * BF16 * exact.abs()
    steps = spacing(exact.abs() + moved, format, group)
    if rounded_first:
        steps[:, -64:] = 0
    assert ((ours - exact).abs() <= steps / 2 + moved).all()


def score_deviation(theirs, format):
    """For each token, the standard deviation of the error that the format gives a score.

    The worst case, in which all 8192 products err one way, exceeds the spread of the scores and would admit any pick.
    So roundings are taken as independent and uniform within the spacing. A head counts for half of the keys.
    """
    queries, weights, keys = theirs.queries, theirs.weights, theirs.keys @ HADAMARD
    squares, key_squares = queries.square(), keys.square().mean(0)
    # A GPU projects in bf16: three roundings on the way to a query, two more for FP4, and one for a weight.
    query_variance = spacing(queries, format).square() / 12 + 6 * BF16**2 / 12 * squares.mean(2, keepdim=True)
    from_queries = (weights.square() * (query_variance @ key_squares)).sum(1) / 2
    # A key's error meets the weighted sum of the heads that count.
    sums = (weights[:, None] @ queries).square() + weights[:, None].square() @ squares
    from_keys = sums[:, 0] / 4 @ (spacing(keys, format).square().mean(0) / 12)
    return (from_queries + from_keys).sqrt()[:, None]


@on_best_paths
@pytest.mark.parametrize("keys", ["bf16", "fp8", "fp4"])
def test_run_agrees_with_transformers(theirs, device, keys, tmp_path, capsys):
    output = tmp_path / "picks.safetensors"
    files = "--input", theirs.folder / "hidden.safetensors", "--output", output, "--entries"
    outcome = command("run", "--checkpoint", theirs.folder, "--layer", 1, *files, "--keys", keys, "--device", device)
    assert outcome.status == 0, outcome
    ours = load_file(output)
    assert_within_format(ours["entries"], theirs.entries, "fp8", 64, rounded_first=True)
    assert_within_format(ours["keys"], theirs.keys, keys, 128, rounded_first=False)

    assert ours["indices"].shape == (TOKENS, K)
    picks = as_mask(ours["indices"])
    assert picks.sum(1).equal(SEEN.clamp(max=K))
    assert picks[~CHOOSING].equal(theirs.picks[~CHOOSING])
    picks, wanted = picks[CHOOSING], theirs.picks[CHOOSING]

    # A pick changes when its error carries it across the k-th score, which as a quantile of hundreds hardly moves.
    # The bound is the error that any of all these scores exceeds in one run of a thousand.
    kth = theirs.scores.topk(K).values[:, -1:]
    distances = (theirs.scores - kth).abs() / score_deviation(theirs, keys)
    bound = math.sqrt(2 * math.log(1000 * SEEN[CHOOSING].sum()))
    differing = picks != wanted
    assert distances[differing].max() <= bound
    # Nor may more picks change than errors of twice that variance would change.
    assert differing.sum() <= (torch.erfc(distances / 2) / 2).sum()
    # The bound has teeth: it refuses the previous token's picks, for most tokens.
    assert ((picks[:-1] != wanted[1:]) & (distances[1:] > bound)).any(1).float().mean() > 0.5

    common, free = (picks & wanted).sum() / wanted.sum(), (distances <= bound).sum() / SEEN[CHOOSING].sum()
    with capsys.disabled():
        print(
            f"\n{keys} keys on {device}: {common:.2%} of picks in common with transformers. {free:.1%} of entries "
            f"lie within the bound, and the farthest change is at {distances[differing].max() / bound:.0%} of it."
        )
