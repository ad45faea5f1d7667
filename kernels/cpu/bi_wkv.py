"""BiWKV: y_t = Σ_i K(t,i) e^k_i v_i / Σ_i K(t,i) e^k_i, with K(t,i) = e^(-w(|t-i|-1)) and K(t,t) = e^u.

Chunks of L tokens are summarised in parallel, the summaries are chained, and each chunk is then replayed between the
sums that enter it from both sides. A task is one chunk. `bi_wkv_chunks` has those steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .runtime.access import load, store
from .runtime.launch import Kernel, Task, inline
from .runtime.memory import crop_lanes, empty, empty_like, pad_lanes
from .runtime.parameters import Scratch
from .runtime.simd import LANES, Doubles, Floats, exp, maximum
from .steps import moments
from .steps.bi_wkv_chunks import TOKENS, Chunks, chain, plan, replay_chunk, slot, summarise_chunk
from .steps.log_sums import LOWEST_KEY, SUM, load_sum, pack, replay, summarise
from .steps.moments import MOMENTS


class _Inputs(NamedTuple):
    w: Floats
    u: Floats
    k: Floats
    v: Floats


class _Adjoint(NamedTuple):
    """The scan of the backward pass, which is the same one, as K is symmetric."""

    tokens: Floats
    sums: Doubles
    scales: Floats  # of each chunk's tokens


@inline
def _chunk(task: Task, chunks: Chunks) -> tuple[int, int, int]:
    """Where the chunk starts in memory, where it starts in its sequence, and its length."""
    T, C, L, each, _ = chunks
    item, index = divmod(task.number, each)
    return (item * T + index * L) * C, index * L, min(L, T - index * L)


@Kernel
def _summarise(task: Task, x: _Inputs, chunks: Chunks, sums: Doubles, tokens: Scratch) -> None:
    at, start, _ = _chunk(task, chunks)
    summarise_chunk(sums, tokens, x.w, x.k + at, x.v + at, task.number // chunks.each, start, chunks)


@Kernel
def _replay(task: Task, x: _Inputs, chunks: Chunks, sums: Doubles, y: Floats, tokens: Scratch) -> None:
    at, start, _ = _chunk(task, chunks)
    replay_chunk(y + at, sums, tokens, x.w, x.u, x.k + at, x.v + at, task.number // chunks.each, start, chunks)


@Kernel
def _summarise_moments(task: Task, x: _Inputs, chunks: Chunks, out: Doubles, tokens: Scratch) -> None:
    (at, start, count), C = _chunk(task, chunks), chunks.C
    for c in range(0, C, LANES):
        top, own = pack(tokens, x.k + (at + c), x.v + (at + c), count, C), slot(task.number, c, C)
        moments.summarise(out + own * MOMENTS, tokens, top, load(x.w + c), start, count, chunks.mild)


@Kernel
def _replay_moments(
    task: Task, x: _Inputs, chunks: Chunks, gy: Floats, entering: Doubles, adjoint: _Adjoint, shares: Floats,
    tokens: Scratch, futures: Scratch,
) -> None:  # fmt: skip
    """Gives the chunk's shares of gw and gu, and summarises the adjoint scan."""
    (w, u, k, v), (at, start, count), C, mild = x, _chunk(task, chunks), chunks.C, chunks.mild
    for c in range(0, C, LANES):
        top, decay, own = pack(tokens, k + (at + c), v + (at + c), count, C), load(w + c), slot(task.number, c, C)
        adjoint_tokens, row = adjoint.tokens + (at + c * count) * 3, 2 * task.number * C + c
        origin, top, gw, gu = moments.replay(
            entering + own * MOMENTS, tokens, top, decay, load(u + c), start, count, mild, futures,
            gy + (at + c), C, adjoint_tokens,
        )  # fmt: skip
        summarise(adjoint.sums + own * SUM, adjoint_tokens, origin, top, decay, start, count, mild)
        store(adjoint.scales + row, origin)
        store(adjoint.scales + (row + C), top)
        store(shares + row, gw)
        store(shares + (row + C), gu)


@Kernel
def _replay_adjoint(
    task: Task, x: _Inputs, chunks: Chunks, adjoint: _Adjoint, gk: Floats, gv: Floats, futures: Scratch
) -> None:
    (w, u, k, v), (at, start, count), C = x, _chunk(task, chunks), chunks.C
    for c in range(0, C, LANES):
        tokens, entering = adjoint.tokens + (at + c * count) * 3, adjoint.sums + slot(task.number, c, C) * SUM
        scales = adjoint.scales + (2 * task.number * C + c)
        origin, top = load(scales), load(scales + C)
        base = replay(entering, tokens, origin, top, load(w + c), load(u + c), start, count, chunks.mild, futures)
        for t in range(count):
            here = at + t * C + c
            p, g, g_times_y = load_sum(tokens + t * SUM)
            scale = exp((maximum(LOWEST_KEY, load(k + here)) + base) + p)
            store(gv + here, scale * g)
            store(gk + here, scale * (load(v + here) * g - g_times_y))


def _planned(*inputs: Tensor) -> tuple[_Inputs, int, Chunks]:
    """The inputs in whole vectors, the batch size, and the chunks."""
    x = _Inputs(*map(pad_lanes, inputs))
    return x, x.v.shape[0], plan(x.w, x.u, x.v.shape[1:-1].numel())


def scan(w: Tensor, u: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """w, u: [C]; k, v: [B, T, C], or maps [B, H, W, C] to be scanned by rows."""
    x, B, chunks = _planned(w, u, k, v)
    tasks = B * chunks.each
    sums, y = empty(tasks, 2 * 3 * chunks.C, dtype=torch.float64), empty_like(x.v)
    _summarise(tasks, x, chunks, sums, tokens=TOKENS)
    chain(sums, B, chunks, SUM)
    _replay(tasks, x, chunks, sums, y, tokens=TOKENS)
    return crop_lanes(y, len(w))


def scan_backward(w: Tensor, u: Tensor, k: Tensor, v: Tensor, gy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of w, u, k and v."""
    x, B, chunks = _planned(w, u, k, v)
    tasks, C, L = B * chunks.each, chunks.C, chunks.L
    entering, sums = (empty(tasks, 2 * fields * C, dtype=torch.float64) for fields in (5, 3))
    adjoint, shares = _Adjoint(empty(B, chunks.T, 3 * C), sums, empty(tasks, 2, C)), empty(tasks, 2, C)
    gk, gv = empty_like(x.v), empty_like(x.v)
    _summarise_moments(tasks, x, chunks, entering, tokens=L * SUM)
    chain(entering, B, chunks, MOMENTS)
    _replay_moments(tasks, x, chunks, pad_lanes(gy), entering, adjoint, shares, tokens=L * SUM, futures=L * MOMENTS)
    chain(sums, B, chunks, SUM)
    _replay_adjoint(tasks, x, chunks, adjoint, gk, gv, futures=L * SUM)
    return tuple(crop_lanes(gradient, len(w)) for gradient in (shares[:, 0].sum(0), shares[:, 1].sum(0), gk, gv))


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    return [scan(*inputs)]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    w, u, k, v = inputs
    gw, gu, gk, gv = scan_backward(w, u, k, v, gy)
    return [gk, gv, torch.cat([gw, gu])]
