"""CRM after its scan, for a tile of a picture: each row takes what the whole picture's scan gave it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .steps import crm_rows
from .steps.tile import whole_vectors

supports = whole_vectors


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: object, dtype: torch.dtype) -> list[Tensor]:
    return [crm_rows.finish(inputs[:-1], inputs[-1], dtype)]
