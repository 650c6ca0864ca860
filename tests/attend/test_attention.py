import pytest
import torch

import csakit
from tests.attend.cases import Attention, Listed
from tests.core.harness import WILD, captured, ints, sanitized
from tests.core.properties import property_of
from tests.reference.compare import expect_same

FOLDED = {"normalize": True, "rotate": True, "unrotate": True}
WHOLE = [sanitized(False, id="split"), sanitized(True, id="whole")]


def usual(format, heads, lengths, k=192, **options):
    window = Listed.by_indices(format, 128, [min(length, 128) for length in lengths])
    return Attention(heads, window, Listed.by_indices(format, k, lengths, page_size=2, holes=0.05), **options)


@pytest.mark.parametrize("whole", WHOLE)
@pytest.mark.parametrize("format", ["fp8", "bf16"])
@pytest.mark.parametrize("heads", [9, 32, 72])
def test_every_kernel(device, heads, format, whole):
    usual(format, heads, [192, 0, 67], **FOLDED).check(device, batch_invariant=whole)


@pytest.mark.parametrize("heads", [1, 8, 17, 33, 64, 128])
@pytest.mark.parametrize("whole", [False, True])
def test_heads_need_no_padding(device, heads, whole):
    usual("fp8", heads, [192, 1]).check(device, batch_invariant=whole)


@pytest.mark.parametrize(("tokens", "heads"), [sanitized(34, 64), (50, 128), (70, 30), (300, 8), (300, 64), (420, 128)])
@pytest.mark.parametrize("format", ["fp8", "plain"])
def test_many_ragged_tokens(device, tokens, heads, format):
    lengths = torch.randint(-40, 330, (tokens,)).tolist()
    sample = None if device.type == "cuda" and tokens < 100 else [*range(0, tokens, 23), tokens - 1]
    usual(format, heads, lengths, k=300, **FOLDED).check(device, sample)


@pytest.mark.parametrize(("tokens", "heads"), [sanitized(20, 64), (10, 100), (36, 50), (17, 128), (60, 24), (33, 72)])
def test_two_to_four_blocks_share_a_token(device, tokens, heads):
    lengths = [500, 0, 64, 65, 130, *torch.randint(501, (tokens - 5,)).tolist()]
    usual("fp8", heads, lengths, k=500, gain=20.0, **FOLDED).check(device, [*range(6), tokens - 1])


@pytest.mark.parametrize(("tokens", "heads", "k"), [sanitized(140, 40, 64), (300, 128, 300)])
def test_room_to_decode_the_caches_changes_no_byte(cuda, tokens, heads, k):
    lengths = torch.randint(k + 1, (tokens,)).tolist()
    lists = (Listed.by_indices("fp8", width, lengths, pool=200, exponents=(119, 137)) for width in (128, k))
    case = Attention(heads, *lists, gain=2.0**-16, **FOLDED)
    roomy = case.check(cuda, [0, tokens - 1], batch_invariant=True)[0]
    cramped = csakit.sparse_attention(
        **case.arguments(cuda), batch_invariant=True, workspace=csakit.workspace(4096, cuda)
    )
    expect_same(cramped, roomy, "output")


@pytest.mark.parametrize("pages", [sanitized(9, id="few"), pytest.param(900, id="too_many")])
def test_decoding_the_listed_pages_of_a_large_cache_changes_no_byte(cuda, pages):
    tokens, page_size = 400, 32
    locations = (torch.randperm(1000)[:pages, None] * page_size + torch.arange(page_size)).flatten()
    locations[0] = 1001 * page_size - 1

    def listed(width):
        indices, lengths = (
            locations[torch.randint(len(locations), (tokens, width))],
            torch.randint(width + 1, (tokens,)),
        )
        chosen = [row[:length] for row, length in zip(indices, lengths, strict=True)]
        return Listed("fp8", page_size, 1001, chosen, {"indices": indices.int(), "lengths": lengths.int()})

    case = Attention(72, listed(100), listed(700), **FOLDED)
    roomy = case.check(cuda, [0, tokens - 1])[0]
    cramped = csakit.sparse_attention(**case.arguments(cuda), workspace=csakit.workspace(4096, cuda))
    expect_same(cramped, roomy, "output")


@pytest.mark.parametrize(("tokens", "heads"), [sanitized(20, 64), (40, 128), (100, 8), (200, 64)])
def test_a_few_long_lists_among_short_ones(device, tokens, heads):
    lengths = [0, 9000, 700, -1, 64, *torch.randint(100, (tokens - 6,)).tolist(), 2500]
    case = usual("fp8", heads, lengths, k=8192, **FOLDED)
    roomy = case.check(device, [*range(6), tokens - 2, tokens - 1])[0]
    expect_same(csakit.sparse_attention(**case.arguments(device)), roomy, "output with a workspace of its own")


