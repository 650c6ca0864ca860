"""Runs a step with the weights of a `DeepseekV4Attention`.

The dense projections are called as modules, so that quantised and adapted ones work too.
"""

from typing import Any

import torch
from torch import nn

from csakit.integrations.transformers.settings import LayerShape
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH
from csakit.layer.core import Projected, attend
from csakit.layer.step import Step
from csakit.layer.storage import CompressedPool
from csakit.ops.compress import Branch

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Parts:
    def __init__(self, module: Any, shape: LayerShape, hidden: torch.Tensor) -> None:  # noqa: ANN401
        self._shape, device = shape, hidden.device
        self._linears = module.q_a_proj, module.q_b_proj, module.kv_proj, module.o_a_proj, module.o_b_proj
        self._query_norm = _direct(module.q_a_norm.weight, device).to(hidden.dtype)
        self._window_norm, self._sink = _direct(module.kv_norm.weight, device), _direct(module.sinks, device).float()
        indexer = getattr(module.compressor, "indexer", None)
        self._indexer = None if indexer is None else (indexer.q_b_proj, _Cast(indexer.scorer.weights_proj))
        self._compressors = [_Compressor(each, device) for each in (module.compressor, indexer) if each is not None]
        self._fused = all(each.fusable for each in self._compressors)

    def run(self, rows: torch.Tensor, step: Step) -> torch.Tensor:
        config, tokens = self._shape.config, step.tokens
        q_a, q_b, kv, o_a, o_b = self._linears
        latent = q_a(rows)
        latent = torch.rms_norm(latent, [config.query_rank], self._query_norm.to(latent.dtype), config.eps)
        queries = q_b(latent).bfloat16().view(tokens, config.heads, ENTRY_WIDTH)
        index = None
        if self._indexer is not None:
            index = self._indexer[0](latent).view(tokens, config.index_heads, INDEX_WIDTH), self._indexer[1](rows)
        pools = zip(self._compressors, step.begin(self._shape).compressed, strict=True)
        branches = [compressor.branch(pool, None if self._fused else rows) for compressor, pool in pools]
        projected = Projected(rows.bfloat16() if self._fused and branches else None, queries, kv(rows), index)
        heads = attend(self._shape, step, projected, branches, self._window_norm, self._sink)
        output: torch.Tensor = o_b(o_a(heads.to(rows.dtype).view(tokens, config.groups, -1)).flatten(1))
        return output


class _Cast:
    """A projection that takes any dtype. An fp16 model keeps some in float32."""

    def __init__(self, linear: Any) -> None:  # noqa: ANN401
        self._linear, self._dtype = linear, linear.weight.dtype

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._linear(rows.to(self._dtype) if self._dtype in _FLOATS else rows)
        return result


class _Compressor:
    def __init__(self, module: Any, device: torch.device) -> None:  # noqa: ANN401
        self._ape, self._norm = _direct(module.position_bias, device).float(), _direct(module.kv_norm.weight, device)
        linears = module.kv_proj, module.gate_proj
        self._linears, self._weights = [_Cast(each) for each in linears], [each.weight for each in linears]
        self.fusable = all(type(each) is nn.Linear for each in linears) and all(
            each.dtype == torch.bfloat16 and each.device == device and _is_aligned(each) for each in self._weights
        )

    def branch(self, pool: CompressedPool, rows: torch.Tensor | None) -> Branch:
        """Given `rows`, it projects them here instead of in the kernel."""
        if rows is None:
            return pool.branch(self._ape, self._norm, wkv=self._weights[0], wgate=self._weights[1])
        return pool.branch(self._ape, self._norm, rows=torch.cat([each(rows) for each in self._linears], 1).float())


def _is_aligned(weight: torch.Tensor) -> bool:
    """A weight that is mapped from its file need not be."""
    return weight.is_contiguous() and weight.data_ptr() % 16 == 0


def _direct(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A small weight that the kernels read, and not its module."""
    if weight.device != device:
        raise ValueError(f"the attention's weights must be on {device} like its input, but one is on {weight.device}")
    return weight.detach() if _is_aligned(weight) else weight.detach().clone(memory_format=torch.contiguous_format)
