"""How a lane, one channel of one chunk, walks through BiWKV.

Exponents are in base 2. A state is the `LogSum` of some tokens as a token next to them reads it, and a
token is itself one: (v, 1)·2^key. Between chunks m is float64 and has the position folded in, so decay never drifts.
Within a chunk it is float32 and counted from a `level` near the keys, so large keys lose nothing.

The state behind a token is a running sum. The state ahead is the total less what has been passed, which is accurate
while all weights within a chunk are alike. Where they are not, the lane is `steep`, and sums it afresh for each token.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .scan import LOG2E, NOTHING, LogSum, Summaries, log_add, read_sum, write_sum


class Place(NamedTuple):
    item: tl.tensor
    chunk: tl.tensor
    channel: tl.tensor
    chunks: tl.tensor
    C: tl.tensor
    L: tl.tensor  # tokens of a whole chunk


class Span(NamedTuple):
    """A lane's tokens in a map."""

    first: tl.tensor  # offset
    length: tl.tensor
    stride: tl.tensor


class Chunk(NamedTuple):
    """What a steep lane needs to sum the state ahead afresh."""

    K: tl.tensor
    V: tl.tensor
    span: Span
    L: tl.tensor
    level: tl.tensor
    beyond: LogSum  # the span's end


class Output(NamedTuple):
    y: tl.tensor
    log_denominator: tl.tensor
    share: tl.tensor  # the token's own, in the denominator
    pull_behind: tl.tensor  # Σ weight_i (v_i - y) over the tokens on that side
    pull_ahead: tl.tensor


@triton.jit
def locate(W: tl.tensor, unit: float, lanes: int, T: int, C: int, L: int, BLOCK: tl.constexpr) -> tl.tuple:
    """Each lane's w, its place, and its span."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lane, chunks = tl.minimum(index, lanes - 1), tl.cdiv(T, L)
    channel, chunk, item = lane % C, lane // C % chunks, lane // C // chunks
    length = tl.where(index < lanes, tl.minimum(T - chunk * L, L), 0).to(tl.int32)
    w = tl.load(W + channel).to(tl.float32) * unit * LOG2E
    return w, Place(item, chunk, channel, chunks, C, L), Span((item * T + chunk * L) * C + channel, length, C)


@triton.jit
def read_bonus(U: tl.tensor, unit: float, w: tl.tensor, place: Place) -> tl.tuple:
    """u, and whether any lane of the program is steep: its weights differ by more than e^4."""
    u = tl.load(U + place.channel).to(tl.float32) * unit * LOG2E
    return u, tl.max(tl.abs(w) * place.L + tl.maximum(-u, 0.0)) > 4 * LOG2E


@triton.jit
def at_step(pointer: tl.tensor, span: Span, step: int) -> tl.tensor:
    return pointer + span.first + tl.cast(step, tl.int64) * span.stride


@triton.jit
def read_one(pointer: tl.tensor, span: Span, step: int, OTHER: tl.constexpr) -> tl.tensor:
    return tl.load(at_step(pointer, span, step), step < span.length, OTHER).to(tl.float32)


@triton.jit
def read(pointer: tl.tensor, span: Span, start: int, STEPS: tl.constexpr, OTHER: tl.constexpr) -> tl.tuple:
    """Several steps at once, so that their loads are in flight together."""
    values: tl.tuple = ()
    for j in tl.static_range(STEPS):
        values += (read_one(pointer, span, start + j, OTHER),)
    return values


@triton.jit
def exponent(k: tl.tensor, level: tl.tensor) -> tl.tensor:
    return tl.maximum((k - level) * LOG2E, NOTHING, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def token_of(k: tl.tensor, v: tl.tensor, level: tl.tensor) -> LogSum:
    return LogSum(exponent(k, level), v, 1.0)


@triton.jit
def empty(like: tl.tensor) -> LogSum:
    return LogSum(tl.full(like.shape, NOTHING, tl.float32), tl.zeros_like(like), tl.zeros_like(like))


@triton.jit
def lowered(state: LogSum, by: tl.tensor) -> LogSum:
    return LogSum(state.m - by, state.n, state.d)


@triton.jit
def push(state: LogSum, w: tl.tensor, token: LogSum) -> LogSum:
    """A state, moved one step away from its tokens, with one more token."""
    return log_add(lowered(state, w), token)


@triton.jit
def drop(state: LogSum, w: tl.tensor, token: LogSum) -> LogSum:
    """The inverse of `push`."""
    weight = tl.exp2(token.m - state.m)
    return LogSum(state.m + w, state.n - weight * token.n, state.d - weight * token.d)


@triton.jit
def collect(past: LogSum, future: LogSum, w: tl.tensor, step: int, token: LogSum) -> tl.tuple:
    """Add a chunk's next token to its two summaries: as read after the chunk, and as read before it."""
    return push(past, w, token), log_add(future, lowered(token, w * step))


