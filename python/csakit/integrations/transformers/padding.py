"""Reads from masks which of a call's columns hold tokens. Padding is left out, so each row is its own unpadded run."""

from typing import Any

import numpy as np
import torch


class Padding:
    """`real` is boolean `[batch, new columns]` on the host, or None if every column holds a token."""

    def __init__(self, real: np.ndarray | None = None) -> None:
        self.real = None if real is None or real.all() else real

    @classmethod
    def from_mask(cls, mask: torch.Tensor | None, batch: int, past: int, columns: int, held: list[int]) -> "Padding":
        """From a model's 2-D mask. Row i of the cache holds `held[i]` tokens from `past` columns."""
        if mask is None:
            return cls()
        if mask.shape != (batch, past + columns):
            raise ValueError(
                f"attention_mask must be [{batch}, {past + columns}], for {past} cached and {columns} new columns, "
                f"but is {list(mask.shape)}"
            )
        real = mask.bool().cpu().numpy()
        if past and real[:, :past].sum(1).tolist() != held:
            raise ValueError("attention_mask must mark the cached columns as it did when they were new")
        return cls(real[:, past:].copy())

    @classmethod
    def from_dense(cls, mask: Any, batch: int, columns: int) -> "Padding":  # noqa: ANN401 (differs among releases)
        """From the masks of the stock attention, in which a token sees itself and padding does not."""
        if isinstance(mask, dict):
            mask = mask.get("sliding_attention")
        if mask is None:
            return cls()
        own = mask[:, 0, :, -columns:].diagonal(dim1=1, dim2=2).cpu().expand(batch, -1)
        return cls((own if own.dtype == torch.bool else own == 0).numpy())

    def require_in_order(self, position_ids: torch.Tensor | None, batch: int, past: int, held: list[int]) -> None:
        """A token's position is the number of tokens before it. In padded rows `generate` counts in other ways."""
        if position_ids is None or not position_ids.numel():
            return
        positions = position_ids.cpu().expand(batch, -1).numpy()
        real = np.ones(positions.shape, bool) if self.real is None else self.real
        unpadded = real.all(1) & (np.array(held) == past if past else True)
        if (np.diff(positions) != 1)[real[:, 1:] & real[:, :-1]].any() or (positions[unpadded, 0] != past).any():
            raise ValueError(
                f"position_ids must count each row's tokens in order, here from {past}: "
                "csakit serves neither packed nor shifted sequences"
            )
