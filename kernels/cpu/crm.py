"""CRM with its norm and residual sum, in two passes: one that ends by summarising BiWKV, and one that replays it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import bi_wkv
from .runtime.access import given, load, prefetch, store, store_rows
from .runtime.launch import Kernel, Task
from .runtime.memory import empty, empty_like
from .runtime.parameters import Constant, OptionalFloats, Scratch, ScratchOperands
from .runtime.simd import LANES, Doubles, Floats, Operands
from .steps import gated_output, project, shift_backward
from .steps.bi_wkv_chunks import TOKENS, Chunks, chain, plan, replay_chunk, summarise_chunk
from .steps.log_sums import SUM
from .steps.matrices import STORE, fetch, in_half, linear, transposed
from .steps.mixes import Mixes, mix, mixes_by
from .steps.norm import Normed
from .steps.shift import Window, next_input, open_window, tasks_for, window_on
from .steps.tile import (
    GROUP,
    ROOM,
    TILE,
    Sums,
    group,
    locate,
    own_tiles,
    sigmoid,
    task_count,
    tile_count,
    whole_vectors,
)

supports = whole_vectors


class _Scan(NamedTuple):
    """What the two passes share."""

    w: Floats
    u: Floats
    k: Floats
    v: Operands
    r: Operands
    sums: Doubles
    chunks: Chunks
    B: int
    tokens: Scratch = TOKENS


@Kernel
def _project(task: Task, window: Window, mixes: Mixes, weights: Operands, scan: _Scan, half: Constant) -> None:
    T, C = scan.chunks.T, scan.chunks.C
    xk, xv, xr, tiles = mixes.tiles, mixes.tiles + ROOM * C, mixes.tiles + 2 * ROOM * C, own_tiles(task, scan.B, T)
    open_window(window)
    for index in tiles:
        item, first, count = tile = locate(index, T)
        at = (item * T + first) * C
        k, v = scan.k + at, scan.v + at
        mix(mixes, window, tile, fresh=index == tiles.start)
        linear(k, xk, weights, C, C, count, STORE, fetch(k + TILE * C, C))
        linear(v, xv, weights + C * C, C, C, count, STORE, fetch(v + TILE * C, C))
        linear(scan.r + at, xr, weights + 2 * C * C, C, C, count, STORE, next_input(window, tile))
        for t in range(0, count, scan.chunks.L):
            summarise_chunk(scan.sums, scan.tokens, scan.w, k + t * C, v + t * C, item, first + t, scan.chunks)


@Kernel
def _finish(
    task: Task, x: Floats, scale: Floats, weight: Operands, scan: _Scan, y: Floats, scanned: OptionalFloats,
    half: Constant, out: Scratch, gated: ScratchOperands,
) -> None:  # fmt: skip
    T, C = scan.chunks.T, scan.chunks.C
    for index in own_tiles(task, scan.B, T):
        item, first, count = locate(index, T)
        at = (item * T + first) * C
        means, r = scanned + at if given(scanned) else out, scan.r + at
        for t in range(0, count, scan.chunks.L):
            k, v = scan.k + (at + t * C), scan.v + (at + t * C)
            replay_chunk(means + t * C, scan.sums, scan.tokens, scan.w, scan.u, k, v, item, first + t, scan.chunks)
        for t in range(0, count, GROUP):
            for i in range(t * C, (t + 1) * C, LANES):
                gate = sigmoid(group(r + i, C, count - t), rough=half)
                store_rows(gated + i, gate * group(means + i, C, count - t), C)
        linear(out, gated, weight, C, C, count, STORE, fetch(r + TILE * C, C))
        for t in range(0, count * C, C):
            for c in range(0, C, LANES):
                prefetch(x + (at + TILE * C + t + c))
                store(y + (at + t + c), load(x + (at + t + c)) + load(scale + c) * load(out + (t + c)))


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: object, dtype: object) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, weights, w, u, w_o = inputs
    (B, H, W, C), half = x.shape, in_half(dtype, keep)
    w, u = w / (H * W), u / (H * W)
    chunks = plan(w, u, H * W, TILE)
    k, v, r = empty_like(x), empty_like(x, half=half), empty_like(x, half=half)
    scan = _Scan(w, u, k, v, r, empty(B * chunks.each, 6 * C, dtype=torch.float64), chunks, B)
    window = window_on(Normed(x, gain, bias), kernel)
    _project(tasks_for(x), window, mixes_by(mu), transposed(weights, half), scan, half=half)
    chain(scan.sums, B, chunks, SUM)
    y = empty_like(x) if keep else k  # each tile's keys are read before they are replaced
    tasks, scanned = task_count(tile_count(x)), empty_like(x) if keep else None
    _finish(tasks, x, scale, transposed(w_o, half), scan, y, scanned, half=half, out=TILE * C, gated=TILE * C)
    return [y] if scanned is None else [y, k, v, r, scanned]


def kept(inputs: Sequence[Tensor], *options: object) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape) for _ in range(4)]


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], *options: object
) -> list[Tensor]:
    (x, gain, bias, scale, kernel, mu, weights, w, u, w_o), (k, v, r, scanned) = inputs, kept
    T, sums = x.shape[1] * x.shape[2], Sums(tile_count(x), inputs[1:])
    g_gain, g_bias, g_scale, g_kernel, g_mu, g_weights, g_w, g_u, g_w_o = sums.parts
    gr, g_scanned = gated_output.backward(scale, r, scanned, w_o, gy, g_scale, g_w_o, sums)
    gw, gu, gk, gv = bi_wkv.scan_backward(w / T, u / T, k, v, g_scanned)
    torch.div(gw, T, out=g_w)
    torch.div(gu, T, out=g_u)
    normed, parameters, parts = (
        Normed(x, gain, bias),
        project.Parameters(mu, weights),
        project.Parameters(g_mu, g_weights),
    )
    gx, gs = project.backward(normed, kernel, parameters, (gk, gv, gr), parts, sums)
    ending = shift_backward.Ending(g_gain, g_bias, gy)
    shift_backward.backward(normed, kernel, gs, gx, g_kernel if needed[4] else None, sums, ending)
    return [gx, sums.total()]
