"""A dense convolution that keeps the size of a map: for each row of the kernel, a matrix product over a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .runtime.access import load, load_lanes, store, store_lanes
from .runtime.launch import Kernel, Task
from .runtime.memory import new_map
from .runtime.parameters import Constant, Scratch, ScratchOperands
from .runtime.simd import LANES, Floats, Operands
from .steps import winograd
from .steps.lines import Convolution, gather, padded
from .steps.matrices import ADD, Ahead, Strides, beside, fetch, in_half, matmul, nothing, strided_linear, transposed
from .steps.tile import ROOM, TILE, Sums, add_columns, copy, locate, own_tiles, task_count, tile_count


@Kernel
def _forward(
    task: Task, conv: Convolution, weights: Operands, bias: Floats, y: Floats, half: Constant,
    out: Scratch, pixels: ScratchOperands,
) -> None:  # fmt: skip
    """What a row of the kernel reads for one pixel lies in sequence: the rows of the left matrix simply overlap."""
    x, B, H, W, C, D, K = conv
    N, depth, reach = padded(D), K * C, K // 2
    for index in own_tiles(task, B, H * W):
        item, first, count = locate(index, H * W)
        target, done = y + (item * H * W + first) * D, 0
        for d in range(0, N, LANES):
            offsets = load_lanes(bias + d, 0, D - d)
            for i in range(d, count * N, N):
                store(out + i, offsets)
        while done < count:
            row, start = divmod(first + done, W)
            stretch = min(count - done, W - start)
            for across in range(K):
                line = row + across - reach
                gather(pixels, conv, item, line, start - reach, start + stretch + reach)
                ahead = Ahead(target + done * D, D, LANES * (across == 0))
                if across == K - 1:  # the next tile's lowest line is the one that no tile has read yet
                    ahead = beside(fetch(x + ((item * H + line) * W + start + TILE) * C, C), C, N)
                strided_linear(
                    out + done * N, N, pixels, C, weights + across * N * depth, N, depth, stretch, ADD, ahead
                )
            done += stretch
        if D == N:
            copy(target, out, count * N)
        else:
            for t in range(count):
                for d in range(0, N, LANES):
                    store_lanes(target + (t * D + d), load(out + (t * N + d)), D - d)


@Kernel
def _backward(
    task: Task, conv: Convolution, gy: Floats, g_weight: Floats, g_bias: Floats, pitch: int, g: Scratch, pixels: Scratch
) -> None:
    """The gradients of the weight, as [K, D, K C], and of the bias, both with their last axis padded by anything."""
    x, B, H, W, C, D, K = conv
    N, E, reach, own = padded(D), padded(K * C), K // 2, task.number * pitch
    strides = Strides(out_row=E, a_row=1, a_step=N, b_step=C, b_vector=LANES)
    for index in own_tiles(task, B, H * W):
        item, first, count = locate(index, H * W)
        source, done = gy + (item * H * W + first) * D, 0
        for t in range(count):
            for d in range(0, N, LANES):
                store(g + (t * N + d), load_lanes(source + (t * D + d), 0, D - d))
        add_columns(g_bias + own, g, count, N)
        while done < count:
            row, start = divmod(first + done, W)
            stretch = min(count - done, W - start)
            for across in range(K):
                line, sums = row + across - reach, g_weight + (own + across * D * E)
                if 0 <= line < H:
                    gather(pixels, conv, item, line, start - reach, start + stretch + reach)
                    matmul(sums, g + done * N, pixels, D, E, stretch, strides, ADD, nothing(x))
            done += stretch


def _described(x: Tensor, weight: Tensor) -> tuple[Convolution, int]:
    """And the floats of a stretch of its input. To a kernel of one pixel, an image is one line."""
    (B, H, W, C), (D, _, K, _) = x.shape, weight.shape
    return Convolution(x, B, H if K > 1 else 1, W if K > 1 else H * W, C, D, K), (ROOM + K) * C + 2 * LANES


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, *, half: bool) -> Tensor:
    if winograd.pays(x, weight):
        return winograd.convolve(x, weight, bias, half)
    conv, stretch = _described(x, weight)
    y, panels = new_map(*x.shape[:3], conv.D), transposed(weight.permute(2, 0, 3, 1).contiguous().flatten(2), half)
    _forward(task_count(tile_count(x)), conv, panels, bias, y, half=half, out=TILE * padded(conv.D), pixels=stretch)
    return y


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool, dtype: object) -> list[Tensor]:
    x, weight, bias = inputs
    # A picture's few channels cost little, and bfloat16 would take half a level from them.
    return [_convolve(x, weight, bias, half=in_half(dtype, keep) and x.shape[3] % LANES == 0)]


def kept(inputs: Sequence[Tensor], *options: object) -> list[Tensor]:
    return []


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], *options: object
) -> list[Tensor]:
    x, weight, _ = inputs
    (D, C, K, _), (conv, stretch) = weight.shape, _described(x, weight)
    gx = (
        _convolve(gy, weight.flip(2, 3).transpose(0, 1), x.new_zeros(C), half=False)
        if needed[0]
        else torch.zeros_like(x)
    )
    N, E = padded(D), padded(K * C)
    sums = Sums(tile_count(x), [x.new_empty(K, D, E), x.new_empty(N)])
    _backward(sums.tasks, conv, gy, *sums.parts, sums.pitch, g=TILE * N, pixels=stretch)
    g_rows, g_bias = sums.total().split_with_sizes([K * D * E, N])
    g_weight = g_rows.view(K, D, E)[..., : K * C].unflatten(2, (K, C)).permute(1, 3, 0, 2)
    return [gx, torch.cat([g_weight.flatten(), g_bias[:D]])]
