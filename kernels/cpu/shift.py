"""The shift that precedes every projection, as a depthwise kernel over 8x8 tiles, and the mixes built on it.

A patch is a tile with its halo, zero beyond the map, stored as [C/16, side, side, 16].
Each projection p reads base + μ_p ⊙ slope, where for a pixel x and its shifted s

    mixed:      base = s,                      slope = x - s
    modulated:  base = x + s ⊙ (α ⊙ s + β),    slope = s
"""

from __future__ import annotations

import math
from typing import TypeAlias

from torch import Tensor

from .launch import Kernel, inline, subroutine
from .simd import LANES, Floats, any_nonzero, full, load, load_rows, store, store_rows, sum_rows
from .tile import ROWS, TILE, accumulate, share, task_count

SIDE = 8
Place: TypeAlias = tuple[int, int, int, int, int, int]  # offset of a tile's first pixel; its row and column; H, W, C


def tile_count(x: Tensor) -> int:
    B, H, W, _ = x.shape
    return B * math.ceil(H / SIDE) * math.ceil(W / SIDE)


@subroutine
def arrange(taps: Floats, kernel: Floats, K: int, C: int, flip: bool) -> None:
    """[C, K, K] as [K, K, C], turned by half a circle if `flip`."""
    for tap in range(K * K):
        for c in range(C):
            taps[tap * C + c] = kernel[c * K * K + (K * K - 1 - tap if flip else tap)]


def scratch_size(K: int, C: int) -> int:
    """For the taps and a patch."""
    return (K * K + (SIDE + K - 1) ** 2) * C


