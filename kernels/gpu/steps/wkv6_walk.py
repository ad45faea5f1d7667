"""How a WKV6 program finds its way through [B, T, H, N] tensors.

It walks PAIRS (chunk, head) pairs side by side, one token a step. A token's values are a [PAIRS, N] tile.
Steps past a chunk's last token read zeros and no decay, so they change nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .scan import LOG2E

MAX_W = tl.constexpr(3.5)  # a decay of 4e-15 is as good as 0, and a higher rate would only magnify rounding in gw


class Walk(NamedTuple):
    """Of each pair, through the heads' rows of N."""

    length: tl.tensor  # in tokens
    origin: tl.tensor  # the row of token 0
    stride: tl.tensor  # rows from one token to the next
    T: tl.tensor
    width: tl.tensor


class Step(NamedTuple):
    offsets: tl.tensor
    live: tl.tensor


@triton.jit
def locate(
    pairs: int, T: tl.tensor, H: int, width: int, reverse: int, L: tl.constexpr, PAIRS: tl.constexpr, BACK: tl.constexpr
) -> tl.tuple:
    """Where each pair's state and adjoint state are stored, its head, its walk, and the token that starts it.

    Chunks follow the order of the scan: by columns if `width` is above 1, from the end if `reverse`. With BACK each
    is walked from its last token, which is a walk forwards in the mirrored order.
    """
    slot = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    chunks = tl.cdiv(T, L)
    head, chunk, item = slot % H, slot // H % chunks, slot // H // chunks
    count = tl.where(slot < pairs, tl.minimum(T - chunk * L, L), 0)
    position = T - chunk * L - count if BACK else chunk * L
    token = position % (T // width) * width + position // (T // width)
    mirrored = reverse != BACK
    origin = (item * T + tl.where(mirrored, T - 1, 0)) * H + head
    walk = Walk(count.to(tl.int32), origin, tl.where(mirrored, -H, H), T, width)
    return slot, pairs + (item * chunks + chunks - 1 - chunk) * H + head, head, walk, token.to(T.dtype)


@triton.jit
def tile_at(walk: Walk, token: tl.tensor, step: int, N: tl.constexpr) -> Step:
    offsets = ((walk.origin + token.to(tl.int64) * walk.stride) * N)[:, None] + tl.arange(0, N)[None, :]
    return Step(offsets, (step < walk.length)[:, None])


@triton.jit
def advance(walk: Walk, token: tl.tensor, step: int, N: tl.constexpr) -> tl.tuple:
    """This step's tile, and the next token: one row down, or the top of the next column."""
    _, _, _, T, width = walk
    return tile_at(walk, token, step, N), token + tl.where(token < T - width, width, width - (T - 1))


@triton.jit
def spread_out(walk: Walk, head: tl.tensor, SPREAD: tl.constexpr) -> Walk:
    """The same walk through a tensor whose tokens lie SPREAD tokens apart."""
    length, origin, stride, T, width = walk
    return Walk(length, (origin - head) * SPREAD + head, stride * SPREAD, T, width)


@triton.jit
def read(pointer: tl.tensor, at: Step) -> tl.tensor:
    return tl.load(pointer + at.offsets, at.live, 0.0).to(tl.float32)


@triton.jit
def write(pointer: tl.tensor, at: Step, value: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        value += read(pointer, at)
    tl.store(pointer + at.offsets, value, at.live)


@triton.jit
def decay_rate(w: tl.tensor, at: Step) -> tl.tensor:
    """-log2 of the decay."""
    return tl.where(at.live, tl.exp2(tl.where(w > MAX_W, MAX_W, w) * LOG2E) * LOG2E, 0.0)


@triton.jit
def read_bonus(U: tl.tensor, head: tl.tensor, SECOND: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """u, or zeros for the second direction of a bidirectional scan."""
    u = tl.load(U + head[:, None] * N + tl.arange(0, N)[None, :]).to(tl.float32)
    return tl.zeros_like(u) if SECOND else u


@triton.jit
def across(x: tl.tensor) -> tl.tensor:
    """A tile laid along the value axis of a [value, PAIRS, key] state."""
    return tl.trans(x)[:, :, None]


@triton.jit
def over_keys(state: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The tile x·S."""
    return tl.trans(tl.sum(state * x[None, :, :], 2))


@triton.jit
def _state_offsets(slot: tl.tensor, live: tl.tensor, N: tl.constexpr) -> Step:
    """States are stored as [value, key] and moved as [value, PAIRS·key]: with three axes, Triton 3.6 and 3.8 deal
    them to threads differently."""
    PAIRS: tl.constexpr = slot.shape[0]
    offsets = tl.reshape(slot[:, None] * (N * N) + tl.arange(0, N)[None, :], [PAIRS * N])
    offsets = tl.max_contiguous(tl.multiple_of(offsets, N), N)
    mask = tl.max_constancy(tl.reshape(tl.broadcast_to(live[:, None], [PAIRS, N]), [PAIRS * N]), N)
    return Step(tl.arange(0, N)[:, None] * N + offsets[None, :], mask[None, :])


@triton.jit
def read_state(states: tl.tensor, slot: tl.tensor, live: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.reshape(read(states, _state_offsets(slot, live, N)), [N, slot.shape[0], N])


@triton.jit
def write_summary(
    rates: tl.tensor, states: tl.tensor, slot: tl.tensor, live: tl.tensor, rate: tl.tensor, state: tl.tensor
) -> None:
    N: tl.constexpr = state.shape[0]
    tl.store(rates + slot[:, None] * N + tl.arange(0, N)[None, :], rate, live[:, None])
    write(states, _state_offsets(slot, live, N), tl.reshape(state, [N, slot.shape[0] * N]), False)
