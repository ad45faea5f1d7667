"""Values that mark missing data: finding them, and what a network is shown in their place. Pictures are [C, H, W]."""

import math

import torch
from torch import Tensor

from crwkv_sr.inference.mirroring import SIGNED, mirrored

_SAMPLES = 2**16
_FEWEST = 32  # different values, for a gap beside them to mean anything; a drawing or a phantom has fewer
_USUAL_MARKS = (-9999, -32767, -32768)


def find_missing(picture: Tensor, nodata: float | None, valid: tuple[float, float] | None) -> Tensor | None:
    """Where it holds NaN, infinity or `nodata`; or, if that is None, what is plainly a mark and not in `valid`."""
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
    marks = _marks(values, least, most, picture.dtype) if nodata is None else [nodata]
    if nodata is None and valid is not None:
        marks = [mark for mark in marks if not valid[0] <= mark <= valid[1]]
    for mark in marks:
        if math.isfinite(mark) and (picture.is_floating_point() or (least <= mark <= most and mark % 1 == 0)):
            found = values == (mark if picture.is_floating_point() else int(mark))
            missing = found if missing is None else missing | found
    return missing if missing is not None and missing.any() else None


def _marks(values: Tensor, least: float, most: float, kind: torch.dtype) -> list[float]:
    """The extremes that lie far from all else, as -9999 does, or 0 and 65535 around a thermal camera's values."""
    if kind.is_floating_point and least >= -1 and most <= 1:
        return []
    step = math.ceil((values.numel() / _SAMPLES) ** 0.5)
    sample = values[:, ::step, ::step]
    others = sample[(sample > least) & (sample < most)]
    if len(others) < _FEWEST:
        return []
    low, high = torch.stack(others.aminmax()).tolist()
    span, full = high - low, 1e30 if kind.is_floating_point else torch.iinfo(kind).max
    marks = [least] * (least <= 0 and low - least > span * (1 / 4 if least in _USUAL_MARKS else 2))
    marks += [most] * (most >= full and most - high > 2 * span)
    if marks and (len(others.unique()) < _FEWEST or (kind == torch.uint16 and not (others % 257).any())):
        return []  # multiples of 257 are 8 bits widened to 16
    return marks


def filled(picture: Tensor, missing: Tensor) -> Tensor:
    """The picture mirrored into its gaps, which may differ from band to band. A band with nothing left is 0."""
    if missing.eq(missing[:1]).all() and not missing.all():
        return mirrored(picture, missing[0])
    bands = zip(picture.view(SIGNED.get(picture.dtype, picture.dtype)).split(1), missing, strict=True)
    planes = [torch.zeros_like(plane) if gaps.all() else mirrored(plane, gaps) for plane, gaps in bands]
    return torch.cat(planes).view(picture.dtype)
