"""What a page of a TIFF stack says of its axes and of the size of its pixels, brought up to date for a result."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from crwkv_sr.images import exif, npy
from crwkv_sr.images.picture import Extra, Frame, Metadata, Picture

_ASCII = 2
_FEW_BANDS = 32  # a stack is hardly so narrow
_OME_TYPES = {"float32": "float", "float64": "double"}


def stated_planes(file: Any, page: Any) -> int:
    """How many planes ImageJ or tifffile say that a file of one page has."""
    if '"truncated": true' in page.description:
        return math.prod(json.loads(page.description)["shape"]) // page.size
    return (file.imagej_metadata or {}).get("images", 1)


def as_bands(stack: Picture, shaped: str | None, asked: bool) -> Picture:
    """Pages of one channel as one picture, if asked, or if they are the rows of an H x W x C array."""
    shape = stack.header.frames, stack.header.height, stack.header.width
    last = shaped == json.dumps({"shape": shape}) and not npy.has_bands_first(shape)
    last &= asked or shape[2] <= _FEW_BANDS
    if not (asked or last):
        return stack

    def frames() -> Iterator[Frame]:
        planes, (meta, *_) = zip(*stack.frames(), strict=True)
        extras = (*meta.extras, Extra("", "pages", last, colour=True))
        yield np.stack(planes, 0 if last else 2)[..., 0], replace(meta, bands=True, extras=extras)

    height, width, channels = shape if last else (*shape[1:], shape[0])
    header = replace(stack.header, height=height, width=width, channels=channels, frames=0)
    return Picture(header, replace(stack.metadata, bands=True), frames)


def extras(file: Any, page: Any, is_first: bool, count: int) -> list[Extra]:
    grid = page.imagelength, page.imagewidth, page.resolution, page.resolutionunit
    found = [Extra("", "grid", grid, colour=True)] * ("XResolution" in page.tags)
    text = page.description if is_first and (page.is_imagej or page.is_ome or (page.is_shaped and count > 1)) else ""
    found += [Extra("", "axes", (text, *grid[:2]), colour=not page.is_ome)] * bool(text)
    imagej = file.imagej_metadata or {} if is_first else {}
    kept = {key: imagej[key] for key in ("Info", "Labels", "Ranges", "LUTs", "Properties") if key in imagej}
    found += [Extra("", "ImageJ", kept)] * bool(kept)
    return found + [Extra("regions of interest")] * bool(imagej.keys() & {"ROI", "Overlays"} or "<ROI " in text)


def tags(data: np.ndarray, size: tuple[int, ...], meta: Metadata) -> tuple[dict[str, Any], set[str]]:
    """tifffile's arguments for a page of this size, and the names of what it cannot write."""
    fields = exif.descriptive(exif.read_directory(meta.exif or b""))
    more: list[Any] = [
        (tag, "s", 0, field.value.rstrip(b"\0")) for tag, field in fields.items() if field.type == _ASCII
    ]
    more += [(Tag.Orientation, "H", 1, meta.orientation)] * (meta.orientation > 1)
    more += [(tag, "B", len(body), body) for tag, body in ((Tag.XMLPacket, meta.xmp), (Tag.IPTCNAA, meta.iptc)) if body]
    more += [tag for kept in meta.contents("ImageJ") for tag in tifffile.imagej_metadata_tag(kept, "<")]
    found: dict[str, Any] = {"extratags": more}
    for height, width, (across, down), unit in meta.contents("grid"):
        found |= {"resolution": (across * size[1] / width, down * size[0] / height), "resolutionunit": unit}
    for text, *old in meta.contents("axes"):
        found["description"] = _described(text, data, old, size).encode()
    return found, {"EXIF"} if fields.keys() & {IFD.Exif, IFD.GPSInfo} else set()


def _described(text: str, data: np.ndarray, old: list[int], new: tuple[int, ...]) -> str:
    if text.startswith("{"):  # tifffile's own, in which a page's sides are the last
        about = json.loads(text)
        shape = about["shape"][: -data.ndim] + list(data.shape)
        return json.dumps(about | {"shape": shape}) if about["shape"][-1] in (old[1], data.shape[-1]) else ""
    factors = {"Y": new[0] / old[0], "X": new[1] / old[1]}
    text = re.sub(r'(\sSize([XY])=")(\d+)', lambda at: f"{at[1]}{round(int(at[3]) * factors[at[2]])}", text)
    text = re.sub(r'(PhysicalSize([XY])=")([^"]+)', lambda at: f"{at[1]}{float(at[3]) / factors[at[2]]}", text)
    text = re.sub(r"(\n([xy])origin=)(.+)", lambda at: f"{at[1]}{float(at[3]) * factors[at[2].upper()]}", text)
    return re.sub(r'(?<=\sType=")(bit|u?int\d+|float|double)', _OME_TYPES.get(data.dtype.name, data.dtype.name), text)
