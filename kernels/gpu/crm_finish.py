"""CRM after a scan that tiles share, whose result is one value for each row of the map."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .crm import projections
from .runtime import tiles
from .steps import gated_output

supports = tiles.supported


def forward(inputs: Sequence[Tensor], keep: bool, one_hot: str, dtype: torch.dtype) -> list[Tensor]:
    x, _, _, scale, *_, w_o, scanned = inputs
    _, s, (r,) = projections(inputs, slice(2, 3), one_hot, dtype)
    return [gated_output.forward(x, scale, r, s.copy_(scanned[:, :, None]), w_o.to(dtype))]  # s is spent
