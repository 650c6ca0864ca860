"""The part of a ratio-4 layer that writes the compressed caches and chooses entries."""

from typing import NamedTuple, Self

import torch
from torch import nn

from csakit.layer.compressor import Compressor, Projection
from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, PAGE_SIZE, ModelConfig
from csakit.layer.rotary import rotary_table
from csakit.ops.formats import Format
from csakit.ops.library import Device, workspace
from csakit.ops.plan import Plan, plan_decode, plan_prefill
from csakit.ops.select import new_picks
from csakit.ops.step import decode_step

RATIO = 4


class Selection(NamedTuple):
    """What a step gives for each token."""

    indices: torch.Tensor
    """The numbers of the chosen entries: int32 `[..., k]`, ascending, then -1."""
    locations: torch.Tensor
    """Where those entries are in the caches."""
    queries: torch.Tensor
    """The indexer's raw queries, `[..., heads, 128]`."""
    weights: torch.Tensor
    """The raw weights of its heads."""


class Indexer(nn.Module):
    """The indexer's weights, under DeepSeek's names."""

    def __init__(self, config: ModelConfig, keys: Format, dtype: torch.dtype, device: Device) -> None:
        super().__init__()
        heads = config.index_heads
        self.wq_b = Projection(config.query_rank, heads * INDEX_WIDTH, dtype, device)
        self.weights_proj = Projection(config.hidden_size, heads, dtype, device)
        self.compressor = Compressor(config.hidden_size, RATIO, INDEX_WIDTH, format=keys, eps=config.eps, device=device)


class Selector(nn.Module):
    """Both compressors and the indexer of a ratio-4 layer. The parameters have DeepSeek's names.

    `keys` is the format of the indexer's cache, and `dtype` that of the query projections.
    """

    def __init__(
        self, config: ModelConfig, keys: Format = "fp8", dtype: torch.dtype = torch.bfloat16, device: Device = "cpu"
    ) -> None:
        super().__init__()
        self.config = config
        self.wq_a = Projection(config.hidden_size, config.query_rank, dtype, device)
        self.q_norm = nn.RMSNorm(config.query_rank, config.eps, dtype=dtype, device=device)
        self.compressor = Compressor(config.hidden_size, RATIO, ENTRY_WIDTH, eps=config.eps, device=device)
        self.indexer = Indexer(config, keys, dtype, device)
        self.requires_grad_(False)

    @classmethod
    def blank(cls, config: ModelConfig, keys: Format, device: Device) -> Self:
        """A layer with shapes but no storage, in the dtypes that suit `device`."""
        # Many CPUs have no fast bf16 product.
        return cls(config, keys, torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16, "meta")

    @classmethod
    def seeded(cls, config: ModelConfig, keys: Format = "fp8", device: Device = "cpu", seed: int = 0) -> Self:
        """A layer with random weights that keep activations near 1, the same on every device."""
        layer, generator = cls.blank(config, keys, device), torch.Generator().manual_seed(seed)
        weights = {}
        for name, blank in layer.state_dict().items():
            noise = torch.randn(blank.shape, generator=generator)
            if blank.dim() == 1:
                noise = 1 + noise / 8
            elif name.endswith("weight"):
                noise *= blank.shape[1] ** -0.5
            weights[name] = noise.bfloat16()
        return layer.filled(weights, device)

    def filled(self, weights: dict[str, torch.Tensor], device: Device) -> Self:
        """Gives a blank layer its weights."""
        blanks = self.state_dict()
        self.load_state_dict({n: value.to(device, blanks[n].dtype) for n, value in weights.items()}, assign=True)
        return self

    def forward(self, hidden: torch.Tensor, requests: "Requests") -> Selection:
        """Appends bf16 `[batch, tokens, hidden size]` to the requests: a decode step if `tokens` is 1, else a chunk."""
        if hidden.dim() != 3 or hidden.shape[::2] != (requests.batch, self.config.hidden_size):
            wanted = f"[{requests.batch}, tokens, {self.config.hidden_size}]"
            raise ValueError(f"hidden must be {wanted}, but is {list(hidden.shape)}")
        tokens, rows = hidden.shape[1], hidden.flatten(0, 1).contiguous()
        inputs = rows.to(self.wq_a.weight.dtype)
        queries = self.indexer.wq_b(self.q_norm(self.wq_a(inputs))).unflatten(1, (-1, INDEX_WIDTH))
        weights = self.indexer.weights_proj(inputs)
        indices = new_picks(rows, self.config.k)
        locations = decode_step(
            rows,
            queries,
            weights,
            requests.plan(tokens),
            self.compressor.branch(requests.entry_state, requests.entries),
            self.indexer.compressor.branch(requests.key_state, requests.keys),
            requests.page_table,
            self.config.k,
            freqs=requests.freqs,
            eps=self.config.eps,
            positions_out=indices,
            workspace=requests.workspace,
        )
        requests.length += tokens
        return Selection(*(each.unflatten(0, hidden.shape[:2]) for each in (indices, locations, queries, weights)))


class Requests:
    """The caches and state of `batch` requests that grow in step, to at most `capacity` tokens each."""

    def __init__(self, layer: Selector, batch: int, capacity: int) -> None:
        device, pages = layer.wq_a.weight.device, self.pages_for(capacity)
        self.batch, self.capacity, self.length = batch, capacity, 0
        self.slots = torch.arange(batch, dtype=torch.int32, device=device)
        # Pages are handed out as a server would, to each request in turn.
        self.page_table = self.slots[:, None] + batch * torch.arange(pages, dtype=torch.int32, device=device)
        self.entries, self.entry_state = layer.compressor.new_cache(batch * pages), layer.compressor.new_state(batch)
        indexer = layer.indexer.compressor
        self.keys, self.key_state = indexer.new_cache(batch * pages), indexer.new_state(batch)
        self.freqs = rotary_table(capacity, layer.config.rotary, device)
        self.workspace = workspace(device=device)

    @staticmethod
    def pages_for(tokens: int) -> int:
        return -(-tokens // (RATIO * PAGE_SIZE))

    def plan(self, tokens: int) -> Plan:
        """The plan for the next `tokens` tokens of every request."""
        if not 0 < tokens <= self.capacity - self.length:
            raise ValueError(f"cannot add {tokens} tokens to {self.length}: the capacity is {self.capacity}")
        seq_lens = torch.full_like(self.slots, self.length + tokens)
        if tokens == 1:
            return plan_decode(RATIO, seq_lens, self.slots, self.page_table)
        return plan_prefill(RATIO, seq_lens, torch.full_like(self.slots, tokens), self.slots, self.page_table)

    def locations(self, request: int, entries: torch.Tensor) -> torch.Tensor:
        """Where a request's entries of these numbers are, in both caches."""
        return self.page_table[request, entries // PAGE_SIZE].long() * PAGE_SIZE + entries % PAGE_SIZE
