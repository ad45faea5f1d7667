"""What `finetune` gains and takes, and what `train` spends around the network's own step.

    python benchmarks/training.py finetune PHOTOS [--model sr-x2]
    python benchmarks/training.py overhead PHOTOS

PHOTOS is a folder with at least 30 pictures of 320 x 320 pixels or more.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np

import crwkv_sr
from crwkv_sr.data import pixels
from crwkv_sr.images import read_image

SIDE, TRAINED_ON, UNSEEN = 320, 20, 10


def blurred_pairs(photos: Path, scale: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Inputs and targets. No bundled model has met this blur, which is wider than it is high."""
    whole = (pixels.with_channels(read_image(path), 3) for path in sorted(photos.iterdir()))
    targets = [pixels.crop_to_multiple(x[:SIDE, :SIDE], scale) for x in whole if min(x.shape[:2]) >= SIDE]
    blurred = (cv2.GaussianBlur(x, (0, 0), sigmaX=2.0, sigmaY=1.0) for x in targets[: TRAINED_ON + UNSEEN])
    return [(pixels.bicubic_down(x, scale) if scale > 1 else x, y) for x, y in zip(blurred, targets, strict=False)]


def finetune(args: argparse.Namespace, root: Path) -> None:
    pairs = blurred_pairs(args.photos, crwkv_sr.load(args.model).upscale)
    for side, name in enumerate(("lq", "gt")):
        (root / name).mkdir()
        for index, pair in enumerate(pairs[:TRAINED_ON]):
            (root / name / f"{index}.png").write_bytes(pixels.png(pair[side]))
    start = time.perf_counter()
    command = ["finetune", args.model, root / "gt", "--lq", root / "lq", "-o", root / "out", "--steps", "100"]
    subprocess.run([sys.executable, "-m", "crwkv_sr", *command], check=True)
    seconds = time.perf_counter() - start
    before, after = (
        np.mean([cv2.PSNR(crwkv_sr.restore(network, lq), gt) for lq, gt in pairs[TRAINED_ON:]])
        for network in map(crwkv_sr.load, (args.model, root / "out/finetuned.pth"))
    )
    print(f"{seconds:.0f} s; on {len(pairs) - TRAINED_ON} other pictures {before:.2f} dB before, {after:.2f} dB after")


def overhead(args: argparse.Namespace, root: Path) -> None:
    from crwkv_sr.memory import keep_freed_memory
    from crwkv_sr.models import RestorationModel
    from crwkv_sr.training.loop import train
    from crwkv_sr.training.options import read_options

    def timed(name: str) -> Callable[..., Any]:
        method = getattr(RestorationModel, name)

        def call(*given: Any) -> Any:
            start = time.perf_counter()
            result = method(*given)
            calls[name].append((start, time.perf_counter()))
            return result

        return call

    keep_freed_memory()  # as the command does
    print(f"{'ms a step':34} {'passes':>8} {'update':>8} {'data, log':>10} {'overhead':>9}")
    for recipe, size, batch, steps in (
        ("omnirwkvsr_small", 64, 4, 60),
        ("omnirwkvsr_small", 192, 8, 10),
        ("crwkv_small", 48, 4, 60),
        ("crwkv_small", 128, 8, 10),
    ):
        calls: dict[str, list[tuple[float, float]]] = {"forward_backward": [], "optimize_parameters": []}
        data = {"dataroot_gt": args.photos.resolve(), "gt_size": size, "batch_size_per_gpu": batch}
        overrides = [*(f"datasets:train:{key}={value}" for key, value in data.items()), f"train:total_iter={steps}"]
        with (
            mock.patch.multiple(RestorationModel, **{name: timed(name) for name in calls}),
            redirect_stdout(StringIO()),
        ):
            train(read_options(recipe, is_train=True, overrides=overrides, root=root))
        passes, step = (np.median([end - start for start, end in spans]) * 1000 for spans in calls.values())
        whole = np.median(np.diff([start for start, _ in calls["optimize_parameters"]])) * 1000
        name = f"{recipe}, {batch} x {size}²"
        print(f"{name:34} {passes:8.1f} {step - passes:8.1f} {whole - step:10.1f} {1 - passes / whole:9.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("finetune", "overhead"))
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="sr-x2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"finetune": finetune, "overhead": overhead}[arguments.what](arguments, Path(scratch))
