"""SSIM with a Gaussian window of 11 pixels (σ 1.5), in two and in three dimensions. Images are in 0..255."""

import math

import cv2
import numpy as np

from crwkv_sr.errors import InputError

_REACH = 5
_WINDOW = cv2.getGaussianKernel(2 * _REACH + 1, 1.5)
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_CHANNELS = 128  # the most that OpenCV takes
_STRIP = 64  # rows at a time, which stay in the cache


def calculate_ssim_2d(img: np.ndarray, img2: np.ndarray, crop_border: int = 0, input_order: str = "HWC") -> float:
    """BasicSR's `calculate_ssim`, by separable filters: each channel alone, over the windows inside the image."""
    x, y = cropped(img, img2, crop_border, input_order)
    return _mean_ssim(x, y, None)


def calculate_ssim_3d(img: np.ndarray, img2: np.ndarray, crop_border: int = 0, input_order: str = "HWC") -> float:
    """SSIM with an 11 x 11 x 11 window over height, width and colour, borders replicated.

    This is what MATLAB's `ssim` gives for a colour image, and what papers on real noise report.
    """
    border = (_REACH, _REACH), (_REACH, _REACH), (0, 0)
    x, y = (np.pad(image, border, "edge") for image in cropped(img, img2, crop_border, input_order))
    return _mean_ssim(x, y, cv2.filter2D(np.eye(x.shape[2]), -1, _WINDOW, borderType=cv2.BORDER_REPLICATE))


def cropped(img: np.ndarray, img2: np.ndarray, border: int, order: str) -> list[np.ndarray]:
    """Both images as [H, W, C], less their border."""
    if img.shape != img2.shape:
        raise InputError(f"the images differ in shape, {img.shape} and {img2.shape}")
    if order not in ("HWC", "CHW"):
        raise InputError(f"input_order: expected HWC or CHW, not {order!r}")
    inside = slice(border, -border or None)
    turned = (np.moveaxis(image, 0, 2) if order == "CHW" and image.ndim == 3 else image for image in (img, img2))
    return [np.atleast_3d(image)[inside, inside] for image in turned]


def _mean_ssim(x: np.ndarray, y: np.ndarray, across_channels: np.ndarray | None) -> float:
    """Over the windows that lie inside x and y [H, W, C]; NaN if there is none."""
    height, width = (side - 2 * _REACH for side in x.shape[:2])
    if min(height, width) < 1:
        return math.nan

    def smooth(z: np.ndarray) -> np.ndarray:
        return cv2.sepFilter2D(z, -1, _WINDOW, _WINDOW)[_REACH:-_REACH, _REACH:-_REACH]

    def mean(z: np.ndarray) -> np.ndarray:
        if z.shape[2] > _CHANNELS:
            z = np.dstack([smooth(z[..., first : first + _CHANNELS]) for first in range(0, z.shape[2], _CHANNELS)])
            return z if across_channels is None else z @ across_channels.T
        return smooth(z) if across_channels is None else cv2.transform(smooth(z), across_channels)

    total = 0.0
    for top in range(0, height, _STRIP):
        a, b = (image[top : top + _STRIP + 2 * _REACH].astype(np.float64, order="C") for image in (x, y))
        ma, mb = mean(a), mean(b)
        product, squares = ma * mb, ma * ma + mb * mb
        covariance, variances = mean(a * b) - product, mean(a * a + b * b) - squares
        total += np.sum((2 * product + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2)))
    return float(total / (height * width * x.shape[2]))
