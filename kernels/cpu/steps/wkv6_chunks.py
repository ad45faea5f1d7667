"""How WKV6 is cut into tasks, and the state that enters each chunk. A state is [N, N], keys by values."""

from __future__ import annotations

import math

from torch import Tensor

from ..runtime.access import load, load_rows, prefetch, spread, store, store_rows
from ..runtime.launch import Kernel, Task, inline
from ..runtime.parameters import Constant, Scratch
from ..runtime.simd import LANES, Floats, any_nonzero, exp, full, maximum, to_double, to_single
from .recurrence import rate_of

CHUNK = 1024  # tokens; a weak decay's float32 rounding builds up over one chunk only
GROUP = 128  # channels per task
AHEAD = 6  # tokens of prefetch: no hardware prefetcher follows a column of a map
FORGOTTEN = 60.0  # a token whose weight has decayed by e^-60 no longer counts


@inline
def task_of(task: Task, T: int, C: int, N: int) -> tuple[int, int, int, int, int, int]:
    """Batch item, chunk (counted over the batch), first and end position, first channel and number of channels."""
    chunks, channels = -(-T // CHUNK), max(GROUP // N, 1) * N
    chunk, group = divmod(task.number, -(-C // channels))
    item, index = divmod(chunk, chunks)
    first = group * channels
    return item, chunk, index * T // chunks, (index + 1) * T // chunks, first, min(channels, C - first)


@inline
def token_at(position: int, T: int, width: int) -> int:
    """The token at a position of the scan, which goes down each column in turn, or backwards if `width` < 0."""
    column, row = divmod(position if width > 0 else T - 1 - position, T // abs(width))
    return row * abs(width) + column


@Kernel
def _summarise(
    task: Task, a: Floats, b: Floats, w: Floats, states: Floats, rates: Floats,
    T: int, C: int, width: int, adjoint: bool, N: Constant, weights: Scratch,
) -> None:  # fmt: skip
    """Adds to zeroed `states` what each chunk's aᵀ b leave at its end (or start, if `adjoint`), and sums its rates."""
    item, chunk, start, stop, first, channels = task_of(task, T, C, N)
    if start == 0 if adjoint else stop == T:
        return
    states, rates = states + (chunk * C + first) * N, rates + (chunk * C + first)
    position, step = (start, 1) if adjoint else (stop - 1, -1)
    for _ in range(stop - start):
        at = (item * T + token_at(position, T, width)) * C + first
        ahead = (item * T + token_at(position + AHEAD * step, T, width)) * C + first
        position += step
        for c in range(0, channels, LANES):
            rate = load(rates + c)
            if any_nonzero(maximum(0, FORGOTTEN - rate)):
                for tensor in a, b, w:
                    prefetch(tensor + (ahead + c))
                store(weights + c, load(a + (at + c)) * exp(-rate))
                store(rates + c, rate + rate_of(load(w + (at + c))))
            else:
                store(weights + c, full(0, 1))
        for head in range(0, channels, N):
            for c in range(head, head + N, LANES):
                if any_nonzero(load(weights + c)):
                    for j in range(0, N, LANES):
                        tile = states + (c * N + j)
                        update = spread(weights + c, LANES, 1) * load(b + (at + head + j))
                        store_rows(tile, load_rows(tile, LANES, N) + update, N)


@Kernel
def _chain(task: Task, states: Floats, rates: Floats, chunks: int, C: int, N: int, adjoint: bool) -> None:
    """A task is one row of one head."""
    item, c = divmod(task.number, C)
    for j in range(0, N, LANES):
        state = to_double(full(0, 1))
        for index in range(chunks):
            row = (item * chunks + (chunks - 1 - index if adjoint else index)) * C + c
            summary = to_double(load(states + (row * N + j)))
            store(states + (row * N + j), to_single(state))
            state = state * exp(-to_double(spread(rates + row, 1, 1))) + summary


def chain(states: Tensor, rates: Tensor, adjoint: bool) -> None:
    """Replaces each chunk's summary, of [B, chunks, ..., N], by the state that enters it."""
    B, chunks, C = *rates.shape[:2], rates.shape[2:].numel()
    _chain(B * C, states, rates, chunks, C, states.shape[-1], adjoint)


def plan(x: Tensor) -> tuple[int, int, int]:
    """Chunks per sequence, channels per task, and tasks."""
    B, T, H, N = x.shape
    chunks, heads = math.ceil(T / CHUNK), min(max(GROUP // N, 1), H)
    return chunks, heads * N, B * chunks * math.ceil(H / heads)


def entering_states(a: Tensor, b: Tensor, w: Tensor, width: int, adjoint: bool) -> Tensor:
    """[B, chunks, H, N, N]: the decayed sum of aᵀ b before each chunk, or after it if `adjoint`."""
    B, T, H, N = a.shape
    chunks, channels, tasks = plan(a)
    states = a.new_zeros(B, chunks, H, N, N)
    if chunks > 1:
        rates = a.new_zeros(B, chunks, H, N)
        _summarise(tasks, a, b, w, states, rates, T, H * N, width, adjoint, N=N, weights=channels)
        chain(states, rates, adjoint)
    return states
