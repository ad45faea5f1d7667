"""The end of VRSM, residual + scale ⊙ (γ1 ⊙ n + LN(γ2 ⊙ o1 + γ3 ⊙ o2)) ⊙ σ(γ4 ⊙ g1 + γ5 ⊙ g2), in one pass.

The rows of `vectors` are the scale, γ1 to γ5, and the norm's gain and bias.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .norm import standardise, standardise_backward
from .tile import (
    SIZES,
    Tile,
    over_rows,
    read,
    sigmoid,
    summing_over_rows,
    vector,
    whole_rows,
    within,
    write,
    write_sums,
)

_SCALE, _GAIN, _BIAS = map(tl.constexpr, (0, 6, 7))  # rows of the vectors; γ_i is row i


class Maps(NamedTuple):
    """In the order of γ1 to γ5."""

    n: Tensor
    o1: Tensor
    o2: Tensor
    g1: Tensor
    g2: Tensor


@triton.jit
def _merged(maps: Maps, VECTORS: tl.tensor, at: Tile) -> tl.tuple:
    """The maps' tiles, the scans' standardised sum and its 1 / deviation, the value, and the gate."""
    n, o1, o2, g1, g2 = [read(X, at) for X in maps]
    z, inverse = standardise(vector(VECTORS, at, 2) * o1 + vector(VECTORS, at, 3) * o2, at)
    value = vector(VECTORS, at, 1) * n + z * vector(VECTORS, at, _GAIN) + vector(VECTORS, at, _BIAS)
    gate = sigmoid(vector(VECTORS, at, 4) * g1 + vector(VECTORS, at, 5) * g2)
    return Maps(n, o1, o2, g1, g2), z, inverse, value, gate


@triton.jit(do_not_specialize=SIZES)
def _merge(
    X: tl.tensor, maps: Maps, VECTORS: tl.tensor, Y: tl.tensor, T: int, C: tl.constexpr, BT: tl.constexpr,
    BN: tl.constexpr,
) -> None:  # fmt: skip
    at = whole_rows(tl.program_id(0), T, C, BT, BN)
    _, _, _, value, gate = _merged(maps, VECTORS, at)
    write(Y, at, read(X, at) + vector(VECTORS, at, _SCALE) * value * gate)


@triton.jit(do_not_specialize=SIZES)
def _merge_backward(
    G: tl.tensor, maps: Maps, VECTORS: tl.tensor, gradients: Maps, GATE_PITCH: tl.constexpr, PARTS: tl.tensor, T: int,
    C: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    zero = tl.zeros([BT, BN], tl.float32)
    sums: tl.tuple = (zero, zero, zero, zero, zero, zero, zero, zero)
    for index in range(tl.program_id(0), tl.cdiv(T, BT), tl.num_programs(0)):
        at = whole_rows(index, T, C, BT, BN)
        inputs, z, inverse, value, gate = _merged(maps, VECTORS, at)
        gated = read(G, at) * gate
        g_value = gated * vector(VECTORS, at, _SCALE)
        g_scans = standardise_backward(g_value * vector(VECTORS, at, _GAIN), z, inverse, at)
        g_gate = g_value * value * (1 - gate)
        g_terms = Maps(g_value, g_scans, g_scans, g_gate, g_gate)
        added: tl.tuple = (sums[_SCALE] + gated * value,)
        for i in tl.static_range(5):
            write(gradients[i], within(at, C if i < 3 else GATE_PITCH), g_terms[i] * vector(VECTORS, at, i + 1))
            added += (sums[i + 1] + g_terms[i] * inputs[i],)
        sums = added + (sums[_GAIN] + g_value * z, sums[_BIAS] + g_value)  # noqa: RUF005 (Triton cannot unpack here)
    write_sums(PARTS, sums, C)


def forward(residual: Tensor, maps: Maps, vectors: Tensor) -> Tensor:
    y = torch.empty_like(residual)
    over_rows(_merge, residual, residual, maps, vectors, y)
    return y


def backward_into(gradients: Maps, maps: Maps, vectors: Tensor, gy: Tensor) -> Tensor:
    """Gives the parts of the vectors' gradient. The gates' gradients are [B, T, C], with rows that may lie apart."""
    return summing_over_rows(_merge_backward, gy, 8, gy, maps, vectors, gradients, gradients.g1.stride(1))
