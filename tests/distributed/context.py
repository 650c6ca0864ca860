"""A sharded context against the same context on one device. Whatever another rank holds is poison here."""

from dataclasses import replace

import torch
import torch.distributed as dist

import csakit
from csakit.integrations.distributed import Shards, sharded_attention, sharded_topk
from tests.attend.cases import Attention, Listed
from tests.core.harness import POISON, WILD, ints
from tests.distributed.watch import Allocations, Exchanges, never_waiting, place
from tests.reference import indexer
from tests.reference.bounds import Bounds
from tests.reference.compare import expect_same, expect_within
from tests.select.cases import Scoring

FOLDED = {"normalize": True, "rotate": True, "unrotate": True}


def own_pages(shards, cache, table):
    """This rank's cache and table. Its pages get new numbers, and it may have none."""
    used, own_table = table[:, shards.rank :: shards.size].cpu().unique(return_inverse=True)
    return cache[used.long().to(cache.device)], own_table.int().to(table.device)


def own_keys(shards, arguments):
    keys, table = own_pages(shards, arguments["keys"], arguments["page_table"])
    return arguments | {"keys": keys, "page_table": table}


def expect_picks(shards, arguments, k):
    __tracebackhide__ = True
    wanted = torch.empty(len(arguments["lengths"]), k, dtype=torch.int32, device=arguments["keys"].device)
    csakit.index_topk(**arguments, k=k, positions_out=wanted)
    own = own_keys(shards, arguments)
    picks = sharded_topk(shards, **own, k=k)
    expect_same(picks.positions, wanted, "positions [token, pick]")

    page_size, requests = own["page_size"], own["requests"]
    table = torch.full_like(arguments["page_table"], -1)
    table[:, shards.rank :: shards.size] = own["page_table"]
    mapped = indexer.locations(wanted.cpu(), table.cpu(), page_size, None if requests is None else requests.cpu())
    packed = mapped.gather(1, (mapped < 0).int().argsort(dim=1, stable=True))
    expect_same(picks.locations, packed, "locations [token, pick]")
    expect_same(picks.counts, (mapped >= 0).sum(1).int(), "counts")


def selections_are_exact(device):
    lengths = [0, 1, 15, 16, 17, 40, 41, 48, 49, 130, 1500, 997]
    for format in ("fp8", "fp4", "bf16"):
        expect_picks(Shards(), Scoring(format, lengths, 2, heads=8, page_size=16).arguments(device), 40)
    long = Scoring("fp8", [20000, 700, 19999], [0, 1, 0], heads=8).arguments(device)
    for k in (1, 512, 4096):
        expect_picks(Shards(), long, k)
    for max_length in (0, 70, 9001):
        expect_picks(Shards(), long | {"max_length": max_length}, 100)


def ties_and_nan_rank_as_on_one_device(device):
    case = Scoring("fp8", [600] * 6, 6, heads=2, page_size=16, exact=True)
    case.keys = case.keys[torch.randint(5, (len(case.keys),))]
    scales = torch.tensor([1.0] * 17 + [torch.nan, torch.inf, torch.inf])[torch.randint(20, (len(case.keys), 1))]
    case.keys[:, :128] = case.keys[:, :128].masked_fill(case.keys[:, :128] == POISON, 0) & 0x7F
    case.keys[:, 128:] = scales.view(torch.uint8)
    case.queries[..., :128] &= 0x7F
    case.weights = torch.tensor([[0.0, 0], [1, 1], [-1, -1], [1, -1], [torch.nan, 1], [-torch.inf, -1]])
    arguments = case.arguments(device)
    scores = csakit.index_scores(**arguments)[:, :600]
    assert all(kind.any() for kind in (scores.isnan(), scores == torch.inf, scores == -torch.inf, scores == 0))
    for k in (7, 60, 300, 590):
        expect_picks(Shards(), arguments, k)


def ranks_without_entries_select(device):
    arguments = Scoring("fp8", [16, 9, 0], heads=8, page_size=16).arguments(device)
    expect_picks(Shards(), arguments, 12)
    wild = Scoring("fp8", [80] * len(WILD), heads=8, page_size=16).arguments(device)
    expect_picks(Shards(), wild | {"lengths": ints(WILD).to(device)}, 12)
    none = csakit.Queries(*(each if each is None else each[:0] for each in arguments["queries"]))
    picks = sharded_topk(Shards(), **arguments | {"queries": none, "lengths": arguments["lengths"][:0]}, k=12)
    assert [list(each.shape) for each in picks] == [[0, 12], [0, 12], [0]]


