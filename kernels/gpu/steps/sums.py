"""The gradients of parameters, from the parts that other kernels leave. With no atomics, they repeat bit for bit.

A half-block has one kernel that calls these functions in the order of its parameters. Each writes the next gradient at
a `Cursor`, and deals its blocks out to the next programs in turn, so that all sums run side by side.

No sum over tokens is made in a kernel that multiplies matrices. Vectors' gradients there follow from `moments`:

    y = W (base + μ ⊙ slope)    gW = gᵀ base + μ ⊙ gᵀ slope    gμ = Σ_rows W ⊙ gᵀ slope
    y = scale ⊙ W x             gW = scale ⊙ gᵀ x              g_scale = Σ_columns W ⊙ gᵀ x
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.card import INTERPRETED
from ..runtime.launch import launch
from .tile import new_parts

COUNTS = ["programs", "bands", "chunks", "parts", "output_parts"]  # which follow the map's size
_PROGRAMS = tl.constexpr(2 if INTERPRETED else 512)
# A vector's block is one sector of memory, and takes many parts at once. A matrix's is wide, and takes one.
_DEEP, _NARROW, _WIDE = map(tl.constexpr, (64, 512, 8192) if INTERPRETED else (512, 8, 1024))


class Cursor(NamedTuple):
    out: tl.tensor
    turn: tl.tensor  # blocks dealt out so far


@triton.jit
def start(OUT: tl.tensor) -> Cursor:
    return Cursor(OUT, 0)


@triton.jit
def _first_block(cursor: Cursor) -> tl.tensor:
    return (tl.program_id(0) - cursor.turn) & (_PROGRAMS - 1)


@triton.jit
def table(
    cursor: Cursor, PARTS: tl.tensor, count: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, part_stride: int,
    row_stride: int = 0, column_stride: int = 1, factor: float = 1.0, WEIGHTS: tl.tensor = None,
    TERMS: tl.constexpr = 1, TURNED_WEIGHTS: tl.constexpr = False, TURNED: tl.constexpr = False,
) -> Cursor:  # fmt: skip
    """[ROWS, COLUMNS], or TURNED its transpose: `factor` times the sum of `count` parts.

    With WEIGHTS [ROWS · TERMS, COLUMNS], which may be stored turned, a row is the weighted sum of TERMS of a part's.
    """
    BLOCKS: tl.constexpr = (ROWS * COLUMNS + _NARROW - 1) // _NARROW
    for block in range(_first_block(cursor), BLOCKS, _PROGRAMS):
        index = block * _NARROW + tl.arange(0, _NARROW)[None, :]
        row, column, total = index // COLUMNS, index % COLUMNS, tl.zeros([_DEEP, _NARROW], tl.float32)
        for done in range(0, count * TERMS, _DEEP):
            term = done + tl.arange(0, _DEEP)[:, None]
            part, line = term // TERMS, row * TERMS + term % TERMS
            live = (part < count) & (index < ROWS * COLUMNS)
            offsets = part.to(tl.int64) * part_stride + line.to(tl.int64) * row_stride + column * column_stride
            values = tl.load(PARTS + offsets, live, 0.0)
            if WEIGHTS is not None:
                at = column * TERMS + line if TURNED_WEIGHTS else line * COLUMNS + column
                values *= tl.load(WEIGHTS + at, live, 0.0).to(tl.float32)
            total += values
        place = column * ROWS + row if TURNED else index
        tl.store(cursor.out + place, tl.sum(total, 0)[None, :] * factor, index < ROWS * COLUMNS)
    return Cursor(cursor.out + ROWS * COLUMNS, cursor.turn + BLOCKS)


@triton.jit
def vectors(cursor: Cursor, PARTS: tl.tensor, count: int, SIZE: tl.constexpr, factor: float = 1.0) -> Cursor:
    """From parts [count, SIZE]."""
    return table(cursor, PARTS, count, 1, SIZE, SIZE, factor=factor)


@triton.jit
def taps(cursor: Cursor, PARTS: tl.tensor, count: int, C: tl.constexpr, K: tl.constexpr) -> Cursor:
    """A shift's kernel [C, K, K], from parts [K·K, count, C]. With none it is zero."""
    return table(cursor, PARTS, count, K * K, C, C, tl.cast(count, tl.int64) * C, TURNED=True)


@triton.jit
def _all_parts(PARTS: tl.tensor, count: int, stride: int, live: tl.tensor) -> tl.tensor:
    total = tl.zeros([_WIDE], tl.float32)
    for part in tl.range(count, loop_unroll_factor=4):
        total += tl.load(PARTS + part * stride, live, 0.0)
    return total


@triton.jit
def blended_weights(
    cursor: Cursor, moments: tl.tuple, count: int, mixes: tl.tuple, P: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    part_stride: int, row_stride: int,
) -> Cursor:  # fmt: skip
    """[P, N, C], summed over the uses of these weights. Each has its μ [P, C], and moments with [base, slope]."""
    BLOCKS: tl.constexpr = (P * N * C + _WIDE - 1) // _WIDE
    for block in range(_first_block(cursor), BLOCKS, _PROGRAMS):
        index = block * _WIDE + tl.arange(0, _WIDE)
        row, column, live, total = index // C, index % C, index < P * N * C, tl.zeros([_WIDE], tl.float32)
        for use in tl.static_range(len(moments)):
            of_base = moments[use] + row * row_stride + column
            mu = tl.load(mixes[use] + row // N * C + column, live, 0.0).to(tl.float32)
            total += _all_parts(of_base, count, part_stride, live)
            total += mu * _all_parts(of_base + C, count, part_stride, live)
        tl.store(cursor.out + index, total, live)
    return Cursor(cursor.out + P * N * C, cursor.turn + BLOCKS)


@triton.jit
def scale(cursor: Cursor, MOMENTS: tl.tensor, count: int, W: tl.tensor, C: tl.constexpr, D: tl.constexpr) -> Cursor:
    """That of the outputs of a weight [C, D]."""
    return table(cursor, MOMENTS, count, 1, C, C * D, 1, D, WEIGHTS=W, TERMS=D, TURNED_WEIGHTS=True)


@triton.jit
def scaled_weight(
    cursor: Cursor, MOMENTS: tl.tensor, count: int, SCALE: tl.tensor, C: tl.constexpr, D: tl.constexpr
) -> Cursor:
    """[C, D]. Without a SCALE, it is the plain sum."""
    BLOCKS: tl.constexpr = (C * D + _WIDE - 1) // _WIDE
    for block in range(_first_block(cursor), BLOCKS, _PROGRAMS):
        index = block * _WIDE + tl.arange(0, _WIDE)
        total = _all_parts(MOMENTS + index, count, C * D, index < C * D)
        if SCALE is not None:
            total *= tl.load(SCALE + index // D, index < C * D, 0.0).to(tl.float32)
        tl.store(cursor.out + index, total, index < C * D)
    return Cursor(cursor.out + C * D, cursor.turn + BLOCKS)


def gather(kernel: triton.JITFunction, parameters: Sequence[Tensor], *arguments: object, **constants: int) -> Tensor:
    """Launches a half-block's kernel of sums, and gives the gradients of these parameters end to end."""
    out = new_parts(parameters[0], sum([parameter.numel() for parameter in parameters]))
    launch(kernel, out, [{"num_warps": 8}], lambda _: _PROGRAMS.value, out, *arguments, **constants)
    return out


def counted(*tables: Tensor) -> list[Tensor | int]:
    """Each table of parts, followed by their number."""
    return [item for parts in tables for item in (parts, parts.shape[0])]
