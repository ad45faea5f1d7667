"""Time the dataset against stock BasicSR's, and `prepare` against the number of images.

    python benchmarks/data.py loader
    python benchmarks/data.py prepare

The images are 480 x 480 pieces of scikit-image's photos, the size into which BasicSR cuts DIV2K.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import skimage.data
import torch

from crwkv_sr.data import RestorationDataset, pixels
from crwkv_sr.data.layouts import find_layout
from crwkv_sr.data.prepare import prepare

SIDE, SCALE = 480, 2


def pieces(count: int) -> Iterator[np.ndarray]:
    photos = [skimage.data.astronaut(), skimage.data.immunohistochemistry(), skimage.data.stereo_motorcycle()[0]]
    rng = np.random.default_rng(0)
    for index in range(count):
        photo = photos[index % len(photos)]
        y, x = (rng.integers(side - SIDE) for side in photo.shape[:2])
        yield photo[y : y + SIDE, x : x + SIDE]


def write(folder: Path, images: Iterator[np.ndarray]) -> Path:
    folder.mkdir()
    for index, image in enumerate(images):
        (folder / f"{index}.png").write_bytes(pixels.png(image))
    return folder


def rate(dataset: Any, seconds: float = 0.3) -> float:
    """Patches a second from one thread, which is what each loader worker gives."""
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        dataset[count % len(dataset)]
        count += 1
    return count / (time.perf_counter() - start)


def loader(root: Path) -> None:
    from basicsr.data.paired_image_dataset import PairedImageDataset

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    gt = write(root / "gt", pieces(30))
    lq = write(root / "lq", (pixels.bicubic_down(piece, SCALE) for piece in pieces(30)))
    prepare(find_layout(gt, lq, SCALE, unpaired=False), root)
    stores = {
        kind: {"dataroot_gt": f"{gt}{suffix}", "dataroot_lq": f"{lq}{suffix}", "io_backend": {"type": kind}}
        for kind, suffix in (("disk", ""), ("lmdb", ".lmdb"))
    }
    print(f"{'patches a second, one thread':42} {'gt_size 96':>16} {'gt_size 256':>16}")
    rows: dict[str, list[str]] = {}
    for size in (96, 256):
        common = {"phase": "train", "scale": SCALE, "gt_size": size, "use_hflip": True, "use_rot": True}
        datasets = {}
        for kind, store in stores.items():
            stock = PairedImageDataset(common | store | {"io_backend": {"type": kind}})
            datasets[f"{kind}: PairedImageDataset"] = stock
            datasets[f"{kind}: ours, cache_mb 0"] = RestorationDataset(common | store | {"cache_mb": 0})
        clean = common | {"dataroot_gt": str(gt)}
        datasets["ours, cached pairs"] = RestorationDataset(common | stores["lmdb"])
        datasets["ours, cached, bicubic on the fly"] = RestorationDataset(clean | {"degradation": "bicubic"})
        datasets["ours, cached, camera noise"] = RestorationDataset(clean | {"degradation": "camera", "scale": 1})
        rounds = [[rate(dataset) for dataset in datasets.values()] for _ in range(3)]
        rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for name, value in zip(datasets, rates, strict=True):
            rows.setdefault(name, []).append(f"{value:.0f} ({value / rates[2]:.1f}x)")
    for name, cells in rows.items():
        print(f"{name:42} {cells[0]:>16} {cells[1]:>16}")


def pack(source: Path, out: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB (on Linux)."""
    start = time.perf_counter()
    prepare(find_layout(source, None, SCALE, unpaired=False), out, scale=SCALE)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def packing(root: Path) -> None:
    for count in (100, 1000):
        source = write(root / f"in{count}", pieces(count))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, memory = fresh.submit(pack, source, root / f"out{count}").result()
        print(f"prepare --scale {SCALE}, {count} images: {seconds:.1f} s, peak memory {memory:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("loader", "prepare"))
    job = {"loader": loader, "prepare": packing}[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as scratch:
        job(Path(scratch))
