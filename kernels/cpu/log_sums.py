"""BiWKV's weighted sums, in a form that neither overflows nor drifts. A vector is 16 channels.

In direction s (+1 sums the past, -1 the future) token i has the log weight k_i + s·i·w, to which a reader at t adds
(1 - s·t) w. So each direction is a plain running sum. Between chunks it is float64, with positions counted from the
start of the sequence. Inside a chunk it is float32, with positions and log weights relative to the chunk.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from .launch import inline, subroutine
from .simd import (
    LANES,
    Doubles,
    Floats,
    Vec,
    exp,
    full,
    load,
    maximum,
    minimum,
    prefetch,
    store,
    to_double,
    to_single,
    where_greater,
)

NOTHING = -1e35  # log weight of an empty sum
LOWEST_KEY = -1e30  # finite, so that a key of -inf masks its token

Sum: TypeAlias = Any  # (p, a, b), standing for e^p (a, b)
# (p, weight, mean v, mean m, covariance of m and v), where m is the derivative of the log weight by w. The covariance
# is dy/dw. Centred moments stay accurate where raw ones cancel, at distances of a million tokens.
Moments: TypeAlias = Any
SUM, MOMENTS = 3 * LANES, 5 * LANES  # their sizes in memory


@inline
def _rescale(p: Vec, q: Vec) -> tuple[Vec, Vec, Vec]:
    """max(p, q), and the factors that bring e^p and e^q to that scale."""
    factor = exp(minimum(p - q, q - p))
    return maximum(p, q), where_greater(p, q, 1, factor), where_greater(p, q, factor, 1)


@inline
def add(x: Sum, y: Sum) -> Sum:
    p, f, g = _rescale(x[0], y[0])
    return p, f * x[1] + g * y[1], f * x[2] + g * y[2]


@inline
def merge(x: Moments, y: Moments) -> Moments:
    p, f, g = _rescale(x[0], y[0])
    weight = f * x[1] + g * y[1]
    inverse = 1 / weight
    f, g = f * x[1] * inverse, g * y[1] * inverse
    dv, dm = y[2] - x[2], y[3] - x[3]
    # Each mean moves from its heavier side, and so stays exact while the other side weighs nothing.
    mean_v = where_greater(f, g, x[2] + g * dv, y[2] - f * dv)
    return p, weight, mean_v, where_greater(f, g, x[3] + g * dm, y[3] - f * dm), f * x[4] + g * y[4] + f * g * dv * dm


@inline
def load_sum(at: Any) -> Sum:
    return load(at), load(at + LANES), load(at + 2 * LANES)


@inline
def store_sum(at: Any, x: Sum) -> None:
    store(at, x[0])
    store(at + LANES, x[1])
    store(at + 2 * LANES, x[2])


@inline
def load_moments(at: Any) -> Moments:
    return load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES), load(at + 4 * LANES)


@inline
def store_moments(at: Any, x: Moments) -> None:
    store_sum(at, (x[0], x[1], x[2]))
    store(at + 3 * LANES, x[3])
    store(at + 4 * LANES, x[4])


@subroutine
def pack(tokens: Floats, k: Floats, v: Floats, count: int, C: int) -> Vec:
    """Writes each token as the sum (k, 1, v), and returns the largest key."""
    top = full(LOWEST_KEY, 1)
    for t in range(count):
        prefetch(k + (t * C + LANES))
        prefetch(v + (t * C + LANES))
        key = maximum(LOWEST_KEY, load(k + t * C))
        top = maximum(key, top)
        store_sum(tokens + t * SUM, (key, full(1, 1), load(v + t * C)))
    return top


@inline
def token(tokens: Floats, t: int, base: Vec, offset: Vec) -> Sum:
    p, a, b = load_sum(tokens + t * SUM)
    return (p - base) + offset, a, b


@subroutine
def summarise(sums: Doubles, tokens: Floats, origin: Vec, top: Vec, w: Vec, start: int, count: int) -> None:
    """Stores a chunk's sum for each direction. Its tokens' keys are relative to `origin`, and reach up to `top`."""
    past = future = (full(NOTHING, 1), full(0, 1), full(0, 1))
    for t in range(count):
        past = add(past, token(tokens, t, top, w * t))
        future = add(future, token(tokens, t, top, -w * t))
    base, travel = to_double(origin) + to_double(top), to_double(w) * start
    store_sum(sums, (to_double(past[0]) + base + travel, to_double(past[1]), to_double(past[2])))
    store_sum(sums + SUM, (to_double(future[0]) + base - travel, to_double(future[1]), to_double(future[2])))


@inline
def localise(past: Vec, future: Vec, top: Vec, w: Vec, start: int) -> tuple[Vec, Vec, Vec]:
    """A base near a chunk's largest log weight, and relative to it the log weights that enter the chunk."""
    past, future = past - to_double(w) * start, future + to_double(w) * start
    base = to_single(maximum(top, maximum(past, future)))
    return base, to_single(past - to_double(base)), to_single(future - to_double(base))


@subroutine
def replay(
    sums: Doubles, tokens: Floats, origin: Vec, top: Vec, w: Vec, u: Vec, start: int, count: int, futures: Floats
) -> Vec:
    """Replaces each token by the sum that it reads, given the sums that enter the chunk. Returns their base."""
    past, future = load_sum(sums), load_sum(sums + SUM)
    base, p, q = localise(past[0], future[0], to_double(origin) + to_double(top), w, start)
    before, after = (p, to_single(past[1]), to_single(past[2])), (q, to_single(future[1]), to_single(future[2]))
    shift = base - origin
    for t in range(count - 1, -1, -1):
        store_sum(futures + t * SUM, add((after[0] + w * (1 + t), after[1], after[2]), token(tokens, t, shift, u)))
        after = add(after, token(tokens, t, shift, -w * t))
    for t in range(count):
        total = add((before[0] + w * (1 - t), before[1], before[2]), load_sum(futures + t * SUM))
        before = add(before, token(tokens, t, shift, w * t))
        store_sum(tokens + t * SUM, total)
    return base
