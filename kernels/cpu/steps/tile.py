"""What the fused kernels share. They work on a tile: a row-major matrix of up to 64 consecutive pixels of one image by
its C channels, which stays in cache. C is a multiple of 16 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.access import load, load_first, store
from ..runtime.launch import Task, inline, subroutine
from ..runtime.processor import ROWS
from ..runtime.simd import LANES, Floats, Operands, Vec, exp2, full

TILE = 64
ROOM = TILE + 8  # rows of scratch memory for a tile: steps that take several rows at once may go beyond the last
GROUP = ROWS // 2  # rows that an element-wise step takes at once: one alone would wait on its own long chain
LOG2_E = 1 / math.log(2)


class Tile(NamedTuple):
    item: int  # of the batch
    first: int  # pixel of that image
    pixels: int


def whole_vectors(sizes: Mapping[str, int]) -> bool:
    """Whether the width, and any hidden width, suit the tiles."""
    return all(size > 0 and size % LANES == 0 for axis, size in sizes.items() if axis in "CD")


def tile_count(x: Tensor) -> int:
    B, H, W, _ = x.shape
    return B * math.ceil(H * W / TILE)


def task_count(tiles: int, per_thread: int = 8) -> int:
    return min(tiles, per_thread * torch.get_num_threads())


class Sums:
    """The gradients of an operator's parameters, end to end, in one row for each task: no two threads add to the same.

    A kernel runs as `tasks` tasks, each of which adds to `parts[i] + task.number * pitch` for parameter i.
    """

    def __init__(self, tiles: int, parameters: Sequence[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        per_thread = min(max(tiles // (32 * torch.get_num_threads()), 1), 8)  # several, to even out the load
        self.tasks, self.pitch = max(task_count(tiles, per_thread), 1), sum(sizes)
        self._rows = parameters[0].new_zeros(self.tasks, self.pitch)
        self.parts = self._rows[0].split_with_sizes(sizes)

    def total(self) -> Tensor:
        return self._rows.sum(0)


@inline
def share(task: Task, count: int) -> range:
    """A task's part of so many things."""
    return range(task.number * count // task.total, (task.number + 1) * count // task.total)


@inline
def own_tiles(task: Task, B: int, T: int) -> range:
    return share(task, B * -(-T // TILE))


@inline
def locate(index: int, T: int) -> Tile:
    """Among images of T pixels."""
    item, number = divmod(index, -(-T // TILE))
    return Tile(item, number * TILE, min(TILE, T - number * TILE))


@inline
def group(at: Operands, C: int, left: int) -> Vec:
    """16 channels of the next pixels of a tile that has `left` more."""
    return load_first(at, GROUP, C, left)


@inline
def sigmoid(x: Vec, rough: int = False) -> Vec:
    """`rough` is good enough beside bfloat16."""
    return 1 / (1 + exp2(x * -LOG2_E, rough))


@inline
def accumulate(at: Floats, x: Vec) -> None:
    store(at, load(at) + x)


@subroutine
def copy(target: Operands, source: Operands, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, load(source + i))


@subroutine
def fill(target: Floats, value: float, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, full(value, 1))


@subroutine
def add_columns(totals: Floats, tile: Floats, count: int, C: int) -> None:
    """Adds each channel's sum over the tile."""
    for c in range(0, C, LANES):
        total = full(0, 1)
        for i in range(c, count * C, C):
            total += load(tile + i)
        accumulate(totals + c, total)


@subroutine
def add(target: Floats, first: Floats, second: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, load(first + i) + load(second + i))
