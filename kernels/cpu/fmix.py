"""FMix with its norm and residual sum. The FFTs and GELU are torch's; its backward pass is written out here."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from crwkv_sr.kernels.fourier import LEAK, image_of, new_spectrum, spectrum_of
from torch import Tensor
from torch.nn import functional as F

from .runtime.access import load, store
from .runtime.launch import Kernel, Task
from .runtime.memory import empty_like
from .runtime.parameters import Scratch
from .runtime.simd import LANES, Floats, maximum, where_greater
from .steps import norm
from .steps.matrices import STORE, fetch, input_gradient, linear, nothing, transposed, weight_gradient
from .steps.tile import TILE, Sums, copy, share, task_count, whole_vectors

LEAST_ROWS = 32  # of a task; a small spectrum has too few whole tiles to share out

supports = whole_vectors


@Kernel
def _forward(task: Task, x: Floats, weight: Floats, y: Floats, rows: int, E: int, tile: Scratch, out: Scratch) -> None:
    """LeakyReLU(W x) for each frequency."""
    own = share(task, rows)
    for first in range(own.start, own.stop, TILE):
        at, count = first * E, min(TILE, own.stop - first)
        copy(tile, x + at, count * E)
        linear(out, tile, weight, E, E, count, STORE, fetch(x + (at + TILE * E), E))
        for i in range(0, count * E, LANES):
            store(y + (at + i), maximum(LEAK * load(out + i), load(out + i)))


@Kernel
def _backward(
    task: Task, x: Floats, weight: Floats, y: Floats, g: Floats, g_weight: Floats, pitch: int,
    rows: int, W: int, E: int, tile: Scratch, out: Scratch,
) -> None:  # fmt: skip
    """Replaces g, the gradient of y, by that of x. A frequency with a mirror image counts twice for the weight."""
    own = share(task, rows)
    for first in range(own.start, own.stop, TILE):
        at, count = first * E, min(TILE, own.stop - first)
        for t in range(count):
            copies = 2 if 0 < 2 * ((first + t) % (W // 2 + 1)) < W else 1
            for i in range(t * E, (t + 1) * E, LANES):
                store(tile + i, load(g + (at + i)) * where_greater(load(y + (at + i)), 0, 1, LEAK))
                store(out + i, load(x + (at + i)) * copies)
        weight_gradient(g_weight + task.number * pitch, tile, out, E, E, count)
        input_gradient(g + at, tile, weight, E, E, count, nothing(x))


def forward(inputs: Sequence[Tensor], keep: bool, *options: object) -> list[Tensor]:
    x, gain, bias, scale, weight, out_gain, out_bias = inputs
    normed = norm.forward(x, gain, bias)
    spectrum = spectrum_of(normed)
    rows, E, parts = spectrum.shape[:3].numel(), len(weight), empty_like(spectrum)
    tasks = task_count(math.ceil(rows / LEAST_ROWS), 1)
    _forward(tasks, spectrum, transposed(weight), parts, rows, E, tile=TILE * E, out=TILE * E)
    filtered = image_of(parts, x.shape[2])
    product = F.gelu(normed) * filtered
    y = norm.forward(product, scale * out_gain, scale * out_bias).add_(x)
    return [y, normed, filtered, product, spectrum, parts] if keep else [y]


def kept(inputs: Sequence[Tensor], *options: object) -> list[Tensor]:
    return [*(inputs[0].new_empty(inputs[0].shape) for _ in range(3)), *(new_spectrum(inputs[0]) for _ in range(2))]


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], *options: object
) -> list[Tensor]:
    """Each FFT's adjoint is its inverse, but for a factor on mirrored frequencies that cancels between the two."""
    (x, gain, _, scale, weight, out_gain, out_bias), (normed, filtered, product, spectrum, parts) = inputs, kept
    g_product, g_affine = norm.backward(product, scale * out_gain, gy)
    rows, E, W = spectrum.shape[:3].numel(), len(weight), x.shape[2]
    g_parts, sums = spectrum_of(g_product * F.gelu(normed)), Sums(math.ceil(rows / LEAST_ROWS), [weight])
    tensors = spectrum, weight, parts, g_parts, *sums.parts
    _backward(sums.tasks, *tensors, sums.pitch, rows, W, E, tile=TILE * E, out=TILE * E)
    g_normed = torch.ops.aten.gelu_backward(g_product.mul_(filtered), normed).add_(image_of(g_parts, W))
    gx, g_norm = norm.backward(x, gain, g_normed)
    along, total = g_affine.chunk(2)
    g_scale = torch.addcmul(along * out_gain, total, out_bias)
    return [gx.add_(gy), torch.cat([g_norm, g_scale, sums.total(), along * scale, total * scale])]
