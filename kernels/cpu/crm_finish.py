"""CRM after its scan, for a tile of a picture: each row takes what the whole picture's scan gave it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .runtime.access import load, store, store_rows
from .runtime.launch import Kernel, Task
from .runtime.memory import empty_like
from .runtime.parameters import Constant, Scratch, ScratchOperands
from .runtime.simd import LANES, Floats, Operands
from .steps.matrices import STORE, fetch, in_half, linear, transposed
from .steps.mixes import Mixes, mix, mixes_by
from .steps.norm import Normed
from .steps.shift import Window, next_input, open_window, tasks_for, window_on
from .steps.tile import GROUP, TILE, Tile, group, share, sigmoid, whole_vectors

supports = whole_vectors


@Kernel
def _finish(
    task: Task, window: Window, mixes: Mixes, receptance: Operands, output: Operands, scale: Floats, scanned: Floats,
    y: Floats, B: int, half: Constant, out: Scratch, gated: ScratchOperands,
) -> None:  # fmt: skip
    x, H, W, C, rows = window.normed.x, window.lines, window.length, window.C, share(task, B * window.lines)
    open_window(window)
    for row in rows:
        for start in range(0, W, TILE):
            count, at = min(TILE, W - start), (row * W + start) * C
            tile = Tile(row // H, row % H * W + start, count)
            mix(mixes, window, tile, fresh=row == rows.start and start == 0)
            linear(out, mixes.tiles, receptance, C, C, count, STORE, next_input(window, tile))
            for t in range(0, count, GROUP):
                for c in range(0, C, LANES):
                    gate = sigmoid(group(out + (t * C + c), C, count - t), rough=half)
                    store_rows(gated + (t * C + c), gate * load(scanned + (row * C + c)), C)
            linear(out, gated, output, C, C, count, STORE, fetch(y + at, C))
            for t in range(0, count * C, C):
                for c in range(0, C, LANES):
                    store(y + (at + t + c), load(x + (at + t + c)) + load(scale + c) * load(out + (t + c)))


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: object, dtype: torch.dtype) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, weights, *_, w_o, scanned = inputs
    (B, H, _, C), half, y = x.shape, in_half(dtype, keep=False), empty_like(x)
    window, matrices = window_on(Normed(x, gain, bias), kernel), (transposed(weights[2], half), transposed(w_o, half))
    _finish(
        min(tasks_for(x), B * H), window, mixes_by(mu[2:]), *matrices, scale, scanned, y, B,
        half=half, out=TILE * C, gated=TILE * C,
    )  # fmt: skip
    return [y]
