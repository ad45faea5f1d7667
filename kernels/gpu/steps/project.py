"""Projections W_p x_p of blends x_p = base + μ_p ⊙ slope of a map n and its shift s.

    mixed:      base = s                       slope = n - s
    modulated:  base = n + s ⊙ (α ⊙ s + β)     slope = s

The rows of `modulation` are α, β and a bias for the last projection.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import tiles
from . import products
from .products import INTERPRETED, add_to_row, linear, linear_back, over_pieces, own_row, pieces_of, zeros
from .tile import SIZES, Tile, read, stored, vector, within, write

SQUARE_UNIT = tl.constexpr(64.0)  # in which s² is stored, to keep it within float16's range


class Source(NamedTuple):
    n: Tensor
    s: Tensor
    mu: Tensor  # [P, C]
    modulation: Tensor | None = None


class Blendable(NamedTuple):
    """In the maps' type."""

    base: tl.tensor
    slope: tl.tensor


@triton.constexpr_function
def factors_width(C: int, modulated: bool) -> int:
    """Of the map whose moments give the parameters' gradients: base and slope, and if modulated s² and 16 ones."""
    return 3 * C + 16 if modulated else 2 * C


@triton.jit
def _blendable(N: tl.tensor, S: tl.tensor, MODULATION: tl.tensor, at: Tile) -> Blendable:
    n, s = stored(N, at), stored(S, at)
    if MODULATION is not None:
        wide = s.to(tl.float32)
        base, slope = n.to(tl.float32) + wide * (vector(MODULATION, at, 1) + vector(MODULATION, at) * wide), s
    elif INTERPRETED:  # which has no arithmetic in bfloat16
        base, slope = s, n.to(tl.float32) - s.to(tl.float32)
    else:
        base, slope = s, n - s
    return Blendable(base.to(s.dtype), slope.to(s.dtype))


@triton.jit
def _blends(sources: tl.tuple, MU: tl.tensor, row: tl.tuple, p: int) -> tl.tuple:
    xs: tl.tuple = ()
    for i in tl.static_range(len(row)):
        base, slope = sources[i]
        mu = vector(MU, row[i], p).to(base.dtype)
        if INTERPRETED:
            xs += ((base.to(tl.float32) + mu.to(tl.float32) * slope.to(tl.float32)).to(base.dtype),)
        else:
            xs += (base + mu * slope,)
    return xs


@triton.jit
def mixed(N: tl.tensor, S: tl.tensor, MU: tl.tensor, at: Tile, p: int) -> tl.tensor:
    """One blend on its own."""
    s = read(S, at)
    return (s + vector(MU, at, p) * (read(N, at) - s)).to(S.dtype.element_ty)


