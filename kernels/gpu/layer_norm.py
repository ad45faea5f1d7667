"""LayerNorm on its own, for the branches that are not fused."""

from collections.abc import Sequence

from torch import Tensor

from .runtime import tiles
from .steps import norm

supports = tiles.supported


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    x, gain, bias = inputs
    return [norm.forward(x, gain, bias, x.dtype)]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    gx, parts = norm.backward(inputs[0], inputs[1], [gy])
    return [gx, parts.sum(0).flatten()]
