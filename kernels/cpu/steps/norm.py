"""LayerNorm over the channels."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..runtime.access import load, load_rows, prefetch, spread, store, store_rows
from ..runtime.lanes import sum_each, to_rows
from ..runtime.launch import Kernel, Task, inline, subroutine
from ..runtime.memory import empty_like
from ..runtime.parameters import OptionalFloats, Scratch
from ..runtime.processor import ROWS
from ..runtime.simd import LANES, Floats, Vec, full, sqrt
from .tile import ROOM, TILE, Sums, accumulate, copy, locate, own_tiles, task_count, tile_count

EPSILON = 1e-5
INVERSE = ROOM + LANES  # statistics are each pixel's mean and, from here on, 1 / its deviation
STATISTICS = 2 * INVERSE


class Normed(NamedTuple):
    """LN x, which is never stored. Where a step also works without the norm, its parameters may be None."""

    x: Floats
    gain: OptionalFloats = None
    bias: OptionalFloats = None


@subroutine
def measure(statistics: Floats, x: Floats, count: int, C: int) -> None:
    """The statistics of up to ROOM pixels. Short loops overlap best."""
    each = full(1 / C, 1)
    together, stride = (ROWS, C) if count >= ROWS else (1, 0)
    for start in range(0, count, together):
        t, total = min(start, count - together), full(0, ROWS)
        for c in range(0, C, LANES):
            total += load_rows(x + (t * C + c), ROWS, stride)
        store(statistics + t, sum_each(total) * each)
    for start in range(0, count, together):
        t, total = min(start, count - together), full(0, ROWS)
        mean = spread(statistics + t, ROWS, 1)
        for c in range(0, C, LANES):
            centred = load_rows(x + (t * C + c), ROWS, stride) - mean
            total += centred * centred
        store(statistics + (INVERSE + t), sum_each(total))
    for t in range(INVERSE, INVERSE + count, LANES):
        store(statistics + t, 1 / sqrt(load(statistics + t) * each + EPSILON))


@inline
def standard(x: Floats, statistics: Floats) -> Vec:
    """(x - mean) / deviation for 16 channels of a pixel, given where its own statistics start."""
    return (load(x) - spread(statistics, 1, 1)) * spread(statistics + INVERSE, 1, 1)


@inline
def standard_rows(x: Floats, statistics: Floats, C: int) -> Vec:
    """The same for ROWS pixels."""
    return (load_rows(x, ROWS, C) - spread(statistics, ROWS, 1)) * spread(statistics + INVERSE, ROWS, 1)


@subroutine
def standardise(out: Floats, x: Floats, statistics: Floats, count: int, C: int) -> None:
    """out = (x - mean) / deviation, which may take x's place."""
    measure(statistics, x, count, C)
    for c in range(0, C, LANES):
        for t in range(count):
            store(out + (t * C + c), standard(x + (t * C + c), statistics + t))


@subroutine
def standardise_backward(g: Floats, standard: Floats, statistics: Floats, count: int, C: int) -> None:
    """Turns the gradient of `standardise`'s output into that of its input, in place, in whole groups of rows."""
    each = full(1 / C, 1)
    for t in range(0, count, ROWS):
        total = along = full(0, ROWS)
        for i in range(t * C, (t + 1) * C, LANES):
            total += load_rows(g + i, ROWS, C)
            along += load_rows(g + i, ROWS, C) * load_rows(standard + i, ROWS, C)
        total, along = to_rows(sum_each(total) * each, ROWS), to_rows(sum_each(along) * each, ROWS)
        for i in range(t * C, (t + 1) * C, LANES):
            centred = load_rows(g + i, ROWS, C) - total - load_rows(standard + i, ROWS, C) * along
            store_rows(g + i, centred * spread(statistics + (INVERSE + t), ROWS, 1), C)


@subroutine
def normalise_backward(
    gx: Floats, g_gain: Floats, g_bias: Floats, gy: Floats, standard: Floats, statistics: Floats, gain: Floats,
    count: int, C: int,
) -> None:  # fmt: skip
    """Back through the gain, the bias and `standardise`. gx is a tile, and may take gy's place."""
    for c in range(0, C, LANES):
        total = along = full(0, 1)
        factor = load(gain + c)
        for i in range(c, count * C, C):
            g = load(gy + i)
            total += g
            along += g * load(standard + i)
            store(gx + i, g * factor)
        accumulate(g_gain + c, along)
        accumulate(g_bias + c, total)
    standardise_backward(gx, standard, statistics, count, C)


@Kernel
def _forward(
    task: Task, x: Floats, gain: Floats, bias: Floats, y: Floats, B: int, T: int, C: int, statistics: Scratch
) -> None:
    for index in own_tiles(task, B, T):
        item, first, count = locate(index, T)
        at = (item * T + first) * C
        measure(statistics, x + at, count, C)
        for t in range(count):
            for c in range(0, C, LANES):
                i = at + t * C + c
                prefetch(x + (i + TILE * C))
                store(y + i, standard(x + i, statistics + t) * load(gain + c) + load(bias + c))


@Kernel
def _backward(
    task: Task, x: Floats, gain: Floats, gy: Floats, gx: Floats, g_gain: Floats, g_bias: Floats, pitch: int,
    B: int, T: int, C: int, standard: Scratch, g: Scratch, statistics: Scratch,
) -> None:  # fmt: skip
    own = task.number * pitch
    for index in own_tiles(task, B, T):
        item, first, count = locate(index, T)
        at = (item * T + first) * C
        standardise(standard, x + at, statistics, count, C)
        normalise_backward(g, g_gain + own, g_bias + own, gy + at, standard, statistics, gain, count, C)
        copy(gx + at, g, count * C)


def forward(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    (B, H, W, C), y = x.shape, empty_like(x)
    _forward(task_count(tile_count(x)), x, gain, bias, y, B, H * W, C, statistics=STATISTICS)
    return y


def backward(x: Tensor, gain: Tensor, gy: Tensor) -> list[Tensor]:
    """The gradient of x, and those of the gain and the bias end to end."""
    (B, H, W, C), sums, gx = x.shape, Sums(tile_count(x), [gain, gain]), empty_like(x)
    scratch = {"standard": TILE * C, "g": TILE * C, "statistics": STATISTICS}
    _backward(sums.tasks, x, gain, gy, gx, *sums.parts, sums.pitch, B, H * W, C, **scratch)
    return [gx, sums.total()]
