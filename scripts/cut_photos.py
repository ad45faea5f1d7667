"""Make the folders that the `bundled_*` recipes read, from sharp photos. docs/model-card.md describes them.

python scripts/cut_photos.py FOLDER... -o datasets/photos
"""

import argparse
import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F

import crwkv_sr
from crwkv_sr import images
from crwkv_sr.data import graphics, patterns, pixels
from crwkv_sr.errors import InputError

LARGE = 1400  # a photo with a longer side is halved: at full size it is softer than a small one
LEAST = 256  # the side of the squares in `edges`, which no recipe's patches exceed


def read(path: Path) -> np.ndarray:
    """[H, W, 3] uint8."""
    photo = pixels.with_channels(images.read_image(path), 3)
    return cv2.convertScaleAbs(photo, alpha=255 / np.iinfo(photo.dtype).max)


def save(folder: Path, pictures: Iterable[np.ndarray], first: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures, first):
        (folder / f"{number:04}.png").write_bytes(pixels.png(picture))


def squares(photo: np.ndarray, side: int) -> list[np.ndarray]:
    """Squares that cover about all of a photo, and are smaller than `side` only if it is."""
    side = min(side, *photo.shape[:2])
    rows, columns = (np.linspace(0, length - side, round(length / side), dtype=int) for length in photo.shape[:2])
    return [photo[y : y + side, x : x + side].copy() for y in rows for x in columns]


def detail(square: np.ndarray) -> float:
    """What is lost in reducing it four times."""
    small = cv2.resize(square, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    return cv2.norm(square, cv2.resize(small, square.shape[1::-1], interpolation=cv2.INTER_CUBIC))


@torch.inference_mode()
def gain(net: torch.nn.Module, square: np.ndarray) -> float:
    """Of a network over bicubic, in dB, averaged over windows of 96 pixels."""
    truth, small = (torch.from_numpy(x).permute(2, 0, 1)[None] / 255 for x in (square, pixels.bicubic_down(square, 4)))
    plain, ours = (
        F.avg_pool2d((255 * (x - truth).mean(1)).square(), 96, 32) + 30
        for x in (F.interpolate(small, scale_factor=4, mode="bicubic"), net(small))
    )
    return float(10 * (plain / ours).log10().mean())


def sorted_out(paths: list[Path], out: Path) -> Iterator[np.ndarray]:
    """Fill `held_out` and `whole`, and yield the two richest squares of each photo that went into the latter."""
    for number, photo in enumerate(photo for photo in map(read, paths) if min(photo.shape[:2]) >= LEAST):
        if number % 16 == 1:
            top, left = (max(0, side - 384) // 2 for side in photo.shape[:2])
            save(out / "held_out", [photo[top : top + 384, left : left + 384]], number)
            continue
        halved = max(photo.shape) > LARGE and min(photo.shape[:2]) >= 2 * LEAST
        save(out / "whole", [pixels.bicubic_down(pixels.crop_to_multiple(photo, 2), 2) if halved else photo], number)
        yield from heapq.nlargest(2, squares(photo, 672), key=detail)


def draw(out: Path, count: int) -> None:
    rng, photos = np.random.default_rng(0), images.find_images(out / "whole")
    patterns.write(out / "whole", out / "patterns", count)
    save(out / "tones", (graphics.printed_tone(LEAST, rng) for _ in range(count)))
    for number in range(count):
        screen = graphics.screen(read(photos[rng.integers(len(photos))]), LEAST, rng)
        for scale in 1, 2, 4:
            size = [LEAST * scale] * 2
            save(out / "screens" / f"x{scale}", [cv2.resize(screen, size, interpolation=cv2.INTER_AREA)], number)
    save(out / "lines", (patterns.with_faint_lines(read(photo), rng) for photo in photos))


def cut(folders: list[Path], out: Path, count: int) -> None:
    if out.exists():
        raise InputError(f"{out} exists already")
    paths = [path for folder in folders for path in images.find_images(folder)]
    details = heapq.nlargest(count, sorted_out(paths, out), key=detail)
    if not (out / "held_out").exists():
        raise InputError(f"at least two photos of {LEAST} x {LEAST} pixels or more are needed")
    save(out / "details", details)
    net, photos = (
        crwkv_sr.load("sr-x4"),
        map(read, images.find_images(out / "whole") + images.find_images(out / "details")),
    )
    pieces = (square for photo in photos for square in squares(photo, LEAST))
    save(out / "edges", heapq.nlargest(9 * count // 2, pieces, key=lambda square: gain(net, square)))
    draw(out, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--count", type=int, default=200, help="of details and of each kind of drawing")
    args = parser.parse_args()
    try:
        cut([folder.expanduser() for folder in args.folders], args.output.expanduser(), args.count)
    except InputError as error:
        parser.error(str(error))
