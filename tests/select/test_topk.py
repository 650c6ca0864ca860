"""Top-k is exact, so every comparison here is of whole outputs with no tolerance."""

import pytest
import torch

import csakit
from tests.core.harness import (
    COUNTER_BYTES,
    WILD,
    Guarded,
    Workspace,
    captured,
    ints,
    moved,
    past_4_gib,
    sanitized,
    spaced,
)
from tests.core.properties import property_of
from tests.reference import indexer
from tests.reference.compare import expect_same
from tests.select.distributions import DISTRIBUTIONS

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


def check(device, scores, k, lengths=None, *, workspace=None, before=0, after=0, what="picks", **options):
    """Runs top-k into guarded outputs, with NaN in every score that a row does not own."""
    __tracebackhide__ = True
    starts, table, offsets = (options.get(name) for name in ("starts", "page_table", "offsets"))
    positions = indexer.topk(scores, k, lengths, starts, options.get("pool", 1), options.get("seq_lens"))
    indices = positions
    if table is not None:
        indices = indexer.locations(positions, table, options.get("page_size", 64), options.get("requests"))
    if offsets is not None:
        indices = torch.where(positions < 0, -1, positions + offsets[:, None]).int()
    if lengths is not None:
        columns = torch.arange(scores.shape[1]) - (0 if starts is None else starts[:, None].long())
        scores = scores.masked_fill((columns < 0) | (columns >= lengths[:, None]), torch.nan)
        what = f"{what} of lengths {lengths[:24].tolist()}"
    out, positions_out = (Guarded(positions.shape, torch.int32, device, gap) for gap in (3, 0))
    csakit.topk(
        spaced(scores, device, before, after),
        k,
        out=out.tensor,
        positions_out=positions_out.tensor,
        workspace=workspace and workspace.tensor,
        **moved({"lengths": lengths, **options}, device),
    )
    expect_same(positions_out.read("positions"), positions, f"{what}, k = {k}, unmapped [row, column]")
    expect_same(out.read("indices"), indices, f"{what}, k = {k}, mapped [row, column]")
    if workspace:
        workspace.expect_clean()


def shuffled_table(batch, width):
    return torch.randperm(batch * width).int().view(batch, width)


@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [
        (513, 512, torch.float32),
        sanitized(2048, 512, torch.float32),
        (4097, 4096, torch.float32),
        (8192, 1024, torch.float32),
        (8193, 512, torch.float32),
        (16385, 2048, torch.float32),
        sanitized(40000, 512, torch.float32),
        (40000, 4096, torch.float32),
        (262144, 1024, torch.float32),
        sanitized(4097, 512, torch.bfloat16),
        (16385, 1, torch.bfloat16),
        (131072, 2048, torch.bfloat16),
    ],
    ids=str,
)
def test_every_distribution_together_and_alone(device, length, k, dtype):
    scores = torch.stack([make(length, k) for make in DISTRIBUTIONS.values()]).to(dtype)
    wanted = indexer.topk(scores, k)
    scores = scores.to(device)
    results = {"in a batch": csakit.topk(scores, k), "alone": torch.cat([csakit.topk(row[None], k) for row in scores])}
    for how, got in results.items():
        wrong = [name for name, bad in zip(DISTRIBUTIONS, (got.cpu() != wanted).any(1), strict=True) if bad]
        expect_same(got, wanted, f"{how}, {wrong} [distribution, column]")


@pytest.mark.parametrize("k", [1, 2, 31, 33, 100, 512, 1000, 1024, 2049, 4095, 4096])
@both_dtypes
def test_every_k_at_ragged_lengths(device, k, dtype):
    lengths = ints([0, -4, 1, k - 1, k, k + 1, 2 * k, 2048, 4097, 8191, 8192, 8193, 16385, 20000, 20001])
    check(device, torch.randn(len(lengths), 20000).to(dtype), k, lengths)


@pytest.mark.parametrize("name", ["normal", "crowded bin", "all equal"])
def test_millions_of_scores(device, name):
    check(device, DISTRIBUTIONS[name](3_000_001, 2048)[None], 2048)


@pytest.mark.parametrize(("rows", "width"), [(131, 3000), (300, 4096), (300, 9000), (140, 40000)])
def test_hundreds_of_rows(device, rows, width):
    makers = list(DISTRIBUTIONS.values())
    scores = torch.stack([makers[row % len(makers)](width, 512) for row in range(rows)])
    check(device, scores, 512, torch.randint(width + 1, (rows,)))


