"""Every operator gives the same bytes wherever its arguments lie."""

import torch

from tests.core.calls import every_call, record
from tests.core.harness import past_4_gib


@every_call
def test_the_last_row_of_any_matrix_may_lie_past_4_gib(device, name):
    call = record(name, device)
    wanted = call.copy().run()
    memory = past_4_gib(device)
    for argument, tensor in call.tensors.items():
        if tensor.dim() > 1 and len(tensor) > 1:
            stride = ((1 << 32) // (len(tensor) - 1) // 16 + 1) * 16 // tensor.element_size()
            spread = memory.view(tensor.dtype).as_strided(tensor.shape, (stride, *tensor.stride()[1:]))
            spread.copy_(tensor)
            call.copy(**{argument: spread}).run().expect_same_as(wanted, f"with {argument} spread over 4 GiB")


@every_call
def test_integer_vectors_may_be_strided(device, name):
    call = record(name, device)
    vectors = {n: t for n, t in call.tensors.items() if t.dim() == 1 and t.dtype in (torch.int32, torch.int64)}
    strided = {n: torch.stack([t + 1, t, t - 1], 1)[:, 1] for n, t in vectors.items()}
    call.copy(**strided).run().expect_same_as(call.run(), f"with strided {list(vectors)}")


@every_call
def test_inputs_are_left_alone_and_outputs_repeat(device, name):
    call = record(name, device)
    first = call.copy().run()
    inputs_as_given = call.copy(**{output: first.arguments[output] for output in call.written})
    first.expect_same_as(inputs_as_given, "an input")
    for _ in range(5):
        call.copy().run().expect_same_as(first, "in a repeat")


@every_call
def test_the_number_of_threads_does_not_change_the_bytes(name):
    call, threads = record(name, torch.device("cpu")), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(call.copy().run())
    finally:
        torch.set_num_threads(threads)
    results[1].expect_same_as(results[0], "on three threads against one")
