"""PyPTO's compressor operator, on CUDA and CPU tensors. Importing this registers `torch.ops.pypto.compressor`."""

from typing import Any

import torch

from csakit.ops.library import native

__all__ = ["check_args", "compressor_pypto", "npu_compressor"]


def compressor_pypto(
    x: torch.Tensor,
    kv_state: torch.Tensor,
    score_state: torch.Tensor,
    kv_block_table: torch.Tensor,
    score_block_table: torch.Tensor,
    sin: torch.Tensor,
    cos: torch.Tensor,
    wkv: torch.Tensor,
    wgate: torch.Tensor,
    ape: torch.Tensor,
    weight: torch.Tensor,
    hadamard: torch.Tensor,
    start_pos: torch.Tensor,
    ratio: int,
    rope_head_dim: int,
    rotate: bool,
) -> torch.Tensor:
    """Projects `[batch, tokens, hidden]` states, stores them in both states, and finishes the groups that close.

    Row b of the result is request b's entry, rotated by row b of `cos` and `sin`. All other rows are zero.
    `include/csakit/compress_blocks.h` has the full contract.
    """
    states = kv_state, score_state, kv_block_table, score_block_table
    weights = sin, cos, wkv, wgate, ape, weight, hadamard
    out: torch.Tensor = torch.ops.pypto.compressor.default(
        x, *states, *weights, start_pos, ratio, rope_head_dim, rotate
    )
    return out


npu_compressor = compressor_pypto


def check_args(
    x: torch.Tensor,
    kv_state: torch.Tensor,
    score_state: torch.Tensor,
    kv_block_table: torch.Tensor,
    score_block_table: torch.Tensor,
    sin: torch.Tensor,
    cos: torch.Tensor,
    wkv: torch.Tensor,
    wgate: torch.Tensor,
    ape: torch.Tensor,
    weight: torch.Tensor,
    hadamard: torch.Tensor,
    start_pos: torch.Tensor,
    ratio: int,
    rope_head_dim: int,
    rotate: bool,
) -> None:
    """Raises `AssertionError` unless `compressor_pypto` takes these shapes, dtypes and options.

    A request may bring up to `ratio` tokens, so that it closes one group at most.
    """
    _require(ratio in (4, 128), f"ratio must be 4 or 128, but is {ratio}")
    _require(rope_head_dim == 64, f"rope_head_dim must be 64, but is {rope_head_dim}")
    _require(isinstance(rotate, bool), f"rotate must be a bool, but is {rotate!r}")
    _require(
        x.dim() == 3 and 1 <= x.shape[1] <= ratio and x.shape[2] > 0 and x.shape[2] % 8 == 0,
        f"x must have the shape [batch, 1 to {ratio} tokens, a multiple of 8], but is {list(x.shape)}",
    )
    batch, _, hidden = x.shape
    width = 128 if rotate else 512
    fields = 2 * width if ratio == 4 else width
    bf16, f32, i32 = torch.bfloat16, torch.float32, torch.int32
    for name, tensor, dtype, shape in (
        ("x", x, bf16, tuple(x.shape)),
        (f"with rotate={rotate}, weight", weight, bf16, (width,)),
        ("kv_state", kv_state, f32, ("blocks", 128, fields)),
        ("score_state", score_state, f32, ("blocks", 128, fields)),
        ("kv_block_table", kv_block_table, i32, (batch, "blocks")),
        ("score_block_table", score_block_table, i32, (batch, "blocks")),
        ("sin", sin, bf16, (_result_rows(x, ratio), 64)),
        ("cos", cos, bf16, (_result_rows(x, ratio), 64)),
        ("wkv", wkv, bf16, (fields, hidden)),
        ("wgate", wgate, bf16, (fields, hidden)),
        ("ape", ape, f32, (ratio, fields)),
        ("hadamard", hadamard, bf16, (width, width)),
        ("start_pos", start_pos, i32, (batch,)),
    ):
        fits = tensor.dim() == len(shape) and all(
            isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype != dtype:
            raise AssertionError(f"{name} must be {dtype} {list(shape)}, but is {tensor.dtype} {list(tensor.shape)}")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _result_rows(x: torch.Tensor, ratio: int) -> int:
    tokens = x.shape[0] * x.shape[1]
    return min(tokens, tokens // ratio + x.shape[0])


def _project(x: torch.Tensor, wkv: torch.Tensor, wgate: torch.Tensor, ape: torch.Tensor) -> torch.Tensor:
    """The fused compressor's projected rows: it decodes every token as a request's first, into a slot of its own."""
    ratio, tokens = len(ape), x.shape[0] * x.shape[1]
    records = x.new_ones((tokens, 4), dtype=torch.int32)
    torch.arange(tokens, out=records[:, 1])
    ring = x.new_empty((-(-tokens // ratio), ratio, 2 * len(wkv)), dtype=torch.float32)
    native.compress(
        hidden=x.flatten(0, 1),
        events=records.view(torch.uint8),
        main_wkv=wkv,
        main_wgate=wgate,
        main_ape=ape,
        main_state=ring,
        ratio=ratio,
    )
    return ring.flatten(0, 1)[:tokens].view(*x.shape[:2], ring.shape[2])


def _new_result(*arguments: Any) -> torch.Tensor:  # noqa: ANN401  They are those of `check_args`.
    check_args(*arguments)
    x, *_, weight, _, _, ratio, _, _ = arguments
    out: torch.Tensor = x.new_zeros((_result_rows(x, ratio), weight.shape[0]))
    return out


def _compress(*arguments: Any) -> torch.Tensor:  # noqa: ANN401
    out = _new_result(*arguments)
    x, *states_and_tables, sin, cos, wkv, wgate, ape, weight, hadamard, start_pos, _, _, rotate = arguments
    rows, batch = _project(x, wkv, wgate, ape), len(x)
    finishing = weight, cos[:batch], sin[:batch], hadamard if rotate else None
    native.compress_blocks(rows, start_pos, *states_and_tables, ape, *finishing, out[:batch])
    return out


_library = torch.library.Library("pypto", "FRAGMENT")
_library.define(
    "compressor(Tensor x, Tensor(a!) kv_state, Tensor(b!) score_state, Tensor kv_block_table, "
    "Tensor score_block_table, Tensor sin, Tensor cos, Tensor wkv, Tensor wgate, Tensor ape, Tensor weight, "
    "Tensor hadamard, Tensor start_pos, int ratio, int rope_head_dim, bool rotate) -> Tensor"
)
_library.impl("compressor", _compress, "CompositeExplicitAutograd")
torch.library.register_fake("pypto::compressor", _new_result, lib=_library)
