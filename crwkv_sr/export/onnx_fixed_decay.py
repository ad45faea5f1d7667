"""BiWKV in ONNX for a decay that does not shrink with the number of tokens, as a user's own mixer may have it.

The usual form's running sums carry a factor e^(wT), which would then overflow on a large picture.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import InputError
from .onnx_forms import States

_CHUNK = 32


def bi_wkv(w: Tensor, u: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
    """A matrix for each channel within chunks, and a `Scan` from either end across them."""
    if (w < 0).any():
        raise InputError("in ONNX, bi_wkv needs a decay of at least 0, or one that is divided by the number of tokens")
    (batch, tokens, channels), place = k.shape, torch.arange(_CHUNK)
    w, u, lag = w[:, None, None], u[:, None, None], (place[:, None] - place).abs()
    within = torch.where(lag == 0, u, -w * (lag - 1)).exp()
    from_start, to_end, across = (-w * place).exp(), (-w * place.flip(0)).exp(), (-w * _CHUNK).exp()

    weight = (k - k.amax(1, keepdim=True)).exp()
    terms = F.pad(torch.cat([weight * v, weight]), (0, 0, 0, -tokens % _CHUNK))
    chunks = terms.reshape(2 * batch, -1, _CHUNK, channels).permute(0, 3, 1, 2)
    sums = chunks @ within
    for leaving, arriving, reverse in ((to_end, from_start, False), (from_start, to_end, True)):
        updates = (chunks @ leaving.transpose(1, 2)).permute(2, 0, 1, 3)[..., None]
        states = States.apply(torch.zeros_like(updates[0]), torch.ones_like(updates) * across, updates, reverse)
        sums = sums + states[..., 0].permute(1, 2, 0, 3) @ arriving
    sums = sums.flatten(2).transpose(1, 2)[:, :tokens]
    return sums[:batch] / sums[batch:]
