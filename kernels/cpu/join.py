"""Where CRWKV's decoder meets its encoder: pixel_shuffle(x) by 2, with the skipped map after it along the channels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from .runtime.access import load_lanes, store_lanes
from .runtime.launch import Kernel, Task
from .runtime.memory import empty_like, new_map
from .runtime.simd import LANES, Floats
from .steps.tile import share, task_count


@Kernel
def _move(task: Task, x: Floats, skip: Floats, y: Floats, rows: int, W: int, C: int, back: bool) -> None:
    """From x and skip to y, or `back`. The rows and W are x's."""
    for row in share(task, rows):
        for column in range(W):
            for i in range(4):
                pixel = (2 * row + i // 2) * 2 * W + 2 * column + i % 2
                small, large = x + ((row * W + column) * 4 * C + i), y + pixel * 2 * C
                for c in range(C):
                    if back:
                        small[4 * c] = large[c]
                    else:
                        large[c] = small[4 * c]
                source, target = (large + C, skip + pixel * C) if back else (skip + pixel * C, large + C)
                for c in range(0, C, LANES):
                    store_lanes(target + c, load_lanes(source + c, 0, C - c), C - c)


def _launch(x: Tensor, skip: Tensor, y: Tensor, *, back: bool) -> None:
    (B, H, W, S), C = x.shape, skip.shape[3]
    if (S, *skip.shape[1:3]) != (4 * C, 2 * H, 2 * W):
        raise ValueError(f"a map of shape {list(x.shape)} is not shuffled into one of {list(skip.shape)}")
    _move(task_count(B * H), x, skip, y, B * H, W, C, back)


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    x, skip = inputs
    y = new_map(*skip.shape[:3], 2 * skip.shape[3])
    _launch(x, skip, y, back=False)
    return [y]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    gx, g_skip = map(empty_like, inputs)
    _launch(gx, g_skip, gy, back=True)
    return [gx, g_skip, gy.new_empty(0)]
