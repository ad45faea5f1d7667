"""A 3x3 convolution by Winograd's F(2x2, 3x3): 16 matrix products for each block of four pixels, in place of 36.

With d the 4 x 4 pixels around a block and g a kernel, the block is Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, where
Bᵀ d = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) and Aᵀ m = (m0 + m1 + m2, m1 - m2 - m3).
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.access import keep_loops, load, load_lanes, load_rows, store, store_lanes, store_rows
from ..runtime.launch import Kernel, Task, subroutine
from ..runtime.memory import new_map
from ..runtime.parameters import Constant, Scratch, ScratchOperands
from ..runtime.simd import LANES, Floats, Operands
from .lines import Convolution, gather, padded
from .matrices import STORE, beside, fetch, linear, transposed
from .tile import GROUP, share, task_count

BLOCKS = 16  # of a tile, side by side
_LEAST_PIXELS, _MOST_PAIRS = 1 << 12, 1 << 14  # beyond either, making and reading the 16 matrices costs what they save
_G = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], dtype=torch.float64, device="cpu")
_KERNEL_TRANSFORM = torch.kron(_G, _G)
_ROWS_OF_B = ((0, 2, -1), (1, 2, 1), (2, 1, -1), (1, 3, -1))  # one line, another, and the sign of that


def pays(x: Tensor, weight: Tensor) -> bool:
    (_, H, W, C), (D, _, K, _) = x.shape, weight.shape
    return K == 3 and C % LANES == 0 and min(C, D, W) >= 2 * LANES and C * D <= _MOST_PAIRS and H * W >= _LEAST_PIXELS


@subroutine
def _transform(out: Operands, one: Floats, other: Floats, sign: int, blocks: int, C: int) -> None:
    """A row of Bᵀ d B for each block, as four matrices."""
    size = BLOCKS * C
    for block in range(0, blocks, GROUP):
        for c in range(0, C, LANES):
            a, b, target = one + (2 * block * C + c), other + (2 * block * C + c), out + (block * C + c)
            d0 = load_rows(a, GROUP, 2 * C) + sign * load_rows(b, GROUP, 2 * C)
            d1 = load_rows(a + C, GROUP, 2 * C) + sign * load_rows(b + C, GROUP, 2 * C)
            d2 = load_rows(a + 2 * C, GROUP, 2 * C) + sign * load_rows(b + 2 * C, GROUP, 2 * C)
            d3 = load_rows(a + 3 * C, GROUP, 2 * C) + sign * load_rows(b + 3 * C, GROUP, 2 * C)
            store_rows(target, d0 - d2, C)
            store_rows(target + size, d1 + d2, C)
            store_rows(target + 2 * size, d2 - d1, C)
            store_rows(target + 3 * size, d1 - d3, C)


@subroutine
def _to_pixels(out: Floats, m: Floats, blocks: int, N: int) -> None:
    """A row of m A for each block, from four matrices."""
    size = BLOCKS * N
    for block in range(0, blocks, GROUP):
        for d in range(0, N, LANES):
            at, target = m + (block * N + d), out + (2 * block * N + d)
            m1, m2 = load_rows(at + size, GROUP, N), load_rows(at + 2 * size, GROUP, N)
            store_rows(target, load_rows(at, GROUP, N) + m1 + m2, 2 * N)
            store_rows(target + N, m1 - m2 - load_rows(at + 3 * size, GROUP, N), 2 * N)


@subroutine
def _write_line(y: Floats, rows: Floats, sign: int, bias: Floats, pixels: int, D: int) -> None:
    """One of the two rows of Aᵀ, from three of `_to_pixels`."""
    N = padded(D)
    for d in range(0, N, LANES):
        offset = load_lanes(bias + d, 0, D - d)
        for t in range(pixels):
            at = rows + (t * N + d)
            total = offset + load(at) + sign * (load(at + 2 * BLOCKS * N) + load(at + 4 * BLOCKS * N))
            if d + LANES <= D:
                store(y + (t * D + d), total)
            else:
                store_lanes(y + (t * D + d), total, D - d)


@Kernel
def _forward(
    task: Task, conv: Convolution, weights: Operands, bias: Floats, y: Floats, half: Constant,
    lines: Scratch, transformed: ScratchOperands, products: Scratch, rows: Scratch,
) -> None:  # fmt: skip
    x, B, H, W, C, D, _ = conv
    keep_loops()
    N, down, across, length = padded(D), -(-H // 2), -(-W // (2 * BLOCKS)), (2 * BLOCKS + 2) * C
    for index in share(task, B * down * across):
        item, place = divmod(index, down * across)
        top, left = place // across * 2, place % across * 2 * BLOCKS
        pixels, pixel = min(2 * BLOCKS, W - left), (item * H + top) * W + left
        blocks, following = -(-pixels // 2), pixel + pixels + (W if left + pixels == W else 0)
        for i in range(4):
            gather(lines + i * length, conv, item, top + i - 1, left - 1, left + 2 * blocks + 1)
        for i in range(4):
            one, other, sign = _ROWS_OF_B[i]
            _transform(transformed, lines + one * length, lines + other * length, sign, blocks, C)
            # Each four products fetch a line: the next tile's two new ones, and then this one's two of results.
            line, size = (x + (following + (i + 1) * W) * C, C) if i < 2 else (y + (pixel + (i - 2) * W) * D, D)
            for j in range(4):
                ahead = beside(fetch(line + j * BLOCKS * size // 2, size // 2), size // 2, N)
                source, weight = transformed + j * BLOCKS * C, weights + (4 * i + j) * N * C
                linear(products + j * BLOCKS * N, source, weight, N, C, blocks, STORE, ahead)
            _to_pixels(rows + 2 * i * BLOCKS * N, products, blocks, N)
        for i in range(min(2, H - top)):
            _write_line(y + (pixel + i * W) * D, rows + 2 * i * BLOCKS * N, 1 - 2 * i, bias, pixels, D)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, half: bool) -> Tensor:
    """For a weight [D, C, 3, 3]."""
    (B, H, W, C), D = x.shape, weight.shape[0]
    weights = transposed((_KERNEL_TRANSFORM @ weight.reshape(-1, 9).T.double()).float().view(16, D, C), half)
    y, N = new_map(B, H, W, D), padded(D)
    _forward(
        task_count(B * H // 2 + 1), Convolution(x, B, H, W, C, D, K=3), weights, bias, y, half=half,
        lines=4 * (2 * BLOCKS + 2) * C, transformed=4 * BLOCKS * C, products=4 * BLOCKS * N, rows=8 * BLOCKS * N,
    )  # fmt: skip
    return y
