"""The formats, and what each can hold."""

import re
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

from crwkv_sr.errors import InputError


@dataclass(frozen=True)
class Format:
    suffixes: str  # the usual one first
    magic: bytes  # a pattern that a file's first bytes match
    quality: int | None = None  # the default, if the format is lossy
    bits: int = 8  # of the deepest array that it takes; with 64 it also takes signed values, and any number of bands
    hdr: bool = False  # whether it can say that its values are PQ or HLG
    max_side: int = 2**31 - 1
    max_bytes: int = 2**63
    frames: str | None = None  # as what it holds several: an animation, a stack or a video
    becomes: str | None = None  # if it is only read, the format of its results


_STREAMS = rb"\0\0\x01\xba|(G.{187}){3}|(....G.{187}){3}|0&\xb2u"
_VIDEO = Format("", b"", quality=70, bits=16, hdr=True, max_side=16_384, frames="video")
FORMATS = {
    "PNG": Format(".png .apng", rb"\x89PNG", bits=16, hdr=True, frames="animation"),
    "JPEG": Format(".jpg .jpeg .jpe .jfif", rb"\xff\xd8\xff", quality=95, max_side=65_500),
    "WEBP": Format(".webp", rb"RIFF....WEBP", quality=95, max_side=16_383, frames="animation"),
    "TIFF": Format(".tif .tiff", rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0", bits=64, max_bytes=4 * 10**9, frames="stack"),
    "BMP": Format(".bmp", rb"BM", max_bytes=4 * 10**9),
    "AVIF": Format(".avif", rb"....ftyp(....){0,8}avi[fs]", quality=90, bits=16, hdr=True, max_side=16_384),
    "HEIC": Format(".heic .heif .hif", rb"....ftyp(he[iv].|m[is]f1)", 70, 16, hdr=True, max_side=32_768),
    "GIF": Format(".gif", rb"GIF8", max_side=65_535, frames="animation"),
    "NPY": Format(".npy", rb"\x93NUMPY", bits=64),
    "JXL": Format(".jxl", rb"\xff\x0a|\0\0\0\x0cJXL ", becomes="PNG"),
    "JP2": Format(".jp2 .j2k .jpf", rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", becomes="PNG"),
    "MOV": replace(_VIDEO, suffixes=".mov", magic=rb"....(ftypqt|moov|mdat|wide)"),
    "MP4": replace(_VIDEO, suffixes=".mp4 .m4v .3gp", magic=rb"....ftyp"),
    "WEBM": replace(_VIDEO, suffixes=".webm", magic=rb"\x1aE\xdf\xa3.{0,40}webm"),
    "MKV": replace(_VIDEO, suffixes=".mkv", magic=rb"\x1aE\xdf\xa3"),
    "AVI": replace(_VIDEO, suffixes=".avi", magic=rb"RIFF....AVI ", becomes="MKV"),
    "MPEG": replace(_VIDEO, suffixes=".mpg .mpeg .vob .mts .m2ts .ts .wmv", magic=_STREAMS, becomes="MKV"),
}
KINDS = {suffix: kind for kind, entry in FORMATS.items() for suffix in entry.suffixes.split()}
SUFFIXES = frozenset(suffix for suffix, kind in KINDS.items() if FORMATS[kind].frames != "video")
WRITTEN = [suffix for suffix, kind in KINDS.items() if not FORMATS[kind].becomes]
IN_WORDS = "PNG, JPEG, WebP, TIFF, BMP, HEIC, AVIF, GIF, JPEG XL, JPEG 2000 or .npy"

_OPTIONAL = {"av": "video needs PyAV: pip install av", "pillow_heif": "HEIC needs pillow-heif: pip install pillow-heif"}


def by_content(data: bytes) -> str | None:
    return next((kind for kind, entry in FORMATS.items() if re.match(entry.magic, data, re.DOTALL)), None)


def by_name(name: str | None) -> str | None:
    """The format that a user asks for by its suffix, if any."""
    if name is not None and (suffix := f".{name.lower().lstrip('.')}") not in WRITTEN:
        raise InputError(f"{name} files cannot be written; the name must end in {', '.join(WRITTEN)}")
    return None if name is None else KINDS[suffix]


def is_video(kind: str | None) -> bool:
    return kind is not None and FORMATS[kind].frames == "video"


def codec(kind: str) -> ModuleType:
    """The module with this format's `read`, and with its `write` for a picture and `write_frames` for several."""
    try:
        return import_module(f"crwkv_sr.images.{'video' if is_video(kind) else kind.lower()}")
    except ModuleNotFoundError as error:
        raise InputError(_OPTIONAL[error.name]) if error.name in _OPTIONAL else error from None
