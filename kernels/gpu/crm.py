"""CRM with its norm and residual sum: norm, shift, three projections, `bi_wkv`, and the gated output."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import bi_wkv
from .runtime import tiles
from .steps import gated_output, norm, project, shift, sums
from .steps.project import Source

supports = tiles.supported


@triton.jit(do_not_specialize=sums.COUNTS)
def _sum_crm(
    OUT: tl.tensor, NORM: tl.tensor, programs: int, TAPS: tl.tensor, bands: int, MOMENTS: tl.tensor, parts: int,
    SCAN: tl.tensor, chunks: int, OUTPUT: tl.tensor, output_parts: int, SCALE: tl.tensor, MU: tl.tensor,
    WEIGHTS: tl.tensor, W_O: tl.tensor, unit: float, C: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    ROW: tl.constexpr = 2 * C
    PART: tl.constexpr = 3 * C * ROW
    at = sums.vectors(sums.start(OUT), NORM, programs, 2 * C)
    at = sums.scale(at, OUTPUT, output_parts, W_O, C, C)
    at = sums.taps(at, TAPS, bands, C, K)
    at = sums.table(at, MOMENTS + C, parts, 3, C, PART, ROW, WEIGHTS=WEIGHTS, TERMS=C)
    at = sums.blended_weights(at, (MOMENTS,), parts, (MU,), 3, C, C, PART, ROW)
    at = sums.vectors(at, SCAN, chunks, 2 * C, unit)
    sums.scaled_weight(at, OUTPUT, output_parts, SCALE, C, C)


def projections(inputs: Sequence[Tensor], which: slice, one_hot: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The norm's output, its shift, and some of k, v and r."""
    x, gain, bias, _, kernel, mu, matrices = inputs[:7]
    n = norm.forward(x, gain, bias, dtype)
    s = shift.forward(n, kernel, one_hot)
    return n, s, project.forward(Source(n, s, mu[which]), matrices[which].to(dtype))


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: str, dtype: torch.dtype) -> list[Tensor]:
    x, _, _, scale, *_, w, u, w_o = inputs
    n, s, projected = projections(inputs, slice(3), one_hot, dtype)
    k, v, r = projected.flatten(2, 3)
    scanned, carries = bi_wkv.weighted_means((w, u, k, v), 1 / k.shape[1])
    y = gated_output.forward(x, scale, r, scanned, w_o.to(dtype))
    return [y, n, s, projected, scanned, carries] if keep else [y]


def kept(inputs: Sequence[Tensor], one_hot: str, dtype: torch.dtype) -> list[Tensor]:
    n = torch.empty_like(inputs[0], dtype=dtype)
    scanned = torch.empty_like(n.flatten(1, 2))
    return [n, torch.empty_like(n), n.new_empty((3, *n.shape)), scanned, bi_wkv.new_carries(scanned)]


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], one_hot: str,
    dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    (x, gain, _, scale, kernel, mu, matrices, w, u, w_o), (n, s, projected, scanned, carries) = inputs, kept
    (B, T, C), matrices, w_o = scanned.shape, matrices.to(dtype), w_o.to(dtype)
    (k, v, r), g = projected.flatten(2, 3), n.new_empty((B, T, 3, C))
    gk, gv, gr = g.unbind(2)
    g_scanned, of_output = gated_output.backward(scale, r, scanned, w_o, gy, gr)
    of_scan = bi_wkv.backward_into(gk, gv, 3, (w, u, k, v), 1 / T, carries, g_scanned)
    gn, gs, moments = project.backward(Source(n, s, mu), matrices, g)
    gx, of_norm = norm.backward(x, gain, [gn], gy, [(kernel, gs)], one_hot)
    of_taps = shift.kernel_parts(n, kernel, gs, needed[4])
    parts = *sums.counted(of_norm), *of_taps, *sums.counted(moments, of_scan, of_output)
    return [gx, sums.gather(_sum_crm, inputs[1:], *parts, scale, mu, matrices, w_o, 1 / T, C=C, K=kernel.shape[-1])]
