"""The SSIM that papers report on SIDD."""

import cv2
import numpy as np

from crwkv_sr.errors import InputError

_WINDOW = cv2.getGaussianKernel(11, 1.5)


def calculate_ssim_3d(img: np.ndarray, img2: np.ndarray, crop_border: int = 0, input_order: str = "HWC") -> float:
    """SSIM with an 11 x 11 x 11 Gaussian window (σ 1.5) over height, width and colour, borders replicated.

    This is what MATLAB's `ssim` gives for a colour image. The images are in 0..255, as for BasicSR's metrics.
    """
    if img.shape != img2.shape:
        raise InputError(f"calculate_ssim_3d: the images differ in shape, {img.shape} and {img2.shape}")
    if input_order not in ("HWC", "CHW"):
        raise InputError(f"input_order: expected HWC or CHW, not {input_order!r}")
    inside = slice(crop_border, -crop_border or None)
    x, y = (
        np.atleast_3d(np.moveaxis(image, 0, 2) if input_order == "CHW" and image.ndim == 3 else image)[
            inside, inside
        ].astype(np.float64, order="C")
        for image in (img, img2)
    )
    across_channels = cv2.filter2D(np.eye(x.shape[2]), -1, _WINDOW.T, borderType=cv2.BORDER_REPLICATE)

    def mean(z: np.ndarray) -> np.ndarray:
        return (
            np.atleast_3d(cv2.sepFilter2D(z, -1, _WINDOW, _WINDOW, borderType=cv2.BORDER_REPLICATE)) @ across_channels
        )

    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    mx, my = mean(x), mean(y)
    covariance, variances = mean(x * y) - mx * my, mean(x * x + y * y) - mx**2 - my**2
    return float(np.mean((2 * mx * my + c1) * (2 * covariance + c2) / ((mx**2 + my**2 + c1) * (variances + c2))))
