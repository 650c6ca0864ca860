"""Comparisons with the released kernels, which are skipped where those are not installed."""

import pytest


@pytest.fixture
def sglang_kernels(cuda):
    """Imports a module under `sglang.kernels.ops`. SGLang compiles each variant of a kernel when it is first called."""
    return lambda module: pytest.importorskip(f"sglang.kernels.ops.{module}", exc_type=ImportError)