@pytest.mark.parametrize(("tokens", "heads"), [sanitized(6, 16), (40, 64), (150, 128)])
@pytest.mark.parametrize("stated", [False, True])
def test_short_lists_in_a_wide_window(device, tokens, heads, stated):
    lengths = [0, 4100, 64, 65, -1, *torch.randint(300, (tokens - 5,)).tolist()]
    compressed = Listed.by_indices("fp8", 150, [0, 150, *torch.randint(151, (tokens - 2,)).tolist()], stated=stated)
    case = Attention(heads, Listed.by_indices("fp8", 4096, lengths), compressed)
    case.check(device, [*range(5), tokens - 1])


@pytest.mark.parametrize("tokens", [sanitized(270), 700])
def test_many_tokens_with_one_short_list(device, tokens):
    case = Attention(33, None, Listed.by_indices("plain", 50, torch.randint(51, (tokens,)).tolist()))
    case.check(device, None if device.type == "cuda" else [0, tokens - 1], batch_invariant=True)


@pytest.mark.parametrize("repeated", [0, 1])
def test_queries_may_repeat_along_a_dimension(device, repeated):
    case = usual("fp8", 64, [192, 70])
    one = case.queries.narrow(repeated, 0, 1)
    case.queries = one.expand_as(case.queries)
    arguments = case.arguments(device) | {"queries": one.to(device).expand_as(case.queries)}
    case.expect([csakit.sparse_attention(**arguments, batch_invariant=True)])


@pytest.mark.parametrize("flag", list(FOLDED))
@pytest.mark.parametrize("whole", [False, True])
def test_each_fold_alone(device, flag, whole):
    usual("fp8", 40, [100, 3], eps=0.5, **{flag: True}).check(device, batch_invariant=whole)


