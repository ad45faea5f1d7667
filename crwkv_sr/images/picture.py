"""What a format's reader makes of a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

PHOTOSHOP = "Photoshop's paths and settings"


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
    frames: int = 0  # of an animation, a stack or a video; 0 for a still picture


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
    narrow: bool = False  # whether black and white are video's 16 and 235, as a PNG may say
    bits: int = 16  # that the file has of 16-bit pixels
    plays: int = 1  # of an animation; 0 is for ever
    time: tuple[Fraction, Fraction] = (Fraction(0), Fraction(0))  # of a frame: its start and end, in seconds
    bands: bool = False  # whether every channel is a measurement, so that none is alpha
    nodata: float | None = None  # the value that marks missing data
    extras: tuple[Extra, ...] = ()

    @property
    def alpha(self) -> bool | None:
        """False if no channel is transparency; None if the last of two or four may be."""
        return False if self.bands else None

    def contents(self, kind: str) -> list[Any]:
        """The extras that the format `kind` writes back."""
        return [extra.content for extra in self.extras if extra.format == kind]

    def ticks(self, per_second: int) -> int:
        """A frame's duration, rounded so that the errors do not add up."""
        return round(self.time[1] * per_second) - round(self.time[0] * per_second)


Frame = tuple[np.ndarray, Metadata]


@dataclass(frozen=True)
class Picture:
    """An opened file, whose pixels are not yet decoded."""

    header: Header
    metadata: Metadata
    frames: Callable[[], Iterator[Frame]]  # the pixels as stored, not yet upright, each with its own metadata
    name: str = ""  # for messages

    @classmethod
    def of(
        cls, kind: str, shape: tuple[int, int, int], bits: int, meta: Metadata, load: Callable[[], Any], **more: Any
    ) -> "Picture":
        """`shape` is that of the pixels as stored. `load` gives them, or the frames if `more` counts any."""
        height, width = shape[1::-1] if meta.orientation >= 5 else shape[:2]
        header = Header(kind, height, width, shape[2], bits, alpha=shape[2] % 2 == 0 and not meta.bands, **more)
        return cls(header, meta, load if header.frames else lambda: iter([(load(), meta)]))

    def load(self) -> np.ndarray:
        return next(self.frames())[0]
