"""CRM on either side of a scan that is done elsewhere, with one token for a row. For inference alone.

Both functions take the inputs of `fused.crm`, contiguous and in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.access import load, operands, store, store_rows
from ..runtime.launch import Constant, Kernel
from ..runtime.memory import empty_like
from ..runtime.simd import LANES, Floats, exp, maximum
from . import shift
from .matrices import STORE, fetch, in_half, linear, nothing, transposed
from .mixes import mix
from .shift import next_input, open_window
from .tile import GROUP, ROOM, TILE, group, share, sigmoid

_LOWEST = -3e38


@Kernel
def _sum_up(
    task: int, scratch: Floats, x: Floats, gain: Floats, bias: Floats, kernel: Floats, mu: Floats, weights: Floats,
    sums: Floats, left: int, right: int, K: int, H: int, W: int, C: int, half: Constant, rows: int, tasks: int,
) -> None:  # fmt: skip
    size, own = ROOM * C, share(task, tasks, rows)
    k, v, mixes, panels = scratch, scratch + size, operands(scratch + 2 * size, half), operands(weights, half)
    window = open_window(operands(scratch + 4 * size, half), x, gain, bias, 1, kernel, 0, K, H, W, C, 0)
    for row in own:
        item, line = divmod(row, H)
        for start in range(0, W, TILE):
            first, count = line * W + start, min(TILE, W - start)
            mix(mixes, scratch, 0, window, mu, 2, mu, 0, item, first, count, row == own.start and start == 0)
            linear(k, mixes, panels, C, C, count, STORE, next_input(window, item, first))
            linear(v, mixes + size, panels + C * C, C, C, count, STORE, nothing(v))
            low, high = max(left - start, 0), min(right - start, count)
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


@Kernel
def _finish(
    task: int, scratch: Floats, x: Floats, gain: Floats, bias: Floats, scale: Floats, kernel: Floats, mu: Floats,
    weights: Floats, scanned: Floats, y: Floats, K: int, H: int, W: int, C: int, half: Constant, rows: int, tasks: int,
) -> None:  # fmt: skip
    size, own = ROOM * C, share(task, tasks, rows)
    out, operand, panels = scratch, operands(scratch + size, half), operands(weights, half)
    window = open_window(operands(scratch + 2 * size, half), x, gain, bias, 1, kernel, 0, K, H, W, C, 0)
    for row in own:
        item, line = divmod(row, H)
        for start in range(0, W, TILE):
            first, count, at = line * W + start, min(TILE, W - start), (row * W + start) * C
            mix(operand, scratch, 0, window, mu, 1, mu, 0, item, first, count, row == own.start and start == 0)
            linear(out, operand, panels, C, C, count, STORE, next_input(window, item, first))
            for t in range(0, count, GROUP):
                for c in range(0, C, LANES):
                    gate = sigmoid(group(out + (t * C + c), C, count - t))
                    store_rows(operand + (t * C + c), gate * load(scanned + (row * C + c)), C)
            linear(out, operand, panels + C * C, C, C, count, STORE, fetch(y + at, C))
            for t in range(0, count * C, C):
                for c in range(0, C, LANES):
                    store(y + (at + t + c), load(x + (at + t + c)) + load(scale + c) * load(out + (t + c)))


def sum_up(inputs: Sequence[Tensor], columns: range, dtype: torch.dtype) -> Tensor:
    """[B, H, 3, C]: over some columns of each row, the largest key m, and the sums of exp(k - m) and exp(k - m) v."""
    x, gain, bias, _, kernel, mu, weights = inputs[:7]
    (B, H, W, C), K, half = x.shape, kernel.shape[-1], in_half(dtype, False)
    sums, tasks = x.new_zeros(B, H, 3, C), min(shift.plan(x)[1], B * H)
    sums[:, :, 0] = _LOWEST
    tensors, scratch = (x, gain, bias, kernel, mu, transposed(weights, half), sums), shift.scratch_size(x, K)
    _sum_up(tasks, 4 * ROOM * C + scratch, *tensors, columns.start, columns.stop, K, H, W, C, half, B * H, tasks)
    return sums


def finish(inputs: Sequence[Tensor], scanned: Tensor, dtype: torch.dtype) -> Tensor:
    """The half-block's result, given that of the scan as [B, H, C]."""
    x, gain, bias, scale, kernel, mu, weights, *_, w_o = inputs
    (B, H, W, C), K, half = x.shape, kernel.shape[-1], in_half(dtype, False)
    y, tasks, panels = empty_like(x), min(shift.plan(x)[1], B * H), transposed(torch.stack([weights[2], w_o]), half)
    tensors = x, gain, bias, scale, kernel, mu[2], panels, scanned, y
    _finish(tasks, 2 * ROOM * C + shift.scratch_size(x, K), *tensors, K, H, W, C, half, B * H, tasks)
    return y
