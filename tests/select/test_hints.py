"""The schedule and the plan that other packages' kernels read. tests/dropin has their edges and worked examples."""

import torch

from csakit.ops.library import native
from tests.core.harness import Guarded
from tests.core.properties import property_of
from tests.reference import hints


@property_of("schedule_scores")
def test_any_schedule(device, draw):
    rows, parts, remainder_last = draw.size(0, 3000), draw.size(1, 300), draw.flip()
    lengths = [length - 2 for length in draw.sizes(rows, 0, 4_000_000 // (rows + 1))]
    schedule = Guarded((parts + 1, 2), torch.int32, device)
    native.schedule_scores(draw.indices(lengths).to(device), schedule.tensor, remainder_last)
    assert schedule.read("schedule").tolist() == hints.schedule(lengths, parts, remainder_last)


@property_of("plan_topk")
def test_any_topk_plan(device, draw):
    rows, threshold = draw.size(0, 3000), draw.choice([-1, -1, draw.size(0, 1 << 20)])
    lengths = torch.randint(-9, draw.size(30_000, 1 << 20), (rows,))
    plan = Guarded((rows + 1, 2), torch.int32, device)
    native.plan_topk(draw.indices(lengths).to(device), plan.tensor, threshold)
    assert plan.read("plan").tolist() == hints.topk_plan(lengths.tolist(), threshold)
