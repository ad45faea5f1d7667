"""BiWKV: y_t = Σ_i K(t,i) e^k_i v_i / Σ_i K(t,i) e^k_i, with K(t,i) = e^(-w(|t-i|-1)) and K(t,t) = e^u.

Chunks of L tokens are summarised in parallel, the summaries are chained, and each chunk is then replayed between the
sums that enter it from both sides. A task is one chunk. `log_sums` has the arithmetic.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .launch import Kernel, inline
from .log_sums import (
    LOWEST_KEY,
    MOMENTS,
    NOTHING,
    SUM,
    Moments,
    add,
    load_moments,
    load_sum,
    localise,
    merge,
    pack,
    replay,
    store_moments,
    store_sum,
    summarise,
    token,
)
from .memory import crop_lanes, empty, empty_like, pad_lanes
from .simd import LANES, Doubles, Floats, Vec, exp, full, load, maximum, store, to_double, to_single, where_greater

CHUNKS = (128, 64, 32, 16, 8)
MILD = 16  # the limit on |w| L and |u| for one scale per chunk
STRONG = 400  # the limit on |w| L otherwise, which bounds the rounding of float32 log weights


@inline
def _chunk(task: int, T: int, C: int, L: int) -> tuple[int, int, int]:
    """Where the chunk starts in memory, where it starts in its sequence, and its length."""
    item, index = divmod(task, -(-T // L))
    return (item * T + index * L) * C, index * L, min(L, T - index * L)


@inline
def _slot(chunk: int, c: int, C: int) -> int:
    """The index of a chunk's sum for the past of channels c..c+15; that for their future follows."""
    return 2 * (chunk * C + c) // LANES


@Kernel
def _summarise(
    task: int, tokens: Floats, w: Floats, k: Floats, v: Floats, sums: Doubles, T: int, C: int, L: int, mild: int
) -> None:
    at, start, count = _chunk(task, T, C, L)
    for c in range(0, C, LANES):
        top = pack(tokens, k + (at + c), v + (at + c), count, C)
        summarise(sums + _slot(task, c, C) * SUM, tokens, full(0, 1), top, load(w + c), start, count, mild)


