"""The shift that precedes every projection, as a depthwise kernel.

A task walks along the lines of a map, which are its rows or its columns. It keeps the K lines around the current one
in a ring, already normalised and with zeros beyond the border. So neither a normalised nor a shifted map is stored.
A line of the ring is [C/16, pixels, 16]. For bfloat16 it holds each number paired with that of the line before, and one
instruction applies two rows of the kernel.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..runtime.access import floats, given, load, load_rows, per_word, prefetch, push, store, store_rows, unpair, words
from ..runtime.launch import inline, subroutine
from ..runtime.parameters import Scratch, ScratchOperands
from ..runtime.processor import ROWS
from ..runtime.simd import LANES, Floats, Operands, Vec, any_nonzero, full, multiply_add
from .matrices import Ahead
from .norm import STATISTICS, Normed, measure, standard_rows
from .tile import ROOM, TILE, Tile, fill, task_count, tile_count

Words: TypeAlias = Any  # see `access.words`
TAP = 2 * LANES  # floats of a tap: its weights, and then its row and column
_LEAST_LINES = 32  # of a task, if there are several for each thread: each starts by filling its ring


class Window(NamedTuple):
    """A walk over a map. `window_on` makes it, and each task calls `open_window` before it sets out."""

    normed: Normed
    kernel: Floats
    by_columns: bool
    flipped: bool
    K: int
    C: int
    lines: int
    length: int
    line_step: int
    step: int  # between the pixels of a line in the map
    span: int  # the floats of 16 channels of a line in the ring
    statistics: Scratch
    gathered: Scratch
    taps: ScratchOperands  # for each 16 channels: how many taps are not zero, and then those
    ring: ScratchOperands


def window_on(normed: Normed, kernel: Tensor, *, by_columns: bool = False, flipped: bool = False) -> Window:
    """For a kernel [C, K, K], which is turned by half a circle if `flipped`."""
    (_, H, W, C), K = normed.x.shape, kernel.shape[-1]
    lines, length, line_step, step = (W, H, C, W * C) if by_columns else (H, W, W * C, C)
    room = length + K + 2 * ROWS
    return Window(
        normed, kernel, by_columns, flipped, K, C, lines, length, line_step, step, span=room * LANES,
        statistics=STATISTICS, gathered=ROOM * C, taps=(1 + 2 * K * K) * C, ring=K * room * C,
    )  # fmt: skip


def tasks_for(x: Tensor) -> int:
    """Of a walk along the rows."""
    lines = x.shape[0] * x.shape[1]
    return task_count(tile_count(x), min(max(lines // (_LEAST_LINES * torch.get_num_threads()), 1), 8))


@subroutine
def open_window(w: Window) -> None:
    """Lists the taps, and clears the ring's borders."""
    K, taps, ring, column = w.K, words(w.taps), floats(w.ring), w.statistics
    for c in range(0, w.C, LANES):
        own, count = taps + (1 + 2 * K * K) * c, 0
        for across in range(0, K, per_word(taps)):
            for along in range(K):
                tap, used = own + (LANES + count * TAP), False
                for row in range(across + 1 - per_word(taps), across + 1):
                    index = along * K + row if w.by_columns else row * K + along
                    index = K * K - 1 - index if w.flipped else index
                    for lane in range(LANES):
                        column[lane] = w.kernel[(c + lane) * K * K + index] if row >= 0 else 0
                    push(tap, tap, load(column))
                    used |= any_nonzero(load(column))
                floats(tap)[LANES], floats(tap)[LANES + 1] = across, along
                count += used
        floats(own)[0] = count
    end = (K // 2 + w.length) * LANES
    for part in range(K * w.C // LANES):
        fill(ring + part * w.span, 0.0, K // 2 * LANES)
        fill(ring + (part * w.span + end), 0.0, w.span - end)


@inline
def offset_of(w: Window, item: int, position: int) -> int:
    """In a map, of a position of the walk."""
    line, pixel = divmod(position, w.length)
    return item * w.lines * w.length * w.C + line * w.line_step + pixel * w.step


@inline
def _taken(w: Window, pixel: int) -> int:
    """How much of its newest line the ring holds when the walk is at a pixel. It takes no more than it needs, in
    whole groups of rows, so that those pixels can be fetched during the tile before.
    """
    return min(-(-(pixel + w.K // 2) // ROWS) * ROWS, w.length) if pixel else 0


@inline
def next_input(w: Window, tile: Tile) -> Ahead:
    """The pixels that the ring will take for the next tile. If they lie in two columns, the larger part."""
    position = tile.first + tile.pixels + w.K // 2 * w.length + -(-(w.K // 2) // ROWS) * ROWS
    if w.by_columns and 0 < -position % w.length < TILE // 2:
        position += -position % w.length
    return Ahead(w.normed.x + offset_of(w, tile.item, position), w.step, LANES)


@subroutine
def _take(w: Window, item: int, line: int, start: int, stop: int, is_oldest: bool) -> None:
    """Puts some pixels of a line into the ring."""
    (x, gain, bias), C, size, ring = w.normed, w.C, w.C // LANES * w.span, words(w.ring)
    target = ring + ((line + w.K // 2) % w.K * size + w.K // 2 * LANES)
    previous = ring + ((line + w.K // 2 - 1) % w.K * size + w.K // 2 * LANES)
    if per_word(ring) == 2 and is_oldest and start == 0:
        fill(floats(previous + -(w.K // 2 * LANES)), 0.0, size)
    inside = 0 <= line < w.lines
    for first in range(start, stop, ROOM):
        count, pixels = min(ROOM, stop - first), x + offset_of(w, item, line * w.length + first)
        if not inside:
            pixels = w.gathered
            fill(pixels, 0.0, count * C)
        elif w.step != C or count % ROWS:  # a column's pixels may all fall into the same few sets of the cache
            for t in range(count):
                for c in range(0, C, LANES):
                    store(w.gathered + (t * C + c), load(pixels + (t * w.step + c)))
            pixels = w.gathered
        if inside and given(gain):
            measure(w.statistics, pixels, count, C)
        for c in range(0, C, LANES):
            at = c // LANES * w.span + first * LANES
            for t in range(0, count, ROWS):
                if inside and given(gain):
                    rows = standard_rows(pixels + (t * C + c), w.statistics + t, C) * load(gain + c) + load(bias + c)
                else:
                    rows = load_rows(pixels + (t * C + c), ROWS, C)
                push(target + (at + t * LANES), previous + (at + t * LANES), rows)
            if count % ROWS:  # the last group went over the border
                store_rows(floats(target + (at + count * LANES)), full(0, ROWS), LANES)


@inline
def enter(w: Window, tile: Tile, done: int, fresh: bool) -> tuple[int, int, int]:
    """Moves on to the rest of a tile, after `done` pixels. Unless the tile is `fresh`, the last stretch ended there.

    Returns the slot of the ring that holds the first of the K lines, the pixel in its line, and the length of the
    stretch, which ends with the tile or with the line.
    """
    line, start = divmod(tile.first + done, w.length)
    oldest, newest, stretch = line - w.K // 2, line + w.K // 2, min(tile.pixels - done, w.length - start)
    anew = done == 0 and (fresh or tile.first == 0)
    for other in range(oldest if anew else newest, newest + 1):
        stop = _taken(w, start + stretch) if other == newest else w.length
        _take(w, tile.item, other, 0 if anew else _taken(w, start), stop, other == oldest)
    return line % w.K, start, stretch


@inline
def line_at(w: Window, slot: int, across: int, pixel: int, c: int) -> Words:
    """In the ring, 16 channels of what the first tap in row `across` of the kernel reads for a pixel."""
    slot += across - (w.K if slot + across >= w.K else 0)
    return words(w.ring) + (((slot * w.C + c) >> 4) * w.span + pixel * LANES)


@inline
def _add_tap(total: Vec, taps: Words, pixels: Words, along: int) -> Vec:
    return multiply_add(total, load(taps + along * TAP), load_rows(pixels + along * LANES, ROWS, LANES))


@inline
def shifted(w: Window, slot: int, pixel: int, c: int) -> Vec:
    """16 channels of ROWS pixels. Taps that are zero cost nothing."""
    own, total, each = words(w.taps) + (1 + 2 * w.K * w.K) * c, full(0, ROWS), per_word(w.ring)
    count = int(floats(own)[0])
    if ROWS == 8 and w.K == 7 and count == 7 * (6 // each + 1):  # written out, so that the taps share their loads
        other = total  # a second chain of sums, as each waits for the one before
        for row in range(6 // each + 1):
            taps, pixels = own + (LANES + row * 7 * TAP), line_at(w, slot, row * each, pixel, c)
            for i in range(2 * ROWS, 3 * ROWS):
                prefetch(pixels + i * LANES)
            total, other = _add_tap(total, taps, pixels, 0), _add_tap(other, taps, pixels, 1)
            total, other = _add_tap(total, taps, pixels, 2), _add_tap(other, taps, pixels, 3)
            total, other = _add_tap(total, taps, pixels, 4), _add_tap(other, taps, pixels, 5)
            total = _add_tap(total, taps, pixels, 6)
        return total + other
    for i in range(count):
        tap = own + (LANES + i * TAP)
        across, along = int(floats(tap)[LANES]), int(floats(tap)[LANES + 1])
        total = _add_tap(total, tap, line_at(w, slot, across, pixel + along, c), 0)
    return total


@inline
def unshifted(w: Window, slot: int, pixel: int, c: int) -> Vec:
    first = w.K // 2 % per_word(w.ring)  # takes the pair that `shifted` has just read
    return unpair(load_rows(line_at(w, slot, w.K // 2 + first, pixel + w.K // 2, c), ROWS, LANES), first)


@subroutine
def convolve(out: Floats, w: Window, slot: int, start: int, count: int) -> None:
    """The shifted pixels of a stretch, in whole groups of rows."""
    for c in range(0, w.C, LANES):
        for t in range(0, count, ROWS):
            store_rows(out + (t * w.C + c), shifted(w, slot, start + t, c), w.C)


@subroutine
def scatter(target: Operands, rows: Floats, w: Window, tile: Tile) -> None:
    """Writes a tile of the walk to a map."""
    line, pixel = divmod(tile.first, w.length)
    for t in range(tile.pixels):
        at = target + (tile.item * w.lines * w.length * w.C + line * w.line_step + pixel * w.step)
        for c in range(0, w.C, LANES):
            store(at + c, load(rows + (t * w.C + c)))
        line, pixel = (line + 1, 0) if pixel + 1 == w.length else (line, pixel + 1)
