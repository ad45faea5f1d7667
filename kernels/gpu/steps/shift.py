"""A half-block's shift. A one-hot kernel only moves each channel; any other is correlated.

Eight neighbouring channels have few taps between them. So a move loads each tap's whole vector of eight, and chooses.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crwkv_sr.kernels import one_hot as letters

from ..runtime import tiles
from ..runtime.card import LANES
from ..runtime.launch import launch
from . import correlate
from .tile import SIZES, Tile, address, new_parts

_TILES = [{"BLOCK": 2 * LANES, "num_warps": 8}]


class Moves(NamedTuple):
    steps: Tensor  # [taps, C / 8]: each vector's distinct steps as 16 (dy + 8) + dx + 8, and then zeros
    choices: Tensor  # [C]: which of them each channel takes


@cache
def moves_of(one_hot: str, K: int, device: torch.device) -> Moves:
    """Found once for each pattern, in its trial, and never freed: recorded graphs hold their addresses."""
    codes = [16 * (tap // K - K // 2 + 8) + tap % K - K // 2 + 8 for tap in letters.taps(one_hot)]
    distinct = [sorted(set(codes[first : first + 8])) for first in range(0, len(codes), 8)]
    steps = [[own[tap] if tap < len(own) else 0 for own in distinct] for tap in range(max(map(len, distinct)))]
    choices = [distinct[channel // 8].index(code) for channel, code in enumerate(codes)]
    return Moves(
        torch.tensor(steps, dtype=torch.int32, device=device), torch.tensor(choices, dtype=torch.int8, device=device)
    )


@triton.jit
def _step(code: tl.tensor) -> tl.tuple:
    return code // 16 - 8, code % 16 - 8


@triton.jit(do_not_specialize=SIZES)
def _move(
    X: tl.tensor, moves: Moves, Y: tl.tensor, H: int, W: int, C: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program is part of a row of the map."""
    parts = tl.cdiv(W * (C // 8), BLOCK)
    line, vector = tl.program_id(0) // parts, tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    y, x, group, lane = line % H, vector // (C // 8), vector % (C // 8), tl.arange(0, 8)[None, :]
    own = line.to(tl.int64) * W * C + vector.to(tl.int64)[:, None] * 8 + lane
    choice, moved = tl.load(moves.choices + group[:, None] * 8 + lane), tl.zeros([BLOCK, 8], X.dtype.element_ty)
    for tap in tl.static_range(TAPS):
        code = tl.load(moves.steps + tap * (C // 8) + group)
        dy, dx = _step(code)
        inside = (code > 0) & (x < W) & (y + dy >= 0) & (y + dy < H) & (x + dx >= 0) & (x + dx < W)
        source = X + own + ((dy * W + dx).to(tl.int64) * C)[:, None]
        moved = tl.where(choice == tap, tl.load(source, inside[:, None], 0.0), moved)
    tl.store(Y + own, moved, (x < W)[:, None])


@triton.jit
def read_moved_back(X: tl.tensor, moves: Moves, at: Tile, H: int, W: int, TAPS: tl.constexpr) -> tl.tensor:
    """Each channel from the neighbour opposite to the one that it takes."""
    across = (at.first % W).to(tl.int32) + at.rows
    y, x = ((at.first // W % H).to(tl.int32) + across // W) % H, across % W
    choice, moved = tl.load(moves.choices + at.columns, at.inside, 0)[None, :], tl.zeros(at.live.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        code = tl.load(moves.steps + tap * (at.width // 8) + at.columns // 8, at.inside, 0)[None, :]
        dy, dx = _step(code)
        inside = at.live & (code > 0) & (y - dy >= 0) & (y - dy < H) & (x - dx >= 0) & (x - dx < W)
        source = address(X, at) - (dy * W + dx).to(tl.int64) * at.width
        moved = tl.where(choice == tap, tl.load(source, inside, 0.0).to(tl.float32), moved)
    return moved


def forward(x: Tensor, kernel: Tensor, one_hot: str = "") -> Tensor:
    if not one_hot:
        return correlate.forward(x, kernel)
    if len(one_hot) != x.shape[3]:
        raise ValueError(f"a one-hot shift of {x.shape[3]} channels takes as many taps, not {len(one_hot)}")
    (B, H, W, C), y, moves = x.shape, torch.empty_like(x), moves_of(one_hot, kernel.shape[-1], x.device)
    launch(
        _move, x, _TILES, lambda tile: B * H * tiles.blocks(W * C // 8, tile["BLOCK"]),
        x, moves, y, H, W, C=C, TAPS=moves.steps.shape[0],
    )  # fmt: skip
    return y


def kernel_parts(x: Tensor, kernel: Tensor, gy: Tensor, needed: bool) -> tuple[Tensor, int]:
    """The parts of the kernel's gradient, and their number: none if it is not needed."""
    if not needed:
        return new_parts(x, 1), 0
    parts = correlate.kernel_parts(x, gy, kernel.shape[-1])
    return parts, parts.shape[1]
