"""Runs the checks in real processes, which meet on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from csakit import Entries, Queries, new_cache
from csakit.integrations.distributed import Shards, SplitRows, sharded_attention, sharded_topk
from tests.distributed.worker import CHECKS
from tests.manual import blocks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def run_ranks(ranks, *program, **variables):
    __tracebackhide__ = True
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *program]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            torchrun.terminate()  # Unlike a kill, this lets it stop its workers.
            pytest.fail(f"the ranks hang:\n{torchrun.communicate()[0]}")
    assert torchrun.returncode == 0, output
    return output


def launch(ranks, backend, device):
    __tracebackhide__ = True
    output = run_ranks(ranks, "-m", "tests.distributed.worker", backend, str(device))
    assert all(f"rank {rank} passed {len(CHECKS)} checks" in output for rank in range(ranks)), output


@pytest.mark.parametrize("ranks", [2, 3])
def test_gloo(ranks):
    launch(ranks, "gloo", "cpu")


def test_the_manuals_examples_on_two_ranks(tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("".join(blocks("distributed.md", "python")) + "print(f'one of {shards.size}')")
    assert run_ranks(2, script, CUDA_VISIBLE_DEVICES="").count("one of 2") == 2


@pytest.mark.parametrize(("ranks", "backend"), [(1, "nccl"), (2, "gloo")])
def test_on_one_gpu(cuda, ranks, backend):
    launch(ranks, backend, cuda)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_without_a_process_group(check):
    torch.manual_seed(0)
    check(torch.device("cpu"))


def test_nothing_reads_a_tensor_on_the_host():
    """Tensors on the meta device have no content to read."""

    def blank(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    queries = Queries(blank(8, 4, 128, dtype=torch.float8_e4m3fn), blank(8, 4, dtype=torch.float32))
    inputs = queries, new_cache(9, 128, device="meta"), blank(8), 16, blank(2, 4)
    shards = Shards()
    picks = sharded_topk(shards, *inputs)
    entries = Entries(new_cache(9, 512, device="meta"), picks.locations, picks.counts)
    heads, sink = blank(8, 4, 512, dtype=torch.bfloat16), blank(4, dtype=torch.float32)
    assert sharded_attention(shards, heads, entries, entries, sink=sink, split_heads=True).shape == heads.shape
    assert SplitRows(8, device="meta").index_topk(*inputs).shape == (8, 16)
