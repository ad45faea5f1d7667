"""Restoring one image held in a NumPy array."""

from collections.abc import Callable
from itertools import count

import cv2
import numpy as np
import torch
from torch import Tensor

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.errors import InputError
from crwkv_sr.inference.tiling import OVERLAP, TILE, self_ensemble, spans, tiled_strips

Network = CRWKV | OmniRWKVSR

MAX_RESULT_PIXELS = 1_000_000_000


@torch.inference_mode()
def restore(
    net: Network,
    image: np.ndarray,
    *,
    tile: int = TILE,
    overlap: int = OVERLAP,
    ensemble: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> np.ndarray:
    """Return `image` restored by `net`, on the network's device, with the same dtype and channels.

    `image` is [H, W] or [H, W, C] with C = 1 (grey), 2 (grey, alpha), 3 (RGB) or 4 (RGBA); uint8, uint16, or float in
    0..1. Alpha is only resized. `tile=0` runs the whole image at once, `ensemble` averages eight flips and rotations,
    and `progress(done, total)` is called after each tile.
    """
    _check_image(image)
    height, width, channels = np.atleast_3d(image).shape
    check_size(height, width, net.upscale)
    pixels = np.require(np.atleast_3d(image), image.dtype.newbyteorder("="), ["C", "W"])
    colours = 3 if channels >= 3 else 1
    peak = _peak(pixels)
    if channels > colours and net.upscale > 1:
        pixels = _fill_blank(pixels)
    # A black-and-white photo saved as RGB must not come back tinted.
    grey = all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in range(1, colours))
    weight = next(net.parameters())
    done, total = count(1), len(spans(height, tile, overlap)) * len(spans(width, tile, overlap))

    def forward(x: Tensor) -> Tensor:
        x = (x.float() / peak).to(weight)
        y = _run(net, x, ensemble).float()
        if not y.isfinite().all():
            raise InputError("the network gave NaN or infinity; its weights are damaged, or its training diverged")
        if progress:
            progress(next(done), total)
        return y

    result = np.empty((height * net.upscale, width * net.upscale, channels), image.dtype)
    top = 0
    source = torch.from_numpy(pixels[..., : 1 if grey else 3]).permute(2, 0, 1)[None]
    for strip in tiled_strips(forward, source, tile=tile, overlap=overlap):
        strip = strip[0].permute(1, 2, 0).clamp_(0, 1).mul_(peak)
        result[top : top + len(strip), :, :colours] = (strip if peak == 1 else strip.round_()).cpu().numpy()
        top += len(strip)
    if channels > colours:
        result[..., -1] = _enlarge_alpha(pixels[..., -1], net.upscale)
    return result if image.ndim == 3 else result[..., 0]


def check_size(height: int, width: int, scale: int) -> None:
    """Refuse an image whose result would be over the size limit."""
    if height * width * scale**2 > MAX_RESULT_PIXELS:
        size = f"{width * scale} x {height * scale}"
        raise InputError(f"a result of {size} pixels is over the limit of {MAX_RESULT_PIXELS // 10**6} megapixels")


def _check_image(image: np.ndarray) -> None:
    if not isinstance(image, np.ndarray):
        raise InputError(f"image must be a NumPy array, not {type(image).__name__}")
    if image.ndim not in (2, 3) or image.size == 0 or np.atleast_3d(image).shape[2] > 4:
        raise InputError(f"image must be H x W, or H x W x C with 1 to 4 channels last, not {image.shape}")
    if image.dtype.type not in (np.uint8, np.uint16, np.float16, np.float32, np.float64):
        raise InputError(f"image must be uint8, uint16 or float, not {image.dtype}")
    # Added noise overshoots 0..1 a little; values in 0..255 are a mistake.
    if image.dtype.kind == "f" and not -1 <= image.min() <= image.max() <= 2:
        raise InputError(f"a float image must be in 0..1, but this one runs from {image.min():g} to {image.max():g}")


def _peak(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def _run(net: Network, x: Tensor, ensemble: bool) -> Tensor:
    """Run a grey or colour network on a grey or colour tile, [1, 1 or 3, H, W], and keep the tile's channels."""
    if (net.in_channels, net.out_channels) not in ((1, 1), (3, 3)):
        raise InputError(
            f"the network maps {net.in_channels} channels to {net.out_channels}, not grey or RGB to itself"
        )

    def run(x: Tensor) -> Tensor:
        return self_ensemble(net, x) if ensemble else net(x)

    if x.shape[1] == net.in_channels:
        return run(x)
    if net.in_channels == 1:
        return run(x.transpose(0, 1)).transpose(0, 1)
    return run(x.expand(-1, 3, -1, -1)).mean(1, keepdim=True)


def _fill_blank(pixels: np.ndarray) -> np.ndarray:
    """Editors blank fully transparent pixels, which would bleed into edges: give them the nearest visible colour."""
    hidden = pixels[..., -1] == 0
    blank = pixels[hidden]
    if len(blank) in (0, hidden.size) or (blank != blank[0]).any():
        return pixels
    _, nearest = cv2.distanceTransformWithLabels(hidden.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    filled = pixels[~hidden][nearest - 1]
    filled[..., -1] = pixels[..., -1]
    return filled


def _enlarge_alpha(alpha: np.ndarray, scale: int) -> np.ndarray:
    if scale == 1:
        return alpha
    if alpha.dtype.kind == "f":
        return cv2.resize(alpha.astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC).clip(0, 1)
    return cv2.resize(alpha, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
