"""Routing by hash, and the masking of padding tokens."""

import pytest
import torch

import csakit
from tests.core.harness import WILD, Guarded, captured, ints, sanitized, spaced
from tests.core.properties import property_of
from tests.reference import experts
from tests.reference.compare import expect_same, expect_within


def random_table(routed, count=256):
    return torch.randint(count, (100, routed), dtype=torch.int32)


def check(device, logits, token_ids, table, **options):
    __tracebackhide__ = True
    got = csakit.hash_route(spaced(logits, device, 1, 2), token_ids.to(device), spaced(table, device, 2, 1), **options)
    weights, ids = experts.hash_route(logits, token_ids, table, **options)
    expect_same(got.ids, ids, "ids [token, route]")
    expect_within(got.weights, weights, "weights [token, route]")
    return got.weights.cpu()


@pytest.mark.parametrize(("routed", "shared"), [sanitized(6, 0), (6, 2), (1, 0), sanitized(8, 1), (32, 0), (0, 3)])
@pytest.mark.parametrize("epsilon", [0.0, 1e-20])
def test_matches_the_reference(device, routed, shared, epsilon):
    inputs = 8 * torch.randn(77, 256), torch.randint(100, (77,)), random_table(routed)
    check(device, *inputs, shared_experts=shared, shared_weight=0.4, epsilon=epsilon)


@pytest.mark.parametrize("epsilon", [0.0, 1e-20])
def test_logits_from_minus_200_to_200(device, epsilon):
    logits = torch.linspace(-200, 200, 801)[:, None] + torch.randn(801, 16) * torch.tensor([[1], [3], [50]]).repeat(
        267, 1
    )
    check(device, logits, torch.randint(100, (801,)), random_table(6, 16), epsilon=epsilon)


@pytest.mark.parametrize("logit", [-200, -1e30, -torch.inf, 3e38])
def test_equal_logits_share_the_weight_however_low(device, logit):
    inputs = torch.full((2, 256), logit, dtype=torch.float32), ints([1, 2]), random_table(4)
    weights, _ = csakit.hash_route(*(tensor.to(device) for tensor in inputs))
    expect_same(weights, torch.full((2, 4), 0.25), "weights")


@pytest.mark.sanitize
def test_junk_ids_and_entries_are_no_experts(device):
    table = random_table(8)
    table[0] = ints([*WILD, 256])
    table[1, :3] = ints([-1, 256, 2**31 - 1])
    token_ids = torch.tensor([0, 1, 2, 100, 2**32 + 1, *WILD])
    check(device, torch.randn(len(token_ids), 256), token_ids, table, shared_experts=1)


@pytest.mark.parametrize("tokens", [0, 70000])
def test_any_number_of_tokens(device, tokens):
    check(device, torch.randn(tokens, 8), torch.randint(100, (tokens,)), random_table(2, 8))


@pytest.mark.parametrize("shared", [-1, 27])
def test_too_many_routes_are_refused(shared):
    with pytest.raises(ValueError, match=r"experts.* must be between \d and 32"):
        csakit.hash_route(torch.zeros(1, 256), ints([0]), random_table(6), shared_experts=shared)


@pytest.mark.parametrize("shape", [sanitized((37, 9)), (512, 16), (3, 40), (0, 6)], ids=str)
@pytest.mark.parametrize("on_device", [False, True], ids=["number", "tensor"])
def test_masks_the_rows_from_the_count_on(device, shape, on_device):
    for count in (0, 1, 5, shape[0] - 1, shape[0], 2**32 + 1, -1):
        wanted, ids = torch.randint(256, shape, dtype=torch.int32), Guarded(shape, torch.int32, device, gap=3)
        ids.tensor.copy_(wanted)
        csakit.mask_routes(ids.tensor, torch.tensor(count, device=device) if on_device else count)
        wanted[max(count, 0) :] = -1
        expect_same(ids.read("ids"), wanted, f"ids, with a count of {count}")


def test_what_is_guessed_before_the_previous_kernel_ends_is_not_trusted(cuda):
    """Unlike torch's kernels, these let the next one start early. Each round's ids are token ids and positions."""
    logits, table, freqs = (t.to(cuda) for t in (torch.randn(64, 100), random_table(6, 100), torch.randn(100, 64)))
    heads, head_weights = (torch.randn(64, *shape).bfloat16().to(cuda) for shape in ([64, 512], [64]))
    first = torch.randint(100, (64,)).to(cuda)

    def chain(pause):
        ids, results = first, []
        for turn in range(12):
            cache, turned = csakit.new_cache(2, 512, device=cuda), heads.clone()
            weights, routes = csakit.hash_route(logits, ids, table)
            pause()
            ids = routes[:, turn % 6]
            if turn % 5 == 0:
                csakit.rope(turned, ids, freqs)
            elif turn % 5 == 1:
                turned = csakit.norm_rope(heads, ids, freqs)
            elif turn % 5 == 2:
                csakit.store_entries(heads[:, 0], cache, order, positions=ids, freqs=freqs)
            elif turn % 5 == 3:
                turned = csakit.prepare_queries(heads[..., :128], head_weights, ids, freqs).codes
            else:
                weights = csakit.hash_route(logits, ids, table).weights
            results += [weights, turned, cache]
        return results

    order, got = torch.arange(64).to(cuda), []
    wanted = chain(torch.cuda.synchronize)
    captured(lambda: got.extend(chain(lambda: None)))()
    for index, pair in enumerate(zip(got, wanted, strict=True)):
        expect_same(*pair, f"result {index % 3} of round {index // 3}")


@property_of("hash_route")
def test_any_routing(device, draw):
    tokens, count, routed = draw.size(1, 2000), draw.size(1, 400), draw.size(1, 32)
    table = torch.randint(-1, count + 1, (draw.size(1, 200), routed), dtype=torch.int32)
    token_ids = draw.indices(torch.randint(-1, len(table) + 1, (tokens,)))
    logits = torch.randn(tokens, count) * draw.choice([1, 8, 60])
    listed = table[token_ids.clamp(0, len(table) - 1)].long().clamp(0, count - 1)
    logits[:, 1:][torch.ones(tokens, count, dtype=torch.bool).scatter(1, listed, False)[:, 1:]] = torch.nan
    options = {"shared_experts": draw.size(0, 32 - routed), "epsilon": draw.choice([0.0, 1e-20])}
    check(device, logits, token_ids, table, **options, shared_weight=0.25)


@property_of("mask_routes")
def test_any_mask(device, draw):
    wanted = torch.randint(256, (draw.size(0, 3000), draw.size(1, 40)), dtype=torch.int32)
    ids, count = wanted.to(device, copy=True), draw.randint(-1, len(wanted) + 1)
    csakit.mask_routes(ids, draw.choice([count, draw.indices(count).to(device)]))
    wanted[max(count, 0) :] = -1
    expect_same(ids, wanted, "ids")
