"""WKV6 over one tile of tokens, from a state that it updates.

Within a stretch of tokens whose decays multiply to D, y_t = (r_t ⊙ D_t) S' and S' += (k_t / D_(t+1))ᵀ v_t. So the
state stays in registers, and decays only once, at the stretch's end.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..runtime.access import given, load, load_rows, per_word, spread, store, store_first, store_rows
from ..runtime.lanes import sum_each
from ..runtime.launch import inline, subroutine
from ..runtime.parameters import Scratch
from ..runtime.processor import ROWS
from ..runtime.simd import (
    LANES,
    Floats,
    Operands,
    Vec,
    any_nonzero,
    exp,
    exp2,
    full,
    last_row,
    minimum,
    running_sum,
    sum_rows,
    where_greater,
)
from .tile import GROUP, LOG2_E, ROOM, accumulate

MAX_W = 3.5  # the decay is below 1e-14 from here on
STRETCH = 58.0  # the limit on -log2 D, which one token never reaches
KEYS = LANES if ROWS == 8 else ROWS  # rows of a state that fit the registers
_LOG2_LOG2_E = math.log2(LOG2_E)


class Workspace(NamedTuple):
    """For heads of N channels. All but the last two hold 16 channels of each token."""

    N: int
    halvings: Scratch  # -log2 of the decay
    decays: Scratch  # log2 D, and then D
    reading: Scratch  # r ⊙ D
    writing: Scratch  # k / D
    bonus: Scratch  # r · u · k
    partial: Scratch  # y, from the keys so far


class Tokens(NamedTuple):
    """Tiles of ROOM rows by C channels, and the vectors that go with them."""

    r: Floats
    k: Floats
    v: Floats
    w: Floats
    offset: Floats  # of w, if given
    u: Floats
    length: int
    C: int


class Results(NamedTuple):
    y: Operands
    q: Operands  # if given: what each token reads of a state from the time when `rates` was zero
    step: int  # between the rows of y


def workspace(N: int) -> Workspace:
    column = ROOM * LANES
    return Workspace(N, column, column, column, column, bonus=ROOM + LANES, partial=ROOM * N)


@inline
def rate_of(w: Vec) -> Vec:
    """-ln of the decay."""
    return exp(minimum(MAX_W, w))


@inline
def _find_bonus(work: Workspace, x: Tokens, head: int) -> None:
    for t in range(0, x.length, ROWS):
        total = full(0, ROWS)
        for c in range(head, head + work.N, LANES):
            at = t * x.C + c
            total += load_rows(x.r + at, ROWS, x.C) * load_rows(x.k + at, ROWS, x.C) * load(x.u + c)
        store(work.bonus + t, sum_each(total))


@inline
def _find_halvings(work: Workspace, x: Tokens, c: int, rough: bool) -> None:
    """Also sums them up as if the tile were one stretch, which it mostly is."""
    offset, total = (load(x.offset + c) if given(x.offset) else full(0, 1)) * LOG2_E + _LOG2_LOG2_E, full(0, 1)
    for t in range(0, x.length, GROUP):
        exponent = load_rows(x.w + (t * x.C + c), GROUP, x.C) * LOG2_E + offset
        halvings = exp2(minimum(MAX_W * LOG2_E + _LOG2_LOG2_E, exponent), rough)
        sums = total - running_sum(halvings)
        store_rows(work.halvings + t * LANES, halvings, LANES)
        store_rows(work.decays + (t + 1) * LANES, sums, LANES)
        total = last_row(sums)


@inline
def _is_too_far(logarithm: Vec) -> bool:
    return any_nonzero(where_greater(-STRETCH, logarithm, 1, 0))


@inline
def _find_stretch(work: Workspace, start: int, count: int) -> int:
    """The end of the longest one from `start`, up to which `decays` then holds log2 D."""
    if start == 0 and not _is_too_far(load(work.decays + count * LANES)):
        return count
    stop, total = start, full(0, 1)
    while stop < count and not _is_too_far(total - load(work.halvings + stop * LANES)):
        total -= load(work.halvings + stop * LANES)
        stop += 1
        store(work.decays + stop * LANES, total)
    return stop


@inline
def _rescale(work: Workspace, x: Tokens, out: Results, rates: Floats, c: int, start: int, stop: int) -> None:
    """Prepares 16 channels of a stretch."""
    decays, C, before = work.decays, x.C, exp(-load(rates + c))
    accumulate(rates + c, load(decays + stop * LANES) * (-1 / LOG2_E))
    store(decays + start * LANES, full(1, 1))
    for t in range(start, stop, GROUP):
        after = exp2(load_rows(decays + (t + 1) * LANES, GROUP, LANES), per_word(out.y) == 2)
        store_rows(decays + (t + 1) * LANES, after, LANES)
        reading = load_rows(x.r + (t * C + c), GROUP, C) * load_rows(decays + t * LANES, GROUP, LANES)
        store_rows(work.reading + t * LANES, reading, LANES)
        store_rows(work.writing + t * LANES, load_rows(x.k + (t * C + c), GROUP, C) / after, LANES)
        if given(out.q):
            store_first(out.q + (t * C + c), reading * before, C, stop - t)


@inline
def _recur(
    work: Workspace, x: Tokens, out: Results, state: Floats, head: int, key: int, value: int, start: int, stop: int
) -> None:
    """One block of a head's state over a stretch: KEYS keys, and 16 values."""
    N, lane = work.N, key % LANES
    block, v, y = state + ((head + key) * N + value), x.v + (head + value), out.y + (head + value)
    s = load_rows(block, KEYS, N)
    if N == KEYS:
        for t in range(start, stop):
            own = load(v + t * x.C)
            read = sum_rows(spread(work.reading + t * LANES, KEYS, 1) * s)
            store(y + t * out.step, read + spread(work.bonus + t, 1, 1) * own)
            s += spread(work.writing + t * LANES, KEYS, 1) * own
    else:
        for t in range(start, stop):
            own, partial = load(v + t * x.C), work.partial + (t * N + value)
            total = load(partial) if key else spread(work.bonus + t, 1, 1) * own
            total += sum_rows(spread(work.reading + (t * LANES + lane), KEYS, 1) * s)
            if key + KEYS == N:
                store(y + t * out.step, total)
            else:
                store(partial, total)
            s += spread(work.writing + (t * LANES + lane), KEYS, 1) * own
    store_rows(block, s * spread(work.decays + (stop * LANES + lane), KEYS, 1), N)


@subroutine
def advance(work: Workspace, x: Tokens, out: Results, state: Floats, rates: Floats) -> None:
    """The state is [C, N], and `rates` sums -ln of the decays so far."""
    for head in range(0, x.C, work.N):
        _find_bonus(work, x, head)
        for keys in range(0, work.N, LANES):
            _find_halvings(work, x, head + keys, per_word(out.y) == 2)
            start = 0
            while start < x.length:
                stop = _find_stretch(work, start, x.length)
                _rescale(work, x, out, rates, head + keys, start, stop)
                for key in range(keys, keys + LANES, KEYS):
                    for value in range(0, work.N, LANES):
                        _recur(work, x, out, state, head, key, value, start, stop)
                start = stop
