"""x + scale ⊙ σ(W_r x_r) ⊙ W_v relu(W_k x_k)², for mixes of LN(x). The hidden layer, of width D, is kept to a tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .runtime.access import given, load, load_rows, store, store_first, store_rows
from .runtime.launch import Kernel, Task
from .runtime.memory import empty_like
from .runtime.parameters import Constant, OptionalFloats, Scratch, ScratchOperands
from .runtime.simd import LANES, Floats, Operands, full, maximum, sum_rows
from .steps import shift_backward
from .steps.matrices import SQUARED_RELU, STORE, beside, fetch, in_half, linear, linear_backward, nothing, transposed
from .steps.mixes import Mixes, MixGradients, mix, mix_backward, mixes_by
from .steps.norm import Normed
from .steps.shift import Window, next_input, open_window, tasks_for, window_on
from .steps.tile import (
    GROUP,
    ROOM,
    TILE,
    Sums,
    accumulate,
    group,
    locate,
    own_tiles,
    sigmoid,
    tile_count,
    whole_vectors,
)

supports = whole_vectors


class _Weights(NamedTuple):
    """Or their gradients."""

    scale: Floats
    key: Operands
    value: Operands
    receptance: Operands


class _Kept(NamedTuple):
    key: Floats  # transposed, as is the next
    receptance: Floats
    v: Floats


@Kernel
def _forward(
    task: Task, window: Window, mixes: Mixes, weights: _Weights, y: Floats, kept_v: OptionalFloats, B: int, D: int,
    half: Constant, r: Scratch, values: Scratch, hidden: ScratchOperands,
) -> None:  # fmt: skip
    x, T, C = window.normed.x, window.lines * window.length, window.C
    xk, xr, tiles = mixes.tiles, mixes.tiles + ROOM * C, own_tiles(task, B, T)
    open_window(window)
    for index in tiles:
        item, first, count = tile = locate(index, T)
        at = (item * T + first) * C
        v = kept_v + at if given(kept_v) else values
        mix(mixes, window, tile, fresh=index == tiles.start)
        linear(hidden, xk, weights.key, D, C, count, SQUARED_RELU, beside(next_input(window, tile), C, D))
        linear(v, hidden, weights.value, C, D, count, STORE, fetch(y + at, C))
        linear(r, xr, weights.receptance, C, C, count, STORE, fetch(x + at, C))
        for t in range(0, count, GROUP):
            for c in range(0, C, LANES):
                i, left = t * C + c, count - t
                branch = (
                    load(weights.scale + c) * sigmoid(load_rows(r + i, GROUP, C), rough=half) * group(v + i, C, left)
                )
                store_first(y + (at + i), group(x + (at + i), C, left) + branch, C, left)


@Kernel
def _backward(
    task: Task, window: Window, mixes: Mixes, weights: _Weights, kept: _Kept, gy: Floats, g_mixes: MixGradients,
    g: _Weights, pitch: int, B: int, D: int, r: Scratch, gv: Scratch, k: Scratch, hidden: Scratch,
) -> None:  # fmt: skip
    """Repeats the forward pass on each tile up to v, and then turns each of its matrices into that one's gradient."""
    v, T, C, own = kept.v, window.lines * window.length, window.C, task.number * pitch
    xk, xr, tiles = mixes.tiles, mixes.tiles + ROOM * C, own_tiles(task, B, T)
    open_window(window)
    for index in tiles:
        item, first, count = tile = locate(index, T)
        at = (item * T + first) * C
        mix(mixes, window, tile, fresh=index == tiles.start)
        linear(r, xr, kept.receptance, C, C, count, STORE, next_input(window, tile))
        for c in range(0, C, LANES):
            total, factor = full(0, GROUP), load(weights.scale + c)
            for t in range(0, count, GROUP):
                i, left = t * C + c, count - t
                gate, values = sigmoid(group(r + i, C, left)), group(v + (at + i), C, left)
                gated = group(gy + (at + i), C, left) * gate
                total += gated * values
                store_rows(gv + i, gated * factor, C)
                store_rows(r + i, gated * factor * values * (1 - gate), C)
            accumulate(g.scale + (own + c), sum_rows(total))
        linear_backward(xr, g.receptance + own, r, xr, weights.receptance, C, C, count, fetch(v + (at + TILE * C), C))
        linear(k, xk, kept.key, D, C, count, STORE, nothing(v))
        for i in range(0, count * D, LANES):
            positive = maximum(0, load(k + i))
            store(hidden + i, positive * positive)
        linear_backward(hidden, g.value + own, gv, hidden, weights.value, C, D, count, nothing(v))
        for i in range(0, count * D, LANES):
            store(k + i, 2 * maximum(0, load(k + i)) * load(hidden + i))
        linear_backward(xk, g.key + own, k, xk, weights.key, D, C, count, fetch(gy + (at + TILE * C), C))
        mix_backward(mixes, g_mixes, own, at, count, C)


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: object, dtype: object) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, *matrices = inputs
    (B, _, _, C), D, half = x.shape, matrices[0].shape[0], in_half(dtype, keep)
    weights = _Weights(scale, *[transposed(matrix, half) for matrix in matrices])
    window, y, v = window_on(Normed(x, gain, bias), kernel), empty_like(x), empty_like(x) if keep else None
    _forward(
        tasks_for(x), window, mixes_by(mu), weights, y, v, B, D, half=half, r=TILE * C, values=TILE * C, hidden=TILE * D
    )
    return [y, *_Kept(weights.key, weights.receptance, v)] if keep else [y]


def kept(inputs: Sequence[Tensor], *options: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (inputs[-3], inputs[-1], inputs[0])]


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], *options: object
) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, *matrices = inputs
    (B, _, _, C), D, normed = x.shape, matrices[0].shape[0], Normed(x, gain, bias)
    sums, gx, gs = Sums(tile_count(x), inputs[1:]), empty_like(x), empty_like(x)
    g_gain, g_bias, g_scale, g_kernel, g_mu, *g_matrices = sums.parts
    _backward(
        sums.tasks, window_on(normed, kernel), mixes_by(mu, for_backward=True), _Weights(scale, *matrices),
        _Kept(*kept), gy, MixGradients(gx, gs, g_mu), _Weights(g_scale, *g_matrices), sums.pitch, B, D,
        r=ROOM * C, gv=ROOM * C, k=TILE * D, hidden=TILE * D,
    )  # fmt: skip
    ending = shift_backward.Ending(g_gain, g_bias, gy)
    shift_backward.backward(normed, kernel, gs, gx, g_kernel if needed[4] else None, sums, ending)
    return [gx, sums.total()]
