"""Pixels and metadata to the bytes of an image file. Pixels are [H, W, C] uint8 or uint16, as in `crwkv_sr.images`."""

import io
import struct
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from crwkv_sr.errors import InputError
from crwkv_sr.images import orient
from crwkv_sr.inference import exif
from crwkv_sr.inference.metadata import XMP_CHUNK, Metadata, png_chunks

QUALITY = 95

_MAX_SIDE = {"JPEG": 65_500, "WEBP": 16_383}
_MAX_BYTES = 4_000_000_000  # TIFF and BMP have 32-bit offsets
_INVERSE_ORIENTATION = {6: 8, 8: 6}  # the other six undo themselves


def check_fits(kind: str, height: int, width: int, pixel_bytes: int) -> None:
    """Refuse a size that the format cannot hold."""
    too_long = kind in _MAX_SIDE and max(height, width) > _MAX_SIDE[kind]
    if too_long or (kind in ("TIFF", "BMP") and height * width * pixel_bytes > _MAX_BYTES):
        raise InputError(f"a result of {width} x {height} pixels is too large for {kind}; use --format png")


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Drop an alpha channel that is opaque throughout, as a screenshot's is; refuse any other."""
    if pixels.shape[2] % 2:
        return pixels
    if pixels[..., -1].min() < np.iinfo(pixels.dtype).max:
        raise InputError("JPEG cannot hold its transparency; choose another --format")
    return pixels[..., :-1]


def encode(pixels: np.ndarray, kind: str, meta: Metadata) -> bytes | bytearray:
    """Encode upright pixels as JPEG, PNG, WEBP, TIFF or BMP, stored the way round that `meta.orientation` says."""
    if kind != "BMP":  # which has no orientation tag
        pixels = orient(pixels, _INVERSE_ORIENTATION.get(meta.orientation, meta.orientation))
    if meta.exif:
        meta = replace(meta, exif=exif.with_size(meta.exif, *pixels.shape[:2]))
    if pixels.dtype == np.uint16 and kind not in ("PNG", "TIFF"):
        pixels = cv2.convertScaleAbs(pixels, alpha=1 / 257).reshape(pixels.shape)
    try:
        return _ENCODERS[kind](pixels, meta)
    except (ValueError, OSError) as error:  # such as more EXIF than a JPEG segment takes
        raise InputError(f"cannot be written as {kind}: {error}") from None


