"""VRSM with its norm and residual sum. Each scan is a shift, five projections and `wkv6`: by rows, then by columns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import wkv6
from .runtime import tiles
from .steps import merge_scans, norm, project, shift, sums
from .steps.project import SQUARE_UNIT, Source, factors_width
from .steps.sums import Cursor

SCANS = slice(5, 9), slice(9, 13)  # of the inputs: each scan's kernel, μ, modulation and u
_GATE = 3  # among the projections r, k, v, g and w

supports = tiles.supported


class _Kept(NamedTuple):
    """Of one scan."""

    shifted: Tensor
    projected: Tensor
    output: Tensor
    states: Sequence[Tensor]


class _Parts(NamedTuple):
    """Of one scan's gradients, with its μ."""

    taps: Tensor
    moments: Tensor
    bonus: Tensor
    mu: Tensor


@triton.jit
def _sum_scan(
    at: Cursor, scan: _Parts, bands: int, parts: int, chunks: int, WEIGHTS: tl.tensor, C: tl.constexpr, K: tl.constexpr
) -> Cursor:
    """β enters every projection as each μ enters its own, and α likewise by s². The bias is the last one's alone."""
    ROW: tl.constexpr = factors_width(C, True)
    PART: tl.constexpr = 5 * C * ROW
    of_slope, of_square, of_ones = scan.moments + C, scan.moments + 2 * C, scan.moments + 3 * C
    at = sums.taps(at, scan.taps, bands, C, K)
    at = sums.table(at, of_slope, parts, 5, C, PART, ROW, WEIGHTS=WEIGHTS, TERMS=C)
    at = sums.table(at, of_square, parts, 1, C, PART, ROW, factor=SQUARE_UNIT, WEIGHTS=WEIGHTS, TERMS=5 * C)
    at = sums.table(at, of_slope, parts, 1, C, PART, ROW, WEIGHTS=WEIGHTS, TERMS=5 * C)
    at = sums.table(at, of_ones + 4 * C * ROW, parts, 1, C, PART, column_stride=ROW)
    return sums.vectors(at, scan.bonus, chunks, C)


@triton.jit(do_not_specialize=[*sums.COUNTS, "second_bands"])
def _sum_vrsm(
    OUT: tl.tensor, NORM: tl.tensor, MERGE: tl.tensor, programs: int, first: _Parts, bands: int, second: _Parts,
    second_bands: int, parts: int, chunks: int, WEIGHTS: tl.tensor, C: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    ROW: tl.constexpr = factors_width(C, True)
    moments, mixes = (first.moments, second.moments), (first.mu, second.mu)
    at = sums.vectors(sums.start(OUT), NORM, programs, 2 * C)
    at = sums.blended_weights(at, moments, parts, mixes, 5, C, C, 5 * C * ROW, ROW)
    at = sums.vectors(at, MERGE, programs, 8 * C)
    at = _sum_scan(at, first, bands, parts, chunks, WEIGHTS, C, K)
    _sum_scan(at, second, second_bands, parts, chunks, WEIGHTS, C, K)


def _scan_inputs(projected: Tensor, u: Tensor) -> list[Tensor]:
    r, k, v, _, w = projected.view(5, projected.shape[1], -1, *u.shape)
    return [r, k, v, w, u]


def _new_output(r: Tensor) -> Tensor:
    """A scan's output reaches 1e9 before its norm, and its gradient 1e-9: both are beyond float16."""
    return torch.empty_like(r, dtype=torch.float32 if r.dtype == torch.float16 else r.dtype)


def forward(inputs: Sequence[Tensor], keep: bool, bidirectional: bool, dtype: torch.dtype) -> list[Tensor]:
    x, gain, bias, matrices, vectors = inputs[:5]
    n, matrices = norm.forward(x, gain, bias, dtype), matrices.to(dtype)
    outputs, gates, saved = [], [], [n]
    for own, width in zip(SCANS, (1, x.shape[2]), strict=True):
        kernel, mu, modulation, u = inputs[own]
        s = shift.forward(n, kernel)
        projected = project.forward(Source(n, s, mu, modulation), matrices)
        scan_inputs = _scan_inputs(projected, u)
        outputs.append(_new_output(scan_inputs[0]))
        gates.append(projected[_GATE])
        saved += [s, projected, outputs[-1], *wkv6.scan_into(outputs[-1], scan_inputs, keep, bidirectional, width)]
    y = merge_scans.forward(x, merge_scans.Maps(n, *outputs, *gates), vectors)
    return [y, *saved] if keep else [y]


def kept(inputs: Sequence[Tensor], bidirectional: bool, dtype: torch.dtype) -> list[Tensor]:
    saved = [n := torch.empty_like(inputs[0], dtype=dtype)]
    for own in SCANS:
        projected = n.new_empty((5, *n.shape))
        scan_inputs = _scan_inputs(projected, inputs[own][3])
        states = wkv6.kept(scan_inputs, bidirectional, 1)
        saved += [torch.empty_like(n), projected, _new_output(scan_inputs[0]), *states]
    return saved


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], bidirectional: bool,
    dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    (x, gain, _, matrices, vectors), (n, *saved) = inputs[:5], kept
    (B, H, W, C), matrices, half = x.shape, matrices.to(dtype), len(saved) // 2
    scans = [_Kept(s, projected, o, states) for s, projected, o, *states in (saved[:half], saved[half:])]
    g_projected = [n.new_empty((B, H * W, 5, C)) for _ in scans]
    gn, g_outputs = torch.empty_like(n), [torch.empty_like(scan.output) for scan in scans]
    maps = merge_scans.Maps(n, *[scan.output for scan in scans], *[scan.projected[_GATE] for scan in scans])
    gradients = merge_scans.Maps(gn, *g_outputs, *[g[:, :, _GATE] for g in g_projected])
    of_merge = merge_scans.backward_into(gradients, maps, vectors, gy)
    shifts, of_scans = [], []
    for own, width, scan, g, go in zip(SCANS, (1, W), scans, g_projected, g_outputs, strict=True):
        kernel, mu, modulation, u = inputs[own]
        gr, gk, gv, _, gw = g.view(B, H * W, 5, *u.shape).unbind(2)
        scan_inputs = _scan_inputs(scan.projected, u)
        of_bonus = wkv6.backward_into((gr, gk, gv, gw), 5, scan_inputs, scan.states, go, bidirectional, width)
        gn, gs, moments = project.backward(Source(n, scan.shifted, mu, modulation), matrices, g, gn)
        of_taps, bands = shift.kernel_parts(n, kernel, gs, needed[own.start])
        shifts.append((kernel, gs))
        of_scans += [_Parts(of_taps, moments, of_bonus, mu), bands]
    gx, of_norm = norm.backward(x, gain, [gn], gy, shifts)
    parts = of_norm, *sums.counted(of_merge), *of_scans, moments.shape[0], of_bonus.shape[0]
    return [gx, sums.gather(_sum_vrsm, inputs[1:], *parts, matrices, C=C, K=kernel.shape[-1])]
