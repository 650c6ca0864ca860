"""Drop-ins under the parameters that SGLang's own builds of other packages give them."""

import torch

from csakit.dropin import deep_gemm


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    ks: torch.Tensor,
    ke: torch.Tensor,
    clean_logits: bool = False,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    return deep_gemm.fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits, max_seqlen_k)