@inline
def locate(tile: int, H: int, W: int, C: int) -> Place:
    band, column = divmod(tile, -(-W // SIDE))
    item, row = divmod(band, -(-H // SIDE))
    return ((item * H + row * SIDE) * W + column * SIDE) * C, row * SIDE, column * SIDE, H, W, C


@inline
def whole(place: Place) -> bool:
    _, top, left, H, W, _ = place
    return top + SIDE <= H and left + SIDE <= W


@subroutine
def read(tile: Floats, source: Floats, place: Place) -> None:
    """Copies a tile out of a map, with zeros beyond its border."""
    at, top, left, H, W, C = place
    for y in range(SIDE):
        inside = min(SIDE, W - left) * C if top + y < H else 0
        for i in range(0, SIDE * C, LANES):
            store(tile + (y * SIDE * C + i), load(source + (at + y * W * C + i)) if i < inside else full(0, 1))


@subroutine
def write(target: Floats, tile: Floats, place: Place) -> None:
    at, top, left, H, W, C = place
    for y in range(min(SIDE, H - top)):
        for i in range(0, min(SIDE, W - left) * C, LANES):
            store(target + (at + y * W * C + i), load(tile + (y * SIDE * C + i)))


@subroutine
def convolve(out: Floats, patch: Floats, source: Floats, taps: Floats, K: int, place: Place) -> None:
    """Fills the patch from the map, and correlates it with the taps. Those that are zero cost next to nothing."""
    at, top, left, H, W, C = place
    side, reach = SIDE + K - 1, K // 2
    for y in range(side):
        for x in range(side):
            inside = 0 <= top + y - reach < H and 0 <= left + x - reach < W
            pixel, target = source + (at + ((y - reach) * W + x - reach) * C), patch + (y * side + x) * LANES
            for c in range(0, C, LANES):
                store(target + c * side * side, load(pixel + c) if inside else full(0, 1))
    for c in range(0, C, LANES):
        for t in range(0, TILE // 2, ROWS):
            upper = lower = full(0, ROWS)
            corner = patch + (c * side * side + (t // SIDE * side + t % SIDE) * LANES)
            for dy in range(K):
                for dx in range(K):
                    tap, pixels = load(taps + ((dy * K + dx) * C + c)), corner + (dy * side + dx) * LANES
                    if any_nonzero(tap):
                        upper += tap * load_rows(pixels, ROWS, LANES)
                        lower += tap * load_rows(pixels + SIDE // 2 * side * LANES, ROWS, LANES)
            store_rows(out + (t * C + c), upper, C)
            store_rows(out + ((t + TILE // 2) * C + c), lower, C)


@subroutine
def prepare_mixes(
    base: Floats, slope: Floats, patch: Floats, x: Floats, taps: Floats, K: int, modulation: Floats, modulated: int,
    place: Place,
) -> None:  # fmt: skip
    """The patch is not needed afterwards, so callers lay their other tiles over it. `modulation` starts with α, β."""
    C, side = place[5], SIDE + K - 1
    convolve(base, patch, x, taps, K, place)
    for c in range(0, C, LANES):
        for t in range(0, TILE, ROWS):
            centre = patch + (c * side * side + ((t // SIDE + K // 2) * side + t % SIDE + K // 2) * LANES)
            pixels, s = load_rows(centre, ROWS, LANES), load_rows(base + (t * C + c), ROWS, C)
            if modulated:
                store_rows(base + (t * C + c), pixels + s * (load(modulation + c) * s + load(modulation + (C + c))), C)
            store_rows(slope + (t * C + c), s if modulated else pixels - s, C)


@subroutine
def mix(out: Floats, base: Floats, slope: Floats, mu: Floats, C: int) -> None:
    for t in range(0, TILE * C, ROWS * C):
        for c in range(0, C, LANES):
            mixed = load_rows(base + (t + c), ROWS, C) + load(mu + c) * load_rows(slope + (t + c), ROWS, C)
            store_rows(out + (t + c), mixed, C)


@subroutine
def mix_backward(
    g_base: Floats, g_slope: Floats, g_mu: Floats, g: Floats, slope: Floats, mu: Floats, C: int, first: bool
) -> None:
    """Adds one projection's share to g_mu, and to g_base and g_slope, which the first one starts."""
    for t in range(0, TILE * C, ROWS * C):
        for c in range(0, C, LANES):
            at, zero = t + c, full(0, ROWS)
            rows = load_rows(g + at, ROWS, C)
            accumulate(g_mu + c, sum_rows(rows * load_rows(slope + at, ROWS, C)))
            store_rows(g_base + at, rows + (zero if first else load_rows(g_base + at, ROWS, C)), C)
            store_rows(g_slope + at, rows * load(mu + c) + (zero if first else load_rows(g_slope + at, ROWS, C)), C)


@subroutine
def finish_mixes_backward(
    gx: Floats, gs: Floats, g_modulation: Floats, g_base: Floats, g_slope: Floats, slope: Floats,
    modulation: Floats, modulated: int, place: Place,
) -> None:  # fmt: skip
    """Writes the gradients of x, so far without the path through the shift, and of s."""
    C = place[5]
    for t in range(0, TILE * C, ROWS * C):
        for c in range(0, C, LANES):
            at = t + c
            g, h = load_rows(g_base + at, ROWS, C), load_rows(g_slope + at, ROWS, C)
            if modulated:
                s = load_rows(slope + at, ROWS, C)
                accumulate(g_modulation + c, sum_rows(g * s * s))
                accumulate(g_modulation + (C + c), sum_rows(g * s))
                store_rows(g_slope + at, h + g * (2 * load(modulation + c) * s + load(modulation + (C + c))), C)
            else:
                store_rows(g_base + at, h, C)
                store_rows(g_slope + at, g - h, C)
    write(gx, g_base, place)
    write(gs, g_slope, place)


@subroutine
def _correlate(g_taps: Floats, tile: Floats, patch: Floats, K: int, C: int) -> None:
    """Adds to each tap the tile's product with the patch at that offset."""
    side = SIDE + K - 1
    for c in range(0, C, LANES):
        for t in range(0, TILE // 2, ROWS):
            upper, lower = load_rows(tile + (t * C + c), ROWS, C), load_rows(tile + ((t + TILE // 2) * C + c), ROWS, C)
            corner = patch + (c * side * side + (t // SIDE * side + t % SIDE) * LANES)
            for dy in range(K):
                for dx in range(K):
                    pixels = corner + (dy * side + dx) * LANES
                    total = sum_rows(upper * load_rows(pixels, ROWS, LANES))
                    total += sum_rows(lower * load_rows(pixels + SIDE // 2 * side * LANES, ROWS, LANES))
                    accumulate(g_taps + ((dy * K + dx) * C + c), total)


@Kernel
def _backward(
    task: int, tile: Floats, x: Floats, kernel: Floats, gs: Floats, gx: Floats, g_kernel: Floats,
    learned: int, K: int, H: int, W: int, C: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    direct, g_taps = tile + TILE * C, tile + 2 * TILE * C
    taps, patch = g_taps + K * K * C, g_taps + 2 * K * K * C
    arrange(taps, kernel, K, C, True)
    for i in range(0, K * K * C, LANES):
        store(g_taps + i, full(0, 1))
    for index in share(task, tasks, tiles):
        place = locate(index, H, W, C)
        convolve(tile, patch, gs, taps, K, place)
        read(direct, gx, place)
        for i in range(0, TILE * C, LANES):
            accumulate(tile + i, load(direct + i))
        write(gx, tile, place)
        if learned:
            read(tile, x, place)
            _correlate(g_taps, tile, patch, K, C)
    for c in range(C):
        for tap in range(K * K):
            g_kernel[(task * C + c) * K * K + tap] = g_taps[(K * K - 1 - tap) * C + c]


def backward(x: Tensor, kernel: Tensor, gs: Tensor, gx: Tensor, learned: bool) -> Tensor:
    """Adds the path through the shift to gx. Returns the kernel's gradient, or zeros if it is not `learned`."""
    _, H, W, C = x.shape
    K, tiles = kernel.shape[-1], tile_count(x)
    tasks = task_count(tiles, 1)
    parts, scratch = x.new_empty(tasks, C, K, K), (2 * TILE + K * K) * C + scratch_size(K, C)
    _backward(tasks, scratch, x, kernel, gs, gx, parts, learned, K, H, W, C, tiles, tasks)
    return parts.sum(0)
