"""How BiWKV is cut into chunks of L tokens, and the three steps of its forward pass: summarise, chain and replay."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from ..runtime.access import load, store
from ..runtime.launch import Kernel, Task, inline, subroutine
from ..runtime.simd import LANES, Doubles, Floats, Operands, full, to_double
from .log_sums import NOTHING, SUM, add, load_sum, pack, replay, store_sum, summarise
from .moments import load_moments, merge, store_moments

CHUNKS = (128, 64, 32, 16, 8)
MILD = 8  # the limit on |w| L and |u| for one scale per chunk
STRONG = 400  # the limit on |w| L otherwise, which bounds the rounding of float32 log weights
TOKENS = 2 * CHUNKS[0] * SUM  # floats of scratch memory in which a chunk is summarised or replayed


class Chunks(NamedTuple):
    """How sequences of T tokens are cut."""

    T: int
    C: int
    L: int
    each: int  # chunks of a sequence
    mild: bool  # whether w and u are


def plan(w: Tensor, u: Tensor, T: int, longest: int = CHUNKS[0]) -> Chunks:
    decay, bonus = (max(map(abs, x.tolist())) for x in (w, u))
    mild = max(decay * CHUNKS[-2], bonus) <= MILD
    L = next((L for L in CHUNKS if longest >= L and decay * L <= (MILD if mild else STRONG)), CHUNKS[-1])
    return Chunks(T, w.shape[0], L, math.ceil(T / L), mild)


@inline
def slot(chunk: int, c: int, C: int) -> int:
    """The index of a chunk's sum for the past of channels c..c+15; that for their future follows."""
    return 2 * (chunk * C + c) // LANES


@inline
def _chunk_at(chunks: Chunks, item: int, start: int) -> tuple[int, int]:
    """Its number in the batch, and its length."""
    return item * chunks.each + start // chunks.L, min(chunks.L, chunks.T - start)


@subroutine
def summarise_chunk(
    sums: Doubles,
    tokens: Floats,
    w: Floats,
    k: Floats,
    v: Operands,
    item: int,
    start: int,
    chunks: Chunks,
) -> None:
    """Of the chunk at token `start` of a sequence, to which k and v point."""
    (chunk, count), C, mild = _chunk_at(chunks, item, start), chunks.C, chunks.mild
    for c in range(0, C, LANES):
        top = pack(tokens, k + c, v + c, count, C)
        summarise(sums + slot(chunk, c, C) * SUM, tokens, full(0, 1), top, load(w + c), start, count, mild)


@subroutine
def replay_chunk(
    y: Floats,
    sums: Doubles,
    tokens: Floats,
    w: Floats,
    u: Floats,
    k: Floats,
    v: Operands,
    item: int,
    start: int,
    chunks: Chunks,
) -> None:
    (_, C, L, _, mild), (chunk, count) = chunks, _chunk_at(chunks, item, start)
    for c in range(0, C, LANES):
        top, entering = pack(tokens, k + c, v + c, count, C), sums + slot(chunk, c, C) * SUM
        replay(entering, tokens, full(0, 1), top, load(w + c), load(u + c), start, count, mild, tokens + L * SUM)
        for t in range(count):
            _, weight, weighted = load_sum(tokens + t * SUM)
            store(y + (t * C + c), weighted / weight)


@Kernel
def _chain(task: Task, sums: Doubles, chunks: int, C: int, size: int) -> None:
    """A task is one direction of 16 channels."""
    item, column = divmod(task.number, 2 * C // LANES)
    zero = to_double(full(0, 1))
    total = (zero + NOTHING, zero + 1, zero, zero, zero)
    for index in range(chunks):
        at = sums + (slot(item * chunks + (chunks - 1 - index if column % 2 else index), 0, C) + column) * size
        if size == SUM:
            own, before = load_sum(at), (total[0], total[1], total[2])
            store_sum(at, before)
            p, a, b = add(before, own)
            total = (p, a, b, zero, zero)
        else:
            more = load_moments(at)
            store_moments(at, total)
            total = merge(total, more)


def chain(sums: Tensor, B: int, chunks: Chunks, size: int) -> None:
    """Replaces each chunk's sum, or moments, by all that enters it."""
    _chain(B * 2 * chunks.C // LANES, sums, chunks.each, chunks.C, size)
