"""One image of a test set: how a network is run on it, and what the metrics are given of its result and its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from ..config import Options
from ..data import RestorationDataset
from ..data.source import GT, LQ
from ..data.stored import Stored, joined_gaps
from ..errors import InputError
from ..inference.resampling import resized_rows
from ..inference.values import Range, to_network
from ..metrics import luma


@dataclass(frozen=True)
class Method:
    restore: Callable[[Tensor], Tensor]
    save_as: str | None = None  # write NAME_<save_as>.png too
    name: str | None = None  # for messages, where there are several networks
    value_range: Range | None = None  # its checkpoint's, for a set that gives none
    rounded: bool = True  # whether `val:round` applies to its output


@dataclass
class Picture:
    """An output or a target in the BGR and 0..255 that BasicSR's metrics expect."""

    pixels: np.ndarray
    counted: float = 1  # the share of its values that is not missing; the rest are the target's

    @cached_property
    def luma(self) -> np.ndarray:
        return luma(self.pixels)


class Case:
    """A sample of any dataset, in 0..1 but for the set's `mean` and `std`. It is scored as 8 bits, if `rounded`."""

    def __init__(self, sample: dict[str, Any], dataset_opt: Options, rounded: bool) -> None:
        self.path, self._sample, self._rounded = sample["lq_path"], sample, rounded
        self._mean, self._std = (
            torch.tensor(dataset_opt.get(key) or plain).view(-1, 1, 1) for key, plain in (("mean", 0), ("std", 1))
        )

    @cached_property
    def target(self) -> Picture | None:
        return _picture(self._plain(self._sample["gt"]), self._rounded) if "gt" in self._sample else None

    def run(self, method: Method, where: str) -> tuple[Picture, Callable[[], Stored]]:
        """The result to score, and a way to the one to save."""
        target = self._sample.get("gt")
        output = self._plain(_output(method, self._sample["lq"].clone(), target, where))  # a network may write to it
        return _picture(output, self._rounded and method.rounded), lambda: _viewable(output)

    def _plain(self, image: Tensor) -> Tensor:
        return (image.detach().cpu() * self._std).add_(self._mean).float()


class StoredCase(Case):
    """A picture that is not plain 8 bits. What is scored is what `restore` would write for it.

    The peak is the width of the set's `value_range`, or else of the range found in the target's widest band.
    """

    def __init__(self, dataset: RestorationDataset, index: int) -> None:
        (source,) = dataset.sources
        super().__init__({"lq_path": source.describe(GT if source.steps else LQ, index)}, dataset.opt, False)
        (self._lq, gt), self._range = dataset.as_files(index), source.value_range
        self._levels = (gt or self._lq).values(self._range).levels
        self._gt = None if gt is None else gt.planes
        self._gaps = None if gt is None else gt.missing(self._lq.values(self._range).extent)

    @cached_property
    def target(self) -> Picture | None:
        return None if self._gt is None else _picture(self._unit(self._gt), False)

    def run(self, method: Method, where: str) -> tuple[Picture, Callable[[], Stored]]:
        values = self._lq.values(self._range or method.value_range)
        lq = (values.pixels.float() / values.peak - self._mean) / self._std
        output = self._plain(_output(method, lq.contiguous(), self._gt, where))
        if values.excess is not None:
            output += resized_rows(values.excess, (output.shape[1], output.shape[2]), range(output.shape[1]))
        result = values.stored(output)
        scored, counted = self._unit(result), 1.0
        gaps = joined_gaps([values.missing, self._gaps], result.shape[1:])
        if self._gt is not None and gaps is not None:
            scored, counted = self._unit(self._gt).where(gaps, scored), 1 - float(gaps.float().mean())
        picture = Picture(_picture(scored, False).pixels, counted)
        return picture, lambda: self._lq.holding(result.permute(1, 2, 0).contiguous().numpy())

    def _unit(self, planes: Tensor) -> Tensor:
        """All bands at one gain, so that a score is that of the stored values."""
        levels, missing = self._levels, self._gaps
        span = max(band.span for band in levels)
        unit = to_network(planes, [band._replace(white=band.black + span) for band in levels], clipped=False)
        return unit.masked_fill_(missing, 0) if missing is not None else unit


def case_of(dataset: Any, index: int, rounded: bool, methods: Sequence[Method]) -> Case:
    if isinstance(dataset, RestorationDataset) and dataset.color != "y":  # whose units are those of no file
        source = dataset.sources[0]
        plain = source.ordinary[index] and not any(method.value_range for method in methods)
        # Nor can a file of whole numbers from 0 up hold noise that is not clipped.
        if not plain and not (dataset.unclipped and source.sides(index)[GT].dtype.kind == "u"):
            return StoredCase(dataset, index)
    return Case(dataset[index], dataset.opt, rounded)


def check_fit(output: Tensor, target: Tensor, where: str) -> None:
    """Losses and metrics would broadcast some of these mismatches into a plausible number."""
    if output.shape != target.shape:
        raise InputError(
            f"{where}: the network gives {list(output.shape)} where the target is {list(target.shape)}: "
            "scale and the data's channels must match the network's"
        )


def _output(method: Method, lq: Tensor, target: Tensor | None, where: str) -> Tensor:
    output = method.restore(lq[None])[0]
    if not output.isfinite().all():
        raise InputError(f"{where}: the network's output holds NaN or infinity")
    if target is not None:
        check_fit(output, target, where)
    return output


def _picture(image: Tensor, rounded: bool) -> Picture:
    """Unrounded, it is not clipped either."""
    levels = image * 255
    planes = (levels.clamp_(0, 255).round_().byte() if rounded else levels).numpy()
    return Picture(cv2.merge(list(planes[::-1])) if len(planes) <= 4 else np.dstack(list(planes)))


def _viewable(image: Tensor) -> Stored:
    return Stored(np.ascontiguousarray((image * 255).clamp_(0, 255).round_().byte().permute(1, 2, 0).numpy()))
