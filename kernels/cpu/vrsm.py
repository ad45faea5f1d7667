"""VRSM with its norm and residual sum, as one call each way. The first scan takes the rows, the second the columns."""

from collections.abc import Sequence

from torch import Tensor

from . import wkv6
from .runtime.simd import LANES
from .steps import merge_scans, project, project_scan, shift_backward
from .steps.matrices import in_half, transposed
from .steps.norm import Normed
from .steps.tile import Sums, tile_count, whole_vectors

SCANS = slice(5, 9), slice(9, 13)  # of the inputs: each scan's own

supports = whole_vectors


def _by_heads(maps: Sequence[Tensor], u: Tensor) -> list[Tensor]:
    B, H, W, _ = maps[0].shape
    return [x.view(B, H * W, *u.shape) for x in maps]


def forward(inputs: Sequence[Tensor], keep: bool, bidirectional: bool, dtype: object) -> list[Tensor]:
    normed, (weights, vectors) = Normed(*inputs[:3]), inputs[3:5]
    owns = [project_scan.Parameters(*inputs[own]) for own in SCANS]
    apart = bidirectional or owns[0].u.shape[-1] % LANES != 0  # such scans run on maps of their inputs
    half = in_half(dtype, keep or apart)
    panels = transposed(weights, half)
    scans, run = project_scan.forward(normed, owns, panels, scanning=not apart, keep=keep or apart, half=half)
    if apart:
        for index, (scan, own, width) in enumerate(zip(scans, owns, (1, normed.x.shape[2]), strict=True)):
            r, k, v, w = _by_heads(scan.inputs, own.u)
            scans[index] = scan._replace(o=wkv6.scan(r, k, v, w, own.u, bidirectional, width).view_as(normed.x))
    y, (rows, columns) = merge_scans.forward(normed, vectors, scans, run, keep=keep, half=half), scans
    return [y, *merge_scans.Maps(rows.o, columns.o, rows.g, columns.g), rows.inputs, columns.inputs] if keep else [y]


def kept(inputs: Sequence[Tensor], *options: object) -> list[Tensor]:
    x = inputs[0]
    return [*(x.new_empty(x.shape) for _ in range(4)), *(x.new_empty(4, *x.shape) for _ in SCANS)]


def backward(
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    gy: Tensor,
    needed: Sequence[bool],
    bidirectional: bool,
    dtype: object,
) -> list[Tensor]:
    normed, (weights, vectors), sums = Normed(*inputs[:3]), inputs[3:5], Sums(tile_count(gy), inputs[1:])
    g_gain, g_bias, g_weights, g_vectors = sums.parts[:4]
    gx, g_maps = merge_scans.backward(normed, merge_scans.Maps(*kept[:4]), vectors, gy, g_vectors, sums)
    endings = shift_backward.Ending(), shift_backward.Ending(g_gain, g_bias, gy)
    for index, (own, width) in enumerate(zip(SCANS, (1, gy.shape[2]), strict=True)):
        (kernel, mu, modulation, u), (go, gg) = inputs[own], g_maps[index::2]
        g_kernel, g_mu, g_modulation, g_u = sums.parts[own.start - 1 : own.stop - 1]
        r, k, v, w, go = _by_heads((*kept[4 + index], go), u)
        gr, gk, gv, gw, gu = wkv6.scan_backward(r, k, v, w, u, go, bidirectional, width)
        g_u.copy_(gu.flatten())
        parameters = project.Parameters(mu, weights, modulation)
        parts = project.Parameters(g_mu, g_weights, g_modulation)
        _, gs = project.backward(normed, kernel, parameters, (gr, gk, gv, gg, gw), parts, sums, gx)
        shift_backward.backward(normed, kernel, gs, gx, g_kernel if needed[own.start] else None, sums, endings[index])
    return [gx, sums.total()]
