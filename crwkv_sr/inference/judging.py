"""What is decided about a picture before the networks see it, and once for all the frames of a file."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from crwkv_sr.inference.recipe import Steps
from crwkv_sr.inference.values import Range, Values

_FRAMES = 16  # at most, evenly spread, show a file's levels
_PATCHES, _SIDE = 12, 24  # each by so many squares down and across, of this side


@dataclass(frozen=True)
class Judgement:
    has_alpha: bool
    may_be_grey: bool  # an RGB picture without colour is then restored as grey
    value_range: Range | None  # None leaves it to each picture
    nodata: float | None

    @classmethod
    def of(
        cls, steps: Steps, pixels: np.ndarray | Tensor, alpha: bool | None = None, nodata: float | None = None
    ) -> "Judgement":
        """For one picture. The last of 2 or 4 channels is alpha, unless signed or a network takes just as many."""
        channels, kind = pixels.shape[2], torch.as_tensor(pixels[:0]).dtype
        if alpha is None:
            is_taken = any(net.in_channels == channels for net in steps.networks)
            alpha = channels in (2, 4) and not is_taken and (kind.is_floating_point or not kind.is_signed)
        given = steps.settings.nodata
        return cls(alpha, channels - alpha == 3, steps.value_range, nodata if given is None else given)


def is_neutral(colours: Tensor) -> bool:
    """Whether the three colours of [H, W, C] are the same."""
    return all(torch.equal(part[..., 0], part[..., c]) for part in (colours[::16], colours) for c in (1, 2))


@torch.inference_mode()
def judge(
    steps: Steps, frames: Iterable[np.ndarray | Tensor], *, alpha: bool | None = None, nodata: float | None = None
) -> Judgement:
    """For all the frames of a file, so that they do not flicker. They are read only while they can change anything."""
    samples: list[Tensor] = []
    stride = 1
    for number, frame in enumerate(map(torch.as_tensor, frames)):
        if number == 0:
            found = Judgement.of(steps, frame, alpha, nodata)
            has_levels = found.value_range is not None or frame.dtype == torch.uint8
        found = replace(found, may_be_grey=found.may_be_grey and is_neutral(frame))
        if has_levels and not found.may_be_grey:
            break
        if not has_levels and number % stride == 0:
            samples.append(_sample(frame[..., : frame.shape[2] - found.has_alpha]))
            if len(samples) > _FRAMES:
                samples, stride = samples[::2], 2 * stride
    if len(samples) < 2:
        return found
    levels = Values(torch.cat(samples).permute(2, 0, 1), None, found.nodata).levels
    return replace(found, value_range=(min(band.black for band in levels), max(band.white for band in levels)))


def _sample(frame: Tensor) -> Tensor:
    """Squares from all over a frame, joined into a small picture whose size is the same for any frame."""
    for axis, size in enumerate(frame.shape[:2]):
        starts = torch.linspace(0, max(size - _SIDE, 0), _PATCHES, device=frame.device).long()
        frame = frame.index_select(axis, (starts[:, None] + torch.arange(_SIDE, device=frame.device)).flatten() % size)
    return frame
