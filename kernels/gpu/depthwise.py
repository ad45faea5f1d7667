"""A shift on its own, for the branches that are not fused."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .runtime.tiles import LARGEST_KERNEL
from .steps import correlate


def supports(sizes: Mapping[str, int]) -> bool:
    return sizes["K"] <= LARGEST_KERNEL


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    return [correlate.forward(inputs[0], inputs[1])]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    x, kernel = inputs
    gx = correlate.forward(gy, kernel, turned=True)
    if not needed[1]:
        return [gx, x.new_zeros(kernel.numel(), dtype=torch.float32)]
    return [gx, correlate.kernel_parts(x, gy, kernel.shape[-1]).sum(1).T.flatten()]
