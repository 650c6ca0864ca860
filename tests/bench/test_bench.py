import json
from functools import partial

import pytest
import torch

from csakit.bench import cases, inputs, measure, peer_torch, rows, timing
from csakit.bench.limits import H100
from csakit.bench.variant import Variant
from tests.cli.command import assert_refused, command
from tests.core.harness import on_best_paths

CPU = torch.device("cpu")
SMALL = [
    rows.index(5, 4096),
    rows.compress(4, 64, "decode", 5),
    rows.compress(128, 64, "decode", 130),
    rows.compress(4, 64, "prefill", 256),
    rows.compress(128, 64, "prefill", 256),
    rows.select_decode(2, 1024, Variant(drafts=4)),
    rows.select_decode(2, 1024, Variant(format="fp4")),
    rows.select_prefill(16, 1024),
    rows.prepare_queries(3),
    *(rows.topk(2, 1024, name) for name in inputs.DISTRIBUTIONS),
    *rows.dropin_compressor(5, 0),
    *rows.dropin_compressor(2, 130),
    rows.dropin_pypto(4, 128, 5, 64),
    rows.dropin_pypto(128, 512, 5, 64),
    *rows.dropin_selection(2, 1024),
    rows.dropin_contiguous_scores(8, 256, True),
    rows.compress_apart(64, 5),
    rows.core(2, 4096),
    rows.attend("decode", 2, 8, 64),
    rows.attend("prefill", 3, 8, 64),
    rows.dropin_attention(1),
]


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0)
    monkeypatch.setattr(rows, "_CPU_LAYERS", 2)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("index/1x8192", 7.1),
        ("index/256x32768", 99.3),
        ("core/16x131072", 32.8),
        ("attend/decode256/h64k512", 43.1),
        ("attend/decode64/h128k1024", 24.2),
        ("compress/pair/h4096/decode256", 7.7),
        ("compress/r128/h4096/prefill8192", 85.9),
        ("select/decode/64x32768", 92.3),
        ("select/prefill/512x8192", 42.6),
        ("topk/4096x8192", 44.7),
        ("q_indexer/8192", 68.2),
    ],
)
def test_limits_on_an_h100(name, limit):
    (row,) = rows.matching([name])
    assert round(H100.limit(row.work), 1) == limit


@on_best_paths
@pytest.mark.parametrize("row", SMALL, ids=lambda row: row.name)
def test_every_kind_of_row_runs(device, row):
    result = measure.measure(row, device, H100, ["torch"] if device == CPU else [])
    assert result.us > 0
    assert not result.peer_errors


def test_a_step_writes_both_caches_and_sees_its_whole_context():
    case = cases.Index(2, CPU, 8, 4096)
    assert case.plan.lengths.tolist() == [1024, 1023, 1023, 1023] * 2
    assert case.seq_lens.remainder(4).unique().tolist() == [0, 1, 2, 3]
    assert case.table.flatten().sort().values.equal(torch.arange(8 * 16).int())
    assert not case.queries[0].equal(case.queries[1])
    case(0)
    for used, unused in zip(*case.caches, strict=True):
        assert (used != unused).any(1).nonzero().flatten().tolist() == [0, 4]


@pytest.mark.parametrize("row", [SMALL[0], SMALL[5], SMALL[7], SMALL[9]], ids=lambda row: row.name)
def test_the_cpu_peer_makes_the_same_picks(row, monkeypatch):
    monkeypatch.setattr(peer_torch, "cpu_product", lambda: (torch.float32, 0))
    torch.manual_seed(0)
    case = row.case(CPU)
    case(0)
    theirs = peer_torch.call_for(case)(0).sort().values
    assert theirs.equal(case.out.sort().values.to(theirs.dtype))


@on_best_paths
def test_compressors_apart_write_the_pages_that_the_pair_does(device):
    caches = []
    for row in (rows.compress(4, 64, "decode", 5), rows.compress_apart(64, 5)):
        torch.manual_seed(0)
        case = row.case(device)
        case(0)
        caches.append(case.caches)
    for together, apart, unused in zip(caches[0][0], *caches[1][:2], strict=True):
        assert (apart != unused).any()
        assert (apart != unused).any(1).equal((together != unused).any(1))


def test_patterns_choose_rows():
    names = command("bench", "--list").out.split()
    assert len(names) == len(set(names)) == len(rows.ROWS)
    chosen = command("bench", "--list", "topk/1x*", "topk/1x2048", "q_indexer/64").out.split()
    assert chosen == ["topk/1x2048", "topk/1x8192", "topk/1x32768", "topk/1x262144", "q_indexer/64"]


def bench(tmp_path, *arguments):
    outcome = command("bench", "--device", "cpu", "--json", tmp_path / "rows.json", *arguments)
    return outcome, json.loads((tmp_path / "rows.json").read_text())


def test_results_are_printed_and_saved_and_heavy_rows_skipped(tmp_path):
    outcome, (result,) = bench(tmp_path, "topk/1x2048", "select/prefill/2048x*")
    assert outcome.status == 0
    assert result["name"] == "topk/1x2048"
    assert min(result["us"], result["limit_us"], result["peer_us"]["torch"]) > 0
    assert "select/prefill/2048x262144  skipped" in outcome.out
    assert "\x1b" not in outcome.out


def test_heavy_row_runs_if_named(tmp_path, monkeypatch):
    monkeypatch.setattr(rows.Row, "heavy", True)
    _, (result,) = bench(tmp_path, "topk/1x2048", "--no-peers")
    assert result["peer_us"] == {}


def test_the_compiled_peer_is_timed_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    _, (result,) = bench(tmp_path, "q_indexer/1", "--compiled")
    assert list(result["peer_us"]) == ["torch", "compiled"]


@pytest.mark.parametrize("row", [SMALL[0], rows.per_token("rope", 3)], ids=lambda row: row.name)
def test_the_compiled_peer_gives_the_eager_ones_results(row, monkeypatch):
    monkeypatch.setattr(peer_torch, "cpu_product", lambda: (torch.float32, 0))
    results = []
    for wrap in (lambda function: function, partial(torch.compile, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        results.append(peer_torch.call_for(row.case(CPU), wrap)(0).sort().values)
    torch.testing.assert_close(*results)


def fail(*arguments, **options):
    raise RuntimeError("[no kernel]\nimage")


def test_failing_peer_does_not_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(peer_torch, "call_for", fail)
    outcome, results = bench(tmp_path, "topk/1x2048", "topk/1x8192")
    assert (outcome.status, len(results)) == (0, 2)
    assert outcome.out.count("failed  RuntimeError: [no kernel] image") == 2


def test_failing_row_fails_the_run_but_not_the_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "topk", fail)
    outcome, (result,) = bench(tmp_path, "topk/1x2048", "q_indexer/1")
    assert (outcome.status, result["name"]) == (1, "q_indexer/1")


def test_bad_arguments_get_one_line(tmp_path):
    assert_refused(command("bench", "topk/*", "attention/[x"), "attention/[x")
    assert_refused(command("bench", "--json", tmp_path / "absent" / "rows.json"), "absent")
    assert_refused(command("bench", "--no-peers", "--plot", tmp_path / "rows.svg"), "peer")


def test_the_chart_names_each_row(tmp_path):
    outcome, _ = bench(tmp_path, "topk/1x2048", "q_indexer/1", "--plot", tmp_path / "rows.svg")
    assert outcome.status == 0
    assert all(name in (tmp_path / "rows.svg").read_text() for name in ("topk/1x2048", "q_indexer/1"))
