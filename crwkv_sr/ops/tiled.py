"""The fused operators of the CPU. Each function here is the definition that its kernels are tested against.

Maps are [B, H, W, C]. C and the hidden width D are multiples of 16, and a shift is a depthwise kernel of odd size K.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from . import fused, portable
from .backends import available_backends, is_fused
from .tiled_operator import LANES, TiledOperator

_HAVE_NUMBA = "numba" in available_backends("cpu")


def takes(x: Tensor, channel_axis: int = -1) -> bool:
    """Whether these operators are to be used on x. Elsewhere the layers run their equations as written."""
    if not x.is_cpu or x.dtype != torch.float32 or x.shape[channel_axis] % LANES:
        return False
    return is_fused() and not torch.is_autocast_enabled("cpu") and _HAVE_NUMBA


def _operator(axes: str, output_axes: str = "BHWC") -> Callable[[Callable[..., list[Tensor]]], TiledOperator]:
    return partial(TiledOperator, axes=axes, output_axes=output_axes)


@_operator("BHWC C C")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [F.layer_norm(x, weight.shape, weight, bias)]


@_operator("2C33 C11 C33 C55 C77 6", "C77")
def fold(fixed: Tensor, k1: Tensor, k3: Tensor, k5: Tensor, k7: Tensor, weights: Tensor) -> list[Tensor]:
    return [fused.fold([fixed[0], k1, k3, k5, k7, fixed[1]], weights)]


@_operator("BHWC CKK PC PCC MC")
def project(x: Tensor, kernel: Tensor, mu: Tensor, weights: Tensor, modulation: Tensor) -> list[Tensor]:
    """Up to five projections. `modulation` has no rows for CRM; for VRSM, α, β and the last projection's bias."""
    shifted = fused.depthwise(x, kernel)
    if len(modulation) == 0:
        return list(map(F.linear, fused.mix(x, shifted, mu), weights))
    alpha, beta, bias = modulation
    *others, last = map(F.linear, fused.modulate(x, shifted, mu, alpha, beta), weights)
    return [*others, last + bias]


@_operator("BHWC BHWC C C")
def bi_wkv_map(k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> list[Tensor]:
    """CRM's use of `bi_wkv`, with no views or divisions for autograd to record."""
    tokens = k.shape[1] * k.shape[2]
    return [portable.bi_wkv(w / tokens, u / tokens, k.flatten(1, 2), v.flatten(1, 2)).reshape(v.shape)]


@_operator("BHWC BHWC BHWC BHWC GN")
def wkv6_map(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, bidirectional: bool, columns: bool) -> list[Tensor]:
    """`wkv6` for G heads of N, along the rows or down the columns, with no views for autograd to record."""
    r4, k4, v4, w4 = (x.flatten(1, 2).unflatten(2, u.shape) for x in (r, k, v, w))
    return [portable.wkv6(r4, k4, v4, w4, u, bidirectional, r.shape[2] if columns else 1).reshape(r.shape)]


@_operator("BHWC C BHWC BHWC CC")
def gated_output(residual: Tensor, scale: Tensor, r: Tensor, v: Tensor, weight: Tensor) -> list[Tensor]:
    return [residual + scale * F.linear(fused.gate(r, v), weight)]


@_operator("BHWC BHWC BHWC BHWC BHWC BHWC 8C")
def merge_scans(
    residual: Tensor, x: Tensor, o1: Tensor, o2: Tensor, g1: Tensor, g2: Tensor, vectors: Tensor
) -> list[Tensor]:
    scale, gamma1, gamma2, gamma3, gamma4, gamma5, weight, bias = vectors
    scanned = F.layer_norm(gamma2 * o1 + gamma3 * o2, weight.shape, weight, bias)
    return [residual + scale * fused.gate(gamma4 * g1 + gamma5 * g2, gamma1 * x + scanned)]


@_operator("BHWC C C C CKK 2C DC CD CC")
def channel_mix(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    scale: Tensor,
    kernel: Tensor,
    mu: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    w_r: Tensor,
) -> list[Tensor]:
    normed = F.layer_norm(x, gain.shape, gain, bias)
    xk, xr = fused.mix(normed, fused.depthwise(normed, kernel), mu)
    return [x + scale * fused.gate(F.linear(xr, w_r), F.linear(fused.squared_relu(F.linear(xk, w_k)), w_v))]
