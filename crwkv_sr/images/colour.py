"""Colour spaces. A profile is passed on and not applied, but for CMYK, which the networks do not know."""

from dataclasses import replace

import numpy as np

from crwkv_sr.errors import InputError
from crwkv_sr.images import exif
from crwkv_sr.images.picture import Extra, Metadata
from crwkv_sr.images.pixels import peak

CMYK = Extra("CMYK (the result is RGB)")

# The x and y of white, red, green and blue, by the numbers of ITU-T H.273.
PRIMARIES = {
    1: (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),  # sRGB
    2: (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),  # not stated
    5: (0.3127, 0.329, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),  # PAL
    6: (0.3127, 0.329, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # NTSC
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
_GAMMAS = {4: 1 / 2.2, 5: 1 / 2.8, 8: 1} | dict.fromkeys((1, 2, 6, 13, 14, 15))  # viewers show the latter as sRGB's
_PQ, _HLG = 16, 18
_RELATIVE_COLORIMETRIC, _BLACK_POINT_COMPENSATION = 1, 0x2000  # as Photoshop and browsers convert


def is_hdr(meta: Metadata) -> bool:
    return meta.cicp is not None and meta.cicp[1] in (_PQ, _HLG)


def as_exif_states(meta: Metadata) -> Metadata:
    """Cameras state Adobe RGB in EXIF alone, which a result may lack, and which few formats' viewers heed."""
    if meta.icc or meta.cicp or not exif.says_adobe_rgb(meta.exif):
        return meta
    import imagecodecs

    return replace(meta, icc=imagecodecs.cms_profile("adobergb"))


def profile_for(meta: Metadata, grey: bool) -> bytes | None:
    """An ICC profile for the code points, or for a PNG's cHRM and gAMA. None if viewers show it so unasked."""
    chromaticity, gamma = meta.chromaticity, meta.gamma
    if meta.cicp:
        if meta.cicp[0] not in PRIMARIES or meta.cicp[1] not in _GAMMAS:
            raise InputError("this format cannot state its colour space; use --format png")
        chromaticity, gamma = PRIMARIES[meta.cicp[0]], _GAMMAS[meta.cicp[1]]
    exponent = 1 / gamma if gamma and abs(gamma - 1 / 2.2) >= 0.01 else None
    if not exponent and (grey or np.allclose(chromaticity or PRIMARIES[1], PRIMARIES[1], atol=0.005)):
        return None
    return make_profile(chromaticity, exponent, grey)


def make_profile(chromaticity: tuple[float, ...] | None, exponent: float | None, grey: bool) -> bytes:
    """Whichever of the first two is None is sRGB's. Viewers ignore an RGB profile on grey pixels."""
    import imagecodecs

    if grey:
        return imagecodecs.cms_profile("gray", gamma=exponent)
    white, *corners = ([x, y, 1] for x, y in np.reshape(chromaticity or PRIMARIES[1], (4, 2)))
    v = np.linspace(0, 1, 1024)
    curve = v**exponent if exponent else np.where(v <= 0.04045, v / 12.92, ((v + 0.055) / 1.055) ** 2.4)
    table = np.round(curve * 65535).astype(np.uint16)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=white, primaries=np.ravel(corners).tolist(), transferfunction=table
    )


def is_grey(icc: bytes) -> bool:
    return icc[16:20] == b"GRAY"


def is_srgb(icc: bytes) -> bool:
    """Whether a picture looks much the same without this profile. Viewers ignore one that is damaged."""
    import imagecodecs

    stored = np.array([[[40] * 3, [128] * 3, [200] * 3, [180, 70, 70], [110, 180, 90], [70, 70, 180]]], np.uint8)
    stored = stored[:, :3] if is_grey(icc) else stored
    colours = np.ascontiguousarray(stored[..., 0]) if is_grey(icc) else stored
    try:
        shown = imagecodecs.cms_transform(colours, icc, imagecodecs.cms_profile("srgb"), outcolorspace="rgb")
    except imagecodecs.CmsError:
        return True
    return bool(np.abs(shown - stored.astype(int)).max() <= 6)


def cmyk_to_rgb(pixels: np.ndarray, icc: bytes | None) -> np.ndarray:
    """Inks, and any alpha after them, to sRGB: through the file's profile, or as plain complements if it has none."""
    import imagecodecs

    inks = pixels[..., :4]
    if icc and icc[16:20] == b"CMYK" and pixels.dtype.kind == "u":
        try:
            rgb = imagecodecs.cms_transform(
                np.ascontiguousarray(inks),
                icc,
                imagecodecs.cms_profile("srgb"),
                colorspace="cmyk",
                outcolorspace="rgb",
                intent=_RELATIVE_COLORIMETRIC,
                flags=_BLACK_POINT_COMPENSATION,
            )
        except imagecodecs.CmsError:
            raise InputError("its CMYK profile cannot be used; save it as RGB") from None
    else:
        rgb, white = np.empty_like(inks[..., :3]), peak(pixels)
        for row, values in zip(rgb, inks, strict=True):
            row[:] = (white - values[:, :3]) * (1 - values[:, 3:] / white) + (0 if white == 1 else 0.5)
    return np.dstack([rgb, pixels[..., 4:]])
