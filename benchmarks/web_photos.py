"""Measure enlarging models beside Lanczos, on pictures as the web has them.

    python benchmarks/web_photos.py datasets/Kodak/HR photo-x2 sr-x2
    python benchmarks/web_photos.py datasets/Kodak/HR sharp-x4 my.pth --crops

Pillow reduces each photo by Lanczos and saves it as PNG, or as JPEG with its default 4:2:0 subsampling. PSNR is on
Y (BT.601), less a border of the scale unless --crops is given. The gain is in PSNR over Lanczos: the mean, and in
brackets that of the worst photo. LPIPS (on VGG-16) and DISTS need the extra `perceptual`; lower is better.
"""

import argparse
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

import crwkv_sr
from crwkv_sr.metrics import calculate_dists, calculate_lpips

CROPS, CROP_SIDE, CROP_BLUR = 12, 256, 1.6
Pair = tuple[Image.Image, Image.Image]  # the input and the truth


def saved(image: Image.Image, quality: int) -> Image.Image:
    if not quality:
        return image
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def pairs(photos: list[Path], scale: int, quality: int, crops: bool) -> list[Pair]:
    found = []
    for index, path in enumerate(photos[:CROPS] if crops else photos):
        truth = Image.open(path).convert("RGB")
        left, top = ((side - CROP_SIDE) // 2 if crops else 0 for side in truth.size)
        width, height = ((CROP_SIDE if crops else side) // scale for side in truth.size)
        truth = truth.crop((left, top, left + width * scale, top + height * scale))
        seen = truth.filter(ImageFilter.GaussianBlur(CROP_BLUR)) if crops and index % 2 else truth
        found.append((saved(seen.resize((width, height), Image.Resampling.LANCZOS), quality), truth))
    return found


def scores(enlarge: Callable[[np.ndarray], np.ndarray], pairs: list[Pair], border: int, perceptual: bool) -> np.ndarray:
    """A row for each photo: PSNR, then LPIPS and DISTS."""
    rows, inside = [], slice(border, -border or None)
    for small, truth in pairs:
        images = np.asarray(truth), enlarge(np.array(small))
        planes = (rgb2ycbcr(image)[inside, inside, 0] for image in images)
        metrics = (calculate_lpips, calculate_dists) if perceptual else ()
        distances = [metric(*(image[..., ::-1] for image in images)) for metric in metrics]
        rows.append([peak_signal_noise_ratio(*planes, data_range=255), *distances])
    return np.array(rows)


def lanczos(scale: int, small: np.ndarray) -> np.ndarray:
    size = small.shape[1] * scale, small.shape[0] * scale
    return np.asarray(Image.fromarray(small).resize(size, Image.Resampling.LANCZOS))


def print_row(name: str, quality: int, found: np.ndarray, plain: np.ndarray) -> None:
    (psnr, *distances), gains = found.mean(0), found[:, 0] - plain[:, 0]
    cells = [name, f"JPEG {quality}" if quality else "PNG", f"{psnr:.2f}"]
    cells += ["" if found is plain else f"{gains.mean():+.2f} ({gains.min():+.2f})", *(f"{d:.3f}" for d in distances)]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="folder of clean photos")
    parser.add_argument("models", nargs="+", help="bundled names or checkpoints")
    parser.add_argument("--qualities", type=int, nargs="+", help="of JPEG, 0 for PNG (0 90 75 50; 75 with --crops)")
    parser.add_argument(
        "--crops",
        action="store_true",
        help=f"the middle {CROP_SIDE}² of the first {CROPS} photos, every other one blurred by σ = {CROP_BLUR}",
    )
    parser.add_argument(
        "--psnr-only", action="store_true", help="leave out LPIPS and DISTS, which take most of the time"
    )
    args = parser.parse_args()
    photos = sorted(path for path in args.photos.glob("*") if path.suffix.lower() in Image.registered_extensions())
    if not photos:
        parser.error(f"{args.photos} holds no photos")
    nets = {model: crwkv_sr.load(model, device=None) for model in args.models}
    columns = ["Model", "Input", "PSNR", "Gain"] + ["LPIPS", "DISTS"] * (not args.psnr_only)
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for scale in sorted({net.upscale for net in nets.values()}):
        for quality in args.qualities or ([75] if args.crops else [0, 90, 75, 50]):
            given = pairs(photos, scale, quality, args.crops)
            measure = partial(scores, pairs=given, border=0 if args.crops else scale, perceptual=not args.psnr_only)
            plain = measure(partial(lanczos, scale))
            print_row(f"Lanczos x{scale}", quality, plain, plain)
            for model, net in nets.items():
                if net.upscale == scale:
                    print_row(f"`{model}`", quality, measure(partial(crwkv_sr.restore, net)), plain)


if __name__ == "__main__":
    main()
