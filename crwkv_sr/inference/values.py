"""The one rule that maps a picture's stored values to a network's 0..1 and back: in training, scoring and restoring.

It looks at the input alone, which is all that restoring has. Pictures are [C, H, W] tensors without alpha, of any
type, strides and device. docs/data.md states the rule.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crwkv_sr.errors import InputError
from crwkv_sr.inference.missing import filled, find_missing

Range = tuple[float, float]

_BLOCK, _BLOCKS = 4, 2**14  # a picture is judged by about this many squares of this side, whose means hold little noise
_RARE = 1e-4  # the share of the values at either end that may be hot pixels
_MARGIN = 0.25  # beyond black and white, up to which a network is shown the values; heavy noise widens it
_HEADROOM = 1 / 8  # at either end of a picture that is stretched
_BAND_VALUES = 2**21  # converted at a time


class Levels(NamedTuple):
    """In stored units."""

    black: float  # what a network sees as 0
    white: float  # and as 1
    floor: float  # values beyond these two go round the network: a hot pixel, the sun, or bone outside a CT window
    ceiling: float
    low: float  # the result's range
    high: float

    @property
    def span(self) -> float:
        return self.white - self.black

    def within(self, low: float, high: float, kind: torch.dtype) -> "Levels":
        """With this range for the result, as far as `kind` holds it."""
        held = torch.finfo(kind) if kind.is_floating_point else torch.iinfo(kind)
        return self._replace(low=max(low, held.min), high=min(high, held.max))


def checked_range(value_range: Sequence[float] | None) -> Range | None:
    if value_range is None:
        return None
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -1e38 < low < high < 1e38:
        raise InputError(f"a range of values is two numbers, the lower one first, not {value_range}")
    return low, high


class Values:
    """A network is given `pixels / peak`. `excess`, if any, is added to its result, and `stored` takes that back.

    For an ordinary picture `pixels` is the picture itself. `levels` has one entry for grey and RGB, else one a band.
    """

    def __init__(self, picture: Tensor, value_range: Range | None = None, nodata: float | None = None) -> None:
        self._picture, self._nodata = picture, nodata
        self.missing = find_missing(picture, nodata, value_range)
        pixels = picture if self.missing is None else filled(picture, self.missing)
        self.levels = [_find_levels(part, value_range) for part in pixels.split(3 if len(pixels) == 3 else 1)]
        self.excess: Tensor | None = None
        beyond = any(band.low < band.floor or band.high > band.ceiling for band in self.levels)
        if not beyond and {band[:2] for band in self.levels} == {(0, self.levels[0].white)}:
            self.pixels, self.peak = pixels, self.levels[0].white
            return
        self.pixels, self.peak = to_network(pixels, self.levels), 1.0
        if beyond:
            self.excess = to_network(pixels, self.levels, clipped=False).sub_(self.pixels)

    @property
    def extent(self) -> Range:
        """From the lowest black to the highest white."""
        return min(band.black for band in self.levels), max(band.white for band in self.levels)

    def clip_(self, strip: Tensor) -> Tensor:
        """Keep a network's result, [C, rows, W], to the picture's range, before another network takes it."""
        low = [(band.low - band.black) / band.span for band in self.levels]
        high = [(band.high - band.black) / band.span for band in self.levels]
        return strip.clamp_(_per_band(low, strip), _per_band(high, strip))

    def stored(self, strip: Tensor, top: int = 0, height: int | None = None) -> Tensor:
        """The float32 rows from `top` on of a result of `height` rows, in the picture's own units and type.

        What was missing is missing again, and nothing else is. `strip` is used up.
        """
        kind = self._picture.dtype
        black, _, _, _, low, high = zip(*self.levels, strict=True)
        result = strip.to(_exact(kind))
        result.mul_(_per_band([band.span for band in self.levels], result))
        if any(black):
            result.add_(_per_band(black, result))
        result.clamp_(_per_band(low, result), _per_band(high, result))
        if not kind.is_floating_point:
            result.round_()
        if self._nodata is not None and min(low) <= self._nodata <= max(high):
            beside = _beside(self._nodata, kind, 1 if self._nodata < max(high) else -1)
            result.masked_fill_(result == self._nodata, beside)
        if self.missing is not None:
            rows = _nearest(self._picture.shape[1], height or strip.shape[1])[top : top + strip.shape[1]]
            columns = _nearest(self._picture.shape[2], strip.shape[2])
            first, last = int(rows[0]), int(rows[-1]) + 1
            missing, marks = (
                whole[:, first:last].to(result.device, dtype)[:, rows - first][..., columns]
                for whole, dtype in ((self.missing, torch.bool), (self._picture, result.dtype))
            )
            result = marks.where(missing, result)
        return result.to(kind)


def to_network(pixels: Tensor, levels: Sequence[Levels], *, clipped: bool = True) -> Tensor:
    """`pixels` as float32 in a network's units. A target is mapped by the `levels` of its input."""
    result = torch.empty_like(pixels, dtype=torch.float32)
    black, _, floor, ceiling, _, _ = zip(*levels, strict=True)
    for source, target in zip(_bands_of_rows(pixels), _bands_of_rows(result), strict=True):
        part = source.to(_exact(pixels.dtype), copy=True)
        if clipped:
            part.clamp_(_per_band(floor, part), _per_band(ceiling, part))
        span = _per_band([band.span for band in levels], part)
        target.copy_(part.sub_(_per_band(black, part)).div_(span))
    return result


