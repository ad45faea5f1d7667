"""Cut real pairs, noisy and clean, into the squares that `bundled_denoise` reads. docs/model-card.md describes them.

python scripts/cut_pairs.py PolyU/OriginalImages --without Sony -o datasets/PolyU_train
"""

import argparse
import heapq
from pathlib import Path

import cv2
import numpy as np
from cut_photos import detail, read, save, squares

from crwkv_sr import images
from crwkv_sr.data import pairing, pixels
from crwkv_sr.errors import InputError

SIDE, PER_PAIR = 384, 20
NOISE_SIDE = 256
INSIDE = np.s_[4:-4, 4:-4]  # registering fills a square's rim with a mirror image
Pair = tuple[np.ndarray, np.ndarray]  # clean, noisy


def registered(clean: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    """`clean` where `noisy` lies, and in its light: between shots a tripod moves by half a pixel, and lamps flicker."""
    moved = clean = clean.astype(np.float32)
    shift = np.zeros(2)
    for _ in range(3):
        grey, error = (cv2.GaussianBlur(x.mean(2), (0, 0), 1) for x in (moved, noisy - moved))
        slopes = np.stack([slope.ravel() for slope in np.gradient(grey)[::-1]])
        damping = 0.05 * grey.size * np.eye(2)  # a blank wall stays where it is
        shift -= np.linalg.solve(slopes @ slopes.T + damping, slopes @ (error - error.mean()).ravel())
        motion = np.column_stack([np.eye(2), shift])
        moved = cv2.warpAffine(
            clean, motion, clean.shape[1::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
        )
    return moved + cv2.GaussianBlur(noisy - moved, (0, 0), 24)


def paired_squares(photos: Pair, side: int) -> list[Pair]:
    return list(zip(squares(photos[0], side), squares(photos[1], side), strict=True))


def unclipped(photos: Pair) -> list[Pair]:
    """Squares in which neither black nor white hides much of the noise."""
    return [pair for pair in paired_squares(photos, NOISE_SIDE) if np.isin(pair[1], (0, 255)).mean() < 0.02]


def noise(pair: Pair) -> np.ndarray:
    """The noise alone, about a level of 128."""
    return pixels.quantise(128 + pair[1].astype(np.float32) - registered(*pair), pair[1].dtype)


def cut(folder: Path, without: str | None, out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} exists already")
    files = {str(path.relative_to(folder).with_suffix("")): path for path in images.find_images(folder)}
    targets, inputs = pairing.split_roles([name for name in files if not without or without not in name])
    if len(inputs) < 2:
        raise InputError(f"{folder}: at least two pairs are needed, with names such as a_real and a_mean")
    for number, (noisy_name, clean_name) in enumerate(pairing.pair_names(inputs, targets).items()):
        photos = read(files[clean_name]), read(files[noisy_name])
        place, first = out / "held_out" if number % 8 == 1 else out, number * PER_PAIR
        richest = heapq.nlargest(PER_PAIR, paired_squares(photos, SIDE), key=lambda pair: detail(pair[0]))
        save(place / "gt", (pixels.quantise(registered(*pair)[INSIDE], pair[1].dtype) for pair in richest), first)
        save(place / "noisy", (noisy[INSIDE] for _, noisy in richest), first)
        save(
            place / "noise",
            map(noise, heapq.nsmallest(PER_PAIR, unclipped(photos), key=lambda pair: detail(pair[0]))),
            first,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--without", metavar="TEXT", help="leave out the files whose names hold this")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    try:
        cut(args.folder.expanduser(), args.without, args.output.expanduser())
    except InputError as error:
        parser.error(str(error))
