"""What a page of a TIFF stack says of its axes and of the size of its pixels, brought up to date for a result."""

import json
import re
from typing import Any

import numpy as np
import tifffile
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from crwkv_sr.images import exif
from crwkv_sr.images.picture import Extra, Metadata

_ASCII = 2
_OME_TYPES = {"float32": "float", "float64": "double"}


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
    more = [(tag, "s", 0, field.value.rstrip(b"\0")) for tag, field in fields.items() if field.type == _ASCII]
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
    for axis, before, after in zip("YX", old, new, strict=True):
        factor = after / before
        text = re.sub(rf'(?<=\sSize{axis}=")\d+', lambda size, by=factor: str(round(int(size[0]) * by)), text)
        text = re.sub(rf'(?<=PhysicalSize{axis}=")[^"]+', lambda size, by=factor: repr(float(size[0]) / by), text)
        text = re.sub(rf"(?m)(?<=^{axis.lower()}origin=).+", lambda at, by=factor: repr(float(at[0]) * by), text)
    return re.sub(r'(?<=\sType=")(bit|u?int\d+|float|double)', _OME_TYPES.get(data.dtype.name, data.dtype.name), text)
