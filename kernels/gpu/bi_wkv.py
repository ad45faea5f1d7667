"""BiWKV on the GPU: summarise chunks, scan the summaries, replay the chunks. `bi_wkv_walk` has the notation.

K is symmetric, so the backward pass is the forward one over the adjoint tokens (g·y, g) / denominator.
The kernels multiply w and u by a `unit`, which is 1 / T in the networks.
"""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .runtime.card import LANES, allow_registers, chunk_length
from .runtime.launch import launch
from .steps import scan
from .steps.bi_wkv_walk import (
    Chunk,
    Span,
    at_step,
    attend,
    collect,
    drop,
    empty,
    enter,
    exponent,
    locate,
    lowered,
    push,
    read,
    read_bonus,
    read_carry,
    read_one,
    token_of,
    write_summary,
)
from .steps.scan import LOG2E, NOTHING, LogSum, Summaries

_SIZES = ["lanes", "T", "C", "L"]


@triton.jit(do_not_specialize=_SIZES)
def _summarise_kernel(
    W: tl.tensor, K: tl.tensor, V: tl.tensor, summaries: Summaries,
    unit: float, lanes: int, T: int, C: int, L: int, BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    w, place, span = locate(W, unit, lanes, T, C, L, BLOCK)
    past, future, level, start = empty(w), empty(w), tl.full([BLOCK], NOTHING * 1e-10, tl.float32), 0
    while start < L:
        k, v = read(K, span, start, STEPS, float("-inf")), read(V, span, start, STEPS, 0.0)
        top = level
        for j in tl.static_range(STEPS):
            top = tl.maximum(top, k[j])
        rise, level = (top - level) * LOG2E, top
        past, future = lowered(past, rise), lowered(future, rise)
        for j in tl.static_range(STEPS):
            past, future = collect(past, future, w, start + j, token_of(k[j], v[j], level))
        start += STEPS
    write_summary(summaries, place, span.length > 0, w, level, past, 1)
    write_summary(summaries, place, span.length > 0, w, level, future, -1)


@triton.jit(do_not_specialize=_SIZES)
def _output_kernel(
    W: tl.tensor, U: tl.tensor, K: tl.tensor, V: tl.tensor, summaries: Summaries, Y: tl.tensor,
    unit: float, lanes: int, T: int, C: int, L: int, BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    w, place, span = locate(W, unit, lanes, T, C, L, BLOCK)
    u, steep = read_bonus(U, unit, w, place)
    level, behind, ahead, after = enter(summaries, place, w)
    chunk, start = Chunk(K, V, span, L, level, after), 0
    while start < L:
        k, v = read(K, span, start, STEPS, float("-inf")), read(V, span, start, STEPS, 0.0)
        for j in tl.static_range(STEPS):
            token = token_of(k[j], v[j], level)
            behind, ahead, output = attend(chunk, w, u, steep, start + j, token, behind, ahead)
            tl.store(at_step(Y, span, start + j), output.y, start + j < span.length)
        start += STEPS


@triton.jit(do_not_specialize=_SIZES)
def _summarise_adjoint_kernel(
    W: tl.tensor, U: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor, summaries: Summaries, adjoints: Summaries,
    unit: float, lanes: int, T: int, C: int, L: int, BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    w, place, span = locate(W, unit, lanes, T, C, L, BLOCK)
    u, steep = read_bonus(U, unit, w, place)
    level, behind, ahead, after = enter(summaries, place, w)
    chunk, past, future, start = Chunk(K, V, span, L, level, after), empty(w), empty(w), 0
    while start < L:
        k, v = read(K, span, start, STEPS, float("-inf")), read(V, span, start, STEPS, 0.0)
        g = read(G, span, start, STEPS, 0.0)
        for j in tl.static_range(STEPS):
            token = token_of(k[j], v[j], level)
            behind, ahead, output = attend(chunk, w, u, steep, start + j, token, behind, ahead)
            key = tl.where(start + j < span.length, -output.log_denominator, NOTHING)
            past, future = collect(past, future, w, start + j, LogSum(key, g[j] * output.y, g[j]))
        start += STEPS
    write_summary(adjoints, place, span.length > 0, w, -level, past, 1)
    write_summary(adjoints, place, span.length > 0, w, -level, future, -1)


@triton.jit
def _flow(state: LogSum, adjoint: LogSum) -> tl.tensor:
    """Σ K(t,i) e^k_i (v_i - y_t) g_t / denominator_t over the i of a state and the t of an adjoint state."""
    return tl.exp2((state.m + adjoint.m).to(tl.float32)) * (state.n * adjoint.d - state.d * adjoint.n)


@triton.jit(do_not_specialize=_SIZES)
def _gradient_kernel(
    W: tl.tensor, U: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor, summaries: Summaries, adjoints: Summaries,
    GK: tl.tensor, GV: tl.tensor, PARTS: tl.tensor, SPREAD: tl.constexpr,
    unit: float, lanes: int, T: int, C: int, L: int, BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A steep lane has no adjoint state ahead. It takes a second turn, backwards, and adds that side as `earlier`.

    gw is -Σ (|t-i| - 1) flow(t,i), whose terms cancel, so distances must be counted from close by. Under decay they
    are counted within chunks, plus L for each border between chunks that a pair straddles. Under growth the weight
    lies at the two ends, and they are counted from there: the flows of one t sum to 0, so `far` can be taken off.
    """
    w, place, span = locate(W, unit, lanes, T, C, L, BLOCK)
    u, steep = read_bonus(U, unit, w, place)
    straddling = _flow(read_carry(summaries, place, w, 1, 1), read_carry(adjoints, place, w, 0, -1))
    straddling += _flow(read_carry(summaries, place, w, 0, -1), read_carry(adjoints, place, w, 1, 1))
    gw, gu, first = tl.where(w < 0, 0.0, -L * straddling), tl.zeros_like(w), place.chunk * L
    left, right = tl.where(w < 0, first, 0).to(tl.float32), tl.where(w < 0, T - 1 - first, 0).to(tl.float32)
    level, behind, ahead, beyond = enter(summaries, place, w)
    adjoint_level, earlier, later, adjoint_after = enter(adjoints, place, w)
    before, gap, turn = behind, (level + adjoint_level) * LOG2E, 0
    while turn <= steep.to(tl.int32):
        chunk, start = Chunk(K, V, span, L, level, beyond), 0
        out = Span(span.first * SPREAD - place.channel * (SPREAD - 1), span.length, span.stride * SPREAD)
        while start < L:
            k, v = read(K, span, start, STEPS, float("-inf")), read(V, span, start, STEPS, 0.0)
            g = read(G, span, start, STEPS, 0.0)
            for j in tl.static_range(STEPS):
                step, token = start + j, token_of(k[j], v[j], level)
                behind, ahead, output = attend(chunk, w, u, steep, step, token, behind, ahead)
                y, log_denominator, share, pull_behind, pull_ahead = output
                live, g_once = step < span.length, tl.where(turn == 0, g[j], 0.0)
                adjoint_token = LogSum(tl.where(live, -gap - log_denominator, NOTHING), g[j] * y, g[j])
                if steep:  # noqa: SIM108 (Triton has no conditional expression for tuples)
                    later = empty(w)
                else:
                    later = drop(later, w, adjoint_token)
                key = exponent(k[j], -adjoint_level)
                a, b = tl.exp2(key + earlier.m), tl.exp2(key + later.m)
                to_earlier, to_later = a * (v[j] * earlier.d - earlier.n), b * (v[j] * later.d - later.n)
                to_self = share * g_once * (v[j] - y)
                gk, gv = to_earlier + to_later + to_self, a * earlier.d + b * later.d + share * g_once
                if turn == 1:
                    gk, gv = gk + read_one(GK, out, step, 0.0), gv + read_one(GV, out, step, 0.0)
                tl.store(at_step(GK, out, step), gk, live)
                tl.store(at_step(GV, out, step), gv, live)
                earlier = push(earlier, w, adjoint_token)
                back, forth = left + step, right - step
                far = tl.where(w < 0, tl.maximum(back, forth), 0.0)
                gw += far * to_self + g_once * ((far - back) * pull_behind + (far - forth) * pull_ahead)
                gw += (back + 1) * to_later + (forth + 1) * to_earlier
                gu += to_self
            start += STEPS
        last = span.length - 1
        span = Span(span.first + last.to(tl.int64) * C, span.length, -C)
        behind, beyond, earlier, left, right = beyond, before, adjoint_after, right - last, left + last
        turn += 1
        tl.debug_barrier()  # the next turn reads what this one stored, whichever thread stored it
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(PARTS + 2 * lane - place.channel, gw, lane < lanes)
    tl.store(PARTS + 2 * lane - place.channel + C, gu, lane < lanes)


# STEPS are those whose loads are in flight together. They must divide every length of chunk.
_TILES = {
    _summarise_kernel: [{"BLOCK": LANES, "STEPS": 8}],
    _output_kernel: [{"BLOCK": LANES, "STEPS": 8}],
    _summarise_adjoint_kernel: [{"BLOCK": LANES, "STEPS": 4, **allow_registers(96)}],
    _gradient_kernel: [{"BLOCK": LANES, "STEPS": 4}],
}


def new_carries(k: Tensor) -> Tensor:
    """Room for the states between chunks: float64 scales, then pairs of float32 sums, each [2B, chunks, C]."""
    (batch, tokens, channels), length = k.shape, chunk_length(k.numel())
    return torch.empty((2, 2 * batch, (tokens + length - 1) // length, channels), dtype=torch.int64, device=k.device)


def _unpack(carries: Tensor) -> Summaries:
    return Summaries(carries[0].view(torch.float64), carries[1].view(torch.float32))


def _launch(kernel: triton.JITFunction, k: Tensor, *arguments: object) -> None:
    (batch, tokens, channels), length = k.shape, chunk_length(k.numel())
    lanes = batch * -(-tokens // length) * channels
    launch(
        kernel, k, _TILES[kernel], lambda tile: -(-lanes // tile["BLOCK"]), *arguments, lanes, tokens, channels, length
    )


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def weighted_means(inputs: Sequence[Tensor], unit: float) -> list[Tensor]:
    """The result, and the carries."""
    w, u, k, v = inputs
    carries, y = new_carries(k), torch.empty_like(v)
    summaries = _unpack(carries)
    _launch(_summarise_kernel, k, w, k, v, summaries, unit)
    scan.log_sums(*summaries)
    _launch(_output_kernel, k, w, u, k, v, summaries, y, unit)
    return [y, carries]


def backward_into(
    gk: Tensor, gv: Tensor, spread: int, inputs: Sequence[Tensor], unit: float, carries: Tensor, gy: Tensor
) -> Tensor:
    """The rows of gk and gv are `spread` rows apart. Gives the parts of the gradients of unit·w and unit·u."""
    k, summaries, adjoints = inputs[2], _unpack(carries), _unpack(torch.empty_like(carries))
    _launch(_summarise_adjoint_kernel, k, *inputs, gy, summaries, adjoints, unit)
    scan.log_sums(*adjoints)
    parts = k.new_empty((k.shape[0] * carries.shape[2], 2 * k.shape[2]), dtype=torch.float32)
    _launch(_gradient_kernel, k, *inputs, gy, summaries, adjoints, gk, gv, parts, spread, unit)
    return parts


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    return weighted_means(inputs, 1.0)[: 1 + keep]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [new_carries(inputs[2])]


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    gk, gv = map(torch.empty_like, inputs[2:])
    return [gk, gv, backward_into(gk, gv, 1, inputs, 1.0, kept[0], gy).sum(0)]