def test_more_than_65535_rows(device):
    scores, lengths = torch.randn(101, 12), torch.randint(13, (101,))
    source = torch.randint(101, (70000,))
    got = csakit.topk(scores[source].to(device), 3, lengths[source].to(device))
    expect_same(got, indexer.topk(scores, 3, lengths)[source], "picks [row, column]")


@pytest.mark.parametrize(
    "lengths", [[5], [600], sanitized([70001, 0, 513, 9000]), [262144, 100, 32769, 65535, 65537, 0, 8193]], ids=str
)
@pytest.mark.parametrize("width", [262144, 300_000])
@both_dtypes
def test_ragged_rows_in_a_wide_buffer(device, lengths, width, dtype):
    check(device, torch.randn(len(lengths), width).to(dtype), 512, ints(lengths))


@pytest.mark.parametrize("size", [COUNTER_BYTES, COUNTER_BYTES + 20_000, 16 << 20])
def test_any_workspace_serves_again_and_again(device, size):
    workspace = Workspace(size, device)
    for name in ["normal", "all equal", "crowded bin", "normal"]:
        scores = torch.stack([DISTRIBUTIONS[name](70000, 512) for _ in range(2)])
        check(device, scores, 512, ints([70000, 33000]), workspace=workspace, what=name)


@pytest.mark.parametrize("width", [sanitized(1001), 8195, sanitized(40001)])
@both_dtypes
def test_views_at_every_alignment(device, width, dtype):
    scores = torch.randn(8, width).to(dtype)
    scores[:, :9] += 8
    scores[:, -9:] += 8
    check(device, scores, 64, before=1, after=1)


