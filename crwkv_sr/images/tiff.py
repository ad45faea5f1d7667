"""TIFF, through tifffile and imagecodecs."""

import io
import math
import struct
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import tifffile
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from crwkv_sr.errors import InputError
from crwkv_sr.images import colour, damage, exif, pillow
from crwkv_sr.images.picture import PHOTOSHOP, SEVERAL_PICTURES, Extra, Metadata, Picture
from crwkv_sr.images.pixels import as_stored, peak, unpremultiply, with_depth, working_type

_COLOURS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_PRIVATE = 32768  # the tags from here on are not the standard's
_NODATA = 42113  # GDAL's
_UNDERSTOOD = (Tag.InterColorProfile, Tag.IPTCNAA, _NODATA)
_LEFT_OUT = {
    "GeoTIFF tags": (33550, 33922, 34264, 34735, 42112, 50844),
    PHOTOSHOP: (34377,),
    "Photoshop layers": (37724,),
    "content credentials": (52545,),
}


def read(data: bytes) -> Picture:
    # With these off, tifffile reads the pages as they are, and looks for no series of them.
    file = tifffile.TiffFile(io.BytesIO(data), is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
    page, mask, has_unmarked = _main_page(file)
    _check_supported(page)
    kind, colours = page.photometric, _COLOURS[page.photometric]
    spare = page.samplesperpixel - colours
    # Some writers do not declare their fourth sample; one declared as unspecified is a saved selection or a band.
    roles = [*page.extrasamples, *[EXTRASAMPLE.UNASSALPHA] * (spare == 1), *[EXTRASAMPLE.UNSPECIFIED] * spare][:spare]
    alpha = next((index for index, role in enumerate(roles) if role != EXTRASAMPLE.UNSPECIFIED), None)
    bands = kind in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and spare > (alpha is not None)
    if bands:
        colours, spare, alpha = page.samplesperpixel, 0, None
    labels = [label for label, codes in _LEFT_OUT.items() if any(code in page.tags for code in codes)]
    known = {*_UNDERSTOOD, *exif.DESCRIPTIVE, *chain(*_LEFT_OUT.values())}
    labels += ["a program's own TIFF tags"] * any(tag.code >= _PRIVATE and tag.code not in known for tag in page.tags)
    labels += ["a smaller picture in the file"] * has_unmarked
    extras = [*map(Extra, labels), *[Extra("further channels")] * (spare > (alpha is not None))]
    if bands:
        layout = {"photometric": kind, "extrasamples": roles, "planarconfig": page.planarconfig}
        extras += [Extra("", "TIFF", layout, colour=True), *[Extra("transparency mask")] * (mask is not None)]
        mask = None
    meta = replace(_metadata(data, page, extras), bands=bands)
    dtype = working_type(page.dtype)
    bits, signed = 8 * dtype.itemsize, dtype.kind == "i"

    def load() -> np.ndarray:
        _check_whole(data, page)
        if page.compression == COMPRESSION.OJPEG or (
            kind == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.JPEG
        ):
            with pillow.own_limits():  # tifffile leaves these unconverted; Pillow gives them upright
                return as_stored(pillow.to_array(TiffImageFile(io.BytesIO(data))), meta.orientation)
        samples = _samples(page)
        pixels = (samples[..., [*range(colours), colours + alpha]] if alpha else samples).astype(dtype, copy=False)
        pixels = with_depth(pixels, bits, 2**page.bitspersample - 1) if dtype.kind == "u" else pixels
        pixels = pixels[..., : colours + (alpha is not None)]
        if kind == PHOTOMETRIC.MINISWHITE:
            pixels[..., 0] = ~pixels[..., 0] if signed else peak(pixels) - pixels[..., 0]
        elif kind == PHOTOMETRIC.PALETTE:
            pixels = np.dstack([_palette(page, bits)[samples[..., 0]], pixels[..., 1:]])
        if alpha is not None and roles[alpha] == EXTRASAMPLE.ASSOCALPHA:
            pixels = unpremultiply(pixels)
        if kind == PHOTOMETRIC.SEPARATED:
            pixels = colour.cmyk_to_rgb(pixels, page.iccprofile)
        if mask is not None and alpha is None:
            pixels = np.dstack([pixels, ((_samples(mask) > 0) * peak(pixels)).astype(pixels.dtype)])
        return pixels

    colours_shown = 3 if kind in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED) else colours
    channels = colours_shown + (alpha is not None or mask is not None)
    return Picture.of("TIFF", (page.imagelength, page.imagewidth, channels), bits, meta, load, signed)


def _main_page(file: tifffile.TiffFile) -> tuple[Any, Any, bool]:
    """The picture, its transparency mask or None, and whether a page was taken for a preview without saying so.

    Previews and the levels of a pyramid are not pages.
    """
    pages: list[Any] = [*islice(file.pages, 64), *(file.pages.first.pages or ())]
    main = max(pages, key=lambda page: (not page.is_mask, page.imagelength * page.imagewidth))
    height, width = main.imagelength, main.imagewidth

    def looks_like_preview(page: Any) -> bool:  # scanners do not always mark theirs
        same_shape = abs(page.imagewidth * height - page.imagelength * width) <= 2 * max(height, width)
        return 2 * page.imagewidth <= width + 1 and same_shape and not page.is_multipage

    others = [page for page in pages if page.offset != main.offset and not page.is_reduced]
    unmarked = [page for page in others if not page.is_mask]
    stack = (file.imagej_metadata or {}).get("images", 1) > 1
    follow = all(looks_like_preview(page) for page in unmarked) and pages[0] not in unmarked
    if stack or main.imagedepth > 1 or not follow:
        raise InputError(SEVERAL_PICTURES)
    return main, next((page for page in others if page.shape == (height, width)), None), bool(unmarked)