@Kernel
def _chain(task: int, _: Floats, sums: Doubles, chunks: int, C: int, size: int) -> None:
    """Replaces each chunk's sum, or moments, by all that enters it. A task is one direction of 16 channels."""
    item, column = divmod(task, 2 * C // LANES)
    zero = to_double(full(0, 1))
    total = (zero + NOTHING, zero + 1, zero, zero, zero)
    for index in range(chunks):
        at = sums + (_slot(item * chunks + (chunks - 1 - index if column % 2 else index), 0, C) + column) * size
        if size == SUM:
            own, before = load_sum(at), (total[0], total[1], total[2])
            store_sum(at, before)
            p, a, b = add(before, own)
            total = (p, a, b, zero, zero)
        else:
            moments = load_moments(at)
            store_moments(at, total)
            total = merge(total, moments)


@Kernel
def _replay(
    task: int, tokens: Floats, w: Floats, u: Floats, k: Floats, v: Floats, sums: Doubles, y: Floats,
    T: int, C: int, L: int, mild: int,
) -> None:  # fmt: skip
    at, start, count = _chunk(task, T, C, L)
    for c in range(0, C, LANES):
        top = pack(tokens, k + (at + c), v + (at + c), count, C)
        entering = sums + _slot(task, c, C) * SUM
        replay(entering, tokens, full(0, 1), top, load(w + c), load(u + c), start, count, mild, tokens + L * SUM)
        for t in range(count):
            _, weight, weighted = load_sum(tokens + t * SUM)
            store(y + (at + t * C + c), weighted / weight)


@inline
def _single(tokens: Floats, t: int, base: Vec, offset: Vec, m: Vec) -> Moments:
    p, _, value = token(tokens, t, base, offset)
    return p, full(1, 1), value, m, full(0, 1)


@inline
def _moved(x: Moments, w: Vec, distance: int) -> Moments:
    return x[0] + w * distance, x[1], x[2], x[3] + distance, x[4]


@Kernel
def _summarise_moments(
    task: int, tokens: Floats, w: Floats, k: Floats, v: Floats, moments: Doubles, T: int, C: int, L: int
) -> None:
    at, start, count = _chunk(task, T, C, L)
    zero = full(0, 1)
    for c in range(0, C, LANES):
        top, decay = pack(tokens, k + (at + c), v + (at + c), count, C), load(w + c)
        past = future = (zero + NOTHING, zero + 1, zero, zero, zero)
        for t in range(count):
            past = merge(past, _single(tokens, t, top, decay * t, zero + t))
            future = merge(future, _single(tokens, t, top, -decay * t, zero - t))
        for side in range(2):
            p, weight, mean_v, mean_m, covariance = future if side else past
            wide = (
                to_double(p) + to_double(top),
                to_double(weight),
                to_double(mean_v),
                to_double(mean_m),
                to_double(covariance),
            )
            slot = moments + (_slot(task, c, C) + side) * MOMENTS
            store_moments(slot, _moved(wide, to_double(decay), -start if side else start))


@Kernel
def _replay_moments(
    task: int, tokens: Floats, w: Floats, u: Floats, k: Floats, v: Floats, gy: Floats, moments: Doubles,
    adjoint_tokens: Floats, adjoint_sums: Doubles, scales: Floats, partial: Floats, T: int, C: int, L: int, mild: int,
) -> None:  # fmt: skip
    """Gives the chunk's share of gw and gu, and summarises the adjoint scan.

    K is symmetric, so that is the same scan over (gy, gy·y) divided by the denominator.
    """
    at, start, count = _chunk(task, T, C, L)
    futures, zero = tokens + L * SUM, full(0, 1)
    for c in range(0, C, LANES):
        top, decay, bonus = pack(tokens, k + (at + c), v + (at + c), count, C), load(w + c), load(u + c)
        slot = _slot(task, c, C)
        past, future = load_moments(moments + slot * MOMENTS), load_moments(moments + (slot + 1) * MOMENTS)
        base, p, q = localise(past[0], future[0], to_double(top), decay, start)
        # A covariance ignores an offset, so m is counted from that of the heavier side, to keep it small.
        m_past, m_future = past[3] - start, future[3] + start
        m = to_single(-where_greater(to_double(p), to_double(q), m_past, m_future))
        before = p, to_single(past[1]), to_single(past[2]), to_single(m_past + to_double(m)), to_single(past[4])
        after = q, to_single(future[1]), to_single(future[2]), to_single(m_future + to_double(m)), to_single(future[4])
        for t in range(count - 1, -1, -1):
            store_moments(futures + t * MOMENTS, _moved(after, decay, 1 + t))
            after = merge(after, _single(tokens, t, base, -decay * t, m - t))

        adjoint, adjoint_top, gw, gu = adjoint_tokens + (at + c * count) * 3, zero + NOTHING, zero, zero
        for t in range(count):
            others = merge(_moved(before, decay, 1 - t), load_moments(futures + t * MOMENTS))
            own, g = _single(tokens, t, base, bonus, m), load(gy + (at + t * C + c))
            p, weight, y, _, dy_dw = merge(others, own)
            before = merge(before, _single(tokens, t, base, decay * t, m + t))
            gw += g * dy_dw
            g /= weight
            gu += g / weight * others[1] * exp((others[0] - p) + (own[0] - p)) * (own[2] - others[2])
            store_sum(adjoint + t * SUM, (-p, g, g * y))
            adjoint_top = maximum(-p, adjoint_top)
        summarise(adjoint_sums + slot * SUM, adjoint, -base, adjoint_top, decay, start, count, mild)
        store(scales + (2 * task * C + c), -base)
        store(scales + (2 * task * C + C + c), adjoint_top)
        store(partial + (2 * task * C + c), gw)
        store(partial + (2 * task * C + C + c), gu)


@Kernel
def _replay_adjoint(
    task: int, futures: Floats, w: Floats, u: Floats, k: Floats, v: Floats, tokens: Floats, sums: Doubles,
    scales: Floats, gk: Floats, gv: Floats, T: int, C: int, L: int, mild: int,
) -> None:  # fmt: skip
    at, start, count = _chunk(task, T, C, L)
    for c in range(0, C, LANES):
        adjoint, entering = tokens + (at + c * count) * 3, sums + _slot(task, c, C) * SUM
        origin, top = load(scales + (2 * task * C + c)), load(scales + (2 * task * C + C + c))
        base = replay(entering, adjoint, origin, top, load(w + c), load(u + c), start, count, mild, futures)
        for t in range(count):
            here = at + t * C + c
            p, g, g_times_y = load_sum(adjoint + t * SUM)
            scale = exp((maximum(LOWEST_KEY, load(k + here)) + base) + p)
            store(gv + here, scale * g)
            store(gk + here, scale * (load(v + here) * g - g_times_y))


def _plan(w: Tensor, u: Tensor, T: int) -> tuple[int, int, bool]:
    """The chunk length, the chunks per sequence, and whether w and u are mild."""
    decay, bonus = (max(map(abs, x.tolist())) for x in (w, u))
    mild = max(decay * CHUNKS[-2], bonus) <= MILD
    L = next((L for L in CHUNKS if decay * L <= (MILD if mild else STRONG)), CHUNKS[-1])
    return L, math.ceil(T / L), mild


def forward(w: Tensor, u: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """w, u: [C]; k, v: [B, T, C]."""
    if v.numel() == 0:
        return torch.empty_like(v)
    channels = len(w)
    w, u, k, v = map(pad_lanes, (w, u, k, v))
    B, T, C = v.shape
    L, chunks, mild = _plan(w, u, T)
    sums, y = empty(B * chunks, 2 * 3 * C, dtype=torch.float64), empty_like(v)
    _summarise(B * chunks, L * SUM, w, k, v, sums, T, C, L, mild)
    _chain(B * 2 * C // LANES, 0, sums, chunks, C, SUM)
    _replay(B * chunks, 2 * L * SUM, w, u, k, v, sums, y, T, C, L, mild)
    return crop_lanes(y, channels)


def backward(w: Tensor, u: Tensor, k: Tensor, v: Tensor, gy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of w, u, k and v."""
    if v.numel() == 0:
        return tuple(map(torch.zeros_like, (w, u, k, v)))
    channels = len(w)
    w, u, k, v, gy = map(pad_lanes, (w, u, k, v, gy))
    B, T, C = v.shape
    L, chunks, mild = _plan(w, u, T)
    tasks = B * chunks
    moments, sums = (empty(tasks, 2 * fields * C, dtype=torch.float64) for fields in (5, 3))
    tokens, scales, partial = empty(B, T, 3 * C), empty(tasks, 2, C), empty(tasks, 2, C)
    gk, gv = empty_like(v), empty_like(v)
    _summarise_moments(tasks, L * SUM, w, k, v, moments, T, C, L)
    _chain(B * 2 * C // LANES, 0, moments, chunks, C, MOMENTS)
    _replay_moments(tasks, L * (SUM + MOMENTS), w, u, k, v, gy, moments, tokens, sums, scales, partial, T, C, L, mild)
    _chain(B * 2 * C // LANES, 0, sums, chunks, C, SUM)
    _replay_adjoint(tasks, L * SUM, w, u, k, v, tokens, sums, scales, gk, gv, T, C, L, mild)
    return tuple(crop_lanes(gradient, channels) for gradient in (partial[:, 0].sum(0), partial[:, 1].sum(0), gk, gv))
