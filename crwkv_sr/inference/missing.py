"""Values that mark missing data: finding them, and what a network is shown in their place. Pictures are [C, H, W]."""

import math

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 2**16
_FEWEST = 256  # values, for a gap among them to mean anything
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}  # torch can do little with the unsigned types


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
    """The picture mirrored into its gaps, so that these have no edge and the noise of their surroundings."""
    kind, masks = picture.dtype, missing.numpy(force=True)
    planes = picture.view(_SIGNED.get(kind, kind)).clone(memory_format=torch.contiguous_format)
    for band, (plane, mask) in enumerate(zip(planes.flatten(1), masks, strict=True)):
        if mask.all():
            plane.zero_()
        elif mask.any():
            if band == 0 or not np.array_equal(mask, masks[band - 1]):
                gaps, sources = (torch.from_numpy(places).to(plane.device) for places in _mirror_images(mask))
            plane[gaps] = plane[sources]
    return planes.view(kind)


def _mirror_images(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat index of each gap, and of the place as far behind the nearest edge; the edge's if that is no use."""
    import cv2

    mask, (height, width) = np.ascontiguousarray(mask), mask.shape
    _, labels = cv2.distanceTransformWithLabels(mask.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    gaps, edges = np.flatnonzero(mask), np.flatnonzero(~mask)[np.asarray(labels, np.int32)[mask] - 1]
    rows, columns = (
        side - 1 - np.abs((2 * edge - gap) % max(2 * side - 2, 1) - (side - 1))  # folded back into the picture
        for edge, gap, side in zip(divmod(edges, width), divmod(gaps, width), (height, width), strict=True)
    )
    return gaps, np.where(mask[rows, columns], edges, rows * width + columns)
