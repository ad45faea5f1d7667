"""From upright pixels and metadata to the bytes of a file: what each format keeps, and what it cannot."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from PIL import Image

from crwkv_sr.errors import InputError
from crwkv_sr.images import colour, exif, jpeg, pillow, xmp
from crwkv_sr.images.decoding import check_unit_range
from crwkv_sr.images.formats import FORMATS, codec, is_video
from crwkv_sr.images.picture import Extra, Frame, Header, Metadata
from crwkv_sr.images.pixels import as_stored, peak, with_depth

_LABELS = {"exif": "EXIF", "xmp": "XMP", "iptc": "IPTC", "dpi": "resolution"}


def format_for(source: Header, size: tuple[int, int], asked: str | None) -> str:
    """The format of a result of this size, which is refused if the format cannot hold it."""
    own, (height, width) = FORMATS[source.format].becomes or source.format, size
    entry, pixel_bytes = FORMATS[kind := asked or own], source.channels * source.bits // 8
    if entry.frames != FORMATS[own].frames and (source.frames > 1 or is_video(kind) or is_video(own)):
        what = f"its {source.frames} frames" if source.frames > 1 or is_video(own) else "a still picture"
        raise InputError(f"{kind} cannot hold {what}; leave it as {own}")
    if max(height, width) > entry.max_side or height * width * pixel_bytes > entry.max_bytes:
        remedy = "" if is_video(kind) else "; use --format png"
        raise InputError(f"a result of {width} x {height} pixels is too large for {kind}{remedy}")
    return kind


def check_quality(quality: int | None) -> None:
    if quality is not None and not 1 <= quality <= 100:
        raise InputError(f"the quality must be from 1 to 100, not {quality}")


def check_holds(kind: str, pixels: np.ndarray, meta: Metadata) -> None:
    """Refuse a picture that would look wrong in this format."""
    takes_any = FORMATS[kind].bits == 64
    if not takes_any and (pixels.dtype.kind == "i" or (meta.bands and pixels.shape[2] not in (1, 3))):
        what = "signed values" if pixels.dtype.kind == "i" else f"{pixels.shape[2]} bands"
        raise InputError(f"{kind} cannot hold its {what}; use --format tif or npy")
    if kind == "JPEG" and pixels.shape[2] % 2 == 0 and pixels[..., -1].min() < peak(pixels):
        raise InputError("JPEG cannot hold its transparency; choose another --format")
    if colour.is_hdr(meta) and not FORMATS[kind].hdr:
        raise InputError(f"is an HDR picture, which would look washed out as {kind}; use --format heic, avif or png")
    if meta.narrow and kind != "PNG":
        raise InputError(f"has video's narrow range, and would look flat as {kind}; use --format png")
    _fitted(meta, kind, pixels)
    if pixels.dtype.kind == "f" and not takes_any:
        check_unit_range(pixels)


def stripped(meta: Metadata) -> Metadata:
    """Only what is needed to show and print the picture as before. Its pixels will be stored upright."""
    extras = tuple(extra for extra in meta.extras if extra.colour or extra.format is None)  # the latter to be named
    extras += tuple(map(Extra, xmp.attachments(meta.xmp or b"")))
    return replace(turned_upright(meta), exif=None, xmp=None, iptc=None, extras=extras)


def quality_for(kind: str, meta: Metadata, asked: int | None) -> int | None:
    """None for lossless. Unless asked, a WebP is lossy only if its source was."""
    check_quality(asked)
    default = FORMATS[kind].quality
    if default is None or (kind == "WEBP" and not meta.lossy and asked is None):
        return None
    return asked or default


def encode(pixels: np.ndarray, kind: str, meta: Metadata, quality: int | None = None) -> tuple[bytes, list[str]]:
    """The file of an upright picture, and the names of all that it could not take."""
    height, width, channels = pixels.shape
    header = Header(kind, height, width, channels, 8 * pixels.itemsize, alpha=channels % 2 == 0)
    lost = write(file := io.BytesIO(), [(pixels, meta)], kind, header, quality_for(kind, meta, quality))
    return file.getvalue(), lost


def write(
    file: BinaryIO, frames: Iterable[Frame], kind: str, source: Header, quality: int | None, strip: bool = False
) -> list[str]:
    """Write the upright frames that were made of `source` as they come, and return the names of what is left out."""
    lost: dict[str, None] = {}

    def stored() -> Iterator[Frame]:
        for pixels, meta in frames:
            pixels, meta, names = _stored(pixels, kind, stripped(meta) if strip else meta)
            lost.update(dict.fromkeys(names))
            yield pixels, meta

    try:
        if kind == "GIF" or is_video(kind) or source.frames > 1 or (source.frames and kind == source.format):
            lost |= dict.fromkeys(codec(kind).write_frames(file, stored(), kind, source, quality) or ())
        else:
            file.writelines(codec(kind).write(*frame, quality) for frame in stored())
    except ValueError as error:
        raise error if isinstance(error, InputError) else InputError(f"cannot be written as {kind}: {error}") from None
    return [label for label in lost if label]


def _stored(pixels: np.ndarray, kind: str, meta: Metadata) -> tuple[np.ndarray, Metadata, list[str]]:
    """Pixels and metadata as this format holds them, and the names of the rest."""
    check_holds(kind, pixels, meta)
    lost = [extra.label for extra in meta.extras if extra.format != kind] + xmp.attachments(meta.xmp or b"")
    lost += ["the no-data value"] * (meta.nodata is not None and kind != "TIFF")
    bits = min(8 * pixels.itemsize, FORMATS[kind].bits)
    if kind == "AVIF" and not colour.is_hdr(meta) and (meta.exif or meta.xmp or meta.icc):
        bits = 8  # no library at hand writes both more bits and metadata
    if bits < 8 * pixels.itemsize:
        lost.append("floating point" if pixels.dtype.kind == "f" else "bits beyond 8")
        pixels = with_depth(pixels, bits)
    if kind in ("HEIC", "AVIF") and bits > 8 and meta.bits not in (10, 12):
        lost += ["bits beyond 10"] * (meta.bits > 10)
        meta = replace(meta, bits=10)
    if kind == "JPEG" and pixels.shape[2] % 2 == 0:
        pixels = pixels[..., :-1]
    # Browsers ignore the orientation of a WebP, so only one that had it keeps it.
    upright = kind in ("BMP", "AVIF", "GIF", "NPY") or (kind == "WEBP" and not meta.contents("WEBP"))
    meta = turned_upright(meta) if upright else replace(meta, dpi=_resolution(meta))
    pixels = as_stored(pixels, meta.orientation)
    meta, cut = _fitted(meta, kind, pixels)
    return pixels, meta, lost + cut


def as_pillow(pixels: np.ndarray, meta: Metadata) -> Image.Image:
    """A PIL image with its metadata in `info`. Pillow has more than 8 bits only for grey without alpha."""
    has_bands = pixels.shape[2] > 1 and (pixels.dtype.kind == "i" or (meta.bands and pixels.shape[2] != 3))
    if colour.is_hdr(meta) or meta.narrow or has_bands:
        raise InputError("a PIL image cannot hold HDR, a narrow range or such bands; use restore_file, or give bytes")
    if pixels.shape[2] > 1 and pixels.dtype.kind == "f":
        check_unit_range(pixels)
    image = pillow.from_array(pixels if pixels.shape[2] == 1 else with_depth(pixels, 8))
    meta = _described(_with_profile(meta, pixels.shape[2] <= 2), "PNG", *pixels.shape[:2])
    info = {"exif": meta.exif and exif.PREFIX + meta.exif, "xmp": meta.xmp, "icc_profile": meta.icc, "dpi": meta.dpi}
    image.info.update({key: value for key, value in info.items() if value})
    return image


def _fitted(meta: Metadata, kind: str, pixels: np.ndarray) -> tuple[Metadata, list[str]]:
    """The metadata that this format can hold for these stored pixels, and the names of the rest."""
    height, width, channels = pixels.shape
    if is_video(kind):
        return meta, []
    coded_avif = kind == "AVIF" and (pixels.itemsize > 1 or colour.is_hdr(meta))
    grey_as_rgb = (kind == "WEBP" and channels <= 2) or (kind == "AVIF" and channels == 2)
    if colour.is_hdr(meta) and kind != "PNG":
        meta = replace(meta, icc=None)  # a stand-in for viewers without HDR, which here would prevail
    elif not ((meta.cicp or meta.contents("PNG")) if kind == "PNG" else (meta.cicp and (kind == "HEIC" or coded_avif))):
        meta = _with_profile(meta, channels <= 2 and not grey_as_rgb)  # the others state colour as the source did
    cannot = [] if kind in ("JPEG", "TIFF", "HEIC") else ["iptc"]
    if is_bare := kind in ("BMP", "GIF", "NPY") or coded_avif:
        cannot += ["exif", "xmp"] + ["dpi"] * (kind != "BMP")
    else:
        meta = _described(meta, kind, height, width)
    if meta.icc and (is_bare or (grey_as_rgb and colour.is_grey(meta.icc))):
        if not colour.is_srgb(meta.icc):
            raise InputError(f"would look different as {kind}, which cannot hold its colour profile; use --format png")
        meta = replace(meta, icc=None)
    lost = [_LABELS[field] for field in cannot if _says_something(meta, field)]
    meta = replace(meta, **dict.fromkeys(cannot))  # type: ignore[arg-type]
    return _within_segments(meta, lost) if kind == "JPEG" else (meta, lost)


def _resolution(meta: Metadata) -> tuple[float, float] | None:
    """The format's own figure, else EXIF's. PNG and BMP count per metre, which makes 300 dpi 299.9994."""
    dpi = meta.dpi if meta.dpi and min(meta.dpi) > 0 else exif.resolution(meta.exif)
    if dpi is None or not 0.1 <= min(dpi) <= max(dpi) < 10**7:
        return None
    across, down = (round(dots) if abs(dots - round(dots)) < 0.026 else dots for dots in dpi)
    return across, down


def turned_upright(meta: Metadata) -> Metadata:
    """The metadata for pixels that are stored upright."""
    dpi = _resolution(meta)
    return replace(meta, orientation=1, dpi=(dpi[1], dpi[0]) if dpi and meta.orientation >= 5 else dpi)


def _with_profile(meta: Metadata, grey: bool) -> Metadata:
    """Say in an ICC profile what the source said by code points, or by a PNG's gamma and primaries."""
    return meta if meta.icc else replace(meta, icc=colour.profile_for(meta, grey))


