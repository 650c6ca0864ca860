"""Times a call that takes a layer's number, rotating over layers so that weights and caches come from memory."""

import itertools
import statistics
import time
from collections.abc import Callable
from enum import StrEnum

import torch

Call = Callable[[int], object]

_REPLAYS = 9
_CPU_SECONDS = 0.3
_CPU_LEAST_CALLS = 3


class Timing(StrEnum):
    """What counts on a GPU: a graph's replay, eager calls until the GPU has finished, or until they have returned."""

    GRAPH = "graph"
    EAGER = "eager"
    HOST = "host"


def microseconds(call: Call, layers: int, device: torch.device, timing: Timing = Timing.GRAPH) -> float:
    """The median time of one call."""
    if device.type == "cpu":
        return _on_host(call, layers)
    with torch.cuda.device(device):
        return _in_graph(call, layers) if timing == Timing.GRAPH else _eagerly(call, layers, timing == Timing.EAGER)


def _on_host(call: Call, layers: int) -> float:
    call(layers - 1)
    seconds: list[float] = []
    deadline = time.perf_counter() + _CPU_SECONDS
    for layer in itertools.cycle(range(layers)):
        start = time.perf_counter()
        call(layer)
        seconds.append(time.perf_counter() - start)
        if len(seconds) >= _CPU_LEAST_CALLS and start > deadline:
            break
    return statistics.median(seconds) * 1e6


def _eagerly(call: Call, layers: int, wait: bool) -> float:
    call(0)
    seconds: list[float] = []
    for _ in range(_REPLAYS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for layer in range(layers):
            call(layer)
        if wait:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(seconds) * 1e6 / layers


def _in_graph(call: Call, layers: int) -> float:
    # The first call loads or compiles kernels, which a capture forbids.
    call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream even if ending a failed capture raises.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        for layer in range(layers):
            call(layer)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    milliseconds: list[float] = []
    for _ in range(_REPLAYS):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds) * 1e3 / layers
