"""LayerNorm over the channels. Its backward pass is the last step of every half-block's."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import correlate, shift
from .shift import Moves, read_moved_back
from .tile import SIZES, Tile, over_rows, read, summing_over_rows, vector, whole_rows, write, write_sums

EPSILON = tl.constexpr(1e-5)


@triton.jit
def standardise(x: tl.tensor, at: Tile) -> tl.tuple:
    """(x - mean) / deviation, and each row's 1 / deviation."""
    centred = tl.where(at.live, x - tl.sum(x, 1)[:, None] / at.width, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / at.width + EPSILON)
    return centred * inverse, inverse


@triton.jit
def standardise_backward(g: tl.tensor, z: tl.tensor, inverse: tl.tensor, at: Tile) -> tl.tensor:
    return (g - (tl.sum(g, 1)[:, None] + z * tl.sum(g * z, 1)[:, None]) / at.width) * inverse


@triton.jit(do_not_specialize=SIZES)
def _norm(
    X: tl.tensor, GAIN: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, T: int, C: tl.constexpr, BT: tl.constexpr,
    BN: tl.constexpr,
) -> None:  # fmt: skip
    at = whole_rows(tl.program_id(0), T, C, BT, BN)
    z, _ = standardise(read(X, at), at)
    write(Y, at, z * vector(GAIN, at) + vector(BIAS, at))


@triton.jit(do_not_specialize=SIZES)
def _norm_backward(
    X: tl.tensor, GAIN: tl.tensor, terms: tl.tuple, MOVED: tl.tensor, moves: Moves, AROUND: tl.tensor, GX: tl.tensor,
    H: int, W: int, TAPS: tl.constexpr, PARTS: tl.tensor, T: int, C: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    g_gain, g_bias = tl.zeros([BT, BN], tl.float32), tl.zeros([BT, BN], tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(T, BT), tl.num_programs(0)):
        at = whole_rows(index, T, C, BT, BN)
        g = read(terms[0], at)
        for i in tl.static_range(1, len(terms)):
            g += read(terms[i], at)
        if MOVED is not None:
            g += read_moved_back(MOVED, moves, at, H, W, TAPS)
        z, inverse = standardise(read(X, at), at)
        gx = standardise_backward(g * vector(GAIN, at), z, inverse, at)
        if AROUND is not None:
            gx += read(AROUND, at)
        write(GX, at, gx)
        g_gain += g * z
        g_bias += g
    write_sums(PARTS, (g_gain, g_bias), C)


def forward(x: Tensor, gain: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    over_rows(_norm, x, x, gain, bias, y)
    return y


def backward(
    x: Tensor, gain: Tensor, terms: Sequence[Tensor], around: Tensor | None = None,
    shifts: Sequence[tuple[Tensor, Tensor]] = (), one_hot: str = "",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x, and the parts of those of the gain and the bias, [programs, 2, C].

    That of the norm's output is the sum of `terms`, and of what comes back through `shifts`: each a kernel and its
    output's gradient. `around` comes by the residual sum.
    """
    gx, moved, moves = torch.empty_like(x), None, None
    if one_hot:
        ((kernel, moved),) = shifts
        moves = shift.moves_of(one_hot, kernel.shape[-1], x.device)
    else:
        terms = [*terms, *(correlate.forward(g, kernel, turned=True) for kernel, g in shifts)]
    arguments = x, gain, tuple(terms), moved, moves, around, gx, *x.shape[1:3], moves.steps.shape[0] if moves else 0
    return gx, summing_over_rows(_norm_backward, x, 2, *arguments)
