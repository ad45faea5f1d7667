"""The end of CRM, residual + scale ⊙ W (σ(r) ⊙ v)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import tiles
from . import products
from .products import linear, linear_back, over_pieces, own_row, pieces_of
from .tile import SIZES, Tile, read, sigmoid, vector, within, write


@triton.jit
def _gated(R: tl.tensor, V: tl.tensor, at: Tile) -> tl.tensor:
    return (sigmoid(read(R, at)) * read(V, at)).to(V.dtype.element_ty)


@triton.jit(do_not_specialize=SIZES)
def _gated_output(
    X: tl.tensor, SCALE: tl.tensor, R: tl.tensor, V: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, T: int,
    C: tl.constexpr, BT: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, pieces = own_row(T, C, BT), pieces_of(C)
    xs = [_gated(R, V, at) for at in row]
    for i in tl.static_range(len(row)):
        out = linear(xs, pieces, WEIGHT, C, pieces[i], None, PRECISION)
        write(Y, row[i], read(X, row[i]) + vector(SCALE, row[i]) * out)


@triton.jit(do_not_specialize=SIZES)
def _gate(R: tl.tensor, V: tl.tensor, Y: tl.tensor, T: int, C: tl.constexpr, BT: tl.constexpr) -> None:
    row = own_row(T, C, BT)
    for i in tl.static_range(len(row)):
        write(Y, row[i], _gated(R, V, row[i]))


@triton.jit
def _through_gate(
    g: tl.tensor, R: tl.tensor, V: tl.tensor, GR: tl.tensor, GV: tl.tensor, GATED: tl.tensor, at: Tile, PITCH: int
) -> None:
    gate, v = sigmoid(read(R, at)), read(V, at)
    write(GATED, at, gate * v)
    write(GV, at, g * gate)
    write(GR, within(at, PITCH), g * gate * (1 - gate) * v)


@triton.jit(do_not_specialize=SIZES)
def _gated_output_backward(
    G: tl.tensor, SCALE: tl.tensor, WEIGHT: tl.tensor, ROUNDED: tl.tensor, R: tl.tensor, V: tl.tensor, GR: tl.tensor,
    GV: tl.tensor, GATED: tl.tensor, T: int, C: tl.constexpr, PITCH: tl.constexpr, BT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the two sides of the weight's moments: G ROUNDED to the maps' type, and the GATED values."""
    row, pieces = own_row(T, C, BT), pieces_of(C)
    gs: tl.tuple = ()
    for i in tl.static_range(len(row)):
        g = read(G, row[i])
        if ROUNDED is not None:
            write(ROUNDED, row[i], g)
        gs += ((g * vector(SCALE, row[i])).to(V.dtype.element_ty),)
    for i in tl.static_range(len(row)):
        g_gated = linear_back(gs, pieces, WEIGHT, C, pieces[i], None, PRECISION)
        _through_gate(g_gated, R, V, GR, GV, GATED, row[i], PITCH)


@triton.jit(do_not_specialize=SIZES)
def _gate_backward(
    G: tl.tensor, R: tl.tensor, V: tl.tensor, GR: tl.tensor, GV: tl.tensor, GATED: tl.tensor, T: int,
    C: tl.constexpr, PITCH: tl.constexpr, BT: tl.constexpr,
) -> None:  # fmt: skip
    row = own_row(T, C, BT)
    for i in tl.static_range(len(row)):
        _through_gate(read(G, row[i]), R, V, GR, GV, GATED, row[i], PITCH)


def forward(residual: Tensor, scale: Tensor, r: Tensor, v: Tensor, weight: Tensor) -> Tensor:
    """The weight has the type of r and v."""
    y = torch.empty_like(residual)
    if configs := tiles.matrix_tiles("gated output", r):
        over_pieces(_gated_output, r, configs, residual, scale, r, v, weight, y)
        return y
    over_pieces(_gate, r, None, r, v, gated := torch.empty_like(r))
    return torch.addcmul(residual, scale, products.times(gated.flatten(0, -2), weight.T).view(y.shape), out=y)


def backward(scale: Tensor, r: Tensor, v: Tensor, weight: Tensor, gy: Tensor, gr: Tensor) -> tuple[Tensor, Tensor]:
    """Fills gr [B, T, C], whose rows may lie apart. Gives v's gradient, and the parts of gy's moments with σ(r) ⊙ v."""
    gv, gated = torch.empty_like(v), torch.empty_like(v)
    maps = r, v, gr, gv, gated
    if configs := tiles.matrix_tiles("gated output backward", r):
        rounded = gy if gy.dtype == v.dtype else torch.empty_like(r)
        arguments = gy, scale, weight, None if rounded is gy else rounded, *maps
        over_pieces(_gated_output_backward, r, configs, *arguments, PITCH=gr.stride(1))
    else:
        rounded, scaled = gy.to(v.dtype), torch.mul(weight, scale[:, None], out=torch.empty_like(weight))
        over_pieces(_gate_backward, r, None, products.times(rounded.flatten(0, -2), scaled), *maps, PITCH=gr.stride(1))
    return gv, products.moments(rounded, gated)
