"""Measure how much of a thin line's contrast a denoiser leaves.

    python benchmarks/thin_lines.py datasets/Kodak/HR denoise my.pth

Each photo gets white noise, and is restored with and without straight lines of one pixel, under the same noise. What
is left is the results' mean difference on the lines, over the same without noise or denoiser. PSNR is without lines.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import crwkv_sr

CONTRASTS, LINES = (16, 24, 32, 48), 6


def levels(x: np.ndarray) -> np.ndarray:
    return x.round().clip(0, 255).astype(np.uint8)


def scores(denoise: Callable[[np.ndarray], np.ndarray], photo: np.ndarray, sigma: float, seed: int) -> list[float]:
    """The share that is left at each contrast, then the PSNR."""
    rng, (height, width) = np.random.default_rng(seed), photo.shape[:2]
    page = np.zeros((height, width), np.uint8)
    for number in range(LINES):
        a, b = rng.random(2)
        ends = np.array([[a, 0], [b, 1]] if number % 2 else [[0, a], [1, b]]) * (width, height)
        cv2.polylines(page, [ends.astype(np.int32)], False, 1)
    ink = page[..., None] * (-1.0 if photo.mean() > 128 else 1.0)
    noise = rng.normal(0, sigma, photo.shape)
    plain, shares = denoise(levels(photo + noise)), []
    for contrast in CONTRASTS:
        lined = levels(photo + contrast * ink).astype(float)
        left = denoise(levels(lined + noise)).astype(float) - plain
        shares.append(left[page > 0].mean() / (lined - photo)[page > 0].mean())
    return [*shares, peak_signal_noise_ratio(photo, plain)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="folder of clean photos")
    parser.add_argument("models", nargs="+", help="bundled names or checkpoints")
    parser.add_argument("--sigma", type=float, default=25, help="of the noise, in levels of 255")
    args = parser.parse_args()
    paths = sorted(path for path in args.photos.glob("*") if path.suffix.lower() in Image.registered_extensions())
    if not paths:
        parser.error(f"{args.photos} holds no photos")
    photos = [np.array(Image.open(path).convert("RGB")) for path in paths]
    print("| Model |", *(f"{contrast} levels |" for contrast in CONTRASTS), "PSNR |")
    print("|---" * (len(CONTRASTS) + 2) + "|")
    for model in args.models:
        denoise = partial(crwkv_sr.restore, crwkv_sr.load(model, device=None))
        *shares, psnr = np.mean([scores(denoise, photo, args.sigma, seed) for seed, photo in enumerate(photos)], 0)
        print(f"| `{model}` |", *(f"{share:.0%} |" for share in shares), f"{psnr:.2f} |", flush=True)


if __name__ == "__main__":
    main()
