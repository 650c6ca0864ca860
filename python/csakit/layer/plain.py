"""The layer's formulas in plain PyTorch, in the dtype of their arguments. Nothing here calls the library."""

import torch


def normalise(rows: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def as_turns(table: torch.Tensor) -> torch.Tensor:
    """Cosines and sines, interleaved, as complex numbers."""
    return torch.view_as_complex(table.unflatten(-1, (-1, 2)))


def rotate(rows: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Multiplies the last channels, read as complex numbers, by `turns`."""
    kept, pairs = rows.tensor_split([-2 * turns.shape[-1]], -1)
    turned = torch.complex(pairs[..., 0::2], pairs[..., 1::2]) * turns
    return torch.cat([kept, torch.view_as_real(turned).flatten(-2)], -1)


def hadamard_matrix(width: int, dtype: torch.dtype) -> torch.Tensor:
    """Sylvester's, orthonormal. It is its own inverse."""
    matrix = torch.ones(1, 1, dtype=dtype)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=dtype), matrix)
    return matrix.mul(width**-0.5)


def overlap(windows: torch.Tensor) -> torch.Tensor:
    """What ratio 4 pools of `[..., 8, 2 * width]` rows: the first halves of four, and the second halves of the rest."""
    first, second = windows.chunk(2, -1)
    return torch.cat([first[..., :4, :], second[..., 4:, :]], -2)


def pool(values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """The mean of `[..., window, width]` values, weighted in each channel by the softmax of the gates."""
    return (gates.softmax(-2) * values).sum(-2)


def scores(queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """`[tokens, keys]`, from `[tokens, heads, width]` queries, `[tokens, heads]` weights and `[keys, width]` keys."""
    return (weights[:, None] @ (queries @ keys.T).relu_())[:, 0]