def own_entries(shards, case, device):
    arguments = case.arguments(device)
    window, compressed = arguments["window"], arguments["compressed"]
    if window is not None and shards.rank < shards.size - 1:
        window = replace(window, cache=torch.full_like(window.cache, POISON))
    if compressed.page_table is not None:
        cache, table = own_pages(shards, compressed.cache, compressed.page_table)
        compressed = replace(compressed, cache=cache, page_table=table)
    else:
        foreign = compressed.indices // compressed.page_size % shards.size != shards.rank
        compressed = replace(compressed, indices=compressed.indices.masked_fill(foreign, -1))
    return arguments | {"window": window, "compressed": compressed}


def own_heads(shards, arguments):
    queries, sink = arguments["queries"], arguments["sink"]
    sink = None if sink is None else sink.chunk(shards.size)[shards.rank]
    return arguments | {"queries": queries.chunk(shards.size, 1)[shards.rank], "sink": sink, "split_heads": True}


def expect_attention(shards, case, device):
    __tracebackhide__ = True
    arguments = own_entries(shards, case, device)
    whole, part = (sharded_attention(shards, **each) for each in (arguments, own_heads(shards, arguments)))
    for token in range(case.tokens):
        wanted = case.wanted(token, roundings=2)[0]
        expect_within(whole[token], wanted, f"token {token} [head, channel]")
        own = wanted.through(lambda end: end.chunk(shards.size)[shards.rank])
        expect_within(part[token], own, f"token {token} [own head, channel]")
    if dist.is_initialized():
        first = whole.clone()
        dist.broadcast(first.view(torch.uint8), 0)
        expect_same(whole, first, "the output beside rank 0's")


def attention_counts_window_and_sink_once(device):
    for format, options in (("fp8", FOLDED), ("bf16", {"sink": None}), ("fp8", {"gain": 40.0})):
        window = Listed.by_indices(format, 24, [24, 0, 3, 0, 0])
        compressed = Listed.by_indices(format, 70, [70, 33, 0, 1, 0], holes=0.05)
        expect_attention(Shards(), Attention(6, window, compressed, **options), device)
    window, compressed = (Listed.by_indices("fp8", 20, [20, 2], stated=False) for _ in "wc")
    expect_attention(Shards(), Attention(6, window, compressed), device)
    expect_attention(Shards(), Attention(6, None, compressed), device)


def attention_follows_page_tables(device):
    """As at ratio 128. With a table one page wide, only the first rank has a cache."""
    for width, lengths in ((25, [0, 1, 2, 3, 50, 37]), (1, [0, 1, 2, 2, 1, 0])):
        for requests in ([0, 0, 0, 1, 1, 1], [1, 0, 1, 1, 0, 0]):
            window = Listed.by_table("fp8", [5, 128, 1000, 0, 9, 17], requests, 3, last=20)
            compressed = Listed.by_table("fp8", lengths, requests, width, page_size=2)
            stated = {"requests": ints(requests)} if requests[0] else {}
            expect_attention(Shards(scratch_bytes=300_000), Attention(6, window, compressed, **stated), device)


def scratch_is_bounded(device):
    """Tables differ in width, so ranks score in different chunks, and must still make the same exchanges."""
    shards = Shards(scratch_bytes=1 << 20)
    arguments = Scoring("fp8", range(40000, 40060), 60, heads=1, page_size=8192).arguments(device)
    expect_picks(shards, arguments, 128)
    expect_picks(Shards(scratch_bytes=1), Scoring("fp4", [90] * 4, 2, heads=8, page_size=16).arguments(device), 20)
    own = own_keys(shards, arguments)
    with Allocations() as seen:
        picks = sharded_topk(shards, **own, k=128)
    assert shards.scratch_bytes // 4 < seen.peak - sum(each.nbytes for each in picks) <= shards.scratch_bytes

    entries = own_entries(shards, Attention(6, None, Listed.by_indices("fp8", 4, [4] * 100)), device)
    for each in (entries, own_heads(shards, entries)):
        with Allocations() as seen:
            out = sharded_attention(shards, **each)
        assert shards.scratch_bytes // 8 < seen.peak - out.nbytes <= shards.scratch_bytes