@pytest.mark.parametrize("width", [sanitized(3000), 50000])
@both_dtypes
def test_starts_shift_the_window_but_not_the_positions(device, width, dtype):
    starts = ints([0, 1, 2, 3, 5, 7, 1001, width - 600, width - 100, width - 1, width, -1])
    scores = torch.randn(len(starts), width).to(dtype)
    check(device, scores, 512, torch.randint(width // 2, width, (len(starts),)), starts=starts)
    check(device, scores, 512, starts=starts.long())


def test_a_window_past_2_gib(device):
    start, scores = (1 << 30) - 20001, torch.randn(1, 20000)
    wide = past_4_gib(device).view(torch.float32)[None, : 1 << 30]
    wide[:, start : start + 20000] = scores.to(device)
    got = csakit.topk(wide, 512, ints([20000]).to(device), starts=ints([start]).to(device))
    expect_same(got, indexer.topk(scores, 512), "picks [row, column]")


@pytest.mark.parametrize(("width", "page_size"), [(3000, 1), sanitized(3000, 64), (40000, 16), (40000, 256)])
def test_page_table(device, width, page_size):
    scores, lengths = torch.randn(6, width), ints([width, 0, 300, 512, 513, width - 77])
    pages = -(-width // page_size)
    for batch in (6, 3, 1):
        check(device, scores, 512, lengths, page_table=shuffled_table(batch, pages), page_size=page_size)
    requests = ints([3, 3, 0, 2, 0, 1], torch.int64)
    check(device, scores, 512, lengths, page_table=shuffled_table(4, pages), page_size=page_size, requests=requests)


def test_offsets_leave_padding_alone(device):
    check(device, torch.randn(4, 2000), 512, ints([2000, 7, 0, 513]), offsets=ints([100, 1 << 30, 5, 0]))


def test_pool_example(device):
    options = {"lengths": ints([2]), "seq_lens": ints([11]), "offsets": ints([100])}
    got = csakit.topk(torch.zeros(1, 9, device=device), 128, pool=4, **moved(options, device))
    expect_same(got, ints([[*range(100, 111), *[-1] * 504]]), "picks [row, column]")


@pytest.mark.parametrize(
    ("pool", "k", "width"), [sanitized(4, 512, 4096), (16, 160, 4096), (3, 7, 50), (8, 256, 40000)]
)
@pytest.mark.parametrize("mapping", ["none", "offsets", "table"])
def test_pools(device, pool, k, width, mapping):
    lengths = ints([width - 9, 0, 1, k - 1, k, k + 1, width // 2])
    rows = len(lengths)
    options = {"pool": pool, "starts": torch.randint(9, (rows,))}
    if mapping == "offsets":
        options["offsets"] = torch.randint(1 << 20, (rows,))
    if mapping == "table":
        options.update(page_table=torch.randint(1 << 30, (rows, width * pool), dtype=torch.int32), page_size=1)
    scores = torch.randn(rows, width)
    check(device, scores, k, lengths, **options)
    check(device, scores, k, lengths, seq_lens=lengths * pool + (torch.arange(rows) + pool - 1) % pool, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [2000, 40000])
def test_junk_lengths_starts_requests_and_pages(device, width):
    wild = ints([*WILD, 2**32 + 600, -(2**32) + 600, 2**63 - 1, -(2**63)], torch.int64)
    scores = torch.randn(len(wild), width)
    table = shuffled_table(len(wild), width // 64 - 3)
    table[:, 3 : 3 + len(WILD)] = ints(WILD)
    check(device, scores, 512, wild, page_table=table)
    check(device, scores, 512, starts=wild)
    check(device, scores, 512, page_table=table, requests=wild)


@pytest.mark.parametrize("shape", [(0, 100), (3, 0)], ids=str)
def test_no_rows_or_no_scores(device, shape):
    got = csakit.topk(torch.zeros(shape, device=device), 4)
    expect_same(got, torch.full((shape[0], 4), -1, dtype=torch.int32), "picks")


@pytest.mark.parametrize("rows", [2, 40])
def test_graph_replays_at_other_lengths(cuda, rows):
    scores = torch.randn(rows, 70000)
    on_device, lengths = scores.to(cuda), torch.full((rows,), 600, device=cuda)
    out = torch.empty(rows, 512, dtype=torch.int32, device=cuda)
    replay = captured(lambda: csakit.topk(on_device, 512, lengths, out=out))
    for longest in (70000, 100, 9000, 70000):
        wanted = torch.randint(longest // 2, longest + 1, (rows,))
        lengths.copy_(wanted)
        replay()
        expect_same(out, indexer.topk(scores, 512, wanted), f"picks of lengths {wanted.tolist()}")


@property_of("topk")
def test_any_call(device, draw):
    rows, k = draw.size(1, 300), draw.size(1, 4096)
    width = draw.size(1, 600_000 // rows)
    kinds = [DISTRIBUTIONS[name](width, k) for name in draw.sample(list(DISTRIBUTIONS), 3)]
    scores = torch.stack(draw.choices(kinds, k=rows)).to(draw.choice([torch.float32, torch.bfloat16]))
    lengths = draw.indices([draw.choice([width + 2 - n, n - 1]) for n in draw.sizes(rows, 0, width + 2)])
    options = {"starts": draw.indices(draw.sizes(rows, 0, width + 1)) - 1} if draw.flip(0.3) else {}
    if draw.flip(0.3):
        options.update(pool=draw.size(1, 8), seq_lens=draw.choice([None, draw.indices(draw.sizes(rows, 0, 99))]))
    if draw.flip():
        size = 1 << draw.randrange(9)
        table = shuffled_table(3, draw.size(1, width * options.get("pool", 1) // size + 2)) - 2
        options.update(page_table=table, page_size=size, requests=draw.indices(torch.randint(-1, 4, (rows,))))
    elif draw.flip():
        options["offsets"] = draw.indices(draw.sizes(rows, 0, 1 << 30))
    check(device, scores, k, lengths if options or draw.flip(0.8) else None, **options)


@pytest.mark.parametrize(("rows", "width"), [(4, 8000), (4, 30000), (4, 300_000), (70, 40000)])
def test_lengths_and_offsets_that_the_call_before_is_still_writing(cuda, rows, width):
    """A kernel may start before the one ahead of it ends. Here that one's picks are its lengths and offsets."""
    k = 100
    first, second = torch.zeros(rows, width, device=cuda), torch.randn(rows, width)
    on_device, bounds = second.to(cuda), torch.zeros(rows, 1, dtype=torch.int32, device=cuda)
    picks = torch.empty(rows, k, dtype=torch.int32, device=cuda)

    def both():
        csakit.topk(first, 1, out=bounds)
        csakit.topk(on_device, k, bounds[:, 0], offsets=bounds[:, 0], out=picks)

    both()
    replay = captured(both)
    for lengths in torch.randint(k, width, (5, rows)):
        first.zero_().scatter_(1, lengths[:, None].to(cuda), 1)
        replay()
        expect_same(picks.cpu(), indexer.topk(second, k, lengths) + lengths[:, None].int(), "picks")