def _pillow(pixels: np.ndarray, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(file, kind, **{name: value for name, value in options.items() if value is not None})
    return file.getvalue()


def _jpeg(pixels: np.ndarray, meta: Metadata) -> bytes:
    block = meta.exif and b"Exif\0\0" + meta.exif
    tags = {"exif": block, "icc_profile": meta.icc, "xmp": meta.xmp, "dpi": meta.dpi, "extra": meta.jpeg_segments}
    return _pillow(without_alpha(pixels), "JPEG", quality=QUALITY, subsampling="4:4:4", **tags)


def _webp(pixels: np.ndarray, meta: Metadata) -> bytes:
    icc = meta.icc if pixels.shape[2] >= 3 else None  # WebP stores grey as RGB, which a grey profile does not fit
    coding = {"quality": QUALITY} if meta.lossy else {"lossless": True}
    return _pillow(pixels, "WEBP", exact=True, exif=meta.exif, icc_profile=icc, xmp=meta.xmp, **coding)


def _bmp(pixels: np.ndarray, meta: Metadata) -> bytes:
    if pixels.shape[2] % 2:
        return _pillow(pixels, "BMP", dpi=meta.dpi)
    # Pillow's header would not declare the fourth byte as alpha.
    return cv2.imencode(".bmp", pixels[..., [2, 1, 0, 3] if pixels.shape[2] == 4 else [0, 0, 0, 1]])[1].tobytes()


def _png(pixels: np.ndarray, meta: Metadata) -> bytes:
    """Pillow or OpenCV compresses the pixels; the header and the metadata are put before them."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, (0, 4, 2, 6)[channels - 1])
    if pixels.dtype == np.uint8:
        bare = _pillow(pixels, "PNG", compress_level=3)
    elif channels <= 2:  # neither library writes 16-bit grey with alpha, but its bytes filter just as 8-bit RGBA's do
        bare = _pillow(pixels.astype(">u2").view(np.uint8), "PNG", compress_level=3)
    else:
        bare = cv2.imencode(".png", pixels[..., [2, 1, 0, 3][:channels]])[1].tobytes()
    chunks = [
        (b"iCCP", meta.icc and b"ICC profile\0\0" + zlib.compress(meta.icc)),
        (b"eXIf", meta.exif),
        (b"iTXt", meta.xmp and XMP_CHUNK + meta.xmp),
        (b"pHYs", meta.dpi and struct.pack(">IIB", *(round(dots / 0.0254) for dots in meta.dpi), 1)),
        *meta.png_chunks,
    ]
    file = io.BytesIO()
    file.write(bare[:8])
    PngImagePlugin.putchunk(file, b"IHDR", header)
    for name, body in chunks:
        if body:
            PngImagePlugin.putchunk(file, name, body)
    for name, body in png_chunks(bare):
        if name in (b"IDAT", b"IEND"):
            PngImagePlugin.putchunk(file, name, body)
    return file.getvalue()


def _tiff(pixels: np.ndarray, meta: Metadata) -> bytearray:
    """No library at hand writes both 16-bit colour and EXIF. An EXIF block is a TIFF file without pixels: add them."""
    height, width, channels = pixels.shape
    block = meta.exif if meta.exif and len(meta.exif) > 8 and meta.exif[:4] in (b"II*\0", b"MM\0*") else exif.EMPTY
    file, rows, offsets, sizes = bytearray(block), max(1, 2**18 // pixels[0].nbytes), [], []
    for top in range(0, height, rows):
        strip = pixels[top : top + rows]
        steps = np.diff(strip, axis=1, prepend=np.zeros_like(strip[:, :1]))  # TIFF's horizontal predictor
        offsets.append(len(file))
        file += zlib.compress(steps.astype(pixels.dtype.newbyteorder(exif.byte_order(block))).tobytes(), 3)
        sizes.append(len(file) - offsets[-1])

    layout = {
        Tag.ImageWidth: (exif.LONG, width),
        Tag.ImageLength: (exif.LONG, height),
        Tag.BitsPerSample: (exif.SHORT, *[8 * pixels.itemsize] * channels),
        Tag.Compression: (exif.SHORT, 8),  # Deflate
        Tag.PhotometricInterpretation: (exif.SHORT, 2 if channels >= 3 else 1),
        Tag.StripOffsets: (exif.LONG, *offsets),
        Tag.SamplesPerPixel: (exif.SHORT, channels),
        Tag.RowsPerStrip: (exif.LONG, rows),
        Tag.StripByteCounts: (exif.LONG, *sizes),
        Tag.PlanarConfiguration: (exif.SHORT, 1),
        Tag.Predictor: (exif.SHORT, 2),
    }
    if channels % 2 == 0:
        layout[Tag.ExtraSamples] = (exif.SHORT, 2)  # alpha, not premultiplied
    if meta.dpi:
        layout[Tag.XResolution], layout[Tag.YResolution] = ((exif.RATIONAL, round(d * 10), 10) for d in meta.dpi)
        layout[Tag.ResolutionUnit] = (exif.SHORT, 2)
    fields = exif.descriptive_fields(block) | {tag: exif.numbers(block, *value) for tag, value in layout.items()}
    for tag, kind, value in (
        (Tag.InterColorProfile, exif.UNDEFINED, meta.icc),
        (Tag.XMLPacket, exif.BYTE, meta.xmp),
        (Tag.IPTCNAA, exif.UNDEFINED, meta.tiff_iptc),
    ):
        if value:
            fields[tag] = exif.Field(kind, value)
    file[4:8] = exif.append_directory(file, fields).value
    return file


_ENCODERS: dict[str, Callable[[np.ndarray, Metadata], bytes | bytearray]] = {
    "JPEG": _jpeg,
    "PNG": _png,
    "WEBP": _webp,
    "TIFF": _tiff,
    "BMP": _bmp,
}
