"""What a result owes its input, whatever the network drew: a flat area stays flat, and no colour appears from nowhere.

A network's scans reach across the picture, so an object leaves a trace of a level or two in the emptiness around it.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_FLAT = 4  # pixels to each side: wider than a JPEG's block, which may be flat where the picture was not
_NEAR = 2  # pixels to each side, whose colours a result may take
_OVERSHOOT = 0.5  # of those colours' range, since an edge that gets sharper leaves it
_RED, _GREEN, _BLUE = 0.299, 0.587, 0.114


def hold_(strip: Tensor, top: int, x: Tensor, peak: float) -> None:
    """Hold the result's rows from `top` on, [B, C, s rows, s W], to the input x / peak, [B, C, H, W] of any type."""
    scale = strip.shape[3] // x.shape[3]
    first, stop = top // scale - _FLAT, (top + strip.shape[2]) // scale + _FLAT
    window = x[:, :, max(first, 0) : stop].to(strip.device).float().contiguous() / peak
    window = F.pad(window, (_FLAT, _FLAT, max(-first, 0), max(stop - x.shape[2], 0)), "replicate")
    lines = strip.unflatten(2, (-1, scale))  # those of one input row share their bounds

    def spread(planes: Tensor) -> Tensor:
        return planes.repeat_interleave(scale, 3)[:, :, :, None]

    # A denoiser must leave the colours nearby, to remove blotches that are wider.
    if scale > 1 and x.shape[1] == 3:
        near = _chroma(_inner(window, _FLAT - _NEAR))
        low, high = -_greatest(-near, 2 * _NEAR + 1), _greatest(near, 2 * _NEAR + 1)
        slack, drawn = _OVERSHOOT * (high - low), _chroma(lines)
        red, blue = drawn.clamp(spread(low - slack), spread(high + slack)).sub_(drawn).unbind(1)
        lines[:, 0] += red
        lines[:, 2] += blue
        lines[:, 1].sub_(red, alpha=_RED / _GREEN).sub_(blue, alpha=_BLUE / _GREEN)

    corner = window[:, :, :-1, :-1]
    changes = (corner != window[:, :, 1:, :-1]) | (corner != window[:, :, :-1, 1:]) | (corner != window[:, :, 1:, 1:])
    uneven = _greatest(changes.view(torch.uint8).amax(1, keepdim=True), 2 * _FLAT)
    if not uneven.all():
        torch.where(spread(uneven).bool(), lines, spread(_inner(window, _FLAT)), out=lines)


def _inner(planes: Tensor, margin: int) -> Tensor:
    return planes[:, :, margin:-margin, margin:-margin]


def _chroma(rgb: Tensor) -> Tensor:
    """Red and blue, each less the luma, along the second axis. Both are exactly 0 for grey."""
    both = rgb[:, ::2] - rgb[:, 1:2]
    return both.sub_(torch.add(both[:, :1] * _RED, both[:, 1:], alpha=_BLUE))


def _greatest(planes: Tensor, side: int) -> Tensor:
    """In each square of this side."""
    for axis in 2, 3:
        covered = 1
        while (step := min(covered, side - covered)) > 0:
            length = planes.shape[axis] - step
            planes = torch.maximum(planes.narrow(axis, 0, length), planes.narrow(axis, step, length))
            covered += step
    return planes