def _check_supported(page: Any) -> None:
    colours = _COLOURS.get(page.photometric, math.inf)
    if page.samplesperpixel < colours or page.tags.valueof("InkSet", 1) != 1:
        name = getattr(page.photometric, "name", "such")
        raise InputError(f"{name} pixels are not supported; save it as grey, RGB or CMYK")
    if page.sampleformat not in (1, 2, 3) or page.dtype is None:
        raise InputError(f"such {page.bitspersample}-bit samples are not supported; save it with 8 or 16 bits")
    if isinstance(page.bitspersample, tuple):
        raise InputError("channels of different depths are not supported; save it with 8 or 16 bits")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise InputError(f"compression {name} is not supported; save it with LZW or Deflate")


def _check_whole(data: bytes, page: Any) -> None:
    """tifffile fills missing pieces with zeros, and some of its codecs take zeros for pixels."""
    pieces = sorted(zip(page.dataoffsets, page.databytecounts, strict=False))
    end, written = sum(pieces[-1]), len(data) - damage.trailing_zeros(data)
    if page.compression != COMPRESSION.NONE:
        if end > len(data):
            raise OSError("its end is missing")
        if end - written >= 32 and page.compression != COMPRESSION.PACKBITS:
            raise OSError(damage.HALF_COPIED)
    elif page.bitspersample >= 8 and all(sum(piece) == start for piece, (start, _) in pairwise(pieces)):
        samples = page.samplesperpixel if page.planarconfig == 1 else 1
        stride = math.ceil((page.tilewidth or page.imagewidth) * samples * page.bitspersample / 8)
        across = math.ceil(page.imagewidth / page.tilewidth) if page.is_tiled else 0
        # In the last tile of a row, the slanted edge of a turned scan would look the same.
        if not across or sum(start < written for start, _ in pieces) % across:
            damage.check_rows(data, pieces[0][0], stride, stride)


def _samples(page: Any) -> np.ndarray:
    """[H, W, samples], whether the file interleaves them or has a plane for each."""
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    return samples.astype(np.uint8) if samples.dtype == bool else samples


def _palette(page: Any, bits: int) -> np.ndarray:
    table = page.colormap.T
    # The standard says 16 bits; writers also use 8, in either byte.
    return with_depth(table, bits, 255 if table.max() < 256 else 65535 if (table % 256).any() else 255 * 256)


def _metadata(data: bytes, page: Any, extras: list[Extra]) -> Metadata:
    fields = exif.read_directory(data) | exif.read_directory(data, page.offset)
    xmp, iptc = (fields[tag].value if tag in fields else None for tag in (Tag.XMLPacket, Tag.IPTCNAA))
    block, cmyk = exif.rebuilt(data, fields), page.photometric == PHOTOMETRIC.SEPARATED
    return Metadata(
        orientation=exif.orientation(block),
        exif=block,
        xmp=xmp,
        iptc=iptc,
        icc=None if cmyk else page.iccprofile,
        nodata=float(page.tags.valueof(_NODATA).replace(",", ".")) if _NODATA in page.tags else None,
        extras=(*extras, *[colour.CMYK] * cmyk),
    )


def _page(pixels: np.ndarray, meta: Metadata) -> dict[str, Any]:
    """tifffile's arguments for one page."""
    channels = pixels.shape[2]
    colours = 3 if channels == 3 or (channels == 4 and not meta.bands) else 1
    layout = {
        "photometric": "rgb" if colours == 3 else "minisblack",
        "extrasamples": ["unspecified" if meta.bands else "unassalpha"] * (channels - colours),
        "planarconfig": "contig" if channels > 1 else None,
    }
    layout = next(iter(meta.contents("TIFF")), layout)
    planar = layout["planarconfig"] == tifffile.PLANARCONFIG.SEPARATE
    return layout | {
        "data": pixels[..., 0] if channels == 1 else np.moveaxis(pixels, 2, 0) if planar else pixels,
        "compression": "zlib",
        "compressionargs": {"level": 3},
        "predictor": True,
        "iccprofile": meta.icc,
        "extratags": [] if meta.nodata is None else [(_NODATA, "s", 0, f"{meta.nodata:.17g}")],
        "metadata": None,
        "software": False,
    }


def write(pixels: np.ndarray, meta: Metadata, quality: None) -> bytes:
    """tifffile writes no EXIF. An EXIF block is a TIFF file without pixels, so tifffile's file is put behind it."""
    block, file = meta.exif if exif.is_block(meta.exif) else exif.EMPTY, io.BytesIO()
    tifffile.imwrite(file, byteorder=exif.byte_order(block), bigtiff=False, **_page(pixels, meta))
    bare = file.getvalue()
    fields = {tag: field for tag, field in exif.read_directory(bare).items() if tag not in exif.RESOLUTION}
    starts = fields[Tag.StripOffsets].value
    shifted = (len(block) + start for (start,) in struct.iter_unpack(exif.byte_order(block) + "I", starts))
    fields[Tag.StripOffsets] = exif.numbers(block, exif.LONG, *shifted)
    for tag, kind, value in ((Tag.XMLPacket, exif.BYTE, meta.xmp), (Tag.IPTCNAA, exif.UNDEFINED, meta.iptc)):
        if value:
            fields[tag] = exif.Field(kind, value)
    joined = bytearray(block) + bare
    joined[4:8] = exif.append_directory(joined, exif.descriptive(exif.read_directory(block)) | fields).value
    return bytes(joined)


def append(data: bytes, note: bytes) -> bytes:
    return data + note
