"""One compressor as a module."""

import torch
from torch import nn

from csakit.layer.config import ENTRY_WIDTH, INDEX_WIDTH, PAGE_SIZE
from csakit.ops.compress import Branch, Rounding, compress
from csakit.ops.formats import Format, new_cache, new_state, page_bytes
from csakit.ops.library import Device
from csakit.ops.plan import Plan


class Projection(nn.Linear):
    """A linear map without a bias."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype, device: Device) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=dtype, device=device)

    def reset_parameters(self) -> None:
        # Random values for a tensor without storage cost a second of imports.
        if not self.weight.is_meta:
            super().reset_parameters()


class Compressor(nn.Module):
    """The weights that pool every `ratio` tokens into one entry of `width` channels, under DeepSeek's names.

    State and caches belong to the caller, so that one module serves any number of batches.
    """

    def __init__(
        self,
        hidden_size: int,
        ratio: int = 4,
        width: int = ENTRY_WIDTH,
        *,
        format: Format = "fp8",
        page_size: int = PAGE_SIZE,
        hadamard: bool = True,
        eps: float = 1e-6,
        device: Device = "cpu",
    ) -> None:
        super().__init__()
        if ratio not in (4, 128):
            raise ValueError(f"ratio must be 4 or 128, but is {ratio}")
        self.ratio, self.width, self.page_size, self.hadamard, self.eps = ratio, width, page_size, hadamard, eps
        self.format: Format = format
        self.page_bytes = page_bytes(width, format, page_size)
        outputs = 2 * width if ratio == 4 else width
        self.wkv = Projection(hidden_size, outputs, torch.bfloat16, device)
        self.wgate = Projection(hidden_size, outputs, torch.bfloat16, device)
        self.ape = nn.Parameter(torch.zeros(ratio, outputs, dtype=torch.float32, device=device))
        self.norm = nn.RMSNorm(width, eps, dtype=torch.float32, device=device)
        self.requires_grad_(False)

    def new_state(self, slots: int, *, ring_size: int | None = None, online: bool = False) -> torch.Tensor:
        """State for `slots` requests. `ring_size` and `online` must match the plans'."""
        return new_state(slots, self.ratio, self.width, ring_size=ring_size, online=online, device=self.ape.device)

    def new_cache(self, pages: int) -> torch.Tensor:
        """A zeroed cache of `pages * page_size` entries."""
        return new_cache(pages, self.width, self.format, self.page_size, self.ape.device)

    def branch(self, state: torch.Tensor, cache: torch.Tensor) -> Branch:
        """This compressor as an argument of `compress` or `decode_step`, which serve two compressors in one call."""
        return Branch(
            state=state,
            ape=self.ape.float(),  # Casting a whole model to bf16 takes the bias with it.
            wkv=self.wkv.weight,
            wgate=self.wgate.weight,
            norm_weight=self.norm.weight,
            cache=cache,
            format=self.format,
            page_size=self.page_size,
            hadamard=self.hadamard,
        )

    def forward(
        self,
        hidden: torch.Tensor,
        plan: Plan,
        state: torch.Tensor,
        cache: torch.Tensor,
        freqs: torch.Tensor,
        *,
        rounding: Rounding = "serving",
        batch_invariant: bool = False,
        workspace: torch.Tensor | None = None,
    ) -> None:
        """Updates `state`, and stores in `cache` the entries that bf16 `[tokens, hidden size]` rows close."""
        if plan.ratio != self.ratio:
            raise ValueError(f"plan has ratio {plan.ratio}, but the compressor has ratio {self.ratio}")
        branch = self.branch(state, cache)
        main, index = (None, branch) if self.width == INDEX_WIDTH else (branch, None)
        compress(
            hidden,
            plan,
            main,
            index,
            freqs=freqs,
            eps=self.eps,
            rounding=rounding,
            batch_invariant=batch_invariant,
            workspace=workspace,
        )

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}, width={self.width}, format={self.format!r}, page_size={self.page_size}"
