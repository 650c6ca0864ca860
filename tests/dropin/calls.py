"""Calls of the operators that only the drop-ins use, for the checks that every operator gets."""

import torch

from csakit.dropin import dsv4
from tests.core.harness import ints
from tests.dropin.sequences import Sequences, Store


def _finish(device):
    plan = Sequences(device, "ring-4", capacity=1).plan(dsv4, [9, 4, 7], [9, 1, 4])
    kv, store = torch.randn(len(plan[1]), 512).to(device), Store(device, "fp8", 512, 14)
    return lambda: dsv4.compress_norm_rope_store(kv, plan, **store.arguments)


def _lengths(device):
    return ints([70000, 0, 300, 90000]).to(device)


MAKERS = {
    "finish_entries": _finish,
    "schedule_scores": lambda device: lambda: dsv4.get_paged_mqa_logits_metadata(_lengths(device), 64, 7),
    "plan_topk": lambda device: lambda: dsv4.plan_topk_v2(_lengths(device)),
}
