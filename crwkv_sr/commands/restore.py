"""Denoise or enlarge image files and folders.

Results keep their inputs' names, formats, bit depths, transparency and metadata. An input is never overwritten.
Results that already exist are kept, so an interrupted batch can be run again.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from crwkv_sr.errors import InputError

if TYPE_CHECKING:
    import torch

_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG", "webp": "WEBP", "tif": "TIFF", "tiff": "TIFF", "bmp": "BMP"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="PNG, JPEG, WebP, TIFF or BMP files, or folders of them")
    add(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="a folder; for one input file, also a file name"
    )
    add("-m", "--model", required=True, help="denoise, sr-x2, sr-x3, sr-x4, or a .pth or .safetensors checkpoint")
    add("--format", type=str.lower, choices=_FORMATS, help="write this format (default: each input's own)")
    add("--overwrite", action="store_true", help="replace results that already exist")
    add("--compare", action="store_true", help="also write NAME.compare.png, with input and result side by side")
    add("--ensemble", "--self-ensemble", action="store_true", help="average 8 flips and rotations; 8 times as slow")
    add("--tile", type=int, metavar="PIXELS", help="longest side of a tile, or 0 to run images whole")
    add("--overlap", type=int, metavar="PIXELS", help="width of the band over which tiles are blended")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a CUDA or ROCm GPU if there is one, else the CPU)")


def run(args: argparse.Namespace) -> int:
    from crwkv_sr.inference import tiling
    from crwkv_sr.inference.batch import restore_files
    from crwkv_sr.inference.loading import load
    from crwkv_sr.inference.planning import plan

    shared = {"overwrite": args.overwrite, "compare": args.compare}
    work = plan(args.inputs, args.output, kind=_FORMATS.get(args.format), **shared)
    tile = tiling.TILE if args.tile is None else args.tile
    overlap = min(tiling.OVERLAP, max(tile, 0) // 4) if args.overlap is None else args.overlap
    tiling.check_tiling(tile, overlap)
    net = load(args.model).to(_device(args.device))
    tally = restore_files(net, work, tile=tile, overlap=overlap, ensemble=args.ensemble, **shared)
    summary = [f"{tally.restored} restored to {args.output}"]
    summary += [f"{tally.kept} already there and kept (--overwrite replaces them)"] if tally.kept else []
    summary += [f"{tally.failed} failed"] if tally.failed else []
    print(", ".join(summary))
    return 1 if tally.failed else 0


def _device(name: str | None) -> "torch.device":
    """Other accelerators are used only on request: the scans have no compiled kernels there."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name or 'cuda'}: {str(error).splitlines()[0]}") from None
    return device
