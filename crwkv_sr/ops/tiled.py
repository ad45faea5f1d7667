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


def _operator(axes: str, *, output: str = "BHWC", kept: str = "") -> Callable[[Callable[..., Tensor]], TiledOperator]:
    return partial(TiledOperator, axes=axes, output=output, kept=kept)


@_operator("BHWC C C")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


@_operator("2C33 C11 C33 C55 C77 6", output="C77")
def fold(fixed: Tensor, k1: Tensor, k3: Tensor, k5: Tensor, k7: Tensor, weights: Tensor) -> Tensor:
    return fused.fold([fixed[0], k1, k3, k5, k7, fixed[1]], weights)


@_operator("BHWC C C C CKK 3C 3CC C C CC", kept="BHWC " * 5)
def crm(
    x: Tensor, gain: Tensor, bias: Tensor, scale: Tensor, kernel: Tensor, mu: Tensor, weights: Tensor,
    w: Tensor, u: Tensor, w_o: Tensor,
) -> Tensor:  # fmt: skip
    normed, tokens = F.layer_norm(x, gain.shape, gain, bias), x.shape[1] * x.shape[2]
    k, v, r = map(F.linear, fused.mix(normed, fused.depthwise(normed, kernel), mu), weights)
    scanned = portable.bi_wkv(w / tokens, u / tokens, k.flatten(1, 2), v.flatten(1, 2))
    return x + scale * F.linear(fused.gate(r, scanned.reshape(x.shape)), w_o)


@_operator("BHWC C C C EE C C", kept="BHWC BHWC BHWC BHFE BHFE")
def fmix(
    x: Tensor, gain: Tensor, bias: Tensor, scale: Tensor, weight: Tensor, out_gain: Tensor, out_bias: Tensor
) -> Tensor:
    """With E = 2C."""
    normed = F.layer_norm(x, gain.shape, gain, bias)
    filtered = fused.filter_frequencies(normed, partial(F.linear, weight=weight))
    return x + scale * F.layer_norm(F.gelu(normed) * filtered, gain.shape, out_gain, out_bias)


@_operator("BHWC C C 5CC 8C CKK 5C 3C GN CKK 5C 3C GN", kept="BHWC " * 13)
def vrsm(
    x: Tensor, gain: Tensor, bias: Tensor, weights: Tensor, vectors: Tensor,
    kernel1: Tensor, mu1: Tensor, modulation1: Tensor, u1: Tensor,
    kernel2: Tensor, mu2: Tensor, modulation2: Tensor, u2: Tensor, bidirectional: bool,
) -> Tensor:  # fmt: skip
    """With G heads of N channels."""
    normed = F.layer_norm(x, gain.shape, gain, bias)

    def scan(kernel: Tensor, mu: Tensor, modulation: Tensor, u: Tensor, width: int) -> tuple[Tensor, Tensor]:
        alpha, beta, decay = modulation
        r, k, v, g, w = map(F.linear, fused.modulate(normed, fused.depthwise(normed, kernel), mu, alpha, beta), weights)
        r, k, v, w = (p.flatten(1, 2).unflatten(2, u.shape) for p in (r, k, v, w + decay))
        return portable.wkv6(r, k, v, w, u, bidirectional, width).reshape(x.shape), g

    (o1, g1), (o2, g2) = scan(kernel1, mu1, modulation1, u1, 1), scan(kernel2, mu2, modulation2, u2, x.shape[2])
    scale, gamma1, gamma2, gamma3, gamma4, gamma5, scan_gain, scan_bias = vectors
    scanned = F.layer_norm(gamma2 * o1 + gamma3 * o2, gain.shape, scan_gain, scan_bias)
    return x + scale * fused.gate(gamma4 * g1 + gamma5 * g2, gamma1 * normed + scanned)


@_operator("BHWC C C C CKK 2C DC CD CC", kept="BHWC DC CD CC")
def channel_mix(
    x: Tensor, gain: Tensor, bias: Tensor, scale: Tensor, kernel: Tensor, mu: Tensor,
    w_k: Tensor, w_v: Tensor, w_r: Tensor,
) -> Tensor:  # fmt: skip
    normed = F.layer_norm(x, gain.shape, gain, bias)
    xk, xr = fused.mix(normed, fused.depthwise(normed, kernel), mu)
    return x + scale * fused.gate(F.linear(xr, w_r), F.linear(fused.squared_relu(F.linear(xk, w_k)), w_v))
