"""What the half-blocks' kernels share: finding, reading and writing a tile of a [T, C] map, and matrix products.

Parameters' gradients are written as one part for each program and summed afterwards, so they repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import card, tiles
from ..runtime.launch import launch

_INTERPRETED = tl.constexpr(card.INTERPRETED)
_IEEE = tl.constexpr("ieee")  # Triton 3.6 cannot compile a bare string as a default
SIZES = ["T", "H", "W"]  # no kernel is compiled again for another size of map


@triton.jit
def rows_of(index: int, T: int, BT: tl.constexpr) -> tl.tuple:
    """A tile's first token, its rows counted from there, and which of them exist."""
    first, row = tl.cast(index, tl.int64) * BT, tl.arange(0, BT)
    return first, row, row < tl.minimum(T - first, BT).to(tl.int32)


@triton.jit
def locate(rows: tl.tuple, start: int, C: int, BN: tl.constexpr) -> tl.tuple:
    """BN columns of those rows: their first element, the others from there, which exist, their columns, and C."""
    column = start + tl.arange(0, BN)
    return rows[0] * C, rows[1][:, None] * C + column[None, :], rows[2][:, None] & (column < C)[None, :], column, C


@triton.jit
def own_block(T: int, C: int, BT: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """This program's rows and first column. Programs with the same rows are neighbours, and share them in cache."""
    across = tl.cdiv(C, BN)
    return rows_of(tl.program_id(0) // across, T, BT), tl.program_id(0) % across * BN


@triton.jit
def read(X: tl.tensor, at: tl.tuple) -> tl.tensor:
    return tl.load(X + at[0] + at[1], at[2], 0.0).to(tl.float32)


@triton.jit
def write(X: tl.tensor, at: tl.tuple, value: tl.tensor) -> None:
    tl.store(X + at[0] + at[1], value, at[2])


@triton.jit
def vector(V: tl.tensor, at: tl.tuple, row: int = 0) -> tl.tensor:
    """The tile's columns of a row of a [rows, C] table, as [1, BN]."""
    return tl.load(V + row * at[4] + at[3], at[3] < at[4], 0.0).to(tl.float32)[None, :]


@triton.jit
def write_sum(PARTS: tl.tensor, at: tl.tuple, row: int, value: tl.tensor) -> None:
    """Sums a tile over its tokens, into a row of a [rows, C] table."""
    tl.store(PARTS + tl.cast(row, tl.int64) * at[4] + at[3], tl.sum(value, 0), at[3] < at[4])


@triton.jit
def matrix_block(top: int, ROWS: int, BR: tl.constexpr, left: int, COLUMNS: int, BC: tl.constexpr) -> tl.tuple:
    """The offsets and the mask of a block of a [ROWS, COLUMNS] matrix."""
    row, column = top + tl.arange(0, BR), left + tl.arange(0, BC)
    return row[:, None] * COLUMNS + column[None, :], (row < ROWS)[:, None] & (column < COLUMNS)[None, :]


@triton.jit
def read_matrix(M: tl.tensor, block: tl.tuple) -> tl.tensor:
    return tl.load(M + block[0], block[1], 0.0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None, PRECISION: tl.constexpr = _IEEE) -> tl.tensor:
    """total + a b in float32, with a rounded to b's type."""
    a = a.to(b.dtype)
    if _INTERPRETED:  # which cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def stored(source: tl.tuple, at: tl.tuple, p: int) -> tl.tensor:
    """The simplest left side of a product. The others compute theirs from several maps, for projection p."""
    return tl.load(source[0] + at[0] + at[1], at[2], 0.0)


@triton.jit
def product(
    LEFT: tl.constexpr, source: tl.tuple, p: int, rows: tl.tuple, K: int, WEIGHT: tl.tensor, first: int, N: int,
    TRANSPOSE: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """BN columns of LEFT [T, K] times a [K, N] weight, or with TRANSPOSE an [N, K] one, as in a linear layer."""
    total = tl.zeros([rows[1].shape[0], BN], tl.float32)
    for k in range(0, K, BK):
        if TRANSPOSE:
            right = read_matrix(WEIGHT, matrix_block(first, N, BN, k, K, BK)).T
        else:
            right = read_matrix(WEIGHT, matrix_block(k, K, BK, first, N, BN))
        total = dot(LEFT(source, locate(rows, k, K, BK), p), right, total, PRECISION)
    return total


def new_parts(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def joined(*gradients: Tensor) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients])


def over_rows(kernel: triton.JITFunction, x: Tensor, *arguments: object) -> None:
    """Launches a program for each tile of whole rows."""
    T, C = tiles.tokens(x), x.shape[-1]
    launch(kernel, x, [tiles.row_tile(C)], lambda tile: tiles.blocks(T, tile["BT"]), *arguments, T, C=C)


def summing_over_rows(kernel: triton.JITFunction, x: Tensor, sums: int, *arguments: object) -> Tensor:
    """Launches programs that each take many tiles of whole rows, and gives the total of their parts, [sums, C]."""
    C = x.shape[-1]
    parts = new_parts(x, tiles.summing_programs(x), sums, C)
    launch(kernel, x, [tiles.row_tile(C, True)], lambda _: len(parts), *arguments, parts, tiles.tokens(x), C=C)
    return parts.sum(0)


def over_blocks(
    kernel: triton.JITFunction, kind: str, x: Tensor, columns: int, *arguments: object, **constants: object
) -> None:
    """Launches a program for each block of a result with x's tokens and these columns. Products are in x's type."""
    T, C = tiles.tokens(x), x.shape[-1]
    launch(
        kernel, x, tiles.matrix_tiles(kind, x, columns, C),
        lambda tile: tiles.blocks(T, tile["BT"]) * tiles.blocks(columns, tile["BN"]),
        *arguments, T, C=C, PRECISION=card.dot_precision(x), **constants,
    )  # fmt: skip
