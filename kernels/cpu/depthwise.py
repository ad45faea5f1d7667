"""A shift on its own, for the branches that are not fused."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .runtime.launch import Kernel, Task
from .runtime.memory import empty_like
from .runtime.parameters import Scratch
from .runtime.simd import Floats
from .steps import shift_backward
from .steps.norm import Normed
from .steps.shift import Window, convolve, enter, open_window, tasks_for, window_on
from .steps.tile import ROOM, Sums, copy, locate, own_tiles, tile_count, whole_vectors

supports = whole_vectors


@Kernel
def _forward(task: Task, window: Window, y: Floats, B: int, out: Scratch) -> None:
    T, C = window.lines * window.length, window.C
    tiles = own_tiles(task, B, T)
    open_window(window)
    for index in tiles:
        tile, done = locate(index, T), 0
        while done < tile.pixels:
            slot, start, stretch = enter(window, tile, done, index == tiles.start)
            convolve(out + done * C, window, slot, start, stretch)
            done += stretch
        copy(y + (tile.item * T + tile.first) * C, out, tile.pixels * C)


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    x, kernel = inputs
    (B, _, _, C), y = x.shape, empty_like(x)
    _forward(tasks_for(x), window_on(Normed(x), kernel), y, B, out=ROOM * C)
    return [y]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    x, kernel = inputs
    sums, gx = Sums(tile_count(x), [kernel]), torch.zeros_like(x)
    shift_backward.backward(Normed(x), kernel, gy, gx, sums.parts[0] if needed[1] else None, sums)
    return [gx, sums.total()]
