"""Values that mark missing data: finding them, and what a network is shown in their place. Pictures are [C, H, W]."""

import math

import torch
from torch import Tensor

from crwkv_sr.inference.mirroring import SIGNED, mirrored

_SAMPLES = 2**16
_FEWEST = 256  # values, for a gap among them to mean anything


def find_missing(picture: Tensor, nodata: float | None = None) -> Tensor | None:
    """Where the picture holds NaN, infinity or `nodata`; or, if that is not given, a value that is plainly a mark."""
    if picture.dtype == torch.uint8 and nodata is None:
        return None
    values = (
        picture if picture.is_floating_point() else picture.to(torch.int32 if picture.itemsize < 4 else torch.int64)
    )
    least, most = torch.stack([values.amin(), values.amax()]).tolist()
    missing = None
    if not math.isfinite(least) or not math.isfinite(most):
        missing = ~values.isfinite()
        ends = values.masked_fill(missing, math.inf).amin(), values.masked_fill(missing, -math.inf).amax()
        least, most = torch.stack(ends).tolist()
    for mark in _marks(values, least, most, picture.dtype) if nodata is None else [nodata]:
        if math.isfinite(mark) and (picture.is_floating_point() or (least <= mark <= most and mark % 1 == 0)):
            found = values == (mark if picture.is_floating_point() else int(mark))
            missing = found if missing is None else missing | found
    return missing if missing is not None and missing.any() else None


def _marks(values: Tensor, least: float, most: float, kind: torch.dtype) -> list[float]:
    """The extremes that lie far from all else, as -9999 does, or 0 and 65535 around a thermal camera's values."""
    if (kind.is_floating_point and least >= -1 and most <= 1) or values.numel() < _FEWEST:
        return []
    step = math.ceil((values.numel() / _SAMPLES) ** 0.5)
    sample = values[:, ::step, ::step]
    others = sample[(sample > least) & (sample < most)]
    if len(others) < _FEWEST // 4 or (kind == torch.uint16 and not (others % 257).any()):  # a drawing, or 8 bits
        return []
    low, high = torch.stack(others.aminmax()).tolist()
    span, full = high - low, 1e30 if kind.is_floating_point else torch.iinfo(kind).max
    below = least <= 0 and low - least > (span / 2 if least < 0 else 2 * span)
    above = most >= full and most - high > 2 * span
    return [least] * (span > 0 and below) + [most] * (span > 0 and above)


def filled(picture: Tensor, missing: Tensor) -> Tensor:
    """The picture mirrored into its gaps, which may differ from band to band. A band with nothing left is 0."""
    if missing.eq(missing[:1]).all() and not missing.all():
        return mirrored(picture, missing[0])
    bands = zip(picture.view(SIGNED.get(picture.dtype, picture.dtype)).split(1), missing, strict=True)
    planes = [torch.zeros_like(plane) if gaps.all() else mirrored(plane, gaps) for plane, gaps in bands]
    return torch.cat(planes).view(picture.dtype)