@triton.jit
def _slot(place: Place, chunk: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Where a chunk's summary lies in [B, 2, chunks, C], and the position of the token that reads it, times SIDE.

    SIDE is 1 for the state of the past and -1 for that of the future. Each is stored in the order of its scan.
    """
    item, _, channel, chunks, C, L = place
    index = 2 * item * chunks + (chunk if SIDE == 1 else 2 * chunks - 1 - chunk)
    return index * C + channel, (chunk + 1) * L if SIDE == 1 else 1 - chunk * L


@triton.jit
def write_summary(
    summaries: Summaries, place: Place, live: tl.tensor, w: tl.tensor, level: tl.tensor, state: LogSum,
    SIDE: tl.constexpr,
) -> None:  # fmt: skip
    slot, position = _slot(place, place.chunk, SIDE)
    m = state.m.to(tl.float64) + level.to(tl.float64) * LOG2E + w.to(tl.float64) * position
    write_sum(summaries, slot, live, LogSum(m, state.n, state.d))


@triton.jit
def read_carry(summaries: Summaries, place: Place, w: tl.tensor, SKIP: tl.constexpr, SIDE: tl.constexpr) -> LogSum:
    """The state of all tokens on one side, with this chunk's own (SKIP 0) or without (SKIP 1). m is float64."""
    chunk = place.chunk - SKIP * SIDE
    slot, position = _slot(place, chunk, SIDE)
    return lowered(read_sum(summaries, slot, (chunk >= 0) & (chunk < place.chunks)), w.to(tl.float64) * position)


@triton.jit
def _from_level(state: LogSum, level: tl.tensor) -> LogSum:
    return LogSum(tl.maximum((state.m - level.to(tl.float64) * LOG2E).to(tl.float32), NOTHING), state.n, state.d)


@triton.jit
def enter(summaries: Summaries, place: Place, w: tl.tensor) -> tl.tuple:
    """A level, and counted from it the states before the chunk, from its start onwards, and after it."""
    before, onwards = read_carry(summaries, place, w, 1, 1), read_carry(summaries, place, w, 0, -1)
    level = (tl.maximum(before.m, onwards.m) * (1 / LOG2E)).to(tl.float32)
    after = read_carry(summaries, place, w, 1, -1)
    return level, _from_level(before, level), _from_level(onwards, level), _from_level(after, level)


@triton.jit
def attend(
    chunk: Chunk, w: tl.tensor, u: tl.tensor, steep: tl.tensor, step: int, token: LogSum, behind: LogSum, ahead: LogSum
) -> tl.tuple:
    """One step of the forward pass. Gives the next two states, and the output."""
    if steep:
        K, V, span, L, level, ahead = chunk
        other = L - 1
        while other > step:
            later = token_of(read_one(K, span, other, float("-inf")), read_one(V, span, other, 0.0), level)
            ahead = push(ahead, tl.where(other < span.length, w, 0.0), later)
            other -= 1
    else:
        ahead = drop(ahead, w, token)
    own = token.m + u
    m = tl.maximum(own, tl.maximum(behind.m, ahead.m))
    a, b, c = tl.exp2(behind.m - m), tl.exp2(ahead.m - m), tl.exp2(own - m)
    denominator = tl.maximum(a * behind.d + b * ahead.d + c, 1e-9)  # only steps past the last token come near this
    inverse = tl.rsqrt(denominator * denominator)  # one instruction, where a division takes several
    y = (a * behind.n + b * ahead.n + c * token.n) * inverse
    pull_behind, pull_ahead = a * inverse * (behind.n - y * behind.d), b * inverse * (ahead.n - y * ahead.d)
    return push(behind, w, token), ahead, Output(y, m + tl.log2(denominator), c * inverse, pull_behind, pull_ahead)
