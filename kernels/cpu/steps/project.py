"""The backward pass of up to five projections W_p mix_p, as far as the shift."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..runtime.access import given
from ..runtime.launch import Kernel, Task
from ..runtime.memory import empty_like
from ..runtime.parameters import OptionalFloats, Scratch
from ..runtime.simd import Floats
from .matrices import fetch, linear_backward
from .mixes import Mixes, MixGradients, mix, mix_backward, mixes_by
from .norm import Normed
from .shift import Window, open_window, window_on
from .tile import ROOM, TILE, Sums, add_columns, copy, locate, own_tiles


class Parameters(NamedTuple):
    """Of the projections, or their gradients' parts of `Sums`."""

    mu: Tensor
    weights: Tensor
    modulation: Tensor | None = None  # rows: α, β and the last projection's bias


class _Maps(NamedTuple):
    first: Floats
    second: Floats
    third: Floats
    fourth: OptionalFloats = None
    fifth: OptionalFloats = None


@Kernel
def _backward(
    task: Task, window: Window, mixes: Mixes, weights: Floats, gradients: _Maps, g_mixes: MixGradients,
    g_weights: Floats, pitch: int, B: int, g: Scratch,
) -> None:  # fmt: skip
    T, C, own = window.lines * window.length, window.C, task.number * pitch
    tiles = own_tiles(task, B, T)
    open_window(window)
    for index in tiles:
        item, first, count = tile = locate(index, T)
        at = (item * T + first) * C
        mix(mixes, window, tile, fresh=index == tiles.start)
        for p in range(mixes.P):
            source, mixed = gradients[p] + at, mixes.tiles + p * ROOM * C
            copy(g, source, count * C)
            ahead = fetch(source + TILE * C, C)
            linear_backward(mixed, g_weights + (own + p * C * C), g, mixed, weights + p * C * C, C, C, count, ahead)
        if given(mixes.modulation):
            add_columns(g_mixes.modulation + (own + 2 * C), g, count, C)
        mix_backward(mixes, g_mixes, own, at, count, C)


def backward(
    normed: Normed, kernel: Tensor, parameters: Parameters, gradients: Sequence[Tensor], parts: Parameters, sums: Sums,
    so_far: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of LN x without the path through the shift, added to that `so_far`, and that of its shifted form."""
    B, _, _, C = normed.x.shape
    gx, gs = empty_like(normed.x) if so_far is None else so_far, empty_like(normed.x)
    window, mixes = window_on(normed, kernel), mixes_by(parameters.mu, parameters.modulation, for_backward=True)
    g_mixes = MixGradients(gx, gs, parts.mu, parts.modulation, adding=so_far is not None)
    maps = _Maps(*gradients)
    _backward(sums.tasks, window, mixes, parameters.weights, maps, g_mixes, parts.weights, sums.pitch, B, g=ROOM * C)
    return gx, gs
