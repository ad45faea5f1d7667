"""WKV6: on the matrix units for bfloat16, heads of 16 and one direction, and otherwise by the plain recurrence."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .runtime import card
from .runtime.tiles import LARGEST_HEAD
from .steps import wkv6_matrix, wkv6_recurrent


def _by_matrices(r: Tensor, bidirectional: bool) -> bool:
    return r.dtype == torch.bfloat16 and r.shape[3] == 16 and not bidirectional and card.has_matrix_units(r)


def supports(sizes: Mapping[str, int]) -> bool:
    return sizes["N"] <= LARGEST_HEAD


def scan_into(y: Tensor, inputs: Sequence[Tensor], keep: bool, bidirectional: bool, width: int) -> list[Tensor]:
    """Fills y, which may have a wider type than the inputs, and gives what is kept."""
    if _by_matrices(inputs[0], bidirectional):
        return wkv6_matrix.forward(y, inputs, keep, width)
    wkv6_recurrent.forward(y, inputs, bidirectional, width)
    return []


def forward(inputs: Sequence[Tensor], keep: bool, bidirectional: bool, width: int) -> list[Tensor]:
    y = torch.empty_like(inputs[2])
    return [y, *scan_into(y, inputs, keep, bidirectional, width)]


def kept(inputs: Sequence[Tensor], bidirectional: bool, width: int) -> list[Tensor]:
    return [wkv6_matrix.new_middles(inputs[0])] if _by_matrices(inputs[0], bidirectional) else []


def backward_into(
    gradients: Sequence[Tensor], spread: int, inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor,
    bidirectional: bool, width: int,
) -> Tensor:  # fmt: skip
    """Fills the gradients of r, k, v and w, whose tokens lie `spread` tokens apart. Gives the parts of u's."""
    if _by_matrices(inputs[0], bidirectional):
        return wkv6_matrix.backward_into(gradients, spread, inputs, kept[0], gy, width)
    return wkv6_recurrent.backward_into(gradients, spread, inputs, gy, bidirectional, width)


def backward(
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    gy: Tensor,
    needed: Sequence[bool],
    bidirectional: bool,
    width: int,
) -> list[Tensor]:
    gradients = [torch.empty_like(x) for x in inputs[:4]]
    return [*gradients, backward_into(gradients, 1, inputs, kept, gy, bidirectional, width).sum(0)]
