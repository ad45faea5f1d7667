"""The end of VRSM, x + scale ⊙ (γ1 ⊙ LN x + LN(γ2 ⊙ o1 + γ3 ⊙ o2)) ⊙ σ(γ4 ⊙ g1 + γ5 ⊙ g2), in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..runtime.access import given, like, load, per_word, prefetch, store, words
from ..runtime.launch import Kernel, Task, inline, subroutine
from ..runtime.memory import empty_like
from ..runtime.parameters import Constant, Scratch
from ..runtime.simd import LANES, Floats, Vec
from .matrices import ADD, Strides, matmul, nothing
from .norm import STATISTICS, Normed, measure, standard, standardise, standardise_backward
from .project_scan import Scanned
from .tile import TILE, Sums, Tile, accumulate, locate, own_tiles, sigmoid, task_count, tile_count

SCALE, SKIP, O1, O2, G1, G2, NORM_WEIGHT, NORM_BIAS = range(8)  # the rows of `vectors`
_AHEAD = 32  # pixels


class Maps(NamedTuple):
    """Or their gradients."""

    o1: Floats
    o2: Floats
    g1: Floats
    g2: Floats


class _Sizes(NamedTuple):
    B: int
    H: int
    W: int
    C: int
    N: int
    run: int


@subroutine
def _complete(scan: Scanned, by_columns: bool, tile: Tile, sizes: _Sizes) -> None:
    """Adds to a tile of a scan's output what each pixel reads of the state that enters its run."""
    (item, first, count), (_, H, W, C, N, run), each, done = tile, sizes, per_word(scan.q), 0
    while done < count:
        row, column = divmod(first + done, W)
        position, step, most = (column * H + row, H, W - column) if by_columns else (first + done, 1, count)
        index, offset = divmod(position, run)
        stretch = min(count - done, most, -(-(run - offset) // step))
        token, apart = (first + done, 1) if given(scan.inputs) else (position, step)
        token += item * H * W
        strides = Strides(out_row=apart * scan.step, a_row=apart * C // each, a_step=1, b_step=N, b_vector=LANES)
        for head in range(0, C if index else 0, N):
            o, q = scan.o + (token * scan.step + head), scan.q + (token * C + head)
            state = like(scan.states + ((item * -(-H * W // run) + index) * C + head) * N, q)
            matmul(o, words(q), words(state), stretch, N, N // each, strides, ADD, nothing(q))
        done += stretch


@inline
def _next_in_row(token: int, column: int, H: int, W: int) -> tuple[int, int]:
    """Among pixels that are listed column by column."""
    return (token + H, column + 1) if column + 1 < W else (token - (W - 1) * H + 1, 0)


@inline
def _fetch(scan: Scanned, token: int, c: int, C: int) -> None:
    if per_word(scan.o) == 2:  # o and g together are as large as one of float32
        prefetch(scan.o + (token * scan.step + 2 * c))
    else:
        prefetch(scan.o + (token * scan.step + c))
        prefetch(scan.g + (token * scan.step + c))
    if given(scan.q):
        prefetch(scan.q + (token * C + c))


@inline
def _sum_up(
    scanned: Floats, gates: Floats, rows: Scanned, columns: Scanned, vectors: Floats, tile: Tile, sizes: _Sizes
) -> None:
    """A tile of γ2 ⊙ o1 + γ3 ⊙ o2, and of the scaled gate. What follows is fetched meanwhile."""
    (item, first, count), C = tile, sizes.C
    H, W = (1, sizes.H * sizes.W) if given(columns.inputs) else (sizes.H, sizes.W)  # in rows, a map is as one row
    column, next_column, start = first % W, (first + _AHEAD) % W, item * H * W
    token, next_token = start + column * H + first // W, start + next_column * H + (first + _AHEAD) // W
    for t in range(count):
        one, other = (start + first + t) * rows.step, token * columns.step
        for c in range(0, C, LANES):
            _fetch(rows, start + first + t + _AHEAD, c, C)
            _fetch(columns, next_token, c, C)
            row = vectors + c
            o = load(row + O1 * C) * load(rows.o + (one + c)) + load(row + O2 * C) * load(columns.o + (other + c))
            g = load(row + G1 * C) * load(rows.g + (one + c)) + load(row + G2 * C) * load(columns.g + (other + c))
            store(scanned + (t * C + c), o)
            store(gates + (t * C + c), load(row + SCALE * C) * sigmoid(g, rough=per_word(rows.o) == 2))
        token, column = _next_in_row(token, column, H, W)
        next_token, next_column = _next_in_row(next_token, next_column, H, W)


@Kernel
def _forward(
    task: Task, normed: Normed, vectors: Floats, rows: Scanned, columns: Scanned, y: Floats, sizes: _Sizes,
    half: Constant, scanned: Scratch, gates: Scratch, of_scans: Scratch, of_x: Scratch,
) -> None:  # fmt: skip
    (x, gain, bias), T, C = normed, sizes.H * sizes.W, sizes.C
    for index in own_tiles(task, sizes.B, T):
        item, first, count = tile = locate(index, T)
        at = (item * T + first) * C
        if given(rows.q):
            _complete(rows, by_columns=False, tile=tile, sizes=sizes)
            _complete(columns, by_columns=True, tile=tile, sizes=sizes)
        _sum_up(scanned, gates, rows, columns, vectors, tile, sizes)
        measure(of_scans, scanned, count, C)
        measure(of_x, x + at, count, C)
        for c in range(0, C, LANES):
            skip, norm_weight = load(vectors + (SKIP * C + c)), load(vectors + (NORM_WEIGHT * C + c))
            factor, offset = skip * load(gain + c), skip * load(bias + c) + load(vectors + (NORM_BIAS * C + c))
            for t in range(count):
                i = t * C + c
                prefetch(x + (at + i + TILE * C))
                value = offset + factor * standard(x + (at + i), of_x + t)
                value += norm_weight * standard(scanned + i, of_scans + t)
                store(y + (at + i), load(x + (at + i)) + value * load(gates + i))


@Kernel
def _backward(
    task: Task, normed: Normed, maps: Maps, vectors: Floats, gy: Floats, gx: Floats, g_maps: Maps, g_vectors: Floats,
    pitch: int, B: int, T: int, C: int, scanned: Scratch, g_scanned: Scratch, of_scans: Scratch, of_x: Scratch,
) -> None:  # fmt: skip
    (x, gain, bias), (o1, o2, g1, g2), g_vectors = normed, maps, g_vectors + task.number * pitch
    for index in own_tiles(task, B, T):
        item, first, count = locate(index, T)
        at = (item * T + first) * C
        for c in range(0, C, LANES):
            one, other = load(vectors + (O1 * C + c)), load(vectors + (O2 * C + c))
            for i in range(c, count * C, C):
                store(scanned + i, one * load(o1 + (at + i)) + other * load(o2 + (at + i)))
        standardise(scanned, scanned, of_scans, count, C)
        measure(of_x, x + at, count, C)
        for t in range(count):
            for c in range(0, C, LANES):
                i, row, g_row = at + t * C + c, vectors + c, g_vectors + c
                affine, own = standard(x + i, of_x + t) * load(gain + c) + load(bias + c), load(scanned + (t * C + c))
                value = load(row + SKIP * C) * affine + load(row + NORM_WEIGHT * C) * own + load(row + NORM_BIAS * C)
                gate = sigmoid(load(row + G1 * C) * load(g1 + i) + load(row + G2 * C) * load(g2 + i))
                g_value = load(gy + i) * gate * load(row + SCALE * C)
                g_gate = g_value * value * (1 - gate)
                accumulate(g_row + SCALE * C, load(gy + i) * gate * value)
                accumulate(g_row + NORM_WEIGHT * C, g_value * own)
                accumulate(g_row + NORM_BIAS * C, g_value)
                store(g_scanned + (t * C + c), g_value * load(row + NORM_WEIGHT * C))
                _scale_backward(gx + i, g_row + SKIP * C, g_value, affine, row + SKIP * C)
                _scale_backward(g_maps.g1 + i, g_row + G1 * C, g_gate, load(g1 + i), row + G1 * C)
                _scale_backward(g_maps.g2 + i, g_row + G2 * C, g_gate, load(g2 + i), row + G2 * C)
        standardise_backward(g_scanned, scanned, of_scans, count, C)
        for t in range(0, count * C, C):
            for c in range(0, C, LANES):
                i, g, g_row = at + t + c, load(g_scanned + (t + c)), g_vectors + c
                _scale_backward(g_maps.o1 + i, g_row + O1 * C, g, load(o1 + i), vectors + (O1 * C + c))
                _scale_backward(g_maps.o2 + i, g_row + O2 * C, g, load(o2 + i), vectors + (O2 * C + c))


@inline
def _scale_backward(gx: Floats, g_scale: Floats, g: Vec, x: Vec, scale: Floats) -> None:
    accumulate(g_scale, g * x)
    store(gx, g * load(scale))


def forward(normed: Normed, vectors: Tensor, scans: Sequence[Scanned], run: int, *, keep: bool, half: bool) -> Tensor:
    """The scans' outputs are completed in place. Unless they are to be kept, the result then replaces the first."""
    (B, H, W, C), (rows, columns) = normed.x.shape, scans
    y, sizes = empty_like(normed.x) if keep else rows.o, _Sizes(B, H, W, C, rows.states.shape[-1], run)
    _forward(
        task_count(tile_count(y)), normed, vectors, rows, columns, y, sizes, half=half,
        scanned=TILE * C, gates=TILE * C, of_scans=STATISTICS, of_x=STATISTICS,
    )  # fmt: skip
    return y


def backward(
    normed: Normed, maps: Maps, vectors: Tensor, gy: Tensor, g_vectors: Tensor, sums: Sums
) -> tuple[Tensor, Maps]:
    """The gradients of LN x and of the maps. That of the vectors goes to its part of `sums`."""
    (B, H, W, C), gx, g_maps = gy.shape, empty_like(gy), Maps(*map(empty_like, maps))
    _backward(
        sums.tasks, normed, maps, vectors, gy, gx, g_maps, g_vectors, sums.pitch, B, H * W, C,
        scanned=TILE * C, g_scanned=TILE * C, of_scans=STATISTICS, of_x=STATISTICS,
    )  # fmt: skip
    return gx, g_maps
