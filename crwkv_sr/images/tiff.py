"""TIFF, through tifffile and imagecodecs."""

import io
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import tifffile
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from crwkv_sr.errors import InputError
from crwkv_sr.images import colour, exif, pillow, stacks
from crwkv_sr.images.folders import Source, mapped, opened
from crwkv_sr.images.picture import PHOTOSHOP, Extra, Frame, Header, Metadata, Picture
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
_UNDERSTOOD = (Tag.InterColorProfile, Tag.IPTCNAA, _NODATA, 50838, 50839)  # the last two are ImageJ's
_LEFT_OUT = {
    "GeoTIFF tags": (33550, 33922, 34264, 34735, 42112, 50844),
    PHOTOSHOP: (34377,),
    "Photoshop layers": (37724,),
    "content credentials": (52545,),
}


@contextmanager
def _open(source: Source) -> Iterator[tuple[Any, list[Any], Any, bool]]:
    """The file, its pages, a single page's transparency mask, and whether a page was taken for a preview unmarked.

    Previews and the levels of a pyramid are not pages.
    """
    with opened(source) as stream:
        # With these off, tifffile reads the pages as they are, and looks for no series of them.
        file: Any = tifffile.TiffFile(stream, is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
        pages: list[Any] = [*file.pages, *(file.pages.first.pages or ())]
        stream.seek(file.pages.next_page_offset)
        if any(stream.read(file.tiff.offsetsize)) or not all(page.tags for page in pages):
            raise OSError("its last pages are missing")
        main = max(pages, key=lambda page: (not page.is_mask, page.imagelength * page.imagewidth))
        height, width = main.imagelength, main.imagewidth

        def looks_like_preview(page: Any) -> bool:  # scanners do not always mark theirs
            same_shape = abs(page.imagewidth * height - page.imagelength * width) <= 2 * max(height, width)
            return 2 * page.imagewidth <= width + 1 and same_shape and not page.is_multipage and page is not pages[0]

        others = [page for page in pages if page is not main and not page.is_reduced]
        unmarked = [page for page in others if not page.is_mask]
        if not all(map(looks_like_preview, unmarked)):
            if len(unmarked) < len(others):
                raise InputError("several pages with transparency masks are not supported")
            yield file, [page for page in pages if not page.is_reduced], None, False
            return
        planes = [main]
        for index in range(1, stacks.stated_planes(file, main)):  # they follow with no page of their own
            planes.append(copy(main))
            planes[-1].dataoffsets = tuple(start + index * main.nbytes for start in main.dataoffsets)
            _check_whole(mapped(source), planes[-1])
        yield file, planes, next((page for page in others if page.shape == (height, width)), None), bool(unmarked)


def read(source: Source, pages_as_bands: bool = False) -> Picture:
    def frames() -> Iterator[Frame]:
        with _open(source) as (file, pages, mask, has_unmarked):
            for page in pages:
                picture = _picture(source, page, mask, has_unmarked)
                extras = (*picture.metadata.extras, *stacks.extras(file, page, page is pages[0], len(pages)))
                yield picture.load(), replace(picture.metadata, extras=extras)

    with _open(source) as (file, pages, *rest):
        picture = _picture(source, max(pages, key=lambda page: page.size), *rest)
        count = len(pages) if len(pages) > 1 or file.is_imagej or pages[0].is_ome else 0
        picture = Picture(replace(picture.header, frames=count), picture.metadata, frames)
        is_array = len(pages) > 1 and picture.header.channels == 1 and len({page.hash for page in pages}) == 1
        return stacks.as_bands(picture, pages[0].shaped_description, pages_as_bands) if is_array else picture


def _picture(source: Source, page: Any, mask: Any, has_unmarked: bool) -> Picture:
    data = mapped(source)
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
            with pillow.own_limits(), opened(source) as file:  # tifffile leaves these unconverted; Pillow turns them
                image = TiffImageFile(file)
                image.seek(page.treeindex[0])
                return as_stored(pillow.to_array(image), meta.orientation)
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
    return Picture.of("TIFF", (page.imagelength, page.imagewidth, channels), bits, meta, load, signed=signed)


def _check_supported(page: Any) -> None:
    colours = _COLOURS.get(page.photometric, math.inf)
    if page.samplesperpixel < colours or page.tags.valueof("InkSet", 1) != 1:
        name = getattr(page.photometric, "name", "such")
        raise InputError(f"{name} pixels are not supported; save it as grey, RGB or CMYK")
    if page.sampleformat not in (1, 2, 3) or page.dtype is None:
        raise InputError(f"such {page.bitspersample}-bit samples are not supported; save it with 8 or 16 bits")
    if page.imagedepth > 1:
        raise InputError("a volume in one page is not supported; save a page for each slice")
    if isinstance(page.bitspersample, tuple):
        raise InputError("channels of different depths are not supported; save it with 8 or 16 bits")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise InputError(f"compression {name} is not supported; save it with LZW or Deflate")


def _check_whole(data: bytes, page: Any) -> None:
    """tifffile fills missing pieces with zeros, and some of its codecs take zeros for pixels."""
    start, size = max(zip(page.dataoffsets, page.databytecounts, strict=False))
    is_plain = page.compression == COMPRESSION.NONE and len(page.dataoffsets) == 1  # whose size may be overstated
    end = start + (min(size, page.nbytes) if is_plain else size)
    is_cut = end > len(data)
    if page.compression in (COMPRESSION.LZW, COMPRESSION.JPEG):  # both have an end mark, which some writers pad
        is_cut |= size > 0 and not any(data[max(start, end - 32) : end])
    elif page.compression == COMPRESSION.PACKBITS and not page.is_tiled and start == page.dataoffsets[-1]:
        rows, samples = (page.imagelength - 1) % page.rowsperstrip + 1, page.shaped[-1] * page.imagewidth
        is_cut |= len(imagecodecs.packbits_decode(data[start:end])) < rows * (samples * page.bitspersample // 8)
    if is_cut:
        raise OSError("its end is missing")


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
        "compressionargs": {"level": 1},
        "predictor": True,
        "iccprofile": meta.icc,
        "extratags": [] if meta.nodata is None else [(_NODATA, "s", 0, f"{meta.nodata:.17g}")],
        "metadata": None,
        "software": False,
    }


def write(pixels: np.ndarray, meta: Metadata, quality: None) -> bytes:
    """tifffile writes no EXIF. An EXIF block is a TIFF file without pixels, so tifffile's file is put behind it."""
    block, file = meta.exif if exif.is_block(meta.exif) else exif.EMPTY, io.BytesIO()
    for bands_last in meta.contents("pages"):  # as it came: a page for each row, or for each band
        array = pixels if bands_last else pixels.transpose(2, 0, 1)
        page = _page(array[0, ..., None], meta)
        tags = {} if bands_last else stacks.tags(array[0], pixels.shape[:2], meta)[0]
        page |= tags | {
            "data": array,
            "extratags": page["extratags"],
            "metadata": None if "description" in tags else {},
        }
        tifffile.imwrite(file, **page)
        return file.getvalue()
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


def write_frames(file: BinaryIO, frames: Iterable[Frame], kind: str, source: Header, quality: None) -> list[str]:
    first, lost = next(frames := iter(frames)), set()
    with tifffile.TiffWriter(file, bigtiff=first[0].nbytes * source.frames > 4 * 10**9, byteorder="<") as writer:
        for pixels, meta in chain([first], frames):
            page = _page(pixels, meta)
            tags, names = stacks.tags(page["data"], pixels.shape[:2], meta)
            writer.write(**page | tags | {"extratags": page["extratags"] + tags["extratags"]})
            lost |= names
    return sorted(lost)
