"""Both scans of VRSM from their input on: the norm, the shift, the five projections and WKV6, tile by tile.

So r, k, v and w never leave the cache. The scans run side by side, and are cut into runs only if threads are left over.
A task scans a run from a state of zero. What a token would have read of the state that enters its run is q S, and
`merge_scans` adds that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.access import absent, floats, given, keep_loops, like, load, push, store, words
from ..runtime.launch import Kernel, Task, inline
from ..runtime.memory import empty_like, new_map
from ..runtime.parameters import Constant, OptionalFloats, OptionalOperands, Scratch
from ..runtime.simd import LANES, Floats, Operands
from . import wkv6_chunks
from .matrices import STORE, fetch, linear, part_of, strided_linear
from .mixes import Mixes, mix, mixes_by
from .norm import Normed
from .recurrence import Results, Tokens, Workspace, advance, workspace
from .shift import Window, next_input, open_window, scatter, window_on
from .tile import ROOM, TILE, Tile, fill

LONGEST_RUN = 1 << 16  # tokens, over which the rounding of a float32 state builds up to 1e-4 at the worst
LONGEST_HALF_RUN = 1 << 19  # where that is still less than bfloat16's own
SHORTEST_RUN = 256
RECEPTANCE, KEY, VALUE, GATE, DECAY = range(5)  # the order of the projections


class Parameters(NamedTuple):
    """What a scan has to itself."""

    kernel: Tensor
    mu: Tensor
    modulation: Tensor  # rows: α, β and the offset of w
    u: Tensor


class Scanned(NamedTuple):
    """A scan's maps. They list their pixels in the order of the scan, unless there are `inputs`."""

    o: OptionalOperands  # None if the scan is still to be done
    g: Operands
    step: int  # between the pixels of o and of g, which in bfloat16 share the memory of one map
    q: OptionalOperands  # None for a single run
    states: Floats  # that enter the runs: [B, runs, C, N], in bfloat16 as `_pair` leaves them
    inputs: OptionalFloats  # r, k, v and w, stacked


class _Scan(NamedTuple):
    window: Window
    mixes: Mixes
    u: Floats
    out: Scanned
    rates: Floats


@inline
def _keep_inputs(inputs: Floats, x: Tokens, window: Window, tile: Tile, B: int) -> None:
    for c in range(0, x.C, LANES):
        for i in range(c, x.length * x.C, x.C):
            store(x.w + i, load(x.w + i) + load(x.offset + c))
    for i in range(4):
        scatter(inputs + i * B * window.lines * window.length * x.C, (x.r, x.k, x.v, x.w)[i], window, tile)


@Kernel
def _forward(
    task: Task, rows: _Scan, columns: _Scan, weights: Operands, B: int, run: int, work: Workspace, half: Constant,
    projected: Scratch, staged: Scratch,
) -> None:  # fmt: skip
    by_columns, index = divmod(task.number, task.total // 2)
    window, mixes, u, out, rates = columns if by_columns else rows
    T, C, keep = window.lines * window.length, window.C, given(out.inputs)
    item, number = divmod(index, task.total // 2 // B)
    state, rates, size, start = out.states + index * C * work.N, rates + index * C, ROOM * C, number * run
    r, k, v, w = projected, projected + size, projected + 2 * size, projected + 3 * size
    keep_loops()
    open_window(window)
    fill(state, 0.0, C * work.N)
    fill(rates, 0.0, C)
    for first in range(start, min(start + run, T), TILE):
        count, token = min(TILE, T - first), item * T + first
        tile, tokens = Tile(item, first, count), Tokens(r, k, v, w, mixes.modulation + 2 * C, u, count, C)
        if keep:  # the maps are to be in rows
            o, g, q = like(staged, weights), like(staged + size, weights), like(staged + 2 * size, weights)
        else:
            o, g, q = out.o + token * out.step, out.g + token * out.step, out.q + token * C
        mix(mixes, window, tile, fresh=first == start)
        ahead = fetch(g + TILE * out.step, out.step)
        strided_linear(g, out.step, mixes.tiles + GATE * size, C, weights + GATE * C * C, C, C, count, STORE, ahead)
        for p in range(4):  # the last three share the fetching of the input
            ahead = part_of(next_input(window, tile), p - 1, 3, C) if p else fetch(o + TILE * out.step, out.step)
            own = (VALUE, DECAY, KEY, RECEPTANCE)[p]
            linear((v, w, k, r)[p], mixes.tiles + own * size, weights + own * C * C, C, C, count, STORE, ahead)
        if given(out.o):
            advance(work, tokens, Results(o, q if start else absent(q), out.step), state, rates)
        if keep:
            _keep_inputs(out.inputs, tokens, window, tile, B)
            for i, target in enumerate((out.o, out.g, out.q if start else absent(q))):
                if given(target):
                    scatter(like(target, r), staged + i * size, window, tile)


@Kernel
def _pair(task: Task, states: Operands, C: int, N: int, half: Constant) -> None:
    """Turns a float32 state into pairs of bfloat16, in the first half of each head's rows."""
    for head in range(task.number * C, (task.number + 1) * C, N):
        for row in range(N):
            for j in range(0, N, LANES):
                target = words(states) + ((head + row // 2) * N + j)
                push(target, target, load(floats(states) + ((head + row) * N + j)))


def _run_length(B: int, T: int, half: bool) -> int:
    """In whole tiles. The runs are as few as give each thread an even share."""
    threads, least = torch.get_num_threads(), math.ceil(T / (LONGEST_HALF_RUN if half else LONGEST_RUN))
    together = 1 if 2 * B * least >= 8 * threads else threads // math.gcd(threads, 2 * B)
    return max(math.ceil(T / (least + -least % together) / TILE) * TILE, SHORTEST_RUN)


def forward(
    normed: Normed, scans: Sequence[Parameters], weights: Tensor, *, scanning: bool, keep: bool, half: bool
) -> tuple[list[Scanned], int]:
    """The maps of the rows' scan and of the columns', and the length of their runs. `weights` are `transposed`.

    Without `scanning` it stops at the projections, which it is then to `keep`.
    """
    x, N = normed.x, scans[0].u.shape[-1]
    B, H, W, C = x.shape
    run = _run_length(B, H * W, half)
    runs = math.ceil(H * W / run)
    states, rates = x.new_empty(2 * B, runs, C, N), x.new_empty(2 * B, runs, C)

    def scan(own: Parameters, part: slice, by_columns: bool) -> _Scan:
        o = empty_like(x) if scanning else None
        g, step = (o.view(-1)[C // 2 :], 2 * C) if half and o is not None else (empty_like(x), C)
        spare = 8 * C * (H if by_columns and not keep else 1)  # a matrix product reads eight pixels of a row at once
        q = empty_like(x, half=half, spare=spare) if scanning and runs > 1 else None
        out = Scanned(o, g, step, q, states[part], new_map(4, B, H, W, C) if keep else None)
        window = window_on(normed, own.kernel, by_columns=by_columns)
        return _Scan(window, mixes_by(own.mu, own.modulation), own.u, out, rates[part])

    rows, columns = scan(scans[0], slice(B), by_columns=False), scan(scans[1], slice(B, None), by_columns=True)
    scratch = {"projected": 4 * ROOM * C, "staged": 3 * ROOM * C}
    _forward(2 * B * runs, rows, columns, weights, B, run, workspace(N), half=half, **scratch)
    if rows.out.q is not None:
        wkv6_chunks.chain(states, rates, adjoint=False)
        if half:
            _pair(2 * B * runs, states, C, N, half=half)
    return [rows.out, columns.out], run
