"""Matrix products, within kernels and by torch.

A kernel holds whole rows, as pieces whose widths are powers of two: 96 is 64 + 32. So it reads each map once, pads
nothing, and masks no weight. Where its weights do not fit the card, the products are torch's, and the kernels do only
what lies between them.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import card, tiles
from ..runtime.launch import Config, launch
from .tile import unmasked

INTERPRETED = tl.constexpr(card.INTERPRETED)
_IEEE = tl.constexpr("ieee")  # Triton 3.6 cannot compile a bare string as a default
_LEAST_TOKENS = 256  # of a part of a weight's gradient


@triton.jit
def pieces_of(C: tl.constexpr) -> tl.tuple:
    """The columns of each piece of a row. A power of two is halved, unless that leaves too little for a product."""
    pieces: tl.tuple = ()
    if C > 16 and C & C - 1 == 0:
        pieces += (tl.arange(0, C // 2), tl.arange(C // 2, C))
    else:
        for bit in tl.static_range(9, 3, -1):
            if C >> bit & 1:
                pieces += (C - C % (2 << bit) + tl.arange(0, 1 << bit),)
    return pieces


@triton.jit
def own_row(T: int, C: tl.constexpr, BT: tl.constexpr) -> tl.tuple:
    """This program's tokens, as a tile for each piece."""
    return [unmasked(tl.program_id(0), T, C, columns, BT) for columns in pieces_of(C)]


@triton.jit
def zeros(pieces: tl.tuple, BT: tl.constexpr) -> tl.tuple:
    return [tl.zeros([BT, columns.shape[0]], tl.float32) for columns in pieces]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None, PRECISION: tl.constexpr = _IEEE) -> tl.tensor:
    """total + a b in float32, with a rounded to b's type."""
    a = a.to(b.dtype)
    if INTERPRETED:  # which cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def linear(
    xs: tl.tuple, inputs: tl.tuple, W: tl.tensor, PITCH: tl.constexpr, outputs: tl.tensor, total: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """total + some columns of x Wᵀ, for an x in pieces with the columns `inputs`. W's rows are PITCH apart."""
    for i in tl.static_range(len(xs)):
        total = dot(xs[i], tl.load(W + outputs[:, None] * PITCH + inputs[i][None, :]).T, total, PRECISION)
    return total


@triton.jit
def linear_back(
    gs: tl.tuple, outputs: tl.tuple, W: tl.tensor, PITCH: tl.constexpr, inputs: tl.tensor, total: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """total + some columns of g W, for a g in pieces with the columns `outputs`."""
    for i in tl.static_range(len(gs)):
        total = dot(gs[i], tl.load(W + outputs[i][:, None] * PITCH + inputs[None, :]), total, PRECISION)
    return total


@triton.jit
def add_to_row(
    PRODUCT: tl.constexpr, xs: tl.tuple, given: tl.tuple, W: tl.tensor, PITCH: tl.constexpr, pieces: tl.tuple,
    totals: tl.tuple, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Either product, for every piece of a row."""
    added: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        added += (PRODUCT(xs, given, W, PITCH, pieces[i], totals[i], PRECISION),)
    return added


def over_pieces(
    kernel: triton.JITFunction, x: Tensor, configs: Sequence[Config] | None, *arguments: object, **constants: object
) -> None:
    """Launches a program for each tile of x's tokens. Without `configs`, the kernel multiplies no matrices."""
    T, C = tiles.tokens(x), x.shape[-1]
    if configs:
        constants["PRECISION"] = card.dot_precision(x)
    launch(
        kernel, x, configs or [tiles.piece_tile(C)], lambda tile: tiles.blocks(T, tile["BT"]),
        *arguments, T, C=C, **constants,
    )  # fmt: skip


def times(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a b by torch, for matrices or batches of them. Autocast leaves a call with `out` alone."""
    out = a.new_empty((*a.shape[:-1], b.shape[-1])) if out is None else out
    return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out=out)


def times_in_float32(a: Tensor, b: Tensor) -> Tensor:
    """For batches of matrices in any one type."""
    if card.widens_products(a):
        return torch.bmm(a, b, out_dtype=torch.float32)
    return times(a.float(), b.float())


def moments(g: Tensor, x: Tensor) -> Tensor:
    """gᵀ x as parts [parts, N, K] in float32, each of some tokens. A small matrix takes more to fill the card."""
    T, N, K = tiles.tokens(g), g.shape[-1], x.shape[-1]
    most = 64 if N * K < 2**14 else 16 if N * K < 2**19 else 2
    parts = math.gcd(T, min(most, tiles.padded(T // _LEAST_TOKENS, 1)))
    return times_in_float32(g.view(parts, -1, N).mT, x.view(parts, -1, K))