def _described(meta: Metadata, kind: str, height: int, width: int) -> Metadata:
    """EXIF and XMP that are true of these pixels. EXIF also takes a resolution for which the format has no field."""
    has_field = kind == "PNG" or (kind == "JPEG" and jpeg.holds(meta.dpi))
    block = exif.updated(meta.exif, height, width, meta.orientation, None if has_field else meta.dpi)
    return replace(meta, exif=block, xmp=meta.xmp and xmp.updated(meta.xmp, height, width, meta.orientation))


def _within_segments(meta: Metadata, lost: list[str]) -> tuple[Metadata, list[str]]:
    """Leave out what is too long for a JPEG segment, and add its name to `lost`."""
    if meta.exif and len(meta.exif) > jpeg.MAX_SEGMENT:
        meta = replace(meta, exif=exif.rebuilt(meta.exif, exif.read_directory(meta.exif), longest=4096))
        lost.append("EXIF's thumbnail and maker notes")
    for field in ("xmp", "iptc"):
        if len(getattr(meta, field) or b"") > jpeg.MAX_SEGMENT:
            meta = replace(meta, **{field: None})  # type: ignore[arg-type]
            lost.append(f"{_LABELS[field]} of over 64 KB")
    return meta, lost


def _says_something(meta: Metadata, field: str) -> bool:
    return exif.says_something(meta.exif) if field == "exif" else bool(getattr(meta, field))
