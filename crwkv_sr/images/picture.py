"""What a format's reader makes of a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

PHOTOSHOP = "Photoshop's paths and settings"
SEVERAL_PICTURES = "has several pages or frames; save each as an image of its own"


@dataclass(frozen=True)
class Header:
    """What a file says of its pixels. Height and width are those of the upright picture."""

    format: str  # a key of FORMATS, by content
    height: int
    width: int
    channels: int
    bits: int  # 8 or 16; 32 or 64 for floating point, or for int32
    signed: bool = False  # int16 or int32
    alpha: bool = False  # whether the last channel is transparency


class Extra(NamedTuple):
    """Something that a file holds and that other formats have no place for."""

    label: str  # for the user; empty if other formats hold what matters of it in another way
    format: str | None = None  # the format that can write it back, if any
    content: Any = None  # for that format's writer
    colour: bool = False  # says how to show the pixels, and nothing of their origin


@dataclass(frozen=True)
class Metadata:
    """What an image file holds besides its pixels."""

    orientation: int = 1  # EXIF's 1..8: how to turn the stored pixels upright
    exif: bytes | None = None  # from its `II` or `MM` on
    xmp: bytes | None = None
    iptc: bytes | None = None
    dpi: tuple[float, float] | None = None  # across and down the stored pixels
    icc: bytes | None = None
    gamma: float | None = None  # as a PNG states it
    chromaticity: tuple[float, ...] | None = None  # likewise: x and y of white, red, green and blue
    cicp: tuple[int, int] | None = None  # primaries and transfer curve, as numbered in ITU-T H.273
    lossy: bool = False
    bits: int = 10  # in which HEIC and AVIF store 16-bit pixels
    bands: bool = False  # whether every channel is a measurement, so that none is alpha
    nodata: float | None = None  # the value that marks missing data
    extras: tuple[Extra, ...] = ()

    def contents(self, kind: str) -> list[Any]:
        """The extras that the format `kind` writes back."""
        return [extra.content for extra in self.extras if extra.format == kind]


@dataclass(frozen=True)
class Picture:
    """An opened file, whose pixels are not yet decoded."""

    header: Header
    metadata: Metadata
    load: Callable[[], np.ndarray]  # the pixels as stored, not yet upright

    @classmethod
    def of(
        cls,
        kind: str,
        shape: tuple[int, int, int],
        bits: int,
        metadata: Metadata,
        load: Callable[[], np.ndarray],
        signed: bool = False,
    ) -> "Picture":
        """`shape` is that of the pixels as stored."""
        height, width = shape[1::-1] if metadata.orientation >= 5 else shape[:2]
        alpha = shape[2] % 2 == 0 and not metadata.bands
        return cls(Header(kind, height, width, shape[2], bits, signed, alpha), metadata, load)
