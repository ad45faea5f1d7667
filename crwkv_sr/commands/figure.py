"""Draw a paper's figure for one or several networks, as PNG, PDF or SVG.

field: the effective receptive field. spectrum: the features' spectra through the blocks. crops: enlarged crops beside
the baseline and, with --truth, the truth and each PSNR.
"""

import argparse
from pathlib import Path

from ..errors import InputError
from ._flags import MODEL_HELP, add_network_flags, network_options


def _box(text: str) -> tuple[int, int, int]:
    try:
        left, top, side = map(int, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as LEFT,TOP,SIDE, such as 200,120,96, not {text!r}") from None
    return left, top, side


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=("field", "spectrum", "crops"))
    add("images", nargs="+", metavar="IMAGE", help="the networks' inputs, or folders of them")
    add("-m", "--model", action="append", default=[], help=f"{MODEL_HELP}; may be repeated")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .png, .pdf or .svg file")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--size", type=int, metavar="N", help="the side of the square that is shown (default: 128, 256 and 96 by kind)")
    add("--truth", "--gt", nargs="+", metavar="IMAGE", help="crops: a clean image for each input, or their folder")
    add("--box", type=_box, metavar="LEFT,TOP,SIDE", help="crops: in the result's pixels (default: the most detail)")
    add_network_flags(parser)


def run(args: argparse.Namespace) -> int:
    from ..studies import figures
    from ..studies.figures.drawing import file_format, files

    output = args.output
    file_format(output)
    if args.kind != "crops" and (args.truth or args.box):
        raise InputError("--truth and --box are for crops")
    if output.exists():
        if any(path.exists() and output.samefile(path) for path in files([*args.images, *(args.truth or [])])):
            raise InputError(f"{args.output}: is one of the images; choose another name")
        if not args.overwrite:
            raise InputError(f"{args.output}: already exists; --overwrite replaces it")
    given = {key: value for key in ("size", "truth", "box") if (value := getattr(args, key)) is not None}
    draw = getattr(figures, args.kind)
    figures.save(draw(args.images, args.model, opt=network_options(args), device=args.device, **given), output)
    print(f"wrote {args.output}")
    return 0
