"""A decode step's graph, replayed for long at changing lengths while the GPU does other work."""

import pytest
import torch

from tests.core.harness import captured, on_best_paths
from tests.soak.decoder import Decoder

CYCLES = 100
# Requests, their context, and the steps in their cycle. Each size takes other kernels.
DECODERS = [(1, 1 << 20, 600), (12, 1 << 16, 300), (40, 1 << 13, 100)]


@pytest.mark.soak
def test_100000_replays_beside_other_work(cuda):
    """Three graphs run at once, each on its stream, and a fourth stream takes multiprocessors and bandwidth."""
    decoders = [Decoder(cuda, batch, context, steps, 4096) for batch, context, steps in DECODERS]
    for decoder in decoders:
        decoder.step()
        decoder.rewind()
    replays = [captured(decoder.step) for decoder in decoders]
    *streams, other = (torch.cuda.Stream() for _ in range(len(decoders) + 1))
    matrix, memory = torch.randn(2048, 2048, device=cuda).bfloat16(), torch.zeros(2, 8 << 20, device=cuda)
    torch.cuda.synchronize()

    count = 0
    for turn in range(1, 50 * CYCLES + 1):
        for decoder, replay, stream in zip(decoders, replays, streams, strict=True):
            with torch.cuda.stream(stream):
                for _ in range(decoder.steps // 50):
                    replay()
                    count += 1
                if turn % 50 == 0:
                    decoder.end_cycle()
        with torch.cuda.stream(other):
            torch.mm(matrix, matrix)
            memory[0].copy_(memory[1])
    torch.cuda.synchronize()
    assert count == 100_000
    for decoder in decoders:
        decoder.expect_no_wrong_byte()


@on_best_paths
def test_short_cycles_pass_and_one_wrong_byte_fails(device):
    decoder = Decoder(device, 2, 4096, 6, 64)

    def cycle(spoiled=None):
        for number in range(decoder.steps):
            decoder.step()
            if number == spoiled:
                decoder.window[0, -1] += 1
        decoder.end_cycle()

    cycle()
    cycle()
    decoder.expect_no_wrong_byte()
    cycle(spoiled=3)
    cycle()
    with pytest.raises(AssertionError, match="the window of 2 requests: 1 of"):
        decoder.expect_no_wrong_byte()
