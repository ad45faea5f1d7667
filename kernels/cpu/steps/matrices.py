"""Matrix products on tiles. Their operands are float32 or bfloat16, and their sums always float32."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.access import (
    floats,
    load,
    load_first,
    load_lanes,
    load_rows,
    per_word,
    prefetch,
    spread,
    store,
    store_first,
    words,
)
from ..runtime.lanes import transpose
from ..runtime.launch import Kernel, Task, inline, subroutine
from ..runtime.parameters import Constant, ScratchOperands
from ..runtime.processor import COLUMNS, FAST_BFLOAT16, ROWS
from ..runtime.simd import LANES, Floats, Operands, Vec, full, maximum, multiply_add
from .tile import share, task_count

STORE, ADD, SQUARED_RELU = range(3)  # what becomes of a product


class Ahead(NamedTuple):
    """Memory to fetch while a product runs, laid out like its result."""

    start: Floats
    row: int  # floats between rows
    vector: int  # floats between vectors, or 0 to fetch nothing


class Strides(NamedTuple):
    """Of out[M, N] = a[M, K] b[K, N]. Those of a and b count `words`."""

    out_row: int
    a_row: int
    a_step: int  # along K
    b_step: int  # along K
    b_vector: int


def in_half(dtype: object, keep: bool) -> bool:
    """Whether a forward pass that is asked for `dtype` takes bfloat16 operands. Training always takes float32."""
    return FAST_BFLOAT16 and dtype == torch.bfloat16 and not keep


@Kernel
def _transpose(
    task: Task, weight: Floats, out: Floats, N: int, K: int, panels: int, half: Constant, rows: ScratchOperands
) -> None:
    depth, pitch = K >> half, -(-K // (LANES << half)) * LANES  # in words
    for panel in share(task, panels):
        matrix, index = divmod(panel, -(-N // LANES))
        for n in range(LANES):
            source, size = weight + (matrix * N + index * LANES + n) * K, K if index * LANES + n < N else 0
            for k in range(0, pitch << half, LANES):
                store(rows + ((n * pitch << half) + k), load_lanes(source + k, 0, size - k))
        for k in range(0, depth, LANES):
            turned = transpose(load_rows(floats(rows) + k, LANES, pitch))
            store_first(out + (panel * depth + k) * LANES, turned, LANES, depth - k)


def transposed(weight: Tensor, half: bool = False) -> Tensor:
    """Contiguous [N, K] matrices in the order [N/16, K, 16] that `linear` reads, with N padded by zeros.

    With `half`, each float of the result holds two bfloat16 that follow each other along K.
    """
    *stack, N, K = weight.shape
    out = weight.new_empty(*stack, N + -N % LANES, K >> half)
    panels = out.shape[:-1].numel() // LANES
    tasks = task_count(panels, 1) if weight.numel() > 1 << 15 else 1
    _transpose(tasks, weight, out, N, K, panels, half=half, rows=LANES * (K + 2 * LANES))
    return out


@inline
def fetch(pointer: Operands, step: int) -> Ahead:
    """A tile whose pixels lie `step` numbers apart."""
    return Ahead(floats(pointer), step // per_word(pointer), LANES // per_word(pointer))


@inline
def part_of(ahead: Ahead, number: int, parts: int, C: int) -> Ahead:
    """A share of each row of C floats. Requests that come faster than memory can answer are dropped."""
    return Ahead(ahead.start + (number * C // parts), ahead.row, ahead.vector // parts)


@inline
def beside(ahead: Ahead, C: int, N: int) -> Ahead:
    """Rows of C floats, for a product whose rows have N."""
    return Ahead(ahead.start, ahead.row, max(ahead.vector * C // N, 1))


@inline
def nothing(pointer: Operands) -> Ahead:
    return Ahead(floats(pointer), 0, 0)


@inline
def _emit(out: Operands, x: Vec, stride: int, count: int, finish: int) -> None:
    if finish == ADD:
        x += load_first(out, 4, stride, count)
    elif finish == SQUARED_RELU:
        x = maximum(0, x)
        x *= x
    store_first(out, x, stride, count)


@inline
def _emit_columns(
    out: Operands, first: Vec, second: Vec, third: Vec, stride: int, count: int, finish: int, columns: int
) -> None:
    _emit(out, first, stride, count, finish)
    if columns > 1:
        _emit(out + LANES, second, stride, count, finish)
    if columns > 2:
        _emit(out + 2 * LANES, third, stride, count, finish)


@inline
def _panel(
    out: Operands, a: Floats, b: Floats, M: int, K: int, strides: Strides, finish: int, ahead: Ahead, columns: int
) -> None:
    """One to three vectors of every row of a product. `columns` is a constant once this is inlined."""
    out_row, a_row, a_step, b_step, b_vector = strides
    for m in range(0, M, ROWS):
        if ahead.vector:
            for i in range(m, m + ROWS):
                for j in range(columns):
                    prefetch(ahead.start + (i * ahead.row + j * ahead.vector))
        upper0 = upper1 = upper2 = lower0 = lower1 = lower2 = full(0, 4)
        for k in range(K):
            left, right = a + (m * a_row + k * a_step), b + k * b_step
            b0, b1, b2 = load(right), load(right + b_vector), load(right + 2 * b_vector)
            rows = spread(left, 4, a_row)
            upper0, upper1 = multiply_add(upper0, rows, b0), multiply_add(upper1, rows, b1)
            upper2 = multiply_add(upper2, rows, b2)
            rows = spread(left + 4 * a_row, 4, a_row)
            lower0, lower1 = multiply_add(lower0, rows, b0), multiply_add(lower1, rows, b1)
            lower2 = multiply_add(lower2, rows, b2)
        _emit_columns(out + m * out_row, upper0, upper1, upper2, out_row, M - m, finish, columns)
        if ROWS == 8:  # sums that are not stored are not computed either, nor their inputs loaded
            _emit_columns(out + (m + 4) * out_row, lower0, lower1, lower2, out_row, M - m - 4, finish, columns)


@subroutine
def matmul(
    out: Operands, a: Floats, b: Floats, M: int, N: int, K: int, strides: Strides, finish: int, ahead: Ahead
) -> None:
    """out[M, N] from a[M, K] b[K, N], which are `words`. It reads a's rows up to the next multiple of 8."""
    done, vectors = 0, N // LANES
    while done < vectors:
        target, right = out + done * LANES, b + done * strides.b_vector
        wanted = Ahead(ahead.start + done * ahead.vector, ahead.row, ahead.vector)
        columns = min(2 if vectors - done == 4 else vectors - done, COLUMNS)
        if columns == 3:
            _panel(target, a, right, M, K, strides, finish, wanted, columns=3)
        elif columns == 2:
            _panel(target, a, right, M, K, strides, finish, wanted, columns=2)
        else:
            _panel(target, a, right, M, K, strides, finish, wanted, columns=1)
        done += columns


