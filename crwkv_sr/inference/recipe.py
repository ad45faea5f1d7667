"""What is to be done to each picture: which networks run, in which order, and the size that comes out."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import torch

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.checkpoints.loading import load
from crwkv_sr.errors import InputError
from crwkv_sr.inference.precision import Precision
from crwkv_sr.inference.tiling import OVERLAP, TILE, check_tiling

Network = CRWKV | OmniRWKVSR
Model = Network | str | os.PathLike[str]

MAX_RESULT_PIXELS = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `crwkv_sr.restore`."""

    scale: float | None = None
    size: tuple[int, int] | None = None  # width, height
    strength: float = 1
    tile: int = TILE
    overlap: int = OVERLAP
    ensemble: bool = False
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        check_tiling(self.tile, self.overlap)
        if self.scale is not None and self.size is not None:
            raise InputError("give a scale or a size, not both")
        if self.scale is not None and not 0 < self.scale <= 1000:
            raise InputError(f"the scale must be above 0 and at most 1000, not {self.scale:g}")
        if self.size is not None and (len(self.size) != 2 or not 1 <= min(self.size) <= max(self.size) < 2**31):
            raise InputError(f"the size must be a width and a height of at least 1, not {self.size}")
        if not 0 <= self.strength <= 1:
            raise InputError(f"the strength must be from 0 to 1, not {self.strength:g}")
        if self.precision not in get_args(Precision):
            raise InputError(f"the precision must be one of {', '.join(get_args(Precision))}, not {self.precision}")


@dataclass(frozen=True)
class Steps:
    """A recipe, worked out for a picture of one size."""

    networks: list[Network]
    size: tuple[int, int]  # of the result: height, width
    settings: Settings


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
        networks = [load(model, device=device) if isinstance(model, str | os.PathLike) else model for model in models]
        for net in networks:
            if not hasattr(net, "upscale"):
                raise InputError(f"a model is a name, a path, a CRWKV or an OmniRWKVSR, not {type(net).__name__}")
            if (net.in_channels, net.out_channels) not in ((1, 1), (3, 3)):
                mapping = f"{net.in_channels} channels to {net.out_channels}"
                raise InputError(f"the network maps {mapping}, not grey or RGB to itself")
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
            name = "photo-x2" if factor <= 2 else "photo-x4"
            if name not in self._added:
                self._added[name] = load(name, device=self.device)
            networks = [*networks, self._added[name]]
        return Steps(networks, size, self.settings)
