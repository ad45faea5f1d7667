"""Turns the summaries of chunks into the states between chunks, in place.

A lane walks one group of summaries. With several groups, their totals are scanned first, by the same kernels.
"""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.card import LANES
from ..runtime.launch import launch

GROUP = 128
LOG2E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)  # the logarithm of an empty sum; finite, so that two of them can be subtracted
_AHEAD = tl.constexpr(16)  # loads in flight: the walk is bound by their latency


class LogSum(NamedTuple):
    """A numerator and a denominator, (n, d)·2^m."""

    m: tl.tensor
    n: tl.tensor
    d: tl.tensor


class Summaries(NamedTuple):
    """Of `LogSum`s in memory."""

    scales: Tensor  # m, in float64
    sums: Tensor  # pairs of n and d, in float32


@triton.jit
def log_add(a: LogSum, b: LogSum) -> LogSum:
    """At the larger of the two scales."""
    ratio = tl.exp2(-tl.abs((b.m - a.m).to(tl.float32)))
    rises = b.m > a.m
    old, new = tl.where(rises, ratio, 1.0), tl.where(rises, 1.0, ratio)
    return LogSum(tl.where(rises, b.m, a.m), a.n * old + b.n * new, a.d * old + b.d * new)


@triton.jit
def read_sum(summaries: Summaries, slot: tl.tensor, live: tl.tensor) -> LogSum:
    m, pair = tl.load(summaries.scales + slot, live, NOTHING), summaries.sums + 2 * slot
    return LogSum(m, tl.load(pair, live, 0.0), tl.load(pair + 1, live, 0.0))


@triton.jit
def write_sum(summaries: Summaries, slot: tl.tensor, live: tl.tensor, total: LogSum) -> None:
    tl.store(summaries.scales + slot, total.m, live)
    tl.store(summaries.sums + 2 * slot, total.n, live)
    tl.store(summaries.sums + 2 * slot + 1, total.d, live)


@triton.jit
def _lanes(lanes: int, width: int, count: int, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Each lane's index, its first element in a [rows, count, width] array, and how many it walks."""
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    groups = tl.cdiv(count, GROUP)
    row, first = lane // width // groups, lane // width % groups * GROUP
    steps = tl.where(lane < lanes, tl.minimum(count - first, GROUP), 0).to(tl.int32)
    return lane, (row * count + first) * width + lane % width, steps


@triton.jit(do_not_specialize=["lanes", "width", "count"])
def _log_sum_kernel(
    scales: tl.tensor,
    sums: tl.tensor,
    group_scales: tl.tensor,
    group_sums: tl.tensor,
    lanes: int,
    width: int,
    count: int,
    TOTAL: tl.constexpr,
    CARRY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane, at, steps = _lanes(lanes, width, count, GROUP, BLOCK)
    summaries, groups = Summaries(scales, sums), Summaries(group_scales, group_sums)
    total = LogSum(tl.full([BLOCK], NOTHING, tl.float64), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32))
    if CARRY:
        total = read_sum(groups, lane - width, (steps > 0) & (lane // width % tl.cdiv(count, GROUP) > 0))
    done = 0
    while done < tl.minimum(count, GROUP):
        items: tl.tuple = ()
        for j in tl.static_range(_AHEAD):
            items += (read_sum(summaries, at + tl.cast(done + j, tl.int64) * width, done + j < steps),)
        for j in tl.static_range(_AHEAD):
            total = log_add(total, LogSum(*items[j]))  # in Triton 3.6, appending drops the names
            if not TOTAL:
                write_sum(summaries, at + tl.cast(done + j, tl.int64) * width, done + j < steps, total)
        done += _AHEAD
    if TOTAL:
        write_sum(groups, lane, steps > 0, total)


@triton.jit(do_not_specialize=["lanes", "width", "count"])
def _decayed_sum_kernel(
    rates: tl.tensor,
    states: tl.tensor,
    group_rates: tl.tensor,
    group_states: tl.tensor,
    lanes: int,
    width: int,
    count: int,
    TOTAL: tl.constexpr,
    CARRY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    N: tl.constexpr,
) -> None:
    lane, at, steps = _lanes(lanes, width, count, GROUP, BLOCK)
    rate_at = at // (N * N) * N + at % N
    rate, state = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    if CARRY:
        state = tl.load(group_states + lane, steps > 0, 0.0)
    done = 0
    while done < tl.minimum(count, GROUP):
        items: tl.tuple = ()
        for j in tl.static_range(_AHEAD):
            step, live = tl.cast(done + j, tl.int64), done + j < steps
            chunk_rate = tl.load(rates + rate_at + step * (width // N), live, 0.0).to(tl.float32)
            items += ((chunk_rate, tl.load(states + at + step * width, live, 0.0)),)
        for j in tl.static_range(_AHEAD):
            if not TOTAL:
                tl.store(states + at + tl.cast(done + j, tl.int64) * width, state, done + j < steps)
            own_rate, own_state = items[j]
            rate += own_rate
            state = state * tl.exp2(-own_rate) + own_state
        done += _AHEAD
    if TOTAL:
        tl.store(group_rates + lane // (N * N) * N + lane % N, rate, (steps > 0) & (lane % (N * N) < N))
        tl.store(group_states + lane, state, steps > 0)


def _scan(kernel: triton.JITFunction, exponents: Tensor, values: Tensor, width: int, **constants: int) -> None:
    rows, count = values.shape[:2]
    groups = -(-count // GROUP)
    lanes = rows * groups * width
    run = partial(launch, kernel, values, [{"GROUP": GROUP, "BLOCK": LANES}], lambda _: -(-lanes // LANES))
    totals = [exponents, values]
    if groups > 1:
        totals = [x.new_empty((rows, groups, *x.shape[2:])) for x in totals]
        run(exponents, values, *totals, lanes, width, count, TOTAL=True, CARRY=False, **constants)
        _scan(kernel, totals[0], totals[1], width, **constants)
    run(exponents, values, *totals, lanes, width, count, TOTAL=False, CARRY=groups > 1, **constants)


def log_sums(scales: Tensor, sums: Tensor) -> None:
    """Running sums of sums·2^scales, inclusive. scales: float64 [rows, chunks, C]; sums: [rows, chunks, 2C]."""
    _scan(_log_sum_kernel, scales, sums, scales.shape[2])


def decayed_sums(rates: Tensor, states: Tensor) -> None:
    """S_c+1 = 2^-rates_c S_c + states_c from S_0 = 0. rates: [rows, chunks, H, N]; states: [rows, chunks, H, N, N]."""
    heads, size = rates.shape[2:]
    _scan(_decayed_sum_kernel, rates, states, heads * size * size, N=size)
