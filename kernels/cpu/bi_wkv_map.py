"""BiWKV on maps [B, H, W, C], with w and u given for the whole map."""

from collections.abc import Sequence

from torch import Tensor

from . import bi_wkv


def forward(k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> list[Tensor]:
    T = k.shape[1] * k.shape[2]
    return [bi_wkv.forward(w / T, u / T, k.flatten(1, 2), v.flatten(1, 2)).view_as(v)]


def backward(inputs: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    k, v, w, u = inputs
    T = k.shape[1] * k.shape[2]
    gw, gu, gk, gv = bi_wkv.backward(w / T, u / T, k.flatten(1, 2), v.flatten(1, 2), gradients[0].flatten(1, 2))
    return [gk.view_as(k), gv.view_as(v), gw / T, gu / T]
