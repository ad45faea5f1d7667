"""The backward pass of CRM's end, residual + scale ⊙ W (σ(r) ⊙ v)."""

from __future__ import annotations

from torch import Tensor

from ..runtime.access import load, store, store_lanes, store_rows
from ..runtime.lanes import sum_lanes
from ..runtime.launch import Kernel, Task
from ..runtime.memory import empty_like
from ..runtime.parameters import Scratch
from ..runtime.simd import LANES, Floats, full
from .matrices import fetch, input_gradient, weight_gradient
from .tile import GROUP, TILE, Sums, group, locate, own_tiles, sigmoid


@Kernel
def _backward(
    task: Task, scale: Floats, r: Floats, v: Floats, weight: Floats, gy: Floats, gr: Floats, gv: Floats,
    g_scale: Floats, g_weight: Floats, pitch: int, B: int, T: int, C: int, gate: Scratch, gated: Scratch, g: Scratch,
) -> None:  # fmt: skip
    """Takes scale ⊙ W for one matrix, whose gradient gives both of theirs with no second forward product."""
    g_product = g_weight + task.number * pitch
    for index in own_tiles(task, B, T):
        item, first, count = locate(index, T)
        at = (item * T + first) * C
        for t in range(0, count, GROUP):
            for c in range(0, C, LANES):
                i, left = t * C + c, count - t
                gates = sigmoid(group(r + (at + i), C, left))
                store_rows(gate + i, gates, C)
                store_rows(gated + i, gates * group(v + (at + i), C, left), C)
                store_rows(g + i, group(gy + (at + i), C, left) * load(scale + c), C)
        weight_gradient(g_product, gy + at, gated, C, C, count)
        input_gradient(gated, g, weight, C, C, count, fetch(r + (at + TILE * C), C))
        for i in range(0, count * C, LANES):
            through_gate = load(gated + i) * load(gate + i)
            store(gv + (at + i), through_gate)
            store(gr + (at + i), through_gate * load(v + (at + i)) * (1 - load(gate + i)))
    for row in range(C):
        total = full(0, 1)
        for i in range(row * C, (row + 1) * C, LANES):
            total += load(g_product + i) * load(weight + i)
            store(g_product + i, load(g_product + i) * scale[row])
        store_lanes(g_scale + (task.number * pitch + row), sum_lanes(total), 1)


def backward(
    scale: Tensor, r: Tensor, v: Tensor, weight: Tensor, gy: Tensor, g_scale: Tensor, g_weight: Tensor, sums: Sums
) -> tuple[Tensor, Tensor]:
    """The gradients of r and v. Those of the parameters go to their parts of `sums`."""
    (B, H, W, C), gr, gv = r.shape, empty_like(r), empty_like(r)
    scratch = dict.fromkeys(("gate", "gated", "g"), TILE * C)
    _backward(sums.tasks, scale, r, v, weight, gy, gr, gv, g_scale, g_weight, sums.pitch, B, H * W, C, **scratch)
    return gr, gv
