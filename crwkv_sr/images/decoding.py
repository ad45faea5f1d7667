"""From the bytes of a file to pixels, or to an error that names the file and the cause."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from crwkv_sr.errors import InputError, out_of_memory
from crwkv_sr.images import colour, formats
from crwkv_sr.images.folders import Source, read_bytes
from crwkv_sr.images.picture import Frame, Header, Picture
from crwkv_sr.images.pixels import orient, with_depth

MAX_PIXELS = 500_000_000

# Left without a handler, the libraries would print remarks on odd files that they read all the same.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def open_picture(source: Source, name: str, pages_as_bands: bool = False) -> Picture:
    """Open an encoded image, or refuse it. `name` is for messages. Damage within the pixels shows only in `load`.

    With `pages_as_bands`, a TIFF stack of one channel is one picture.
    """
    kind = formats.by_content(source if isinstance(source, bytes) else read_bytes(source, 1024))
    if not isinstance(source, bytes) and kind not in (None, "TIFF") and not formats.is_video(kind):
        source = read_bytes(source)
    with _naming(name):
        if kind is None:
            raise InputError(f"damaged, or not a video or a {formats.IN_WORDS} image")
        picture = formats.codec(kind).read(source, *[pages_as_bands] * (kind == "TIFF"))
        header = picture.header
        if min(header.width, header.height, header.channels) < 1:
            raise OSError("it has no pixels")
        if header.width * header.height * max(header.channels / 4, 1) > MAX_PIXELS:
            size = f"{header.width} x {header.height}" + f" x {header.channels}" * (header.channels > 4)
            raise InputError(f"{size} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels")

    def frames() -> Iterator[Frame]:
        with _naming(name, header):
            yield from ((pixels, colour.as_exif_states(meta)) for pixels, meta in picture.frames())

    return Picture(header, colour.as_exif_states(picture.metadata), frames, name)


def upright(picture: Picture) -> np.ndarray:
    """Return the upright pixels, with the values that the file stores."""
    if picture.header.frames > 1:
        raise InputError(f"{picture.name}: has several pages or frames; save each as an image of its own")
    return orient(picture.load(), picture.metadata.orientation)


def decode(data: bytes, name: str) -> np.ndarray:
    """Return the upright pixels of an encoded image. Floating point in 0..1 becomes uint16."""
    pixels = upright(open_picture(data, name))
    if pixels.dtype.kind != "f":
        return pixels
    with _naming(name):
        check_unit_range(pixels)
    return with_depth(pixels, 16)


def check_unit_range(pixels: np.ndarray) -> None:
    """Refuse floating point that clipping to 0..1 would ruin. Noise and highlights may overshoot."""
    if not np.isfinite(pixels).all():
        raise InputError("holds NaN or infinity, which only TIFF and .npy can hold")
    if np.count_nonzero((pixels < -0.25) | (pixels > 1.25)) > pixels.size / 100:
        span = f"{pixels.min():g} to {pixels.max():g}"
        raise InputError(f"its floating-point values run from {span}; outside 0..1, only TIFF and .npy can hold them")


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Return the upright pixels of an image file."""
    return decode(read_bytes(path), str(path))


def probe(data: bytes, name: str) -> Header:
    """Return the header of what `decode` would give, or refuse the image. Damage within the pixels goes unnoticed."""
    header = open_picture(data, name).header
    return replace(header, bits=min(header.bits, 16))


def verify(data: bytes, name: str) -> None:
    """Refuse a damaged image at the least cost: a PNG by its checksums, any other by decoding it."""
    if probe(data, name).format != "PNG":
        upright(open_picture(data, name))
        return
    with _naming(name):
        formats.codec("PNG").verify(data)


def decode_top(data: bytes, name: str, rows: int) -> np.ndarray:
    """Return at least the first `rows` rows of the upright pixels; a plain PNG is decoded no further."""
    with _naming(name):
        top = formats.codec("PNG").read_top(data, rows) if formats.by_content(data) == "PNG" else None
    return decode(data, name) if top is None else top


@contextmanager
def _naming(name: str, header: Header | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except ImportError:
        raise
    except Exception as error:  # between them, the libraries report damage as almost any type
        if out_of_memory(error) or (header and not _has_room_for(header)):
            raise MemoryError(f"{name}: not enough memory to decode it") from None
        raise InputError(f"{name}: truncated or damaged file ({' '.join(str(error).split())})") from None


def _has_room_for(header: Header) -> bool:
    """Several decoders report a failed allocation as a broken stream. Ask for what they need, without touching it."""
    try:
        np.empty((header.height, header.width, header.bits), np.uint8)
    except MemoryError:
        return False
    return True
