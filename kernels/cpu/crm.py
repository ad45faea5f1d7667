"""CRM with its norm and residual sum, as one call each way: on small maps, calls cost as much as the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import bi_wkv, gated_output, layer_norm, project, shift, shift_backward
from .tile import Sums, transposed


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    x, gain, bias, scale, kernel, mu, weights, w, u, w_o = inputs
    T = x.shape[1] * x.shape[2]
    normed = layer_norm.normalise(x, gain, bias)
    k, v, r = project.forward(normed, kernel, mu, transposed(weights))
    kept = [normed, k, v] if keep else []
    del normed  # this and the next lower the peak memory
    scanned = bi_wkv.forward(w / T, u / T, k, v)
    del k, v
    return [gated_output.forward(x, scale, r, scanned, w_o), *kept, r, scanned]


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    (x, gain, _, scale, kernel, mu, weights, w, u, w_o), (normed, k, v, r, scanned) = inputs, kept
    T, sums = x.shape[1] * x.shape[2], Sums(shift.tile_count(x), inputs[1:])
    g_gain, g_bias, g_scale, g_kernel, g_mu, g_weights, g_w, g_u, g_w_o = sums.parts
    gr, g_scanned = gated_output.backward(scale, r, scanned, w_o, gy, g_scale, g_w_o, sums)
    gw, gu, gk, gv = bi_wkv.backward(w / T, u / T, k, v, g_scanned)
    torch.div(gw, T, out=g_w)
    torch.div(gu, T, out=g_u)
    gx, gs = project.backward(normed, kernel, (mu, weights), (gk, gv, gr), (g_mu, g_weights), sums)
    shift_backward.backward(normed, kernel, gs, gx, g_kernel, (x, gain, gy, g_gain, g_bias), sums, learned=needed[4])
    return [gx, sums.total()]
