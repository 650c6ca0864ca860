"""The plugin's own tests have a stand-in for DeepGEMM. This holds its hooks to the real package."""

import pytest
import torch

from csakit.integrations.sglang.hooks import HOOKS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_hooks_recognise_deep_gemm():
    pytest.importorskip("deep_gemm")
    found = {hook.name: hook.mismatch() for hook in HOOKS if hook.target.startswith("deep_gemm.")}
    assert found == {"fp8_paged_mqa_logits": None, "fp8_mqa_logits": None}
