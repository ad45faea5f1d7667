"""What an image file holds besides its pixels, in a form that any of the output formats can take."""

import io
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from PIL import BmpImagePlugin, JpegImagePlugin
from PIL.ExifTags import Base as Tag

from crwkv_sr.images import Header
from crwkv_sr.inference import exif

XMP_CHUNK = b"XML:com.adobe.xmp\0\0\0\0\0"  # how an uncompressed iTXt chunk with XMP starts
_PNG_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"tEXt", b"zTXt", b"iTXt")


@dataclass(frozen=True)
class Metadata:
    orientation: int = 1
    exif: bytes | None = None  # from its `II` or `MM` on
    icc: bytes | None = None
    xmp: bytes | None = None
    dpi: tuple[float, float] | None = None
    lossy: bool = False
    # Captions and colour hints that only the file's own format can hold:
    jpeg_segments: bytes = b""  # IPTC and comments
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()  # text, gamma and primaries
    tiff_iptc: bytes | None = None


def read_metadata(data: bytes, header: Header) -> Metadata:
    """The metadata of an encoded image that `images.decode` has accepted."""
    block = header.exif.removeprefix(b"Exif\0\0") if header.exif else None
    common = Metadata(orientation=header.orientation, exif=block, icc=header.icc)
    reader = {"JPEG": _jpeg, "PNG": _png, "WEBP": _webp, "TIFF": _tiff, "BMP": _bmp}[header.format]
    return reader(data, common)


def png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position, kind = 8, b""
    while position + 12 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, position)
        yield kind, data[position + 8 : position + 8 + size]
        position += size + 12


def _jpeg(data: bytes, common: Metadata) -> Metadata:
    with warnings.catch_warnings(action="ignore"):  # about damaged EXIF, which is copied as it is
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    markers = {"APP13": 0xFFED, "COM": 0xFFFE}
    kept = [struct.pack(">HH", markers[name], len(body) + 2) + body for name, body in image.applist if name in markers]
    dpi = image.info.get("dpi") if image.info.get("jfif_unit") else None  # otherwise Pillow's guess, or EXIF's own
    return replace(common, xmp=image.info.get("xmp"), dpi=dpi, lossy=True, jpeg_segments=b"".join(kept))


def _png(data: bytes, common: Metadata) -> Metadata:
    xmp, dpi, kept = None, None, []
    for kind, body in png_chunks(data):
        if kind == b"iTXt" and body.startswith(XMP_CHUNK):
            xmp = body.removeprefix(XMP_CHUNK)
        elif kind == b"pHYs" and body[8:] == b"\1":
            across, down = struct.unpack_from(">II", body)
            dpi = (across * 0.0254, down * 0.0254)
        elif kind in _PNG_CHUNKS:
            kept.append((kind, body))
    return replace(common, xmp=xmp, dpi=dpi, png_chunks=tuple(kept))


def _webp(data: bytes, common: Metadata) -> Metadata:
    chunks, position = {}, 12
    while position + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, position)
        chunks[kind] = data[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
    return replace(common, xmp=chunks.get(b"XMP "), lossy=b"VP8 " in chunks)


def _tiff(data: bytes, common: Metadata) -> Metadata:
    fields = exif.read_directory(data)
    orientation = exif.integer(data, fields[Tag.Orientation]) if Tag.Orientation in fields else 1
    xmp, iptc = (fields[tag].value if tag in fields else None for tag in (Tag.XMLPacket, Tag.IPTCNAA))
    orientation = orientation if orientation in range(1, 9) else 1
    return replace(common, orientation=orientation, exif=exif.from_tiff(data), xmp=xmp, tiff_iptc=iptc)


def _bmp(data: bytes, common: Metadata) -> Metadata:
    dpi = BmpImagePlugin.BmpImageFile(io.BytesIO(data)).info.get("dpi")
    return replace(common, dpi=dpi if dpi and min(dpi) > 0 else None)
