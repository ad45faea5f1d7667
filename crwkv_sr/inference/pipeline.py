"""Running a recipe's steps on pictures of one size, each an [H, W, C] array or a tensor on any device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from crwkv_sr.inference import replay, transparency
from crwkv_sr.inference.judging import Judgement, is_neutral, judge
from crwkv_sr.inference.recipe import Steps, evaluating
from crwkv_sr.inference.resampling import StripResizer, resized_bands, resized_rows, store
from crwkv_sr.inference.stage import Stage
from crwkv_sr.inference.tiling.progress import Progress, Report
from crwkv_sr.inference.values import Values

__all__ = ["Judgement", "Report", "judge", "run", "run_together"]

_Pixels = TypeVar("_Pixels", np.ndarray, Tensor)
_RETRIES = 4


def run(
    steps: Steps, pixels: _Pixels, progress: Report | None = None, *, judgement: Judgement | None = None
) -> _Pixels:
    """Restore a picture, keeping its kind, dtype and device. The frames of one file share a `judgement`."""
    return run_together(steps, [pixels], progress, judgement=judgement)[0]


@torch.inference_mode()
def run_together(
    steps: Steps, pictures: Sequence[_Pixels], progress: Report | None = None, *, judgement: Judgement | None = None
) -> list[_Pixels]:
    """`run` for each of some pictures of one size. Small ones share the networks' calls."""
    if not pictures:
        return []
    size = pictures[0].shape[0], pictures[0].shape[1]
    stages = _stages(steps, size)
    canvases = [_Canvas(steps, stages, pixels, judgement or Judgement.of(steps, pixels)) for pixels in pictures]
    alike = defaultdict(list)
    for canvas in canvases:
        alike[canvas.values.peak, canvas.values.pixels.dtype, len(canvas.values.pixels)].append(canvas)
    count = min((stage.tiling.pictures for stage in stages), default=1)
    counter = Progress(progress, len(pictures) * sum(stage.tiles for stage in stages))
    with evaluating(steps.networks):
        for waiting in alike.values():
            for start in range(0, len(waiting), count):
                _restore_in_what_is_free(steps, stages, waiting[start : start + count], counter)
    return [canvas.finish() for canvas in canvases]


def _restore_in_what_is_free(steps: Steps, stages: list[Stage], group: list["_Canvas"], progress: Progress) -> None:
    """Other programs may hold most of a card. If it runs out of memory, the pictures start again in less of it."""
    done, tiles = progress.done, [stage.tiles for stage in stages]
    for _ in range(_RETRIES):
        with suppress(torch.OutOfMemoryError):
            return _restore(steps, stages, group, progress, tiles)
        replay.forget()
        for canvas in group:
            canvas.filled = 0
        progress.done, stages = done, [replace(stage, share=stage.share / 4) for stage in stages]
    _restore(steps, stages, group, progress, tiles)


def _stages(steps: Steps, size: tuple[int, int]) -> list[Stage]:
    stages: list[Stage] = []
    if steps.settings.overall_strength:
        for net, strength in zip(steps.networks, steps.strengths, strict=True):
            if strength or net.upscale > 1:
                stages.append(Stage(net, strength, steps.settings, *(stages[-1].size if stages else size)))
    return stages


def _restore(steps: Steps, stages: list[Stage], group: list["_Canvas"], progress: Progress, tiles: list[int]) -> None:
    """Fill the canvases. Each network judges its whole input, which is not rounded; only the last gives strips."""
    pictures, peak = [canvas.values.pixels for canvas in group], group[0].values.peak
    x = torch.stack(pictures) if len(group) > 1 else pictures[0][None]
    if not stages:
        for strip in resized_bands(x.flatten(0, 1), steps.size):
            _hand_out(strip / peak, group)
        return
    *earlier, last = stages
    for stage, worth in zip(earlier, tiles, strict=False):
        progress.stage = Fraction(len(group) * worth)
        x, peak = _whole_result(stage, x, peak, group, progress), 1
    progress.stage = Fraction(len(group) * tiles[-1])
    resizer = None if last.size == steps.size else StripResizer(last.size[0], steps.size)
    for strip in last.strips(x, peak, progress):
        planes = _clipped(strip, group).flatten(0, 1)
        _hand_out(resizer.add(planes) if resizer else planes, group)


def _whole_result(stage: Stage, x: Tensor, peak: float, group: list["_Canvas"], progress: Progress) -> Tensor:
    """It stays on the network's card if it takes little of that, and else waits in the host's memory."""
    shape, top = (len(x), stage.bands_from(x.shape[1]), *stage.size), 0
    whole = torch.empty(shape, dtype=torch.float32, device=stage.device if stage.holds(math.prod(shape)) else "cpu")
    for strip in stage.strips(x, peak, progress):
        whole[:, :, top : top + strip.shape[2]] = _clipped(strip, group)
        top += strip.shape[2]
    return whole


def _clipped(strip: Tensor, group: list["_Canvas"]) -> Tensor:
    """[B, C, rows, W], with each picture kept to its range."""
    for canvas, part in zip(group, strip, strict=True):
        canvas.values.clip_(part)
    return strip


def _hand_out(planes: Tensor, group: list["_Canvas"]) -> None:
    if planes.numel():
        for canvas, part in zip(group, planes.chunk(len(group)), strict=True):
            canvas.add(part)


class _Canvas:
    """One picture: the `values` that the networks are to see, and its result."""

    def __init__(self, steps: Steps, stages: list[Stage], pixels: np.ndarray | Tensor, judgement: Judgement) -> None:
        self._steps, self._has_alpha, self._is_array = steps, judgement.has_alpha, isinstance(pixels, np.ndarray)
        self._pixels = torch.as_tensor(pixels)
        colours = transparency.visible_colours(self._pixels, steps.size) if self._has_alpha else self._pixels
        stored = colours.shape[2]
        if judgement.may_be_grey and is_neutral(colours):
            colours = colours[..., :1]  # a black-and-white photo saved as RGB must not come back tinted
        bands = colours.shape[2]
        for stage in stages:
            bands = stage.bands_from(bands)
        self.values = Values(colours.permute(2, 0, 1), judgement.value_range, judgement.nodata)
        self._bands, self._strength = max(bands, stored), steps.settings.overall_strength if stages else 1
        self.filled = 0  # rows
        shape = *steps.size, self._bands + self._has_alpha
        if isinstance(pixels, np.ndarray):  # NumPy asks for large pages
            self._result = torch.from_numpy(np.empty(shape, pixels.dtype))
        else:
            self._result = pixels.new_empty(shape)

    def add(self, strip: Tensor) -> None:
        """Take the next rows, [C, rows, W] in the networks' units, and use them up."""
        size, values, top = self._steps.size, self.values, self.filled
        rows = range(top, top + strip.shape[1])
        self.filled = rows.stop
        if self._strength < 1:
            plain = resized_rows(values.pixels, size, rows, device=strip.device) / values.peak
            strip = torch.lerp(plain, strip, self._strength)
        if values.excess is not None:
            strip += resized_rows(values.excess, size, rows, device=strip.device)
        store(values.stored(strip, top, size[0]).expand(self._bands, -1, -1), self._result[top:])

    def finish(self) -> Any:
        if self._has_alpha:
            transparency.add_alpha(self._result, self._pixels)
        return self._result.numpy() if self._is_array else self._result
