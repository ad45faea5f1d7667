"""WKV6: y_t = r_t (S_t + diag(u) k_tᵀ v_t), S_{t+1} = diag(d_t) S_t + k_tᵀ v_t, d = exp(-exp(w)).

Chunks are summarised in parallel, the summaries are chained in float64, and each chunk is then replayed from the state
at its start. A task is one chunk of a few neighbouring heads, whose states stay in the first-level cache.
`wkv6_chunks` has the first two steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .runtime.access import absent, load, load_rows, prefetch, spread, store, store_rows
from .runtime.lanes import sum_lanes
from .runtime.launch import Kernel, Task, inline
from .runtime.memory import crop_lanes, empty_like, pad_lanes
from .runtime.parameters import Constant, Scratch
from .runtime.simd import LANES, Floats, Vec, exp, full, sum_rows, where_greater
from .steps.recurrence import MAX_W, Results, Tokens, Workspace, advance, rate_of, workspace
from .steps.tile import ROOM, TILE, copy, fill
from .steps.wkv6_chunks import AHEAD, CHUNK, entering_states, plan, task_of, token_at

SPAN = 16  # tokens between the states that backward keeps; those in between are recomputed


class _Inputs(NamedTuple):
    """Or their gradients, with that of u for each chunk."""

    r: Floats
    k: Floats
    v: Floats
    w: Floats
    u: Floats


class _Boundaries(NamedTuple):
    """For each chunk: the state that enters it, transposed, and the gradient of the one that leaves it, both ways."""

    states_t: Floats
    adjoints: Floats
    adjoints_t: Floats


@inline
def _dot(x: Floats, y: Floats, scale: Floats, N: int) -> Vec:
    total = full(0, 1)
    for i in range(0, N, LANES):
        total += load(x + i) * load(y + i) * load(scale + i)
    return sum_lanes(total)


@inline
def _step(state: Floats, q: Floats, a: Floats, b: Vec, d: Floats, N: int) -> Vec:
    """On 16 columns of an [N, N] state: returns q S, and sets S = diag(d) S + aᵀ b."""
    out = full(0, 1)
    for i in range(0, N, LANES):
        s = load_rows(state + i * N, LANES, N)
        out += sum_rows(spread(q + i, LANES, 1) * s)
        store_rows(state + i * N, spread(d + i, LANES, 1) * s + spread(a + i, LANES, 1) * b, N)
    return out


@Kernel
def _replay(
    task: Task, x: _Inputs, states: Floats, y: Floats, T: int, C: int, width: int, work: Workspace,
    tiles: Scratch, out: Scratch, rates: Scratch,
) -> None:  # fmt: skip
    item, chunk, start, stop, first, channels = task_of(task, T, C, work.N)
    size, state = ROOM * channels, states + (chunk * C + first) * work.N
    r, k, v, w = tiles, tiles + size, tiles + 2 * size, tiles + 3 * size
    fill(rates, 0.0, channels)
    for position in range(start, stop, TILE):
        count = min(TILE, stop - position)
        for t in range(count):
            at = (item * T + token_at(position + t, T, width)) * C + first
            for p in range(4):
                for c in range(0, channels, LANES):
                    store(tiles + (p * size + t * channels + c), load(x[p] + (at + c)))
        tokens = Tokens(r, k, v, w, offset=absent(w), u=x.u + first, length=count, C=channels)
        advance(work, tokens, Results(out, q=absent(out), step=channels), state, rates)
        for t in range(count):
            at = (item * T + token_at(position + t, T, width)) * C + first
            for c in range(0, channels, LANES):
                store(y + (at + c), load(out + (t * channels + c)))


@inline
def _step_transposed(new: Floats, old: Floats, q: Floats, a: Floats, b: Vec, d: Vec, N: int) -> Vec:
    """On 16 columns of a transposed state: returns q old, and sets new = old diag(d) + aᵀ b."""
    out = full(0, 1)
    for j in range(0, N, LANES):
        s = load_rows(old + j * N, LANES, N)
        out += sum_rows(spread(q + j, LANES, 1) * s)
        store_rows(new + j * N, d * s + spread(a + j, LANES, 1) * b, N)
    return out


@Kernel
def _replay_backward(
    task: Task, x: _Inputs, gy: Floats, boundaries: _Boundaries, g: _Inputs, T: int, C: int, width: int, N: Constant,
    ones: Scratch, history: Scratch, kept: Scratch,
) -> None:  # fmt: skip
    """With A_t the gradient of S_{t+1}: gr = S_t gy, gk = A_t v, gv = k A_t, gd = rowsum(S_t ⊙ A_t), plus the u terms.

    Keeping A and its transpose turns every sum into a sum of whole vectors. gd is exact at any decay.
    """
    item, chunk, start, stop, first, channels = task_of(task, T, C, N)
    size, own = channels * N, (chunk * C + first) * N
    (r, k, v, w, u), (gr, gk, gv, gw, gu), (states_t, adjoints, adjoints_t) = x, g, boundaries
    fill(ones, 1.0, N)
    u, gu = u + first, gu + (chunk * C + first)

    for position in range(start, stop):  # the decays wait in gw for the second pass
        at = (item * T + token_at(position, T, width)) * C + first
        ahead = (item * T + token_at(position + AHEAD, T, width)) * C + first
        if (position - start) % SPAN == 0:
            copy(kept + (position - start) // SPAN * size, states_t + own, size)
        for c in range(0, channels, LANES):
            for tensor in k, v, w, gy, gr, gw:
                prefetch(tensor + (ahead + c))
            store(gw + (at + c), exp(-rate_of(load(w + (at + c)))))
        for head in range(0, channels, N):
            gt, vt = gy + (at + head), v + (at + head)
            bonus = _dot(gt, vt, ones, N)
            for i in range(0, N, LANES):
                c, state = head + i, states_t + (own + head * N + i)
                kt = load(k + (at + c))
                out = _step_transposed(state, state, gt, vt, kt, load(gw + (at + c)), N)
                store(gr + (at + c), out + bonus * load(u + c) * kt)

    for span in range((stop - start - 1) // SPAN, -1, -1):
        base = start + span * SPAN
        count = min(SPAN, stop - base)
        copy(history, kept + span * size, size)
        for t in range(count):
            at = (item * T + token_at(base + t, T, width)) * C + first
            for head in range(0, channels, N):
                vt = v + (at + head)
                for c in range(head, head + N, LANES):
                    for tensor in r, gy, w, gk, gv:
                        prefetch(tensor + (at + c))
                    old = history + (t * size + head * N + c - head)
                    _step_transposed(old + size, old, vt, vt, load(k + (at + c)), load(gw + (at + c)), N)
        for t in range(count - 1, -1, -1):
            at = (item * T + token_at(base + t, T, width)) * C + first
            for head in range(0, channels, N):
                rt, kt, vt, gt = r + (at + head), k + (at + head), v + (at + head), gy + (at + head)
                bonus, g_bonus = _dot(rt, kt, u + head, N), _dot(gt, vt, ones, N)
                for j in range(0, N, LANES):
                    out = _step(adjoints + (own + head * N + j), kt, rt, load(gt + j), gw + (at + head), N)
                    store(gv + (at + head + j), out + bonus * load(gt + j))
                for i in range(0, N, LANES):
                    c, adjoint = head + i, adjoints_t + (own + head * N + i)
                    state, gd = history + (t * size + head * N + i), full(0, 1)
                    for j in range(0, N * N, LANES * N):
                        gd += sum_rows(load_rows(state + j, LANES, N) * load_rows(adjoint + j, LANES, N))
                    d, wt, through_u = load(gw + (at + c)), load(w + (at + c)), g_bonus * load(rt + i)
                    out = _step_transposed(adjoint, adjoint, vt, gt, load(rt + i), d, N)
                    store(gk + (at + c), out + through_u * load(u + c))
                    store(gw + (at + c), where_greater(wt, MAX_W, 0, -gd * d * rate_of(wt)))
                    store(gu + c, load(gu + c) + through_u * load(kt + i))


def _one_way(x: _Inputs, width: int) -> Tensor:
    (_, T, H, N), (_, channels, tasks), y = x.r.shape, plan(x.r), empty_like(x.r)
    states, tile = entering_states(x.k, x.v, x.w, width, adjoint=False), ROOM * channels
    _replay(tasks, x, states, y, T, H * N, width, workspace(N), tiles=4 * tile, out=tile, rates=channels)
    return y


def _one_way_backward(x: _Inputs, gy: Tensor, width: int) -> list[Tensor]:
    (B, T, H, N), (chunks, channels, tasks) = x.r.shape, plan(x.r)
    states = entering_states(x.k, x.v, x.w, width, adjoint=False)
    adjoints = entering_states(x.r, gy, x.w, width, adjoint=True)
    gradients, gu = [empty_like(gy) for _ in range(4)], gy.new_zeros(B * chunks, H, N)
    boundaries, state = _Boundaries(states.mT.contiguous(), adjoints, adjoints.mT.contiguous()), channels * N
    _replay_backward(
        tasks, x, gy, boundaries, _Inputs._make([*gradients, gu]), T, H * N, width, N=N,
        ones=N, history=(SPAN + 1) * state, kept=(min(T, CHUNK) // SPAN + 1) * state,
    )  # fmt: skip
    return [*gradients, gu.sum(0)]


def _without_bonus(x: _Inputs) -> _Inputs:
    return x._replace(u=torch.zeros_like(x.u))


def scan(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, bidirectional: bool, width: int) -> Tensor:
    """r, k, v, w: [B, T, H, N]; u: [H, N]. The tokens are a row-major map of `width`, scanned column by column."""
    N, x = r.shape[-1], _Inputs(*map(pad_lanes, (r, k, v, w, u)))
    y = _one_way(x, width)
    if bidirectional:
        y += _one_way(_without_bonus(x), -width)
    return crop_lanes(y, N)


def scan_backward(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, gy: Tensor, bidirectional: bool, width: int
) -> tuple[Tensor, ...]:
    """The gradients of r, k, v, w and u."""
    N, x, gy = r.shape[-1], _Inputs(*map(pad_lanes, (r, k, v, w, u))), pad_lanes(gy)
    gradients = _one_way_backward(x, gy, width)
    if bidirectional:
        for total, part in zip(gradients[:4], _one_way_backward(_without_bonus(x), gy, -width), strict=False):
            total += part
    return tuple(crop_lanes(gradient, N) for gradient in gradients)


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool, bidirectional: bool, width: int) -> list[Tensor]:
    r, k, v, w, u = inputs
    return [scan(r, k, v, w, u, bidirectional, width)]


def kept(inputs: Sequence[Tensor], *options: object) -> list[Tensor]:
    return []


def backward(
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    gy: Tensor,
    needed: Sequence[bool],
    bidirectional: bool,
    width: int,
) -> list[Tensor]:
    r, k, v, w, u = inputs
    *maps, gu = scan_backward(r, k, v, w, u, gy, bidirectional, width)
    return [*maps, gu.flatten()]
