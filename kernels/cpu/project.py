"""Shift, mix and project in one pass: W_p (base + μ_p ⊙ slope) for up to five p, with base and slope as in `shift`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from . import shift
from .launch import Kernel
from .memory import empty_like
from .shift import arrange, finish_mixes_backward, locate, mix, mix_backward, prepare_mixes, read, whole, write
from .simd import LANES, Floats, load
from .tile import TILE, accumulate, linear, linear_backward, linear_into, partial_sums, share, task_count, transposed


@Kernel
def _forward(
    task: int, taps: Floats, x: Floats, kernel: Floats, mu: Floats, weights: Floats, modulation: Floats,
    y0: Floats, y1: Floats, y2: Floats, y3: Floats, y4: Floats,
    modulated: int, P: int, K: int, H: int, W: int, C: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    size, base = TILE * C, taps + K * K * C
    slope, mixed, y = base + size, base + 2 * size, base + 3 * size
    arrange(taps, kernel, K, C, False)
    for tile in share(task, tasks, tiles):
        place = locate(tile, H, W, C)
        prepare_mixes(base, slope, mixed, x, taps, K, modulation, modulated, place)
        for p in range(P):
            mix(mixed, base, slope, mu + p * C, C)
            target = (y0, y1, y2, y3, y4)[p]
            if whole(place) and not (modulated and p == P - 1):  # waiting for memory then overlaps the arithmetic
                linear_into(target + place[0], W * C, mixed, weights + p * C * C, C, C)
                continue
            linear(y, mixed, weights + p * C * C, C, C)
            if modulated and p == P - 1:
                for t in range(0, size, C):
                    for c in range(0, C, LANES):
                        accumulate(y + (t + c), load(modulation + (2 * C + c)))
            write(target, y, place)


@Kernel
def _backward(
    task: int, taps: Floats, x: Floats, kernel: Floats, mu: Floats, weights: Floats, modulation: Floats,
    g0: Floats, g1: Floats, g2: Floats, g3: Floats, g4: Floats,
    gx: Floats, gs: Floats, g_mu: Floats, g_weights: Floats, g_modulation: Floats,
    modulated: int, P: int, K: int, H: int, W: int, C: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    size, base = TILE * C, taps + K * K * C
    slope, mixed, g, g_base, g_slope = base + size, base + 2 * size, base + 3 * size, base + 4 * size, base + 5 * size
    g_mu, g_weights, g_modulation = g_mu + task * P * C, g_weights + task * P * C * C, g_modulation + task * 3 * C
    arrange(taps, kernel, K, C, False)
    for tile in share(task, tasks, tiles):
        place = locate(tile, H, W, C)
        prepare_mixes(base, slope, mixed, x, taps, K, modulation, modulated, place)
        for p in range(P):
            read(g, (g0, g1, g2, g3, g4)[p], place)
            mix(mixed, base, slope, mu + p * C, C)
            linear_backward(mixed, g_weights + p * C * C, g, mixed, weights + p * C * C, C, C, TILE)
            mix_backward(g_base, g_slope, g_mu + p * C, mixed, slope, mu + p * C, C, p == 0)
        if modulated:
            for t in range(0, size, C):
                for c in range(0, C, LANES):
                    accumulate(g_modulation + (2 * C + c), load(g + (t + c)))
        finish_mixes_backward(gx, gs, g_modulation, g_base, g_slope, slope, modulation, modulated, place)


def _five(maps: Sequence[Tensor]) -> list[Tensor]:
    return [*maps, *[maps[0]] * (5 - len(maps))]


def forward(x: Tensor, kernel: Tensor, mu: Tensor, weights: Tensor, modulation: Tensor) -> list[Tensor]:
    _, H, W, C = x.shape
    P, K, tiles = len(mu), kernel.shape[-1], shift.tile_count(x)
    tasks, outputs = task_count(tiles), [empty_like(x) for _ in range(P)]
    tensors = x, kernel, mu, transposed(weights), modulation, *_five(outputs)
    _forward(tasks, 3 * TILE * C + shift.scratch_size(K, C), *tensors, len(modulation), P, K, H, W, C, tiles, tasks)
    return outputs


def backward(inputs: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    x, kernel, mu, weights, modulation = inputs
    _, H, W, C = x.shape
    P, K, tiles = len(mu), kernel.shape[-1], shift.tile_count(x)
    tasks, gx, gs = task_count(tiles, 1), empty_like(x), empty_like(x)
    sums = partial_sums(tasks, mu, weights, modulation)
    tensors = x, kernel, mu, weights, modulation, *_five(gradients), gx, gs, *sums
    _backward(tasks, 5 * TILE * C + shift.scratch_size(K, C), *tensors, len(modulation), P, K, H, W, C, tiles, tasks)
    return [gx, shift.backward(x, kernel, gs, gx, needed[1]), *(part.sum(0) for part in sums)]
