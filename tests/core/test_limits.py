"""The limits of docs/python.md. A call just past one is refused by its shapes alone, with nothing written."""

import pytest
import torch

import csakit
from tests.core.calls import Call, record
from tests.layer.cases import small_layers

CPU = torch.device("cpu")
SCORED = {"queries": 1, "query_scales": 1, "weights": 1}
ATTENDED = dict.fromkeys(["queries", "output", "lse", "max_logits"], 1) | {"sink": 0}


def rows_of(*names):
    return dict.fromkeys(names, 0)


def resized(call, axes, size):
    """The tensors in `axes` get that size there, but no memory that could be read or written."""
    changes = {}
    for name, axis in axes.items():
        tensor = call.arguments[name]
        shape = [size if number == axis else each for number, each in enumerate(tensor.shape)]
        changes[name] = tensor.new_empty(shape[-1:]).expand(shape)
    return Call(call.operator, call.arguments | changes)


LIMITS = [
    ("index_topk-short", {"indices": 1}, 4096, "k must be between 1 and 4096"),
    ("decode_step-short", {"indices": 1, "picked_positions": 1}, 4096, "k must be between 1 and 4096"),
    ("topk-short", {"scores": 1}, 1 << 29, "the width of scores must be between 0 and 536870912"),
    ("index_scores-contiguous", rows_of("keys", "key_scales"), 1 << 30, "the number of keys"),
    ("index_topk-short", SCORED, 64, "the number of heads must be between 1 and 64"),
    ("decode_step-short", {"queries": 1, "weights": 1}, 64, "the number of heads must be between 1 and 64"),
    ("sparse_attention-whole", ATTENDED, 128, "the number of heads must be between 1 and 128"),
    ("sparse_attention-whole", {"compressed_indices": 1}, 1 << 29, "compressed may list at most 536870912"),
    (
        "sparse_attention-whole",
        rows_of("queries", "output", "lse", "max_logits", "window_lengths", "requests", "positions")
        | rows_of("compressed_indices", "compressed_lengths"),
        1 << 24,
        "the number of tokens",
    ),
    ("compress-rows-prefill", rows_of("index_rows", "locations"), 1 << 24, "the number of tokens"),
    ("compress-hidden-prefill", rows_of("hidden", "locations"), 1 << 22, "the number of hidden states"),
    (
        "compress-hidden-decode",
        dict.fromkeys(["hidden", "main_wkv", "main_wgate", "index_wkv", "index_wgate"], 1),
        1 << 20,
        "the hidden size must be between 8 and 1048576",
    ),
    (
        "prepare_queries",
        rows_of("queries", "weights", "positions", "codes", "code_scales", "head_weights"),
        1 << 24,
        "tokens",
    ),
    ("plan-decode", rows_of("seq_lens", "slots", "page_table"), 1 << 24, "the batch size"),
    ("hash_route", {"weights": 1, "ids": 1}, 32, "experts per token must be between 6 and 32"),
    ("mask_routes", rows_of("ids"), (1 << 30) - 1, "fewer than 2\\^31 routes"),
    ("load_entries", rows_of("locations", "rows"), (1 << 31) - 1, "fewer than 2\\^31 rows"),
    ("store_entries", rows_of("locations", "rows", "positions"), (1 << 31) - 1, "fewer than 2\\^31 rows"),
]


@pytest.mark.parametrize(("name", "axes", "limit", "message"), LIMITS, ids=[f"{row[0]}-{row[2]}" for row in LIMITS])
def test_a_limit_is_accepted_and_the_next_size_is_not(name, axes, limit, message):
    call = record(name, CPU)
    before = call.copy()
    with pytest.raises(ValueError, match=message):
        resized(call, axes, limit + (8 if "hidden size" in message else 1)).run()
    call.expect_same_as(before, "after the refused call")
    # Measuring checks a call of an operator that takes a workspace, without running it.
    csakit.workspace_bytes(resized(call, axes, limit).run)


def test_results_are_not_allocated_for_sizes_past_the_limits():
    one = torch.ones(1, dtype=torch.int32)
    queries = csakit.Queries(torch.zeros(1, 1, 128).bfloat16(), torch.ones(1, 1))
    for call, message in (
        (lambda: csakit.plan_prefill(4, one, one, one, tokens=1 << 50), "tokens must be between 0 and 16777216"),
        (
            lambda: csakit.plan_prefill(4, one.long() << 50, one.long() << 50, one),
            "tokens must be between 0 and 16777216",
        ),
        (lambda: csakit.topk(torch.zeros(1, 8), 1 << 50), "k must be between 1 and 4096"),
        (lambda: csakit.topk(torch.zeros(1, 8), 4, pool=1 << 50), "pool must be between 1 and 4096"),
        (lambda: csakit.index_scores(queries, queries.codes[0], one, max_length=1 << 50), "between 0 and 1073741824"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_step_past_the_limit_takes_no_room():
    cache = csakit.PagedCache(small_layers(CPU, [0]), 1 << 25, 32, context=1 << 20)
    requests = [cache.add() for _ in range(32)]
    with pytest.raises(ValueError, match="at most 4194304 tokens, but this one has 4194305"):
        cache.extend(dict.fromkeys(requests[:4], 1 << 20) | {requests[4]: 1})
    with pytest.raises(ValueError, match="at most 4194304 tokens"):
        cache.reusable_step(1 << 40)
    assert cache.free_tokens == 1 << 25


@pytest.mark.parametrize(
    ("name", "limit"), [("tokens", 1 << 32), ("requests", 1 << 20), ("context", 1 << 30), ("drafts", 1024)]
)
def test_a_cache_past_a_limit_is_refused_before_it_is_allocated(name, limit):
    with pytest.raises(ValueError, match=f"{name} must be between . and {limit}"):
        csakit.PagedCache(small_layers(CPU, [4]), **{"tokens": 256} | {name: limit + 1})


@pytest.mark.parametrize("size", ["hidden_size", "query_rank", "output_rank", "max_context", "eps"])
def test_a_config_with_a_negative_size_is_refused(size):
    with pytest.raises(ValueError, match=size):
        csakit.ModelConfig(**{size: -8})
