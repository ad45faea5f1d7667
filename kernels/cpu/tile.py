"""What the fused kernels share. They work on a tile: a row-major [64, C] matrix of pixels that stays in cache.

C is a multiple of 16 throughout.
"""

from __future__ import annotations

import math

import torch
from numba.core import codegen, config
from torch import Tensor

from .launch import inline, subroutine
from .simd import LANES, Floats, Vec, exp, full, load, load_rows, spread, store, store_rows

TILE = 64
# A matrix product keeps ROWS x COLUMNS vectors in registers: 24 of AVX-512's 32, else 8 of AVX2's 16 or 16 of NEON's 32.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
ROWS, COLUMNS = (8, 3) if "+avx512f" in _FEATURES else (4, 1)


def task_count(tiles: int, per_thread: int = 8) -> int:
    return min(tiles, per_thread * torch.get_num_threads())


def run_count(x: Tensor) -> tuple[int, int]:
    """The pixels of a map, and the tiles of consecutive pixels that hold them."""
    pixels = x.shape[:-1].numel()
    return pixels, math.ceil(pixels / TILE)


def partial_sums(tasks: int, *parameters: Tensor) -> list[Tensor]:
    """One zeroed gradient for each task, so that no two threads add to the same memory."""
    return [parameter.new_zeros(tasks, *parameter.shape) for parameter in parameters]


def transposed(weight: Tensor) -> Tensor:
    """[..., N, K] as [..., N/16, K, 16], which `linear` reads in sequence."""
    return weight.unflatten(-2, (-1, LANES)).mT.contiguous()


@inline
def share(task: int, tasks: int, tiles: int) -> range:
    return range(task * tiles // tasks, (task + 1) * tiles // tasks)


@inline
def sigmoid(x: Vec) -> Vec:
    return 1 / (1 + exp(-x))


@inline
def accumulate(at: Floats, x: Vec) -> None:
    store(at, load(at) + x)


@inline
def _panel(
    out: Floats, a: Floats, b: Floats, M: int, N: int, K: int,
    a_row: int, a_step: int, b_step: int, b_vector: int, add: bool, columns: int,
) -> None:  # fmt: skip
    """One to three vectors of every row of a product. `columns` is a constant once this is inlined."""
    for m in range(0, M, ROWS):
        first = second = third = full(0, ROWS)
        for k in range(K):
            left, right = spread(a + (m * a_row + k * a_step), ROWS, a_row), b + k * b_step
            first += left * load(right)
            if columns > 1:
                second += left * load(right + b_vector)
            if columns > 2:
                third += left * load(right + 2 * b_vector)
        _emit(out + m * N, first, N, add)
        if columns > 1:
            _emit(out + (m * N + LANES), second, N, add)
        if columns > 2:
            _emit(out + (m * N + 2 * LANES), third, N, add)


@inline
def _emit(out: Floats, x: Vec, N: int, add: bool) -> None:
    store_rows(out, x + load_rows(out, ROWS, N) if add else x, N)


@subroutine
def _matmul(
    out: Floats, a: Floats, b: Floats, M: int, N: int, K: int,
    a_row: int, a_step: int, b_step: int, b_vector: int, add: bool,
) -> None:  # fmt: skip
    """out[M, N] = a[M, K] b[K, N]. The strides are of a's rows, of a and b along K, and of b's vectors."""
    done, vectors = 0, N // LANES
    while done < vectors:
        target, right = out + done * LANES, b + done * b_vector
        columns = min(2 if vectors - done == 4 else vectors - done, COLUMNS)
        if columns == 3:
            _panel(target, a, right, M, N, K, a_row, a_step, b_step, b_vector, add, 3)
        elif columns == 2:
            _panel(target, a, right, M, N, K, a_row, a_step, b_step, b_vector, add, 2)
        else:
            _panel(target, a, right, M, N, K, a_row, a_step, b_step, b_vector, add, 1)
        done += columns


@inline
def linear(y: Floats, x: Floats, weight: Floats, N: int, K: int) -> None:
    """y[TILE, N] = x[TILE, K] Wᵀ, given `transposed(W)`."""
    _matmul(y, x, weight, TILE, N, K, K, 1, LANES, K * LANES, False)


@inline
def linear_backward(
    gx: Floats, g_weight: Floats, gy: Floats, x: Floats, weight: Floats, N: int, K: int, count: int
) -> None:
    """Adds the first `count` pixels' gyᵀ x to g_weight, and then sets gx = gy W. So gx may take x's place."""
    _matmul(g_weight, gy, x, N, K, count, 1, N, K, LANES, True)
    _matmul(gx, gy, weight, TILE, K, N, N, 1, K, LANES, False)
