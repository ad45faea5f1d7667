"""Depthwise correlation of channels-last maps. A lane is one channel of WIDE columns, and walks down a band of rows.

Its K x K weights, or their gradients, stay in registers, so each pixel that it loads serves up to K x K sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.card import INTERPRETED, LANES
from ..runtime.launch import launch
from ..runtime.tiles import blocks
from .tile import new_parts

_SIZES = ["lanes", "H", "W", "band", "sense"]
# The interpreter's time goes by instructions, so it takes fewer columns.
_TILE = {"WIDE": 2 if INTERPRETED else 8, "BLOCK": LANES, "num_warps": 4}
_BAND = 16  # rows, on a small map


class Lane(NamedTuple):
    number: tl.tensor
    channel: tl.tensor
    column: tl.tensor  # its first
    origin: tl.tensor  # the offset of that column's pixel in row 0
    top: tl.tensor  # its first row
    height: tl.tensor  # the map's, or 0 for a lane past the last


@triton.jit
def _locate(lanes: int, H: int, W: int, C: tl.constexpr, band: int, WIDE: tl.constexpr, BLOCK: tl.constexpr) -> Lane:
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    across, bands = tl.cdiv(W, WIDE), tl.cdiv(H, band)
    channel, column, line = (number % C).to(tl.int32), (number // C % across).to(tl.int32) * WIDE, number // C // across
    origin, top = (line // bands * H * W + column) * C + channel, (line % bands).to(tl.int32) * band
    return Lane(number, channel, column, origin, top, tl.where(number < lanes, H, 0))


@triton.jit
def _zeros(COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    zeros: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros([BLOCK], tl.float32),)
    return zeros


@triton.jit
def _read_row(
    X: tl.tensor, lane: Lane, row: tl.tensor, height: tl.tensor, W: int, C: tl.constexpr, K: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The pixels within reach of a lane's columns. A row is read one step before it is used, to hide the wait."""
    X, live = X + lane.origin + row * (tl.cast(W, tl.int64) * C), (row >= 0) & (row < height)
    pixels: tl.tuple = ()
    for dx in tl.static_range(-(K // 2), K // 2 + WIDE):
        pixels += (tl.load(X + dx * C, live & (lane.column + dx >= 0) & (lane.column + dx < W), 0.0),)
    return pixels


@triton.jit(do_not_specialize=_SIZES)
def _correlate(
    X: tl.tensor, TAPS: tl.tensor, Y: tl.tensor, sense: int, lanes: int, H: int, W: int, band: int,
    C: tl.constexpr, K: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """TAPS is [K·K, C], and a `sense` of -1 reads it backwards.

    sums[i · WIDE + j] gathers the result in the lane's column j, i rows below the next one to be complete.
    """
    lane = _locate(lanes, H, W, C, band, WIDE, BLOCK)
    pitch, sums = tl.cast(W, tl.int64) * C, _zeros(K * WIDE, BLOCK)
    weights: tl.tuple = ()
    for tap in tl.static_range(K * K):
        weights += (tl.load(TAPS + lane.channel + (K * K // 2 + sense * (tap - K * K // 2)) * C).to(tl.float32),)
    step, coming = 0, _read_row(X, lane, lane.top - K // 2, lane.height, W, C, K, WIDE)
    while step < band + K - 1:
        row = lane.top + step - K // 2
        pixels, coming = coming, _read_row(X, lane, row + 1, lane.height, W, C, K, WIDE)
        moved: tl.tuple = ()
        for i in tl.static_range(K):
            for j in tl.static_range(WIDE):
                total = sums[(i + 1) * WIDE + j] if i + 1 < K else tl.zeros([BLOCK], tl.float32)
                for dx in tl.static_range(K):
                    total += weights[(K - 1 - i) * K + dx] * pixels[j + dx].to(tl.float32)
                moved += (total,)
        sums, done = moved, (step >= K - 1) & (row - K // 2 < lane.height)
        for j in tl.static_range(WIDE):
            tl.store(Y + lane.origin + (row - K // 2) * pitch + j * C, sums[j], done & (lane.column + j < W))
        step += 1


@triton.jit(do_not_specialize=_SIZES)
def _taps(
    X: tl.tensor, G: tl.tensor, PARTS: tl.tensor, lanes: int, H: int, W: int, band: int,
    C: tl.constexpr, K: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane's part of the kernel's gradient, [K·K, lanes]. recent[dy · WIDE + j] is dy rows above the newest."""
    lane = _locate(lanes, H, W, C, band, WIDE, BLOCK)
    sums, recent = _zeros(K * K, BLOCK), _zeros(K * WIDE, BLOCK)
    step, coming = 0, _read_row(X, lane, lane.top - K // 2, lane.height, W, C, K, WIDE)
    newest = _read_row(G, lane, lane.top, lane.height, W, C, 1, WIDE)
    while step < band + K - 1:
        row = lane.top + step + 1
        pixels, coming = coming, _read_row(X, lane, row - K // 2, lane.height, W, C, K, WIDE)
        moved: tl.tuple = ()
        for i in tl.static_range(K * WIDE):
            moved += (newest[i].to(tl.float32) if i < WIDE else recent[i - WIDE],)
        recent, newest = moved, _read_row(G, lane, row, tl.where(step + 1 < band, lane.height, 0), W, C, 1, WIDE)
        added: tl.tuple = ()
        for tap in tl.static_range(K * K):
            total = sums[tap]
            for j in tl.static_range(WIDE):
                total += recent[tap // K * WIDE + j] * pixels[tap % K + j].to(tl.float32)
            added += (total,)
        sums = added
        step += 1
    for tap in tl.static_range(K * K):
        tl.store(PARTS + lane.number + tap * tl.cast(lanes, tl.int64), sums[tap], lane.number < lanes)


class _Plan(NamedTuple):
    lanes: int
    H: int
    W: int
    band: int


def _plan(x: Tensor) -> _Plan:
    """A longer band rereads fewer rows, and a shorter one gives a small map more lanes."""
    (B, H, W, C), size = x.shape, x.numel()
    band = blocks(H, blocks(H, _BAND * (4 if size > 2**24 else 2 if size > 2**23 else 1)))
    return _Plan(B * blocks(H, band) * blocks(W, _TILE["WIDE"]) * C, H, W, band)


def _launch(kernel: triton.JITFunction, x: Tensor, plan: _Plan, K: int, *arguments: object) -> None:
    launch(kernel, x, [_TILE], lambda tile: blocks(plan.lanes, tile["BLOCK"]), x, *arguments, *plan, C=x.shape[3], K=K)


def forward(x: Tensor, kernel: Tensor, *, turned: bool = False) -> Tensor:
    """x: [B, H, W, C]; kernel: [C, K, K], best with its channels adjacent in memory. Turned, it gives x's gradient."""
    y, taps = torch.empty_like(x), kernel.permute(1, 2, 0).contiguous()
    _launch(_correlate, x, _plan(x), kernel.shape[-1], taps, y, -1 if turned else 1)
    return y


def kernel_parts(x: Tensor, gy: Tensor, K: int) -> Tensor:
    """Of the kernel's gradient, [K·K, parts, C]."""
    plan, C = _plan(x), x.shape[3]
    _launch(_taps, x, plan, K, gy, parts := new_parts(x, K * K, plan.lanes // C, C))
    return parts
