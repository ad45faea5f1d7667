"""Small operations on [H, W, C] arrays: uint8, uint16, or float32 with white at 1. Each keeps the dtype."""

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Concatenate, ParamSpec

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from crwkv_sr.images.pixels import peak

Arguments = ParamSpec("Arguments")
Operation = Callable[Concatenate[np.ndarray, Arguments], np.ndarray]

BT601 = np.array([65481.0, 128553, 24966])  # Y's weights, of 255,000; it is 16 / 255 more
_SAMPLING = {420: 0x221111, 422: 0x211111, 444: 0x111111}


def on_any_bands(operation: Operation[Arguments]) -> Operation[Arguments]:
    """OpenCV drops the axis of a single channel, and much of it takes no more than four."""

    @wraps(operation)
    def run(image: np.ndarray, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> np.ndarray:
        if image.ndim == 2 or image.shape[2] <= 4:
            return np.atleast_3d(operation(image, *arguments, **keywords))
        groups = (image[..., first : first + 4].copy() for first in range(0, image.shape[2], 4))
        return np.dstack([operation(group, *arguments, **keywords) for group in groups])

    return run


def quantise(levels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """For whole numbers, round half up, as MATLAB does, and clip to the range of `dtype`."""
    if dtype.kind == "f":
        return levels.astype(dtype, copy=False)
    return np.clip(levels + 0.5, 0, np.iinfo(dtype).max).astype(dtype)


def converted(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same picture in another of the three types."""
    if image.dtype == dtype:
        return image
    return quantise(image / np.float32(peak(image) / peak(np.empty(0, dtype))), dtype)


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """Return RGB (3) or grey (1), without alpha; or bands, as they are. It takes any type that a file may hold."""
    if image.shape[2] == channels:
        return image
    if image.shape[2] in (2, 4):
        return with_channels(np.ascontiguousarray(image[..., :-1]), channels)
    if image.dtype.kind == "u":
        return np.atleast_3d(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB if channels == 3 else cv2.COLOR_RGB2GRAY))
    if channels == 3:
        return image.repeat(3, 2)
    grey = image @ np.array([[0.299], [0.587], [0.114]])
    return (grey if image.dtype.kind == "f" else grey.round()).astype(image.dtype)


def luma(image: np.ndarray) -> np.ndarray:
    """The Y of MATLAB's `rgb2ycbcr`. A grey picture stays as it is."""
    if image.shape[2] == 1:
        return image
    return quantise((image @ BT601[:, None] + peak(image) * 16000) / 255000, image.dtype)


def crop_to_multiple(image: np.ndarray, scale: int) -> np.ndarray:
    """Cut the last rows and columns so that both sides are multiples of `scale`."""
    return image[: image.shape[0] // scale * scale, : image.shape[1] // scale * scale]


@on_any_bands
def bicubic_down(image: np.ndarray, scale: int) -> np.ndarray:
    """MATLAB's `imresize(image, 1 / scale)`, for sides that are multiples of `scale`.

    It rounds after the rows and again after the columns, which gives the standard benchmark files bit for bit.
    BasicSR's `imresize` does not, and loops over rows in Python.
    """
    taps, one, first = _bicubic_taps(scale), np.ones(1, np.float32), scale // 2
    rows = cv2.sepFilter2D(image, cv2.CV_32F, one, taps, borderType=cv2.BORDER_REFLECT)[first::scale]
    columns = cv2.sepFilter2D(quantise(rows, image.dtype), cv2.CV_32F, taps, one, borderType=cv2.BORDER_REFLECT)
    return quantise(columns, image.dtype)[:, first::scale].copy()


@on_any_bands
def lanczos_down(image: np.ndarray, scale: int) -> np.ndarray:
    """Pillow's `LANCZOS` reduction by `scale`, at any depth. OpenCV's own does not antialias."""
    count = 6 * scale - scale % 2
    x = (np.arange(count) - (count - 1) / 2) / scale
    taps = np.sinc(x) * np.sinc(x / 3)
    taps = (taps / taps.sum()).astype(np.float32)
    smooth = cv2.sepFilter2D(image, cv2.CV_32F, taps, taps, borderType=cv2.BORDER_REFLECT)
    return quantise(smooth[scale // 2 :: scale, scale // 2 :: scale], image.dtype)


@cache
def _bicubic_taps(scale: int) -> np.ndarray:
    count = 4 * scale - scale % 2
    x = np.abs(np.arange(count) - (count - 1) / 2) / scale
    keys = np.where(x <= 1, (1.5 * x - 2.5) * x**2 + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    return (keys / scale).astype(np.float32)


def shrink(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize by any `factor` under 1, with an antialiased bicubic kernel."""
    size = [math.ceil(side * factor) for side in image.shape[:2]]
    batch = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)[None]
    small = F.interpolate(batch, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
    return quantise(small.contiguous().numpy(), image.dtype)


def expose(image: np.ndarray, stops: float) -> np.ndarray:
    """Multiply the light by 2 ** `stops`, taking the gamma to be 2.2."""
    return quantise(image * np.float32(2 ** (stops / 2.2)), image.dtype)


@on_any_bands
def filtered(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Correlated with `kernel`, the picture's edges mirrored."""
    return cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REFLECT)


def jpeg(image: np.ndarray, quality: int, subsampling: int = 420) -> np.ndarray:
    """Compress and decompress grey or RGB, by default as libjpeg does."""
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, _SAMPLING[subsampling]]
    return _recoded(image, ".jpg", options)


def any_jpeg(image: np.ndarray, quality: int, rng: np.random.Generator) -> np.ndarray:
    """`jpeg` with a random chroma subsampling and the block grid anywhere, as after cropping."""
    top, left = rng.integers(0, 16, 2).tolist()
    padded = np.atleast_3d(cv2.copyMakeBorder(image, top, 0, left, 0, cv2.BORDER_REFLECT))
    return jpeg(padded, quality, int(rng.choice(list(_SAMPLING), p=[0.45, 0.4, 0.15])))[top:, left:].copy()


def webp(image: np.ndarray, quality: int) -> np.ndarray:
    """Compress and decompress, with loss."""
    return with_channels(
        _recoded(with_channels(image, 3), ".webp", [cv2.IMWRITE_WEBP_QUALITY, quality]), image.shape[2]
    )


def _recoded(image: np.ndarray, suffix: str, options: list[int]) -> np.ndarray:
    encoded = cv2.imencode(suffix, _swap_red_blue(converted(image, np.dtype(np.uint8))), options)[1]
    decoded = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
    assert decoded is not None
    return converted(np.atleast_3d(_swap_red_blue(decoded)), image.dtype)


def png(image: np.ndarray) -> bytes:
    """Encode grey or RGB without loss, with OpenCV's settings for speed."""
    return cv2.imencode(".png", _swap_red_blue(image))[1].tobytes()


def _swap_red_blue(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.shape[2:] == (3,) else image