def exchanges_are_as_documented(device):
    shards, tokens, k, heads = Shards(), 3, 32, 6
    others = shards.size - 1
    keys = own_keys(shards, Scoring("fp8", [300] * tokens, heads=8).arguments(device))
    entries = own_entries(shards, Attention(heads, None, Listed.by_indices("fp8", k, [k] * tokens)), device)
    for call, count, received in (
        (lambda: sharded_topk(shards, **keys, k=k), 1, 8 * k),
        (lambda: sharded_attention(shards, **entries), 1, 1028 * heads),
        (lambda: sharded_attention(shards, **own_heads(shards, entries)), 2, 2052 * heads // shards.size),
    ):
        with Exchanges() as seen:
            call()
        assert (seen.count, seen.received) == (count * dist.is_initialized(), tokens * others * received)


def a_subgroup_works_alone(device):
    rank, size = place()
    if size < 3:
        return
    group = dist.new_group([0, 2])
    if rank != 1:
        shards = Shards(group)
        assert (shards.rank, shards.size) == (rank // 2, 2)
        expect_picks(shards, Scoring("fp8", [300, 20], heads=8, page_size=16).arguments(device), 30)


class Request:
    """One request's caches and state, whole or as one rank's shard, with a spare page that nothing may write."""

    def __init__(self, compressors, pages, shards=None):
        device = compressors[0].ape.device
        self.shards = shards
        width = pages if shards is None else -(-pages // shards.size)
        self.table = torch.arange(width, 0, -1, dtype=torch.int32, device=device)[None]
        self.slots = torch.zeros(1, dtype=torch.int32, device=device)
        self.branches = [each.branch(each.new_state(1), each.new_cache(width + 1)) for each in compressors]
        self.freqs = csakit.rotary_table(512, device=device)

    def write(self, hidden, length, prefill=False):
        table = self.table if self.shards is None else self.shards.plan_table(self.table)
        if prefill:
            plan = csakit.plan_prefill(4, length, length, self.slots, table, page_size=16)
        else:
            plan = csakit.plan_decode(4, length, self.slots, table, page_size=16)
        csakit.compress(hidden, plan, *self.branches, freqs=self.freqs)
        return plan

    def decode(self, length, hidden, index_queries, weights, queries):
        plan, (main, index) = self.write(hidden, length), self.branches
        prepared = csakit.prepare_queries(index_queries, weights, plan.positions, self.freqs)
        arguments = prepared, index.cache, plan.lengths, 24, self.table
        if self.shards is None:
            positions = plan.lengths.new_empty((1, 24))
            locations = csakit.index_topk(*arguments, page_size=16, positions_out=positions)
            entries = csakit.Entries(main.cache, locations, page_size=16)
            return positions, csakit.sparse_attention(queries, None, entries)
        picks = sharded_topk(self.shards, *arguments, page_size=16)
        entries = csakit.Entries(main.cache, picks.locations, picks.counts, page_size=16)
        return picks.positions, sharded_attention(self.shards, queries, None, entries, split_heads=True)


def ranks_write_their_own_pages_and_decode(device):
    """The steps cross into a page of another rank. With NCCL they are replays of one graph."""
    shards, pages, prompt = Shards(), 5, 253
    compressors = [csakit.Compressor(64, 4, width, page_size=16, device=device) for width in (512, 128)]
    whole, shard = Request(compressors, pages), Request(compressors, pages, shards)
    length = ints([prompt]).to(device)
    hidden = torch.randn(prompt, 64).bfloat16().to(device)
    for each in (whole, shard):
        each.write(hidden, length, prefill=True)

    shapes = [1, 64], [1, 8, 128], [1, 8], [1, 6, 512]
    *inputs, queries = (torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    own_queries, graph = queries.chunk(shards.size, 1)[shards.rank], None
    for _ in range(9):
        length += 1
        for each in (*inputs, queries):
            each.copy_(torch.randn(each.shape))
        positions, output = whole.decode(length, *inputs, queries)
        if graph is None:
            with never_waiting(device) as capturable:
                got = shard.decode(length, *inputs, own_queries)
        else:
            graph.replay()
        expect_same(got[0], positions, "positions")
        # Either side rounds its weights and its output, and ranks their partial outputs: each by 2^-8 of an entry.
        largest = csakit.load_entries(whole.branches[0].cache, torch.arange(16, 96, device=device), page_size=16)
        radius = 5 * 2.0**-8 * largest.abs().amax(0).cpu().double()
        expect_within(got[1], Bounds.around(output.chunk(shards.size, 1)[shards.rank].cpu(), radius), "output")
        if graph is None and capturable:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                got = shard.decode(length, *inputs, own_queries)

    held = shard.table[0, : shards.own_pages(pages)].long()
    for mine, all_pages in zip(shard.branches, whole.branches, strict=True):
        wanted = torch.zeros_like(mine.cache)
        wanted[held] = all_pages.cache[whole.table[0, shards.rank :: shards.size].long()]
        assert wanted[held].any(1).all()
        expect_same(mine.cache, wanted, "this rank's cache [page, byte]")


CHECKS = [
    selections_are_exact,
    ties_and_nan_rank_as_on_one_device,
    ranks_without_entries_select,
    attention_counts_window_and_sink_once,
    attention_follows_page_tables,
    scratch_is_bounded,
    exchanges_are_as_documented,
    a_subgroup_works_alone,
    ranks_write_their_own_pages_and_decode,
]
