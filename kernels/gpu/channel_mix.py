"""The channel mix with its norm and residual sum: norm, shift, and the rest around the hidden layer."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .runtime import tiles
from .steps import hidden, norm, shift, sums
from .steps.hidden import Weights
from .steps.project import Source

supports = tiles.supported


@triton.jit(do_not_specialize=sums.COUNTS)
def _sum_channel_mix(
    OUT: tl.tensor, NORM: tl.tensor, programs: int, TAPS: tl.tensor, bands: int, MOMENTS: tl.tensor, parts: int,
    OUTPUT: tl.tensor, output_parts: int, SCALE: tl.tensor, MU: tl.tensor, weights: Weights,
    C: tl.constexpr, D: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    ROW: tl.constexpr = 2 * C
    PART: tl.constexpr = (D + C) * ROW
    of_key, of_receptance = MOMENTS, MOMENTS + D * ROW
    at = sums.vectors(sums.start(OUT), NORM, programs, 2 * C)
    at = sums.scale(at, OUTPUT, output_parts, weights.value, C, D)
    at = sums.taps(at, TAPS, bands, C, K)
    at = sums.table(at, of_key + C, parts, 1, C, PART, ROW, WEIGHTS=weights.key, TERMS=D)
    at = sums.table(at, of_receptance + C, parts, 1, C, PART, ROW, WEIGHTS=weights.receptance, TERMS=C)
    at = sums.blended_weights(at, (of_key,), parts, (MU,), 1, D, C, PART, ROW)
    at = sums.scaled_weight(at, OUTPUT, output_parts, SCALE, C, D)
    sums.blended_weights(at, (of_receptance,), parts, (MU + C,), 1, C, C, PART, ROW)


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: str, dtype: torch.dtype) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, *matrices = inputs
    n = norm.forward(x, gain, bias, dtype)
    s = shift.forward(n, kernel, one_hot)
    y, *gate_and_value = hidden.forward(x, scale, Source(n, s, mu), Weights(*[w.to(dtype) for w in matrices]), keep)
    return [y, n, s, *gate_and_value] if keep else [y]


def kept(inputs: Sequence[Tensor], one_hot: str, dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty_like(inputs[0], dtype=dtype) for _ in range(4)]


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], one_hot: str,
    dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    (x, gain, _, scale, kernel, mu, *matrices), (n, s, r, v) = inputs, kept
    weights, (D, C) = Weights(*[w.to(dtype) for w in matrices]), matrices[0].shape
    gn, gs, moments, of_output = hidden.backward(scale, Source(n, s, mu), weights, r, v, gy)
    gx, of_norm = norm.backward(x, gain, [gn], gy, [(kernel, gs)], one_hot)
    parts = *sums.counted(of_norm), *shift.kernel_parts(n, kernel, gs, needed[4]), *sums.counted(moments, of_output)
    return [gx, sums.gather(_sum_channel_mix, inputs[1:], *parts, scale, mu, weights, C=C, D=D, K=kernel.shape[-1])]
