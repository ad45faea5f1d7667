"""CRM up to its scan, for a tile of a picture: one token for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .steps import crm_rows
from .steps.tile import whole_vectors

supports = whole_vectors


def forward(
    inputs: Sequence[Tensor], keep: bool, one_hot: object, dtype: torch.dtype, left: int, right: int
) -> list[Tensor]:
    top, total, weighted = crm_rows.sum_up(inputs, range(left, right), dtype).unbind(2)
    return [torch.stack([top + total.log(), weighted / total])]
