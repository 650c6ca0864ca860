"""Memory grows no faster than the job."""

from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import csakit
from tests.core.harness import on_best_paths
from tests.layer.cases import random_hidden, small_layers


def peak_bytes(job, device):
    """The most that the job's tensors take at one time. The C++ library allocates nothing of its own."""
    if device.type == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        job()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def serve(layers, device, requests, chunks, chunk):
    """The cache's size."""
    cache = csakit.PagedCache(layers, requests * (chunks * chunk + 256), requests, context=chunks * chunk + 1)
    names = [cache.add() for _ in range(requests)]
    for count in [chunk] * chunks + [1]:
        step = cache.extend(dict.fromkeys(names, count))
        for layer in layers:
            layer(random_hidden(step.tokens, device), step)
    return cache.nbytes


@on_best_paths
@pytest.mark.parametrize(
    ("grown", "most", "scores"), [("requests", 10, 0), ("chunks", 2, 0), ("chunk", 10, 5120 * 1280)]
)
def test_memory_at_ten_times_the_size(device, grown, most, scores):
    """A longer context in the same chunks adds little but its entries. Ten times a chunk has 100 times the scores."""
    layers, usual = small_layers(device), {"requests": 1, "chunks": 1, "chunk": 512}
    serve(layers, device, **usual)
    sizes = usual, usual | {grown: 10 * usual[grown]}
    small, large = (peak_bytes(lambda size=size: serve(layers, device, **size), device) for size in sizes)
    assert serve(layers, device, **usual) < small < large <= most * small + 4.25 * scores


@pytest.mark.parametrize("grown", ["requests", "context"])
def test_a_decode_steps_memory_at_ten_times_the_size(device, grown):
    """At V4-Flash's heads and k, and 131072 tokens in each of four requests."""
    config = csakit.ModelConfig(hidden_size=64, query_rank=8, output_rank=8, max_context=1 << 21)
    layer = csakit.AttentionLayer.seeded(config, device=device)

    def wanted(requests, context):
        cache = csakit.PagedCache(layer, 256, requests, context=context)
        step = cache.reusable_step(requests)
        return csakit.workspace_bytes(lambda: layer(random_hidden(requests, device), step))

    usual = {"requests": 4, "context": 131072}
    assert wanted(**usual) < wanted(**usual | {grown: 10 * usual[grown]}) <= 10 * wanted(**usual)
