"""The sweep: its rows, and that each variant really changes the work."""

from dataclasses import replace

import pytest
import torch

from csakit.bench import inputs, layer_cases, measure, rows, timing
from csakit.bench.limits import H100
from csakit.bench.sweep import sweep
from csakit.bench.timing import Timing
from csakit.bench.variant import Variant
from csakit.layer.config import MODELS, ModelConfig
from tests.cli.command import assert_refused, command
from tests.core.harness import on_best_paths

CPU = torch.device("cpu")
TINY = Variant(model="tiny", k=64)
VARIANTS = [
    *(replace(TINY, spread=spread) for spread in ("ragged", "empty", "skewed")),
    replace(TINY, roomy=True),
    replace(TINY, format="fp4"),
    replace(TINY, drafts=5),
]


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0)
    monkeypatch.setattr(rows, "_CPU_LAYERS", 1)
    monkeypatch.setitem(MODELS, "tiny", ModelConfig(hidden_size=64, query_rank=16, heads=2, groups=1, output_rank=16))


def names(seed):
    return [row.name for row in sweep(seed)]


def test_a_seed_fixes_the_rows_and_another_changes_them():
    assert names(1) == names(1) == command("bench", "--sweep", "1", "--list").out.split()
    assert len(set(names(1)) & set(names(2))) < len(names(1)) // 10


@pytest.mark.parametrize("seed", range(3))
def test_every_feature_is_drawn_small_and_large(seed):
    drawn = names(seed)
    features = "ragged", "empty", "skewed", "roomy", "pro", "k1024", "k2048", "kpool", "online", "drafts", "fp4"
    for feature in (*features, *inputs.DISTRIBUTIONS, "dropin/", "layer/"):
        assert sum(feature in name for name in drawn) >= 2, feature


def test_a_name_reproduces_its_row():
    name = next(name for name in names(5) if name.startswith("topk/"))
    outcome = command("bench", "--device", "cpu", "--sweep", "5", "--no-peers", name)
    assert (outcome.status, outcome.out.count("topk/")) == (0, 1)
    assert_refused(command("bench", "--sweep", "6", name), name)


@on_best_paths
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.suffix)
def test_picks_follow_the_lengths_and_stay_in_each_requests_pages(device, variant):
    for row in (rows.core(9, 1300, variant), rows.select_decode(9, 325, variant), rows.topk(9, 325, variant=variant)):
        case = row.case(device)
        case(0)
        lengths = case.plan.lengths if hasattr(case, "plan") else case.lengths
        assert int(lengths.max()) == 325
        assert (case.out >= 0).sum(1).tolist() == lengths.clamp(max=64).tolist()
        assert case.table.shape[1] == (4096 if variant.roomy else 6)
        for pages, picks in zip(case.table, case.out.view(9, -1), strict=True):
            assert torch.isin(picks[picks >= 0] // 64, pages).all()


@on_best_paths
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.suffix)
def test_every_variant_is_timed(device, variant):
    for row in (
        rows.index(3, 700, variant),
        rows.compress(128, 64, "decode", 3, variant),
        rows.topk(3, 200, variant=variant),
        rows.attend("decode", 3, 2, 64, variant),
        rows.layer(4, "decode", 2, 30, variant),
        rows.layer(128, "prefill", 2, 30, variant),
    ):
        result = measure.measure(row, device, H100, ["torch"] if device == CPU else [])
        assert result.us > result.limit_us > 0
        assert not result.peer_errors


@pytest.mark.parametrize("step", ["decode", "prefill"])
def test_online_state_stores_entries(step):
    case = rows.compress(128, 64, step, 150, Variant(online=True)).case(CPU)
    case(0)
    assert case.branches[0][0].state.shape[1:] == (1, 3 * 512)
    assert case.caches[0][0].any()


def test_a_layers_limit_counts_its_weights():
    for ratio in (0, 4, 128):
        row = rows.layer(ratio, "prefill", 1, 3, TINY)
        case = row.case(CPU)
        assert isinstance(case, layer_cases.LayerPrefill)
        weights = [each for name, each in case.layer.named_parameters() if each.dim() == 2 and "weight" in name]
        assert row.work.bytes == 2 * sum(each.numel() for each in weights)


@pytest.mark.parametrize("manner", [Timing.EAGER, Timing.HOST])
def test_eager_timings_call_without_capturing(cuda, manner):
    captured = []
    timing.microseconds(lambda layer: captured.append(torch.cuda.is_current_stream_capturing()), 2, cuda, manner)
    assert captured == [False] * 19
