"""x + scale ⊙ σ(W_r x_r) ⊙ W_v relu(W_k x_k)², for mixes of LN(x). The hidden layer, of width D, is kept to a tile."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from . import layer_norm, shift
from .launch import Kernel, subroutine
from .memory import empty_like
from .shift import arrange, finish_mixes_backward, locate, mix, mix_backward, prepare_mixes, read, write
from .simd import LANES, Floats, load, maximum, store
from .tile import TILE, accumulate, linear, linear_backward, partial_sums, share, sigmoid, task_count, transposed


@subroutine
def _squared_relu(out: Floats, x: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        positive = maximum(0, load(x + i))
        store(out + i, positive * positive)


@Kernel
def _forward(
    task: int, taps: Floats, residual: Floats, scale: Floats, x: Floats, kernel: Floats, mu: Floats,
    key: Floats, value: Floats, receptance: Floats, y: Floats,
    K: int, H: int, W: int, C: int, D: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    size, base = TILE * C, taps + K * K * C
    slope, mixed, hidden = base + size, base + 2 * size, base + 3 * size
    r, v, out = base, slope, mixed  # reused, to stay in cache
    arrange(taps, kernel, K, C, False)
    for tile in share(task, tasks, tiles):
        place = locate(tile, H, W, C)
        prepare_mixes(base, slope, mixed, x, taps, K, mu, 0, place)
        mix(mixed, base, slope, mu, C)
        linear(hidden, mixed, key, D, C)
        mix(mixed, base, slope, mu + C, C)
        linear(r, mixed, receptance, C, C)
        _squared_relu(hidden, hidden, TILE * D)
        linear(v, hidden, value, C, D)
        read(out, residual, place)
        for t in range(0, size, C):
            for c in range(0, C, LANES):
                accumulate(out + (t + c), load(scale + c) * sigmoid(load(r + (t + c))) * load(v + (t + c)))
        write(y, out, place)


@Kernel
def _backward(
    task: int, taps: Floats, scale: Floats, x: Floats, kernel: Floats, mu: Floats,
    key: Floats, value: Floats, receptance: Floats, key_t: Floats, value_t: Floats, receptance_t: Floats, gy: Floats,
    gx: Floats, gs: Floats, g_scale: Floats, g_mu: Floats, g_key: Floats, g_value: Floats, g_receptance: Floats,
    K: int, H: int, W: int, C: int, D: int, tiles: int, tasks: int,
) -> None:  # fmt: skip
    """Repeats the forward pass on each tile, and then turns each of its matrices into that one's gradient."""
    size, base = TILE * C, taps + K * K * C
    slope, xk, xr = base + size, base + 2 * size, base + 3 * size
    r, v, k = base + 4 * size, base + 5 * size, base + 6 * size
    hidden, g, g_base, g_slope = k + TILE * D, base, r, v
    g_scale, g_mu, g_receptance = g_scale + task * C, g_mu + task * 2 * C, g_receptance + task * C * C
    arrange(taps, kernel, K, C, False)
    for tile in share(task, tasks, tiles):
        place = locate(tile, H, W, C)
        prepare_mixes(base, slope, xk, x, taps, K, mu, 0, place)
        mix(xk, base, slope, mu, C)
        mix(xr, base, slope, mu + C, C)
        linear(r, xr, receptance_t, C, C)
        linear(k, xk, key_t, D, C)
        _squared_relu(hidden, k, TILE * D)
        linear(v, hidden, value_t, C, D)

        read(g, gy, place)
        for t in range(0, size, C):
            for c in range(0, C, LANES):
                gate, values = sigmoid(load(r + (t + c))), load(v + (t + c))
                gated = load(g + (t + c)) * gate
                accumulate(g_scale + c, gated * values)
                store(v + (t + c), gated * load(scale + c))
                store(r + (t + c), gated * load(scale + c) * values * (1 - gate))
        linear_backward(xr, g_receptance, r, xr, receptance, C, C, TILE)
        linear_backward(hidden, g_value + task * C * D, v, hidden, value, C, D, TILE)
        for i in range(0, TILE * D, LANES):
            store(k + i, 2 * maximum(0, load(k + i)) * load(hidden + i))
        linear_backward(xk, g_key + task * C * D, k, xk, key, D, C, TILE)
        mix_backward(g_base, g_slope, g_mu, xk, slope, mu, C, True)
        mix_backward(g_base, g_slope, g_mu + C, xr, slope, mu + C, C, False)
        finish_mixes_backward(gx, gs, g_mu, g_base, g_slope, slope, mu, 0, place)


def forward(*inputs: Tensor) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, *weights = inputs
    (normed,) = layer_norm.forward(x, gain, bias)
    _, H, W, C = x.shape
    K, D, tiles = kernel.shape[-1], len(weights[0]), shift.tile_count(x)
    tasks, y = task_count(tiles), empty_like(x)
    tensors = x, scale, normed, kernel, mu, *map(transposed, weights), y
    _forward(tasks, TILE * (2 * C + D) + shift.scratch_size(K, C), *tensors, K, H, W, C, D, tiles, tasks)
    return [y]


def backward(inputs: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, *weights = inputs
    (normed,) = layer_norm.forward(x, gain, bias)
    _, H, W, C = x.shape
    K, D, tiles = kernel.shape[-1], len(weights[0]), shift.tile_count(x)
    tasks, g_normed, gs = task_count(tiles, 1), empty_like(x), empty_like(x)
    sums = partial_sums(tasks, scale, mu, *weights)
    tensors = scale, normed, kernel, mu, *weights, *map(transposed, weights), *gradients, g_normed, gs, *sums
    _backward(tasks, TILE * (5 * C + 2 * D) + shift.scratch_size(K, C), *tensors, K, H, W, C, D, tiles, tasks)
    g_scale, *others = (part.sum(0) for part in sums)
    g_kernel = shift.backward(normed, kernel, gs, g_normed, needed[4])
    gx, g_gain, g_bias = layer_norm.backward(inputs[:3], [g_normed], needed[:3])
    return [gx.add_(gradients[0]), g_gain, g_bias, g_scale, g_kernel, *others]