@pytest.mark.parametrize("width", [0, 1, 31, 65, 200])
@pytest.mark.parametrize("first", [True, False])
def test_one_list_of_any_width(device, width, first):
    only = Listed.by_indices("fp8", width, [width, width // 2], stated=False)
    for whole in (False, True):
        Attention(48, *((only, None) if first else (None, only)), sink=None).check(device, batch_invariant=whole)


@pytest.mark.parametrize("whole", WHOLE)
def test_page_tables_list_a_ring_and_all_entries(device, whole):
    requests, seen = [1, 0, 1, 2], [5, 128, 1000003, 0]
    window = Listed.by_table("fp8", seen, requests, 9, last=128)
    compressed = Listed.by_table("fp8", [0, 77, 900, -3], requests, 100, page_size=2)
    Attention(40, window, compressed, requests=ints(requests)).check(device, batch_invariant=whole)


def test_requests_have_equally_many_tokens_by_default(device):
    Attention(8, None, Listed.by_table("plain", [30, 31, 7, 8], [0, 0, 1, 1], 2)).check(device)


@pytest.mark.parametrize("exponent", [100, 127, 140])
def test_a_lone_entry_comes_back_exactly_for_every_code(device, exponent):
    codes = (torch.arange(448) % 254).to(torch.uint8)
    codes += codes >= 0x7F
    cache = csakit.new_cache(1, 512, page_size=1)
    cache[0, :448], cache[0, 576:584] = codes, exponent
    entries = csakit.Entries(cache.to(device), ints([[0]]).to(device), page_size=1)
    out = csakit.sparse_attention(torch.zeros(1, 1, 512, dtype=torch.bfloat16, device=device), entries)
    wanted = codes.view(torch.float8_e4m3fn).double() * 2.0 ** (exponent - 127)
    assert out[0, 0, :448].tolist() == wanted.tolist()


def test_8192_entries(device):
    compressed = Listed.by_table("fp8", [8192, 130], [0, 1], 4096, page_size=2)
    Attention(16, Listed.by_indices("fp8", 128, [128, 128]), compressed).check(device)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("gain", "scale"), [(60.0, 512**-0.5), (2.0, -0.3), (2.0, 0.0)])
def test_logits_far_apart(device, gain, scale, whole):
    usual("fp8", 64, [192, 40], gain=gain, scale=scale).check(device, batch_invariant=whole)


@pytest.mark.parametrize(("exponent", "gain"), [(100, 2.0), (150, 2.0**-29)])
def test_scales_far_from_one(device, exponent, gain):
    entries = Listed.by_indices("fp8", 70, [70], exponents=(exponent, exponent + 3))
    for whole in (False, True):
        Attention(64, entries, None, gain=gain).check(device, batch_invariant=whole)


@pytest.mark.parametrize("whole", [False, True])
def test_infinite_sinks(device, whole):
    sink = torch.tensor([-torch.inf, torch.inf, 0, 200] * 10)
    output, _, _ = usual("fp8", 40, [100, 0], sink=sink).check(device, batch_invariant=whole)
    assert (output[:, 1::4] == 0).all()


@pytest.mark.parametrize("whole", [False, True])
def test_nan_stays_in_its_head(device, whole):
    case = usual("fp8", 64, [192] * 3, **FOLDED)
    clean = case.run(device, batch_invariant=whole)[0]
    case.queries[1, 11, 500] = torch.nan
    spoiled = case.run(device, batch_invariant=whole)[0]
    assert spoiled[1, 11].isnan().all()
    spoiled[1, 11] = clean[1, 11]
    expect_same(spoiled, clean, "output")


@pytest.mark.parametrize("heads", [16, 64])
def test_batch_invariance(device, heads):
    arguments = usual("fp8", heads, [192, 9, 100] * 50).arguments(device)
    together = csakit.sparse_attention(**arguments, batch_invariant=True)
    for name in ("window", "compressed"):
        entries = vars(arguments[name])
        arguments[name] = csakit.Entries(**entries | {key: entries[key][-1:] for key in ("indices", "lengths")})
    alone = csakit.sparse_attention(**arguments | {"queries": arguments["queries"][-1:]}, batch_invariant=True)
    expect_same(alone, together[-1:], "output")


@pytest.mark.parametrize("whole", WHOLE)
def test_wild_contents_reach_no_memory(device, whole):
    wild, cache = ints(WILD).to(device), csakit.new_cache(3, 512, page_size=16, device=device)
    table = wild.repeat(2, 1)
    window = csakit.Entries(cache, lengths=wild, page_table=table, last=100, page_size=16)
    compressed = csakit.Entries(cache, wild.repeat(len(wild), 20), wild.flip(0), page_size=16)
    queries = torch.ones(len(wild), 64, 512, dtype=torch.bfloat16, device=device)
    options = {"positions": wild, "freqs": csakit.rotary_table(4, device=device), "batch_invariant": whole} | FOLDED
    for requests in (wild, wild * 0):
        assert (csakit.sparse_attention(queries, window, compressed, requests=requests, **options) == 0).all()


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_graph_replays_at_other_lengths(cuda, tokens):
    case = usual("fp8", 64, torch.randint(193, (tokens,)).tolist(), **FOLDED)
    arguments = case.arguments(cuda)
    lengths = arguments["compressed"].lengths
    real, out = lengths.clone(), torch.empty_like(arguments["queries"])
    csakit.sparse_attention(**arguments)
    lengths.zero_()
    replay = captured(lambda: csakit.sparse_attention(**arguments, out=out))
    lengths.copy_(real)
    replay()
    case.expect([out])


@property_of("sparse_attention")
def test_any_call(device, draw):
    heads, format = draw.choice([64, 128, *draw.sizes(2, 1, 128)]), draw.choice(["fp8", "fp8", "bf16", "plain"])
    tokens = draw.size(1, 300 if device.type == "cuda" else 1 + 128 // heads)
    requests = [*draw.choices(range(3), k=tokens - 1), 2]

    def listed(most):
        width, page_size = draw.size(0, most), draw.choice([1, 2, 64, 256])
        lengths = [draw.choice([width + 1 - n, n - 1]) for n in draw.sizes(tokens, 0, width + 2)]
        if draw.flip(0.7):
            options = {"holes": draw.choice([0, 0, 0.5, 0.98]), "stated": draw.flip(), "pool": 300}
            return Listed.by_indices(format, width, lengths, page_size=page_size, **options)
        last = draw.choice([0, draw.size(0, width)])
        lengths = [length * draw.choice([1, 999]) for length in lengths]
        return Listed.by_table(format, lengths, requests, width // page_size + 1, page_size=page_size, last=last)

    lists = [listed(200), listed(1200)]
    if draw.flip(0.2):
        lists[draw.randrange(2)] = None
    options = {name: draw.flip(0.7) for name in FOLDED} | draw.choice([{}, {"sink": None}])
    if any(each and "page_table" in each.arguments for each in lists):
        options["requests"] = ints(requests)
    sample = draw.sample(range(tokens), min(tokens, 6))
    Attention(heads, *lists, **options).check(device, sample, batch_invariant=draw.flip(0.3))


_CACHE, _INDICES = csakit.new_cache(1, 512), torch.zeros(2, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": None}, "give window_cache, compressed_cache or both"),
        ({"window": csakit.Entries(_CACHE)}, "either window_indices or window_page_table"),
        ({"window": csakit.Entries(_CACHE, page_table=_INDICES)}, "window_page_table needs window_lengths"),
        ({"window": csakit.Entries(_CACHE, _INDICES, last=2)}, "window_last needs window_page_table"),
        ({"window": csakit.Entries(_CACHE, None, _INDICES[:, 0], _INDICES, last=300)}, "holds only 256"),
        ({"window": csakit.Entries(_CACHE, _INDICES, page_size=32)}, "window_cache"),
        ({"compressed": csakit.Entries(torch.zeros(4, 512).bfloat16(), _INDICES)}, "the same format"),
        ({"queries": torch.zeros(2, 129, 512).bfloat16()}, "number of heads"),
        ({"rotate": True}, "needs freqs and positions"),
        ({"scale": torch.nan}, "scale must be finite"),
    ],
)
def test_refusals(changes, message):
    sound = {"queries": torch.zeros(2, 8, 512).bfloat16(), "window": csakit.Entries(_CACHE, _INDICES)}
    with pytest.raises(ValueError, match=message):
        csakit.sparse_attention(**sound | changes)
