"""Operators run on their tensors' GPU, whichever one the calling thread has made current, if any."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.core.calls import every_call, record


@every_call
def test_from_a_thread_that_has_not_used_cuda(cuda, name):
    call = record(name, cuda)
    wanted = call.copy().run()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call.run).result()
    call.expect_same_as(wanted, "from a new thread")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two GPUs")
@every_call
def test_while_another_gpu_is_current(cuda, name):
    call = record(name, cuda)
    wanted = call.copy().run()
    with torch.cuda.device(1):
        call.run()
        assert torch.cuda.current_device() == 1
    call.expect_same_as(wanted, "while GPU 1 was current")
