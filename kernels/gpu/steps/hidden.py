"""The end of the channel mix, residual + scale ⊙ σ(W_r x_r) ⊙ W_v relu(W_k x_k)², for mixes of a map and its shift.

The hidden layer, of width D, passes through registers BH channels at a step. Backward computes it again.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import tiles
from ..runtime.launch import launch
from . import products, project
from .products import add_to_row, linear, linear_back, over_pieces, own_row, pieces_of, times, zeros
from .project import Results, Source, finish_backward, mixed
from .tile import SIZES, Tile, read, sigmoid, unmasked, vector, within, write


class Weights(NamedTuple):
    """In the maps' type."""

    key: Tensor
    value: Tensor
    receptance: Tensor


@triton.jit
def _add(X: tl.tensor, SCALE: tl.tensor, Y: tl.tensor, at: Tile, r: tl.tensor, v: tl.tensor) -> None:
    write(Y, at, read(X, at) + vector(SCALE, at) * (sigmoid(r) * v))


@triton.jit(do_not_specialize=SIZES)
def _channel_mix(
    X: tl.tensor, SCALE: tl.tensor, N: tl.tensor, S: tl.tensor, MU: tl.tensor, weights: Weights, Y: tl.tensor,
    R: tl.tensor, V: tl.tensor, T: int, C: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """R and V are for backward, and may be absent."""
    row, pieces = own_row(T, C, BT), pieces_of(C)
    xs, vs = [mixed(N, S, MU, at, 0) for at in row], zeros(pieces, BT)
    for start in range(0, D, BH):
        hidden = start + tl.arange(0, BH)
        k = tl.maximum(linear(xs, pieces, weights.key, C, hidden, None, PRECISION), 0.0)
        vs = add_to_row(linear, ((k * k).to(xs[0].dtype),), (hidden,), weights.value, D, pieces, vs, PRECISION)
    xs = [mixed(N, S, MU, at, 1) for at in row]
    for i in tl.static_range(len(row)):
        r = linear(xs, pieces, weights.receptance, C, pieces[i], None, PRECISION)
        if R is not None:
            write(R, row[i], r)
            write(V, row[i], vs[i])
        _add(X, SCALE, Y, row[i], r, vs[i])


@triton.jit(do_not_specialize=SIZES)
def _add_gated(
    X: tl.tensor, SCALE: tl.tensor, Y: tl.tensor, R: tl.tensor, V: tl.tensor, T: int, C: tl.constexpr, BT: tl.constexpr
) -> None:
    row = own_row(T, C, BT)
    for i in tl.static_range(len(row)):
        _add(X, SCALE, Y, row[i], read(R, row[i]), read(V, row[i]))


@triton.jit(do_not_specialize=SIZES)
def _activate(
    K: tl.tensor, G: tl.tensor, GK: tl.tensor, T: int, D: tl.constexpr, PITCH: tl.constexpr, BT: tl.constexpr,
    BN: tl.constexpr,
) -> None:  # fmt: skip
    """relu(k)² in place, and given that one's gradient G, also k's."""
    at = unmasked(tl.program_id(0) // (D // BN), T, D, tl.program_id(0) % (D // BN) * BN + tl.arange(0, BN), BT)
    k = tl.maximum(read(K, at), 0.0, propagate_nan=tl.PropagateNan.ALL)
    write(K, at, k * k)
    if G is not None:
        write(GK, within(at, PITCH), 2 * k * read(G, at))


@triton.jit
def _through_gate(
    G: tl.tensor, SCALE: tl.tensor, R: tl.tensor, V: tl.tensor, GATED: tl.tensor, GKR: tl.tensor, at: Tile, D: int
) -> tl.tuple:
    """The gradients of v and r. The GATED one is a side of W_v's moments, and r's follows k's in the rows of GKR."""
    gate = sigmoid(read(R, at))
    gated = read(G, at) * gate
    gv = gated * vector(SCALE, at)
    gr = (gv * read(V, at) * (1 - gate)).to(R.dtype.element_ty)
    write(GATED, at, gated)
    write(GKR + D, within(at, D + at.width), gr)
    return gv.to(gr.dtype), gr


@triton.jit(do_not_specialize=SIZES)
def _channel_mix_backward(
    G: tl.tensor, SCALE: tl.tensor, R: tl.tensor, V: tl.tensor, N: tl.tensor, S: tl.tensor, MU: tl.tensor,
    GATED: tl.tensor, GKR: tl.tensor, HIDDEN: tl.tensor, weights: Weights, results: Results, T: int,
    C: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, pieces = own_row(T, C, BT), pieces_of(C)
    gvs: tl.tuple = ()
    grs: tl.tuple = ()
    for i in tl.static_range(len(row)):
        gv, gr = _through_gate(G, SCALE, R, V, GATED, GKR, row[i], D)
        gvs += (gv,)
        grs += (gr,)
    g_gates = [linear_back(grs, pieces, weights.receptance, C, own, None, PRECISION).to(gr.dtype) for own in pieces]
    xs, g_keys = [mixed(N, S, MU, at, 0) for at in row], zeros(pieces, BT)
    for start in range(0, D, BH):
        hidden = unmasked(tl.program_id(0), T, D, start + tl.arange(0, BH), BT)
        k = tl.maximum(linear(xs, pieces, weights.key, C, hidden.columns, None, PRECISION), 0.0)
        gk = (2 * k * linear_back(gvs, pieces, weights.value, D, hidden.columns, None, PRECISION)).to(xs[0].dtype)
        write(HIDDEN, hidden, k * k)
        write(GKR, within(hidden, D + C), gk)
        g_keys = add_to_row(linear_back, (gk,), (hidden.columns,), weights.key, C, pieces, g_keys, PRECISION)
    for i in tl.static_range(len(row)):
        g_gate = g_gates[i].to(tl.float32)
        g_slope = g_keys[i] * vector(MU, row[i]) + g_gate * vector(MU, row[i], 1)
        finish_backward(N, S, None, None, results, (row[i],), (g_keys[i] + g_gate,), (g_slope,), C)


@triton.jit(do_not_specialize=SIZES)
def _add_gated_backward(
    G: tl.tensor, SCALE: tl.tensor, R: tl.tensor, V: tl.tensor, N: tl.tensor, S: tl.tensor, MU: tl.tensor,
    GATED: tl.tensor, GKR: tl.tensor, XK: tl.tensor, GV: tl.tensor, T: int, C: tl.constexpr, D: tl.constexpr,
    BT: tl.constexpr,
) -> None:  # fmt: skip
    """Also mixes x_k again."""
    row = own_row(T, C, BT)
    for i in tl.static_range(len(row)):
        write(XK, row[i], mixed(N, S, MU, row[i], 0))
        gv, _ = _through_gate(G, SCALE, R, V, GATED, GKR, row[i], D)
        write(GV, row[i], gv)


def _activated(k: Tensor, g: Tensor | None = None, gk: Tensor | None = None) -> Tensor:
    T, D = k.shape
    tile = tiles.flat_tile(D)
    programs = tiles.blocks(T, tile["BT"]) * D // tile["BN"]
    launch(_activate, k, [tile], lambda _: programs, k, g, gk, T, D=D, PITCH=0 if gk is None else gk.stride(0))
    return k


def forward(residual: Tensor, scale: Tensor, source: Source, weights: Weights, keep: bool) -> list[Tensor]:
    """The result, and with `keep` r and v."""
    (n, s, mu, _), D, y = source, weights.key.shape[0], torch.empty_like(residual)
    if configs := tiles.matrix_tiles("channel mix", n, D):
        kept = [torch.empty_like(n) for _ in range(2 * keep)]
        over_pieces(_channel_mix, n, configs, residual, scale, n, s, mu, weights, y, *(kept or (None, None)), D=D)
        return [y, *kept]
    xk, xr = project.blends(source)
    r, v = times(xr, weights.receptance.T), times(_activated(times(xk, weights.key.T)), weights.value.T)
    over_pieces(_add_gated, n, None, residual, scale, y, r, v)
    return [y, r.view(n.shape), v.view(n.shape)] if keep else [y]


def backward(scale: Tensor, source: Source, weights: Weights, r: Tensor, v: Tensor, gy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of n and of s; then the parts of the moments of [gk, gr] with [base, slope], and of W_v's."""
    (n, s, mu, _), (D, C), T = source, weights.key.shape, tiles.tokens(source.n)
    results, gated, gkr = project.new_results(source), torch.empty_like(n), n.new_empty((T, D + C))
    arguments = gy, scale, r, v, n, s, mu, gated, gkr
    if configs := tiles.matrix_tiles("channel mix backward", n, D):
        hidden = n.new_empty((T, D))
        over_pieces(_channel_mix_backward, n, configs, *arguments, hidden, weights, results, D=D)
    else:
        xk, gv = pair = n.new_empty((2, T, C))
        over_pieces(_add_gated_backward, n, None, *arguments, xk, gv, D=D)
        hidden = _activated(times(xk, weights.key.T), times(gv, weights.value), gkr)
        times(gkr[:, :D], weights.key, out=xk)  # the pair is spent, and makes room for the blends' gradients
        times(gkr[:, D:], weights.receptance, out=gv)
        project.blends_backward(source, pair, results)
    return results.gn, results.gs, products.moments(gkr, results.factors), products.moments(gated, hidden)
