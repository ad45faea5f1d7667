"""CRM up to its scan, for a tile of a picture: one token for each row. For inference alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .runtime.access import load, store
from .runtime.launch import Kernel, Task
from .runtime.parameters import Constant, Scratch
from .runtime.simd import LANES, Floats, Operands, exp, maximum
from .steps.matrices import STORE, in_half, linear, part_of, transposed
from .steps.mixes import Mixes, mix, mixes_by
from .steps.norm import Normed
from .steps.shift import Window, next_input, open_window, tasks_for, window_on
from .steps.tile import ROOM, TILE, Tile, share, whole_vectors

_LOWEST = -3e38

supports = whole_vectors


@Kernel
def _sum_up(
    task: Task, window: Window, mixes: Mixes, weights: Operands, sums: Floats, B: int, left: int, right: int,
    half: Constant, k: Scratch, v: Scratch,
) -> None:  # fmt: skip
    """Over some columns of each row: the largest key m, and the sums of exp(k - m) and exp(k - m) v."""
    H, W, C, rows = window.lines, window.length, window.C, share(task, B * window.lines)
    open_window(window)
    for row in rows:
        for start in range(0, W, TILE):
            tile = Tile(row // H, row % H * W + start, min(TILE, W - start))
            mix(mixes, window, tile, fresh=row == rows.start and start == 0)
            for p in range(2):
                ahead = part_of(next_input(window, tile), p, 2, C)
                linear((k, v)[p], mixes.tiles + p * ROOM * C, weights + p * C * C, C, C, tile.pixels, STORE, ahead)
            low, high = max(left - start, 0), min(right - start, tile.pixels)
            for c in range(0, C, LANES):
                at, counted = sums + (3 * row * C + c), range(low * C + c, high * C, C)
                top = before = load(at)
                for i in counted:
                    top = maximum(top, load(k + i))
                fade = exp(before - top)
                total, weighted = fade * load(at + C), fade * load(at + 2 * C)
                for i in counted:
                    weight = exp(load(k + i) - top)
                    total, weighted = total + weight, weighted + weight * load(v + i)
                store(at, top)
                store(at + C, total)
                store(at + 2 * C, weighted)


def forward(
    inputs: Sequence[Tensor], keep: bool, one_hot: object, dtype: torch.dtype, left: int, right: int
) -> list[Tensor]:
    x, gain, bias, _, kernel, mu, weights = inputs[:7]
    (B, H, _, C), half = x.shape, in_half(dtype, keep=False)
    sums, window = x.new_zeros(B, H, 3, C), window_on(Normed(x, gain, bias), kernel)
    top, total, weighted = sums.unbind(2)
    top.fill_(_LOWEST)
    _sum_up(
        min(tasks_for(x), B * H), window, mixes_by(mu[:2]), transposed(weights[:2], half), sums, B, left, right,
        half=half, k=TILE * C, v=TILE * C,
    )  # fmt: skip
    return [torch.stack([top + total.log(), weighted / total])]