@triton.jit(do_not_specialize=SIZES)
def _project(
    N: tl.tensor, S: tl.tensor, MU: tl.tensor, MODULATION: tl.tensor, WEIGHTS: tl.tensor, Y: tl.tensor, T: int,
    C: tl.constexpr, P: tl.constexpr, BT: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, pieces = own_row(T, C, BT), pieces_of(C)
    sources = [_blendable(N, S, MODULATION, at) for at in row]
    for p in range(P):
        xs = _blends(sources, MU, row, p)
        ys = add_to_row(linear, xs, pieces, WEIGHTS + p * C * C, C, pieces, zeros(pieces, BT), PRECISION)
        for i in tl.static_range(len(row)):
            y = ys[i]
            if MODULATION is not None:
                y += tl.load(MODULATION + 2 * C + pieces[i], row[i].inside & (p == P - 1), 0.0).to(tl.float32)[None, :]
            write(Y + tl.cast(T, tl.int64) * C * p, row[i], y)


@triton.jit(do_not_specialize=SIZES)
def _blend(
    N: tl.tensor, S: tl.tensor, MU: tl.tensor, MODULATION: tl.tensor, Y: tl.tensor, T: int,
    C: tl.constexpr, P: tl.constexpr, BT: tl.constexpr,
) -> None:  # fmt: skip
    row = own_row(T, C, BT)
    sources = [_blendable(N, S, MODULATION, at) for at in row]
    for p in range(P):
        xs = _blends(sources, MU, row, p)
        for i in tl.static_range(len(row)):
            write(Y + tl.cast(T, tl.int64) * C * p, row[i], xs[i])


class Results(NamedTuple):
    """What backward writes."""

    gn: Tensor
    gs: Tensor
    factors: Tensor  # as `factors_width` has them


@triton.jit
def finish_backward(
    N: tl.tensor, S: tl.tensor, MODULATION: tl.tensor, EARLIER: tl.tensor, results: Results, row: tl.tuple,
    g_bases: tl.tuple, g_slopes: tl.tuple, C: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradients of base and slope. A modulated n's is added to the one that it had EARLIER."""
    WIDTH: tl.constexpr = factors_width(C, MODULATION is not None)
    for i in tl.static_range(len(row)):
        at, g_base, g_slope = row[i], g_bases[i], g_slopes[i]
        base, slope = _blendable(N, S, MODULATION, at)
        write(results.factors, within(at, WIDTH), base)
        write(results.factors + C, within(at, WIDTH), slope)
        if MODULATION is None:
            write(results.gn, at, g_slope)
            write(results.gs, at, g_base - g_slope)
        else:
            s = slope.to(tl.float32)
            write(results.gn, at, read(EARLIER, at) + g_base)
            write(results.gs, at, g_slope + g_base * (2 * vector(MODULATION, at) * s + vector(MODULATION, at, 1)))
            write(results.factors + 2 * C, within(at, WIDTH), s * s * (1 / SQUARE_UNIT))
    if MODULATION is not None:
        ones = Tile(at.first, at.rows, 3 * C + tl.arange(0, 16), at.live, at.inside, WIDTH)
        write(results.factors, ones, 1.0)


@triton.jit(do_not_specialize=SIZES)
def _project_backward(
    G: tl.tensor, WEIGHTS: tl.tensor, SCALED: tl.tensor, N: tl.tensor, S: tl.tensor, MODULATION: tl.tensor,
    EARLIER: tl.tensor, results: Results, T: int, C: tl.constexpr, P: tl.constexpr, BT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """G is [T, P, C], and SCALED is each W_p times its μ_p."""
    row, pieces = own_row(T, C, BT), pieces_of(C)
    g_bases, g_slopes = zeros(pieces, BT), zeros(pieces, BT)
    for p in range(P):
        gs = [stored(G + p * C, within(at, P * C)) for at in row]
        g_bases = add_to_row(linear_back, gs, pieces, WEIGHTS + p * C * C, C, pieces, g_bases, PRECISION)
        g_slopes = add_to_row(linear_back, gs, pieces, SCALED + p * C * C, C, pieces, g_slopes, PRECISION)
    finish_backward(N, S, MODULATION, EARLIER, results, row, g_bases, g_slopes, C)


@triton.jit(do_not_specialize=SIZES)
def _blend_backward(
    G: tl.tensor, N: tl.tensor, S: tl.tensor, MU: tl.tensor, MODULATION: tl.tensor, EARLIER: tl.tensor,
    results: Results, T: int, C: tl.constexpr, P: tl.constexpr, BT: tl.constexpr,
) -> None:  # fmt: skip
    """G is [P, T, C]."""
    row = own_row(T, C, BT)
    g_bases: tl.tuple = ()
    g_slopes: tl.tuple = ()
    for i in tl.static_range(len(row)):
        g_base = read(G, row[i])
        g_slope = g_base * vector(MU, row[i])
        for p in tl.static_range(1, P):
            g = read(G + tl.cast(T, tl.int64) * C * p, row[i])
            g_base, g_slope = g_base + g, g_slope + g * vector(MU, row[i], p)
        g_bases += (g_base,)
        g_slopes += (g_slope,)
    finish_backward(N, S, MODULATION, EARLIER, results, row, g_bases, g_slopes, C)


def blends(source: Source) -> Tensor:
    """[P, T, C]."""
    n, P = source.n, source.mu.shape[0]
    y = n.new_empty((P, tiles.tokens(n), n.shape[-1]))
    over_pieces(_blend, n, None, *source, y, P=P)
    return y


def forward(source: Source, weights: Tensor) -> Tensor:
    """[P, B, H, W, C], from weights [P, C, C] of the maps' type."""
    n, P = source.n, weights.shape[0]
    y = n.new_empty((P, *n.shape))
    if configs := tiles.matrix_tiles("project", n):
        over_pieces(_project, n, configs, *source, weights, y, P=P)
    else:
        products.times(blends(source), weights.mT, y.flatten(1, 3))
        if source.modulation is not None:
            y[-1].add_(source.modulation[2])
    return y


def new_results(source: Source) -> Results:
    n = source.n
    width = factors_width(n.shape[-1], source.modulation is not None)
    return Results(torch.empty_like(n), torch.empty_like(n), n.new_empty((tiles.tokens(n), width)))


def blends_backward(source: Source, g_blends: Tensor, results: Results, earlier: Tensor | None = None) -> None:
    over_pieces(_blend_backward, source.n, None, g_blends, *source, earlier, results, P=g_blends.shape[0])


def backward(source: Source, weights: Tensor, g: Tensor, earlier: Tensor | None = None) -> tuple[Tensor, ...]:
    """From g [B, T, P, C], the gradients of n and of s, and the parts of g's moments with the factors."""
    (n, s, mu, modulation), results = source, new_results(source)
    if configs := tiles.matrix_tiles("project backward", n):
        scaled = torch.mul(weights, mu[:, None], out=torch.empty_like(weights))
        over_pieces(_project_backward, n, configs, g, weights, scaled, n, s, modulation, earlier, results, P=g.shape[2])
    else:
        blends_backward(source, products.times(g.flatten(0, 1).transpose(0, 1), weights), results, earlier)
    return results.gn, results.gs, products.moments(g.flatten(2), results.factors)
