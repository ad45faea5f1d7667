"""Lay real noise on clean photos, for `bundled_denoise`. docs/model-card.md says why.

python scripts/graft_noise.py datasets/PolyU_train/noise datasets/photos/{whole,details,lines} -o datasets/grafted
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from cut_photos import LEAST, read, save

from crwkv_sr import images
from crwkv_sr.data import pixels
from crwkv_sr.data.dataset import RestorationDataset
from crwkv_sr.data.sensor import log_uniform
from crwkv_sr.errors import InputError

# The photos are cut as for synthetic noise: a camera's full-size ones are softer than these, and noisy ones darker.
PATCHES = {
    "phase": "train",
    "degradation": {"type": "camera", "clean": 1},
    "gt_size": LEAST,
    "zoom": [1, 1, 1.5, 2, 3],
    "exposure": [0.5, 0, 0, 0, -1, -2],
    "collage": 0.3,
    "skip_small": True,
    "by_area": True,
    "uint8": True,
    "cache_mb": 3000,
}


def grafted(clean: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`clean` with the noise of a camera whose grain may be coarser and stronger, and varies with the light."""
    zoom = max(rng.choice([1, rng.uniform(1, 1.8)]), len(clean) / min(noise.shape[:2]))
    grain = cv2.resize(noise - np.float32(128), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_LANCZOS4)
    grain = np.rot90(grain, rng.integers(4))[: len(clean), : len(clean)]
    grey = cv2.GaussianBlur(clean.mean(2), (0, 0), 1)
    gain = np.interp(grey, [0, 40, 100, 180, 255], rng.uniform([0.5, 1, 0.9, 0.5, 0.2], [1.3, 1.5, 1.1, 1, 0.7]))
    edges = cv2.GaussianBlur(np.abs(grey - cv2.GaussianBlur(grey, (0, 0), 1.5)), (0, 0), 1.5)
    gain *= 1 + rng.uniform(0, 0.6) * edges / (edges + 2)  # a camera smooths edges less
    gain *= log_uniform(rng, 2.5, 10) / max(grain.std(), 2)
    noisy = pixels.quantise(clean + gain[..., None].astype(np.float32) * grain, clean.dtype)
    return pixels.any_jpeg(noisy, int(rng.integers(85, 101)), rng) if rng.random() < 0.3 else noisy


def graft(noises: Path, folders: list[Path], out: Path, count: int) -> None:
    if out.exists():
        raise InputError(f"{out} exists already")
    if not (files := images.find_images(noises)):
        raise InputError(f"{noises} holds no pictures")
    photos = RestorationDataset(PATCHES | {"sources": [{"dataroot_gt": str(folder)} for folder in folders]})
    rng = np.random.default_rng(0)
    for number in range(count):
        clean = photos[number % len(photos), number, LEAST]["gt"].permute(1, 2, 0).numpy()
        save(out / "gt", [clean], number)
        save(out / "noisy", [grafted(clean, read(files[number % len(files)]), rng)], number)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise", type=Path, help="the folder of that name from cut_pairs.py")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of clean photos")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--count", type=int, default=4000, help="of pairs")
    args = parser.parse_args()
    try:
        graft(args.noise.expanduser(), [x.expanduser() for x in args.folders], args.output.expanduser(), args.count)
    except InputError as error:
        parser.error(str(error))
