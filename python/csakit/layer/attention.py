"""A whole attention layer as a module. docs/layer.md is the manual."""

from typing import Self

import torch
from torch import nn

from csakit.layer.compressor import Compressor, Projection
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, RATIOS, SELECTING_RATIO, ModelConfig
from csakit.layer.core import Projected, attend
from csakit.layer.rotary import rotary_frequencies, shared_angles
from csakit.layer.step import Step
from csakit.ops.library import Device


class GroupedProjection(Projection):
    """Maps each of `groups` slices of a row with its own slice of the weight's rows."""

    def __init__(self, inputs: int, outputs: int, groups: int, dtype: torch.dtype, device: Device) -> None:
        super().__init__(inputs // groups, outputs, dtype, device)
        self.groups = groups

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        slices = rows.view(len(rows), self.groups, self.in_features).transpose(0, 1)
        return slices.bmm(self.weight.unflatten(0, (self.groups, -1)).mT).transpose(0, 1).flatten(1)


class Indexer(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: Device) -> None:
        super().__init__()
        self.wq_b = Projection(config.query_rank, config.index_heads * INDEX_WIDTH, dtype, device)
        self.weights_proj = Projection(config.hidden_size, config.index_heads, dtype, device)
        self.compressor = Compressor(config.hidden_size, SELECTING_RATIO, INDEX_WIDTH, eps=config.eps, device=device)


class AttentionLayer(nn.Module):
    """A V4 attention layer of `ratio` 4 or 128, or 0 for only a window. The parameters have DeepSeek's names.

    `dtype` is that of the dense projections, which are torch's. By default it is bf16 on a GPU and float32 on a CPU,
    since many have no fast bf16 product. The layer is for inference: it has no gradients.
    """

    def __init__(
        self, config: ModelConfig, ratio: int = 4, *, dtype: torch.dtype | None = None, device: Device = "cpu"
    ) -> None:
        super().__init__()
        if ratio not in RATIOS:
            raise ValueError(f"ratio must be 0, 4 or 128, but is {ratio}")
        dtype = dtype or _dtype_for(device)
        self.config, self.ratio = config, ratio
        self.angles = shared_angles(tuple(rotary_frequencies(config.rotary_of(ratio)).tolist()))
        size, channels, ranks = config.hidden_size, config.heads * ENTRY_WIDTH, config.groups * config.output_rank
        self.attn_sink = nn.Parameter(torch.zeros(config.heads, dtype=torch.float32, device=device))
        self.wq_a = Projection(size, config.query_rank, dtype, device)
        self.q_norm = nn.RMSNorm(config.query_rank, config.eps, dtype=dtype, device=device)
        self.wq_b = Projection(config.query_rank, channels, dtype, device)
        self.wkv = Projection(size, ENTRY_WIDTH, dtype, device)
        self.kv_norm = nn.RMSNorm(ENTRY_WIDTH, config.eps, dtype=torch.float32, device=device)
        self.wo_a = GroupedProjection(channels, ranks, config.groups, dtype, device)
        self.wo_b = Projection(ranks, size, dtype, device)
        self.compressor = Compressor(size, ratio, eps=config.eps, device=device) if ratio else None
        self.indexer = Indexer(config, dtype, device) if ratio == SELECTING_RATIO else None
        self.requires_grad_(False)

    @classmethod
    def blank(cls, config: ModelConfig, ratio: int, dtype: torch.dtype | None, device: Device) -> Self:
        """A layer with shapes but no storage, in the dtypes that it would have on `device`."""
        return cls(config, ratio, dtype=dtype or _dtype_for(device), device="meta")

    @classmethod
    def seeded(
        cls,
        config: ModelConfig,
        ratio: int = 4,
        *,
        dtype: torch.dtype | None = None,
        device: Device = "cpu",
        seed: int = 0,
    ) -> Self:
        """A layer with random weights that keep activations near 1, the same on every device."""
        layer, generator = cls.blank(config, ratio, dtype, device), torch.Generator().manual_seed(seed)
        weights = {}
        for name, blank in layer.state_dict().items():
            noise = torch.randn(blank.shape, generator=generator, device="cpu")
            if blank.dim() == 2 and name.endswith("weight"):
                noise *= blank.shape[1] ** -0.5
            elif name.endswith("weight"):
                noise = 1 + noise / 8
            weights[name] = noise.bfloat16()
        return layer.filled(weights, device)

    def filled(self, weights: dict[str, torch.Tensor], device: Device) -> Self:
        """Gives a blank layer its weights."""
        blanks = self.state_dict()
        self.load_state_dict({n: value.to(device, blanks[n].dtype) for n, value in weights.items()}, assign=True)
        return self

    @property
    def compressors(self) -> list[Compressor]:
        """The attention's, if the layer has one, and then the indexer's."""
        main = [] if self.compressor is None else [self.compressor]
        return main if self.indexer is None else [*main, self.indexer.compressor]

    def forward(self, hidden: torch.Tensor, step: Step, picks: torch.Tensor | None = None) -> torch.Tensor:
        """Stores the step's tokens and attends. `hidden` is their normalised input, `[step.tokens, hidden size]`.

        Its rows may be spread over more dimensions, as in `[batch, tokens, hidden size]`. The result has its shape and
        dtype. At ratio 4, `picks` receives the numbers of the chosen entries: int32 `[step.tokens, k]`, ascending and
        then -1.
        """
        pools = step.begin(self).compressed
        self._check(hidden, step, picks)
        rows = hidden.reshape(step.tokens, self.config.hidden_size).contiguous()
        inputs = rows.to(self.wq_a.weight.dtype)
        latent = self.q_norm(self.wq_a(inputs))
        queries = self.wq_b(latent).bfloat16().unflatten(1, (-1, ENTRY_WIDTH))
        index = None
        if (indexer := self.indexer) is not None:
            index = indexer.wq_b(latent).unflatten(1, (-1, INDEX_WIDTH)), indexer.weights_proj(inputs)
        # Casting a whole model takes the compressors' weights with it.
        branches = [
            pool.branch(each.ape, each.norm.weight, wkv=each.wkv.weight.bfloat16(), wgate=each.wgate.weight.bfloat16())
            for pool, each in zip(pools, self.compressors, strict=True)
        ]
        projected = Projected(rows.bfloat16() if branches else None, queries, self.wkv(inputs), index)
        heads = attend(self, step, projected, branches, self.kv_norm.weight, self.attn_sink.float(), picks)
        output: torch.Tensor = self.wo_b(self.wo_a(heads.flatten(1).to(inputs.dtype)))
        return output.to(hidden.dtype).view(hidden.shape)

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}, heads={self.config.heads}"

    def _check(self, hidden: torch.Tensor, step: Step, picks: torch.Tensor | None) -> None:
        size = self.config.hidden_size
        if hidden.shape[-1:] != (size,) or hidden.numel() != step.tokens * size:
            raise ValueError(f"hidden must hold the step's {step.tokens} rows of {size}, but is {list(hidden.shape)}")
        if not hidden.is_floating_point():
            raise TypeError(f"hidden must hold floating-point values, but is {hidden.dtype}")
        if not hidden.device == self.attn_sink.device == step.device:
            raise ValueError(
                f"hidden is on {hidden.device}, the layer on {self.attn_sink.device} and the cache on {step.device}"
            )
        if picks is not None and self.indexer is None:
            raise ValueError(f"only layers of ratio 4 have picks, but this one has ratio {self.ratio}")
        if torch.is_grad_enabled() and (hidden.requires_grad or any(p.requires_grad for p in self.parameters())):
            raise RuntimeError("csakit's attention has no gradients: call the layer under torch.no_grad()")


def _dtype_for(device: Device) -> torch.dtype:
    return torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
