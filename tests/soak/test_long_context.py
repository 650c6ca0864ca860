"""A request from its first token to its last, through the layer and its cache, with the check of `csakit run`."""

import pytest
import torch

import csakit
from csakit.cli.check import Check
from csakit.cli.hidden import SeededHidden
from csakit.cli.job import Job
from tests.core.harness import on_best_paths
from tests.layer.cases import SMALL


def check_from_start_to_finish(device, config, ratio, tokens, chunk):
    """Sampled tokens are compared with the reference. Every token's output must be finite, and its picks in order."""
    __tracebackhide__ = True
    layer = csakit.AttentionLayer.seeded(config, ratio, device=device)
    job = Job(layer, SeededHidden(1, tokens, config.hidden_size, batched=False), "fp8", 32, chunk, keeps_results=False)
    check, columns = Check(job), torch.arange(config.k, device=device)
    for part in job.chunks():
        check.observe(part)
        assert part.output.isfinite().all(), f"the output from token {part.start}"
        if part.picks is not None:
            picks = part.picks[0]
            seen = (part.start + 1 + torch.arange(len(picks), device=device)[:, None]) // 4
            rising = (picks.diff(prepend=torch.full_like(seen, -1)) > 0) & (picks < seen)
            assert torch.where(columns < seen, rising, picks == -1).all(), f"the picks from token {part.start}"
    assert [job.cache.length(request) for request in job.requests] == [tokens]
    findings = check.findings()
    assert all(finding.passed for finding in findings.values()), findings
    assert ("picks" in findings) == (ratio == 4)


@pytest.mark.soak
@pytest.mark.parametrize("ratio", [4, 128])
def test_a_million_tokens(cuda, ratio):
    """V4-Flash's heads and k, between small dense projections. The slower, portable path takes a quarter as many."""
    config = csakit.ModelConfig(hidden_size=512, query_rank=128, output_rank=16)
    check_from_start_to_finish(cuda, config, ratio, 1 << (20 if csakit.backend(cuda) == "sm90" else 18), 16384)


@on_best_paths
@pytest.mark.parametrize("ratio", [4, 128])
def test_a_short_context_in_the_same_way(device, ratio):
    check_from_start_to_finish(device, SMALL, ratio, 700, 256)