def _find_levels(pixels: Tensor, given: Range | None) -> Levels:
    if pixels.dtype == torch.uint8 and given is None:
        return Levels(0, 255, 0, 255, 0, 255)
    survey = _survey(pixels)
    black, white = given or _usual_range(survey, pixels.dtype) or _own_range(survey)
    margin = max(_MARGIN * (white - black), 6 * survey.noise)
    levels = Levels(black, white, black - margin, white + margin, black, white)
    return levels.within(min(black, survey.least), max(white, survey.most), pixels.dtype)


class _Survey(NamedTuple):
    least: float
    most: float
    bottom: float  # the same without the rare values
    top: float
    darkest: float  # and without the noise
    brightest: float
    dark: float  # a hundredth of the picture is darker
    bright: float  # and a tenth brighter
    noise: float  # its standard deviation, with that of the finest texture
    off_grid: float  # how far the values are from those of an 8-bit picture that was converted, in its levels


def _survey(pixels: Tensor) -> _Survey:
    exact = _exact(pixels.dtype)
    ends = torch.stack([torch.stack(part.to(exact).aminmax()) for part in _bands_of_rows(pixels)])
    step = max(_BLOCK, math.ceil((pixels.numel() / _BLOCKS) ** 0.5))
    height, width = (min(side, _BLOCK) for side in pixels.shape[1:])
    blocks = pixels.unfold(1, height, step).unfold(2, width, step).to(exact).reshape(-1, height * width)
    means, values = blocks.mean(1).sort().values, blocks.flatten()
    noise = 1.5 * (blocks[:, 0] - blocks.mean(1)).abs().median()
    rare = int(len(values) * _RARE) + 1
    bottom, top = (values.topk(rare, largest=largest).values[-1] for largest in (False, True))
    lowest, dark, bright, highest = (means[round(share * (len(means) - 1))] for share in (_RARE, 0.01, 0.9, 1 - _RARE))
    # Stars and thin lines are lost in the means, so single values count where they stand out from the noise.
    darkest, brightest = (
        (lowest + noise / 2).minimum(bottom + 4 * noise),
        (highest - noise / 2).maximum(top - 4 * noise),
    )
    levels = values * 255 if pixels.is_floating_point() else values / 257
    figures = ends[:, 0].min(), ends[:, 1].max(), bottom, top, darkest, brightest, dark + noise, bright, noise
    return _Survey(*torch.stack([*figures, (levels - levels.round()).abs().max()]).tolist())


def _usual_range(survey: _Survey, kind: torch.dtype) -> Range | None:
    """The customary range that the picture fits and makes fair use of, if there is one."""
    if kind.is_floating_point:
        if survey.off_grid < 1e-3 and survey.least >= 0 and 1 / 512 < survey.most <= 1:
            return 0, 1
        # Floating point in 0..1 is nearly always a photo, which may well be of fog.
        if survey.dark >= -0.02 and survey.bright <= 1 + _MARGIN and survey.top >= 1 / 4:
            return (0, 1) if survey.top - survey.bottom >= 1 / 16 else None
        ranges = [(-1, 1), (0, 255)]
    elif kind == torch.uint16 and survey.off_grid < 1e-3:
        return 0, 65535
    else:  # instruments and scanners store 10 to 14 bits in 16
        bits = max(int(survey.brightest if kind.is_signed else survey.top).bit_length(), 8)
        ranges = [(0, 2 ** (16 if bits == 15 and kind == torch.uint16 else bits) - 1)]
    for black, white in ranges:
        slack = (white - black) / 50
        fits = survey.dark >= black - slack and survey.brightest <= white + 5 * slack
        if fits and survey.top - survey.bottom >= (white - black) / 4:
            return black, white
    return None


def _own_range(survey: _Survey) -> Range:
    span = max(survey.brightest - survey.darkest, 8 * survey.noise) or max(abs(survey.top), 1)
    black = (survey.darkest + survey.brightest - span) / 2 - _HEADROOM * span
    black = max(black, 0) if survey.least >= 0 else black
    return black, black + (1 + 2 * _HEADROOM) * span


def _exact(kind: torch.dtype) -> torch.dtype:
    """A floating-point type that holds every value of `kind`."""
    return torch.float32 if kind.itemsize < 4 or kind == torch.float32 else torch.float64


def _bands_of_rows(pixels: Tensor) -> tuple[Tensor, ...]:
    return pixels.split(max(1, _BAND_VALUES // pixels[:, 0].numel()), 1)


def _per_band(numbers: Sequence[float], like: Tensor) -> Tensor:
    """A plain number where there is one, with which torch is quicker and sends nothing to a GPU."""
    return numbers[0] if len(numbers) == 1 else like.new_tensor(numbers)[:, None, None]  # type: ignore[return-value]


def _beside(value: float, kind: torch.dtype, direction: int) -> float:
    return value + direction * (max(abs(value), 1e-4) * torch.finfo(kind).eps if kind.is_floating_point else 1)


def _nearest(old: int, new: int) -> Tensor:
    return (2 * torch.arange(new, device="cpu") + 1) * old // (2 * new)