@inline
def strided_linear(
    y: Operands, y_row: int, x: Operands, x_row: int, weight: Operands,
    N: int, K: int, count: int, finish: int, ahead: Ahead,
) -> None:  # fmt: skip
    """`linear`, given the numbers between the rows of y and of x."""
    each = per_word(x)
    strides = Strides(out_row=y_row, a_row=x_row // each, a_step=1, b_step=LANES, b_vector=K // each * LANES)
    matmul(y, words(x), words(weight), count, N, K // each, strides, finish, ahead)


@inline
def linear(y: Operands, x: Operands, weight: Operands, N: int, K: int, count: int, finish: int, ahead: Ahead) -> None:
    """y[count, N] from x[count, K] Wᵀ, given `transposed(W)`."""
    strided_linear(y, N, x, K, weight, N, K, count, finish, ahead)


@inline
def weight_gradient(g_weight: Floats, gy: Floats, x: Floats, N: int, K: int, count: int) -> None:
    """g_weight[N, K] += gyᵀ x."""
    strides = Strides(out_row=K, a_row=1, a_step=N, b_step=K, b_vector=LANES)
    matmul(g_weight, gy, x, N, K, count, strides, ADD, nothing(x))


@inline
def input_gradient(gx: Floats, gy: Floats, weight: Floats, N: int, K: int, count: int, ahead: Ahead) -> None:
    """gx[count, K] = gy W."""
    strides = Strides(out_row=K, a_row=N, a_step=1, b_step=K, b_vector=LANES)
    matmul(gx, gy, weight, count, K, N, strides, STORE, ahead)


@inline
def linear_backward(
    gx: Floats, g_weight: Floats, gy: Floats, x: Floats, weight: Floats, N: int, K: int, count: int, ahead: Ahead
) -> None:
    """Both gradients, in the order that lets gx take x's place."""
    weight_gradient(g_weight, gy, x, N, K, count)
    input_gradient(gx, gy, weight, N, K, count, ahead)
