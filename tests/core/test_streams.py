"""Every operator keeps its place in a CUDA stream, although its kernels may start before the previous one ends."""

from itertools import pairwise

import pytest
import torch

import csakit
from tests.core.calls import every_call, record
from tests.core.harness import captured
from tests.reference import indexer
from tests.reference.compare import expect_same
from tests.select.cases import Scoring


@every_call
def test_any_argument_may_be_written_by_the_kernel_just_before(cuda, name):
    call = record(name, cuda)
    wanted = call.copy().run()
    late = {argument: call.copy(**{argument: torch.zeros_like(value)}) for argument, value in call.tensors.items()}

    def write_then_run():
        for argument, copy in late.items():
            # A kernel, which `copy_` need not be.
            copy.arguments[argument].view(torch.uint8).add_(call.arguments[argument].view(torch.uint8))
            copy.run()

    captured(write_then_run)()
    for argument, copy in late.items():
        copy.expect_same_as(wanted, f"with {argument} written just before")


class LateCopy:
    """Fills `tensor`, which starts as zeros, by a kernel that lets the next one start long before it writes."""

    ENTRY, PAGE, DELAY = 584, 1152, 4000

    def __init__(self, value):
        size, device = value.nbytes, value.device
        count = size // self.ENTRY + 1
        padded = torch.zeros(count * self.ENTRY, dtype=torch.uint8, device=device)
        padded[:size] = value.flatten().contiguous().view(torch.uint8)
        self._pages = torch.zeros(self.DELAY + count, self.PAGE, dtype=torch.uint8, device=device)
        self._pages[self.DELAY :, : self.ENTRY] = padded.view(count, -1)
        self._flat = torch.zeros(len(self._pages) * self.ENTRY, dtype=torch.uint8, device=device)
        self.tensor = self._flat[self.DELAY * self.ENTRY :][:size].view(value.dtype).view(value.shape)
        self._addresses = [torch.tensor([each.data_ptr()], device=device) for each in (self._pages, self._flat)]
        self._locations = torch.arange(len(self._pages), device=device)

    def __call__(self):
        locations = self._locations
        csakit.copy_entries(*self._addresses, locations, locations, page_size=1, flat_targets=True, max_blocks=1)


@every_call
def test_what_is_read_before_the_wait_is_only_a_guess(cuda, name):
    call = record(name, cuda)
    wanted = call.copy().run()
    writers = {argument: LateCopy(value) for argument, value in call.tensors.items() if argument != "workspace"}
    late = {argument: call.copy(**{argument: writer.tensor}) for argument, writer in writers.items()}
    captured(lambda: [(writers[argument](), copy.run()) for argument, copy in late.items()])()
    for argument, copy in late.items():
        copy.expect_same_as(wanted, f"with {argument} written meanwhile")


@every_call
def test_runs_on_the_current_stream(cuda, name):
    call = record(name, cuda)
    wanted = call.copy().run()
    late = call.copy(**{argument: torch.zeros_like(value) for argument, value in call.tensors.items()})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)
        for argument, value in call.tensors.items():
            late.arguments[argument].copy_(value)
        late.run()
    torch.cuda.synchronize()
    late.expect_same_as(wanted, "on a stream that was busy")


@pytest.mark.parametrize("keys", [3000, 70000])
def test_operators_back_to_back_see_each_others_results(cuda, keys):
    """Unlike torch's kernels, these let the next one start early. Each round reuses the last one's scores buffer."""
    case = Scoring("fp8", [keys] * 2, 2)
    arguments = case.arguments(cuda)
    scores = torch.zeros(2, keys, device=cuda)
    picks = torch.zeros(9, 2, 512, dtype=torch.int32, device=cuda)
    picks[0] = keys

    def chain():
        for previous, out in pairwise(picks):
            lengths = previous[:, -40]
            csakit.index_scores(**arguments | {"lengths": lengths}, out=scores)
            csakit.topk(scores, 512, lengths, out=out)

    all_scores = csakit.index_scores(**arguments).cpu()
    captured(chain)()
    got = picks.cpu()
    for turn in range(1, len(got)):
        expect_same(got[turn], indexer.topk(all_scores, 512, got[turn - 1, :, -40]), f"picks of round {turn}")
