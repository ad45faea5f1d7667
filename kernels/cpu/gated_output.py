"""The end of CRM, residual + scale ⊙ W (σ(r) ⊙ v), by tiles of consecutive pixels."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .launch import Kernel
from .memory import empty_like
from .simd import LANES, Floats, load, store
from .tile import TILE, linear, linear_backward, partial_sums, run_count, share, sigmoid, task_count, transposed


@Kernel
def _forward(
    task: int, gated: Floats, residual: Floats, scale: Floats, r: Floats, v: Floats, weight: Floats, y: Floats,
    pixels: int, C: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    out = gated + TILE * C
    for tile in share(task, tasks, tiles):
        at, count = tile * TILE * C, min(TILE, pixels - tile * TILE)
        for i in range(0, count * C, LANES):
            store(gated + i, sigmoid(load(r + (at + i))) * load(v + (at + i)))
        linear(out, gated, weight, C, C)
        for t in range(0, count * C, C):
            for c in range(0, C, LANES):
                store(y + (at + t + c), load(residual + (at + t + c)) + load(scale + c) * load(out + (t + c)))


@Kernel
def _backward(
    task: int, gate: Floats, r: Floats, v: Floats, weight: Floats, gy: Floats, gr: Floats, gv: Floats, g_weight: Floats,
    pixels: int, C: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    gated, g = gate + TILE * C, gate + 2 * TILE * C
    for tile in share(task, tasks, tiles):
        at, count = tile * TILE * C, min(TILE, pixels - tile * TILE)
        for i in range(0, count * C, LANES):
            store(gate + i, sigmoid(load(r + (at + i))))
            store(gated + i, load(gate + i) * load(v + (at + i)))
            store(g + i, load(gy + (at + i)))
        linear_backward(gated, g_weight + task * C * C, g, gated, weight, C, C, count)
        for i in range(0, count * C, LANES):
            through_gate = load(gated + i) * load(gate + i)
            store(gv + (at + i), through_gate)
            store(gr + (at + i), through_gate * load(v + (at + i)) * (1 - load(gate + i)))


def forward(residual: Tensor, scale: Tensor, r: Tensor, v: Tensor, weight: Tensor) -> list[Tensor]:
    (pixels, tiles), C = run_count(r), r.shape[-1]
    tasks, y = task_count(tiles), empty_like(r)
    _forward(tasks, 2 * TILE * C, residual, scale, r, v, transposed(weight), y, pixels, C, tiles, tasks)
    return [y]


def backward(inputs: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    """Takes scale ⊙ W for one matrix, whose gradient gives both of theirs with no second forward product."""
    scale, r, v, weight = inputs
    (pixels, tiles), C = run_count(r), r.shape[-1]
    tasks, gr, gv = task_count(tiles, 1), empty_like(r), empty_like(r)
    (parts,) = partial_sums(tasks, weight)
    _backward(tasks, 3 * TILE * C, r, v, scale[:, None] * weight, *gradients, gr, gv, parts, pixels, C, tiles, tasks)
    g_product = parts.sum(0)
    return [(g_product * weight).sum(1), gr, gv, scale[:, None] * g_product]
