"""Fixtures that run one test on every code path."""

import os

# The references make many short torch calls. Threads that spin between them slow a busy machine several times over.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

import csakit

CPU_PATHS = ["baseline", "avx2", "avx512", "amx"]
CUDA_PATHS = ["sm80", "sm90"]

# The device fixture holds no state between examples, so sharing it among them is safe.
settings.register_profile(
    "suite", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("suite")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=8, help="cases of each property test on each path")
    parser.addoption("--first-case", type=int, default=0, help="the number of the first of them")


def pytest_configure(config):
    config.addinivalue_line("markers", "properties: random calls of one operator, sound and mistaken")
    config.addinivalue_line("markers", "sanitize: small cases that together reach every kernel, for compute-sanitizer")
    config.addinivalue_line("markers", "soak: long runs on a GPU, which are left out unless -m names them")
    if "soak" not in (chosen := config.option.markexpr):
        config.option.markexpr = f"({chosen}) and not soak" if chosen else "not soak"
    torch.set_num_threads(1 if "PYTEST_XDIST_WORKER" in os.environ else min(torch.get_num_threads(), 4))


def _take_path(path, monkeypatch):
    on_gpu = path in CUDA_PATHS
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("no GPU")
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    if path not in csakit.backends(device):
        pytest.skip(f"this build or this {device.type} device lacks the {path} path")
    monkeypatch.setenv("CSAKIT_BACKEND", path)
    torch.manual_seed(0)
    yield device
    if on_gpu:
        # Charges an asynchronous fault to the test that caused it.
        torch.cuda.synchronize()


@pytest.fixture(params=CPU_PATHS + CUDA_PATHS)
def device(request, monkeypatch):
    """Each code path in turn, as the device that takes it. Torch's generator starts from one seed."""
    yield from _take_path(request.param, monkeypatch)


@pytest.fixture(params=CUDA_PATHS)
def cuda(request, monkeypatch):
    """Like `device`, for what only a GPU has: graphs and streams."""
    yield from _take_path(request.param, monkeypatch)
