"""What the half-blocks' kernels share: finding, reading and writing a tile of a [T, C] map."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import tiles
from ..runtime.launch import launch

SIZES = ["T", "H", "W"]  # no kernel is compiled again for another size of map


class Tile(NamedTuple):
    first: tl.tensor  # token, in 64 bits
    rows: tl.tensor  # [BT, 1], counted from there
    columns: tl.tensor  # [BN]
    live: tl.tensor  # which elements exist
    inside: tl.tensor  # which columns do
    width: tl.tensor  # elements from one row to the next


@triton.jit
def unmasked(index: int, T: int, C: int, columns: tl.tensor, BT: tl.constexpr) -> Tile:
    """Columns that all exist, of the `index`th tile of tokens."""
    first, rows = tl.cast(index, tl.int64) * BT, tl.arange(0, BT)[:, None]
    live = rows < tl.minimum(T - first, BT).to(tl.int32)
    return Tile(first, rows, columns, live, tl.full(columns.shape, 1, tl.int1), C)


@triton.jit
def whole_rows(index: int, T: int, C: int, BT: tl.constexpr, BN: tl.constexpr) -> Tile:
    """The `index`th tile of tokens, padded to BN columns."""
    at = unmasked(index, T, C, tl.arange(0, BN), BT)
    inside = at.columns < C
    return Tile(at.first, at.rows, at.columns, at.live & inside[None, :], inside, C)


@triton.jit
def within(at: Tile, width: int) -> Tile:
    """The same tile of a map whose rows are wider."""
    return Tile(at.first, at.rows, at.columns, at.live, at.inside, width)


@triton.jit
def address(X: tl.tensor, at: Tile) -> tl.tensor:
    return X + at.first * at.width + at.rows * at.width + at.columns[None, :]


@triton.jit
def stored(X: tl.tensor, at: Tile) -> tl.tensor:
    """A tile in the map's own type."""
    return tl.load(address(X, at), at.live, 0.0)


@triton.jit
def read(X: tl.tensor, at: Tile) -> tl.tensor:
    return stored(X, at).to(tl.float32)


@triton.jit
def write(X: tl.tensor, at: Tile, value: tl.tensor) -> None:
    tl.store(address(X, at), value, at.live)


@triton.jit
def vector(V: tl.tensor, at: Tile, row: int = 0) -> tl.tensor:
    """The tile's columns of a row of a [rows, C] table, as [1, BN]."""
    return tl.load(V + row * at.width + at.columns, at.inside, 0.0).to(tl.float32)[None, :]


@triton.jit
def write_sums(PARTS: tl.tensor, sums: tl.tuple, C: int) -> None:
    """Sums each of some tiles over its tokens, into this program's part of a [programs, sums, C] table."""
    columns = tl.arange(0, sums[0].shape[1])
    own = PARTS + tl.program_id(0) * len(sums) * C + columns
    for i in tl.static_range(len(sums)):
        tl.store(own + i * C, tl.sum(sums[i], 0), columns < C)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """With the quick division."""
    return tl.fdiv(1.0, 1 + tl.exp2(x * -1.4426950408889634))


def new_parts(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def over_rows(kernel: triton.JITFunction, x: Tensor, *arguments: object) -> None:
    """Launches a program for each tile of whole rows."""
    T, C = tiles.tokens(x), x.shape[-1]
    launch(kernel, x, [tiles.row_tile(C)], lambda tile: tiles.blocks(T, tile["BT"]), *arguments, T, C=C)


def summing_over_rows(kernel: triton.JITFunction, x: Tensor, sums: int, *arguments: object) -> Tensor:
    """Launches programs that each take many tiles of whole rows, and gives their parts, [programs, sums, C]."""
    C, programs = x.shape[-1], tiles.summing_programs(x)
    parts = new_parts(x, programs, sums, C)
    launch(kernel, x, [tiles.row_tile(C, True)], lambda _: programs, *arguments, parts, tiles.tokens(x), C=C)
    return parts
