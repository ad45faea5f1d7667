"""The whole job in small: pack photos, train from a shipped recipe, test on other photos, and draw the result."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import skimage.data
import torch
from basicsr.utils.matlab_functions import imresize

from crwkv_sr.atomic import replacing
from crwkv_sr.checkpoints.loading import load
from crwkv_sr.data import RestorationDataset, pixels
from crwkv_sr.data.layouts import Layout
from crwkv_sr.data.prepare import prepare
from crwkv_sr.data.stored import Stored
from crwkv_sr.images import read_image
from crwkv_sr.training.loop import train
from crwkv_sr.training.options import read_options
from crwkv_sr.training.scoring import test

# All of these are in scikit-image's wheel; its other photos would be downloaded.
_TRAIN = "motorcycle_left.png motorcycle_right.png chelsea.png rocket.jpg ihc.png camera.png coins.png text.png"
PHOTOS = {
    part: [Path(skimage.data.__file__).with_name(name) for name in names.split()]
    for part, names in (("train", _TRAIN), ("held_out", "astronaut.png coffee.png"))
}
_DETAIL = 192  # side of the piece of each photo that is shown, at twice its size


@dataclass(frozen=True)
class Task:
    recipe: str
    iterations: int
    protocol: str  # the test recipe whose metrics are used
    degradation: Any  # of the held-out photos
    baseline: str


TASKS = {
    "sr": Task("omnirwkvsr_small", 1400, "set5", "bicubic", "bicubic"),
    "denoise": Task(
        "crwkv_small", 900, "cc15", {"type": "camera", "sigma": 15, "clean": 0, "white": 0, "processed": 0}, "noisy"
    ),
}


def run_demo(kind: str, root: Path, iterations: int | None = None) -> None:
    """Run the task `kind`, writing under `root`/experiments and `root`/results."""
    task, name = TASKS[kind], f"demo_{kind}"
    packed = {
        part: _pack(files, root.resolve() / "experiments" / f"{name}_photos" / part) for part, files in PHOTOS.items()
    }
    steps = iterations or task.iterations
    held_out = {
        "name": "held_out",
        "type": "RestorationDataset",
        "dataroot_gt": packed["held_out"],
        "degradation": task.degradation,
    }
    changes = {
        "name": name,
        "datasets:train:dataroot_gt": packed["train"],
        "datasets:val": held_out,
        "train:total_iter": steps,
        "train:warmup_iter": steps // 30,
        "val:val_freq": -(-steps // 2),
    }
    opt = read_options(task.recipe, is_train=True, overrides=_as_flags(changes), root=root)
    weights = train(opt)

    changes = {"name": name, "scale": opt["scale"], "datasets:test": held_out, "path:pretrain_network_g": str(weights)}
    opt = read_options(task.protocol, is_train=False, overrides=_as_flags(changes), root=root)
    baseline, network = (row.scores["psnr"] for row in test(opt))

    picture = Path(opt["path"]["results_root"], "comparison.png")
    with replacing(picture) as file:
        file.write(pixels.png(_compare(load(weights), RestorationDataset(opt["datasets"]["test"]), task.baseline)))
    print(
        f"\nPSNR on the held-out photos: {network:.2f} dB, {network - baseline:+.2f} dB against {task.baseline} input"
    )
    print(f"Side by side: {picture}")
    print(f"Try it: crwkv-sr restore PHOTO -o out --model {weights}")


def _pack(files: list[Path], folder: Path) -> str:
    paths = {file.stem: file for file in files}
    layout = Layout("photos", list(paths), lambda name: [Stored(read_image(paths[name]))], paired=False)
    ((path, count),) = prepare(layout, folder, overwrite=True).items()
    print(f"Packed {count} photos into {path}")
    return str(path)


def _as_flags(changes: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changes.items()]


@torch.inference_mode()
def _compare(network: torch.nn.Module, dataset: RestorationDataset, baseline: str) -> np.ndarray:
    """Return a row for each photo: the baseline, the network's result and the original."""
    rows = []
    for item in map(dataset.__getitem__, range(len(dataset))):
        plain = imresize(item["lq"], dataset.scale) if dataset.scale > 1 else item["lq"]
        panels = {baseline: plain, type(network).__name__: network(item["lq"][None])[0], "original": item["gt"]}
        rows.append(np.hstack([_panel(image, label) for label, image in panels.items()]))
    return np.vstack(rows)


def _panel(image: torch.Tensor, label: str) -> np.ndarray:
    top, left = (image.shape[1] - _DETAIL) // 6, (image.shape[2] - _DETAIL) // 2
    piece = image[:, top : top + _DETAIL, left : left + _DETAIL].permute(1, 2, 0).numpy()
    large = pixels.quantise(piece * 255, np.dtype(np.uint8)).repeat(2, 0).repeat(2, 1)
    panel = cv2.copyMakeBorder(large, 28, 2, 2, 2, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    return cv2.putText(panel, label, (6, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 1, cv2.LINE_AA)
