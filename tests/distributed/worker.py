"""What each rank runs under torchrun: `-m tests.distributed.worker BACKEND DEVICE`."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.distributed import context, refusals, split

CHECKS = [*context.CHECKS, *split.CHECKS, *refusals.CHECKS]


def main(backend, device):
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    for check in CHECKS:
        torch.manual_seed(0)  # Every rank draws the same whole problem, and keeps its part.
        check(device)
    dist.barrier()
    print(f"rank {dist.get_rank()} passed {len(CHECKS)} checks\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], torch.device(sys.argv[2]))
