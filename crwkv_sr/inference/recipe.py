"""What is to be done to each picture: which networks run, in which order, and the size that comes out."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
from torch import nn

from crwkv_sr.checkpoints.bundled import enlarger_for
from crwkv_sr.checkpoints.foreign import for_any_image
from crwkv_sr.checkpoints.loading import load
from crwkv_sr.errors import InputError
from crwkv_sr.inference.precision import Precision, compute_dtype
from crwkv_sr.inference.tiling import TILE, check_tiling
from crwkv_sr.inference.tiling.sizes import default_overlap
from crwkv_sr.inference.values import Range, checked_range

Network = Any  # a module from [B, C, H, W] in 0..1 to the same, with `upscale`, `in_channels` and `out_channels`
Model = nn.Module | str | os.PathLike[str]

MAX_RESULT_PIXELS = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `crwkv_sr.restore`."""

    scale: float | None = None
    size: tuple[int, int] | None = None  # width, height
    strength: float | Sequence[float] = 1  # of the whole chain, or of each model
    tile: int | None = None  # None leaves it to the device
    overlap: int | None = None
    ensemble: bool = False
    precision: Precision = "auto"
    value_range: Range | None = None
    nodata: float | None = None

    def __post_init__(self) -> None:
        tile = TILE if self.tile is None else self.tile
        check_tiling(tile, default_overlap(tile) if self.overlap is None else self.overlap)
        object.__setattr__(self, "value_range", checked_range(self.value_range))
        if self.scale is not None and self.size is not None:
            raise InputError("give a scale or a size, not both")
        if self.scale is not None and not 0 < self.scale <= 1000:
            raise InputError(f"the scale must be above 0 and at most 1000, not {self.scale:g}")
        if self.size is not None and (len(self.size) != 2 or not 1 <= min(self.size) <= max(self.size) < 2**31):
            raise InputError(f"the size must be a width and a height of at least 1, not {self.size}")
        for strength in self.strengths:
            if not 0 <= strength <= 1:
                raise InputError(f"the strength must be from 0 to 1, not {strength:g}")
        if self.precision not in get_args(Precision):
            raise InputError(f"the precision must be one of {', '.join(get_args(Precision))}, not {self.precision}")

    @property
    def strengths(self) -> tuple[float, ...]:
        return tuple(map(float, self.strength if isinstance(self.strength, Sequence) else [self.strength]))

    @property
    def overall_strength(self) -> float:
        """A single strength is that of the whole chain."""
        return self.strengths[0] if len(self.strengths) == 1 else 1

    def decisive(self) -> tuple[object, ...]:
        """All that has an effect on a result of a given size."""
        return (
            self.strengths,
            self.tile,
            self.overlap,
            self.ensemble,
            self.precision,
            self.value_range,
            self.nodata,
        )


@dataclass(frozen=True)
class Steps:
    """A recipe, worked out for a picture of one size."""

    networks: list[Network]
    size: tuple[int, int]  # of the result: height, width
    settings: Settings

    @property
    def strengths(self) -> list[float]:
        """Of each network by itself. The one that a scale adds has 1, unless it was given another."""
        given = self.settings.strengths if len(self.settings.strengths) > 1 else ()
        return [*given, *[1.0] * len(self.networks)][: len(self.networks)]

    @property
    def value_range(self) -> Range | None:
        """The one that was given, else that with which the first network was trained."""
        trained = getattr(self.networks[0], "value_range", None) if self.networks else None
        return self.settings.value_range or checked_range(trained)


@dataclass
class Recipe:
    networks: list[Network]
    settings: Settings
    device: torch.device  # for a model that is added
    _added: dict[str, Network] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Sequence[Model], settings: Settings, device: torch.device) -> "Recipe":
        """Names and files are loaded onto `device`; a network stays where it is."""
        if not models and settings.scale is None and settings.size is None:
            raise InputError("nothing to do: give a model, a scale or a size")
        networks = [_network(model, device) for model in models]
        for net in networks:
            takes, gives = net.in_channels, net.out_channels
            if takes != gives and (takes, gives) != (1, 3):
                raise InputError(f"the network maps {takes} channels to {gives}, not a picture to its like")
            compute_dtype(net, settings.precision)  # refuses one in which the network does not work
        may_add = (settings.scale, settings.size) != (None, None) and all(net.upscale == 1 for net in networks)
        if (count := len(settings.strengths)) not in (1, len(networks), len(networks) + may_add) or not count:
            raise InputError(f"give one strength, or one for each of the {len(networks) + may_add} models, not {count}")
        return cls(networks, settings, device)

    def steps(self, height: int, width: int) -> Steps:
        """Refuses a result over the size limit."""
        networks, own = self.networks, math.prod(net.upscale for net in self.networks)
        box = self.settings.size
        factor = min(box[0] / width, box[1] / height) if box else self.settings.scale or own
        size = max(int(height * factor + 0.5), 1), max(int(width * factor + 0.5), 1)
        # All but the last network's results are held whole, in floating point.
        between = math.prod(net.upscale for net in networks[:-1])
        for rows, columns in (size, (height * between, width * between)):
            if rows * columns > MAX_RESULT_PIXELS:
                limit = f"{MAX_RESULT_PIXELS // 10**6} megapixels"
                raise InputError(f"a result of {columns} x {rows} pixels is over the limit of {limit}")
        if own == 1 and factor > 1 and size != (height, width):
            name = enlarger_for(factor)
            if name not in self._added:
                self._added[name] = load(name, device=self.device)
            networks = [*networks, self._added[name]]
        return Steps(networks, size, self.settings)


def _network(model: Model, device: torch.device) -> Network:
    if isinstance(model, str | os.PathLike):
        return load(model, device=device)
    if not isinstance(model, nn.Module):
        raise InputError(f"a model is a name, a path or a torch module, not {type(model).__name__}")
    with evaluating([model]):
        return for_any_image(model)


@contextmanager
def evaluating(networks: Sequence[nn.Module]) -> Iterator[None]:
    """A network in training must neither drop activations nor learn a batch norm's statistics from a picture."""
    training = [module for net in networks for module in net.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
