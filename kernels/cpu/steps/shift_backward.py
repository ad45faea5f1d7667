"""The last step of a branch's backward pass: through its shift and, in the same pass, its norm and residual sum."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..runtime.access import given, load, load_rows, store, store_rows
from ..runtime.launch import Kernel, Task, inline, subroutine
from ..runtime.parameters import OptionalFloats, Scratch
from ..runtime.processor import ROWS
from ..runtime.simd import LANES, Floats, Vec
from .norm import STATISTICS, Normed, normalise_backward, standardise
from .shift import Window, convolve, enter, line_at, open_window, window_on
from .tile import ROOM, Sums, add, fill, locate, own_tiles

TOGETHER = 7 if ROWS == 8 else ROWS  # taps of a row whose gradients are summed at once


class Ending(NamedTuple):
    """What turns the gradient of LN x into that of x: the norm's parts of `Sums`, and the gradient of the output."""

    g_gain: OptionalFloats = None
    g_bias: OptionalFloats = None
    gy: OptionalFloats = None


_UNFINISHED = Ending()


@inline
def _term(x: Floats, pixels: Floats, t: int, C: int) -> Vec:
    return load(x + t * C) * load_rows(pixels + t * LANES, TOGETHER, LANES)


@subroutine
def _correlate(g_taps: Floats, x: Floats, w: Window, slot: int, start: int, count: int) -> None:
    """Adds to each tap, of [C/16, K, K + TOGETHER, 16], the product of a stretch of x with what that tap reads."""
    C, K, unrolled = w.C, w.K, count // 4 * 4 if ROWS == 8 else 0  # four pixels share most of their loads
    for c in range(0, C, LANES):
        for across in range(K):
            for along in range(0, K, TOGETHER):
                sums = g_taps + ((c * K + across * LANES) * (K + TOGETHER) + along * LANES)
                total, pixels = load_rows(sums, TOGETHER, LANES), line_at(w, slot, across, start + along, c)
                for t in range(0, unrolled, 4):
                    total = total + _term(x + c, pixels, t, C) + _term(x + c, pixels, t + 1, C)
                    total = total + _term(x + c, pixels, t + 2, C) + _term(x + c, pixels, t + 3, C)
                for t in range(unrolled, count):
                    total += _term(x + c, pixels, t, C)
                store_rows(sums, total, LANES)


@Kernel
def _backward(
    task: Task, normed: Normed, window: Window, gx: Floats, g_kernel: OptionalFloats, ending: Ending, pitch: int,
    B: int, g: Scratch, standard: Scratch, affine: Scratch, statistics: Scratch, g_taps: Scratch,
) -> None:  # fmt: skip
    (x, gain, bias), T, C, K, own = normed, window.lines * window.length, window.C, window.K, task.number * pitch
    normalised, learned, last, tiles = given(gain), given(g_kernel), given(ending.gy), own_tiles(task, B, T)
    open_window(window)
    fill(g_taps, 0.0, K * (K + TOGETHER) * C)
    for index in tiles:
        item, first, count = tile = locate(index, T)
        at, done = (item * T + first) * C, 0
        if normalised and (learned or last):
            standardise(standard, x + at, statistics, count, C)
        if normalised and learned:
            for c in range(0, C, LANES):
                factor, offset = load(gain + c), load(bias + c)
                for i in range(c, count * C, C):
                    store(affine + i, load(standard + i) * factor + offset)
        while done < count:
            slot, start, stretch = enter(window, tile, done, index == tiles.start)
            convolve(g + done * C, window, slot, start, stretch)
            if learned:
                _correlate(g_taps, (affine if normalised else x + at) + done * C, window, slot, start, stretch)
            done += stretch
        add(g if last else gx + at, g, gx + at, count * C)
        if last:
            normalise_backward(g, ending.g_gain + own, ending.g_bias + own, g, standard, statistics, gain, count, C)
            add(gx + at, g, ending.gy + at, count * C)
    if learned:
        for c in range(C):
            for across in range(K):
                sums = g_taps + ((c // LANES * K + K - 1 - across) * (K + TOGETHER) * LANES + c % LANES)
                for along in range(K):
                    g_kernel[own + (c * K + across) * K + along] = sums[(K - 1 - along) * LANES]


def backward(
    normed: Normed, kernel: Tensor, gs: Tensor, gx: Tensor, g_kernel: Tensor | None, sums: Sums,
    ending: Ending = _UNFINISHED,
) -> None:  # fmt: skip
    """Adds the path through the shift to gx, the gradient of LN x. A branch's last shift is given its `ending`.

    `g_kernel` is the kernel's part of `sums`, or None if it is not learned.
    """
    (B, _, _, C), K, window = gs.shape, kernel.shape[-1], window_on(Normed(gs), kernel, flipped=True)
    _backward(
        sums.tasks, normed, window, gx, g_kernel, ending, sums.pitch, B,
        g=ROOM * C, standard=ROOM * C, affine=ROOM * C, statistics=STATISTICS, g_taps=K * (K + TOGETHER) * C,
    )  # fmt: skip
