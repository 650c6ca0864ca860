"""One compressor's weights, state and cache on a device, and what the host expects it to pool."""

from dataclasses import dataclass, replace

import torch

import csakit
from tests.core.harness import POISON, Guarded, spaced
from tests.reference import compressor
from tests.reference.bounds import Bounds
from tests.reference.cache import Layout
from tests.reference.compare import expect_within


@dataclass(frozen=True)
class Config:
    ratio: int = 4
    main: tuple[str, int] | None = ("fp8", 512)
    index: tuple[str, int] | None = ("fp8", 128)
    hidden: int = 0
    """Zero gives the call projected rows."""
    exact: bool = True
    """Hidden states and weights are small integers, whose products fp32 sums exactly in any order."""
    rows_dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    norm_dtype: torch.dtype = torch.bfloat16
    pooled_dtype: torch.dtype | None = None
    stores: bool = True
    online: bool = False
    ring_size: int | None = None
    drafts: int = 0
    window_page_size: int | None = None
    """Keeps the state in the pages of a window cache."""
    page_size: int = 16
    rounding: str = "serving"
    hadamard: bool = True
    batch_invariant: bool = False
    constant_weights: bool = False
    ape_by_window: bool = False
    eps: float = 1e-6
    norm_gain: float = 1.0
    gap: int = 0
    """Spare elements after each row of the inputs, the weights, the state and the cache."""


def random_operand(shape, exact, deviation):
    if not exact:
        return (torch.randn(shape) * deviation).bfloat16()
    # Sums of 4096 products stay below 2^22, yet need more bits than any 16-bit format has.
    return (
        torch.randint(-31, 32, shape, dtype=torch.int8).bfloat16() * torch.tensor(deviation / 18).log2().round().exp2()
    )


class Compressor:
    """One branch. `state_before` and `cache_before` are host copies from before the step under way."""

    def __init__(self, name, config, first_column, state_rows, pages, device):
        self.name, self.config = name, config
        format, width = getattr(config, name)
        ratio, gap = config.ratio, config.gap
        count = width * (4 if ratio == 4 else 2)
        self.columns = slice(first_column, first_column + count)
        self.layout = Layout(format, width, config.page_size)
        ape = torch.randn(ratio, count // 2)
        self.ape = compressor.ape_by_window(ape, ratio)
        self.norm_weight = ((torch.rand(width) + 0.5) * config.norm_gain).to(config.norm_dtype)
        shape = (state_rows, 1, 3 * width) if config.online else (state_rows // ratio, ratio, count)
        self.state = Guarded(shape, config.state_dtype, device, gap, POISON)
        self.cache = Guarded((pages, self.layout.page_bytes), torch.uint8, device, gap)
        self.branch = csakit.Branch(
            state=self.state.tensor,
            ape=spaced(self.ape if config.ape_by_window else ape, device, after=gap),
            norm_weight=self.norm_weight.to(device) if config.stores else None,
            cache=self.cache.tensor if config.stores else None,
            format=format,
            page_size=config.page_size,
            hadamard=config.hadamard,
        )
        if config.hidden:
            self.weight = random_operand((count, config.hidden), config.exact, config.hidden**-0.5)
            wkv, wgate = self.weight.chunk(2)
            self.branch = replace(self.branch, wkv=spaced(wkv, device, after=gap), wgate=spaced(wgate, device))
        self.remember()

    def remember(self):
        self.state_before = self.state.read(f"the {self.name} state").flatten(0, 1)
        self.cache_before = self.cache.read(f"the {self.name} cache")

    def set_state(self, rows, values):
        self.state_before[rows] = values.to(self.state_before.dtype)
        self.state.tensor.copy_(self.state_before.view(self.state.tensor.shape))

    def project(self, inputs):
        return (inputs.double() @ self.weight.double().T if self.config.hidden else inputs[:, self.columns]).float()

    def pool_windows(self, windows, positions):
        """`[entries, W, C]` rows, of the windows that end at `positions`."""
        values, scores = compressor.window_terms(windows.to(self.config.state_dtype), self.config.ratio)
        absent = positions[:, None] + torch.arange(1 - len(self.ape), 1) < 0
        return compressor.pool(values, (scores + self.ape).masked_fill(absent[..., None], -torch.inf)).mean

    def pool_piece(self, rows, t, state_row):
        """Rows that end at position t, after whatever part of their group the online state sums up."""
        values, scores = compressor.window_terms(rows, 128)
        end = t % 128 + 1
        terms = [values, scores + self.ape[end - len(rows) : end], torch.ones_like(values)]
        if len(rows) < end:
            top, total, mean = self.state_before[state_row].double().view(3, 1, -1)
            terms = [torch.cat(pair) for pair in zip(terms, (mean, top, total), strict=True)]
        return compressor.pool(*terms)

    def expect_triple(self, got, wanted, what):
        __tracebackhide__ = True
        dtype = self.config.state_dtype
        top, total, mean = got.double().view(3, -1)
        expect_within(top, wanted.top.rounded(dtype), f"{what}, maximum [channel]")
        expect_within(mean, wanted.mean.rounded(dtype), f"{what}, mean [channel]")
        stored = torch.finfo(dtype).eps / 2 * (top.abs() + 2)
        log_total = Bounds.around(wanted.log_total.middle, wanted.log_total.radius + stored)
        expect_within(top + total.log(), log_total, f"{what}, maximum + log(sum) [channel]")
