"""Denoise or enlarge pictures, animations, stacks and videos, as files or in folders.

Results keep their inputs' names, formats, bit depths, transparency and metadata. An input is never overwritten.
Results that the same command has already made are kept, so an interrupted batch can be run again.
"""

import argparse
import re
import signal
from collections import Counter
from pathlib import Path

from crwkv_sr.checkpoints.bundled import BUNDLED
from crwkv_sr.commands._flags import add_imports
from crwkv_sr.signals import handling, stop_signals

_FORMATS = "png jpg jpeg webp tif tiff bmp heic heif avif gif npy mp4 mov mkv webm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="pictures, videos, or folders of them")
    add(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="a folder; for one input file, also a file name"
    )
    add(
        "-m",
        "--model",
        action="append",
        default=[],
        help=f"{', '.join(BUNDLED)}, a checkpoint, or hf://OWNER/REPO/FILE; repeat it to run several in turn",
    )
    add("--scale", type=float, metavar="S", help="enlarge by any factor; adds a photo model if no other enlarges")
    add("--size", type=_size, metavar="WxH", help="the same, with the factor that makes each picture fit this size")
    add(
        "--strength",
        type=_strengths,
        action="extend",
        metavar="0..1",
        help="0 is plain resizing, 1 (default) the models' result; or one for each model, as in 0.5,1",
    )
    add("--range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the values of black and white (default: found)")
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e3 for an option
    add("--format", type=str.lower, choices=_FORMATS.split(), help="of pictures, or of videos (default: their own)")
    add("--quality", type=int, metavar="1..100", help="of JPEG and WebP (default 95), AVIF (90), HEIC and video (70)")
    add("--strip-metadata", action="store_true", help="leave out EXIF, GPS, XMP, IPTC and comments; keep the colours")
    add("--overwrite", action="store_true", help="replace results that already exist")
    add("--compare", action="store_true", help="also write NAME.compare.html, with a slider from Lanczos to result")
    add("--ensemble", "--self-ensemble", action="store_true", help="average 8 flips and rotations; 8 times as slow")
    add("--tile", type=int, metavar="PIXELS", help="longest side of a tile, or 0 to run images whole")
    add("--overlap", type=int, metavar="PIXELS", help="width of the band over which tiles are blended")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a CUDA or ROCm GPU if there is one, else the CPU)")
    add(
        "--precision",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="auto is bfloat16 on a GPU or CPU where that is faster, else float32",
    )
    add_imports(parser)


def run(args: argparse.Namespace) -> int:
    from crwkv_sr.checkpoints.loading import choose_device
    from crwkv_sr.files.batch import restore_files
    from crwkv_sr.files.planning import plan
    from crwkv_sr.files.task import Output
    from crwkv_sr.images.formats import by_name
    from crwkv_sr.inference.recipe import Recipe, Settings
    from crwkv_sr.memory import keep_freed_memory

    settings = Settings(
        scale=args.scale,
        size=args.size,
        strength=args.strength or 1,
        value_range=args.range,
        tile=args.tile,
        overlap=args.overlap,
        ensemble=args.ensemble,
        precision=args.precision,
    )
    output = Output(
        quality=args.quality, strip_metadata=args.strip_metadata, overwrite=args.overwrite, compare=args.compare
    )
    work = plan(args.inputs, args.output, kind=by_name(args.format), compare=args.compare)
    keep_freed_memory()
    with handling(stop_signals(), signal.default_int_handler):  # which clears away a half-written video
        tally = restore_files(Recipe.of(args.model, settings, choose_device(args.device)), work, output)

    kinds = Counter(path.suffix.lower() or "no suffix" for path in work.skipped)
    named = ", ".join(f"{count} {suffix}" for suffix, count in kinds.most_common(5)) + ", ..." * (len(kinds) > 5)
    counts = {
        "already there": tally.done,
        f"skipped ({named})": len(work.skipped),
        "failed": tally.failed,
        "not tried": tally.untried,
    }
    print(f"{tally.restored} restored to {args.output}", *(f"{n} {what}" for what, n in counts.items() if n), sep=", ")
    return 1 if tally.failed else 0


def _strengths(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)[xX×](\d+)", text):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected a width and a height such as 3840x2160, not {text!r}")
