"""A decode step's graph, replayed for long at changing lengths while the GPU does other work."""

import pytest
import torch

import csakit
from tests.core.harness import captured, on_best_paths
from tests.soak.decoder import Decoder

# Only Hopper's path overlaps its kernels, so it gets most of the time.
REPLAYS = {"sm90": 100_000, "sm80": 20_000}
# Requests, their context, and the steps in their cycle. Each size takes other kernels.
DECODERS = [(1, 1 << 20, 700), (12, 1 << 16, 250), (40, 1 << 13, 50)]


@pytest.mark.soak
def test_replays_beside_other_work(cuda):
    """Three graphs run at once, each on its stream, and a fourth stream takes multiprocessors and bandwidth."""
    decoders = [Decoder(cuda, batch, context, steps, 4096) for batch, context, steps in DECODERS]
    for decoder in decoders:
        decoder.step()
        decoder.rewind()
    replays = [captured(decoder.step) for decoder in decoders]
    *streams, other = (torch.cuda.Stream() for _ in range(len(decoders) + 1))
    matrix, memory = torch.randn(2048, 2048, device=cuda).bfloat16(), torch.zeros(2, 8 << 20, device=cuda)
    torch.cuda.synchronize()

    count, wanted = 0, REPLAYS[csakit.backend(cuda)]
    for turn in range(1, wanted // 20 + 1):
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
    assert count == wanted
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
