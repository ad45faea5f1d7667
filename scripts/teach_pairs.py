"""Make pairs whose targets are a model's own results. They hold it to those while it learns other pictures.

python scripts/teach_pairs.py sharp-x4 datasets/photos/{whole,details,edges} -o datasets/taught
"""

import argparse
from pathlib import Path

from cut_photos import save

import crwkv_sr
from crwkv_sr.checkpoints.loading import description_of
from crwkv_sr.data.dataset import RestorationDataset
from crwkv_sr.errors import InputError

SIDE = 48  # of an input. Train on it whole and unflipped: the model would draw another texture on anything else


def teach(model: str, folders: list[Path], out: Path, count: int) -> None:
    if out.exists():
        raise InputError(f"{out} exists already")
    net = crwkv_sr.load(model, device=None)
    if not (degradation := description_of(net).degradation):
        raise InputError(f"{model} does not say how its inputs are degraded")
    sources = [{"dataroot_gt": str(folder)} for folder in folders]
    patches = {"phase": "train", "scale": net.upscale, "gt_size": SIDE * net.upscale, "skip_small": True, "uint8": True}
    photos = RestorationDataset(patches | {"sources": sources, "degradation": degradation})
    for number in range(count):
        given = photos[number % len(photos), number, SIDE * net.upscale]["lq"].permute(1, 2, 0).numpy()
        save(out / "lq", [given], number)
        save(out / "gt", [crwkv_sr.restore(net, given)], number)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a bundled name or a checkpoint")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of clean photos")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--count", type=int, default=2000, help="of pairs")
    args = parser.parse_args()
    try:
        teach(args.model, [folder.expanduser() for folder in args.folders], args.output.expanduser(), args.count)
    except InputError as error:
        parser.error(str(error))
