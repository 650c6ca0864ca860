"""The per-token and expert rows."""

import pytest
import torch

from csakit.bench import measure, peer_torch, rows, timing
from csakit.bench.limits import H100
from csakit.bench.per_token import KINDS
from tests.core.harness import on_best_paths

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0)
    monkeypatch.setattr(rows, "_CPU_LAYERS", 2)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("q_norm_rope", 357.9),
        ("rope", 44.7),
        ("k_store", 5.1),
        ("swiglu_quant", 168.8),
        ("swiglu", 201.3),
        ("hash_topk", 0.8),
    ],
)
def test_limits_on_an_h100(name, limit):
    (row,) = rows.matching([f"{name}/8192"])
    assert round(H100.limit(row.work), 1) == limit


@on_best_paths
@pytest.mark.parametrize("name", KINDS)
def test_every_row_runs(device, name):
    result = measure.measure(rows.per_token(name, 3), device, H100, ["torch"] if device == CPU else [])
    assert result.us > 0
    assert not result.peer_errors
    assert bool(result.peer_us) == (device == CPU and name not in ("q_indexer_fp4", "cache_copy"))


@pytest.mark.parametrize(
    ("name", "output"), [("q_norm_rope", 1), ("kv_norm_rope", 0), ("cache_load", 3), ("swiglu", 1)]
)
def test_the_cpu_peer_does_the_same_work(name, output):
    torch.manual_seed(0)
    case = rows.per_token(name, 3).case(CPU)
    theirs = peer_torch.call_for(case)(0)
    case(0)
    torch.testing.assert_close(case.arguments[0][output].view(theirs.shape), theirs, rtol=2**-6, atol=2**-6)
