"""Adapt a model to your own pictures, with no option file.

Some pictures are held out, and the weights that score best on them go to OUT/finetuned.pth: never worse ones than
MODEL's. Ctrl-C saves and stops, and the same command continues. OUT/finetune.yml lets `train` take over.
"""

import argparse
from pathlib import Path

from ..errors import InputError
from ._flags import MODEL_HELP, add_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("gt", type=Path, metavar="GT", help="a folder or LMDB of clean pictures, or a folder of pairs")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--lq", type=Path, metavar="LQ", help="the inputs that belong to the pictures in GT")
    inputs.add_argument(
        "--degradation",
        metavar="D",
        help="how to make inputs, such as photo or '{type: gaussian, sigma: 15}' (default: as in MODEL's training)",
    )
    about = "a folder for the results; or a .pth or .safetensors file, with the rest in a folder beside it"
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=about)
    parser.add_argument("--steps", type=int, metavar="N", help="default: 500, or 5000 on a GPU")
    about = "train against a critic, for texture and not PSNR (default: if MODEL was, as sharp-x4)"
    parser.add_argument("--sharp", action=argparse.BooleanOptionalAction, help=about)
    about = "the stored values that stand for black and white; the result keeps them (default: MODEL's, if it has any)"
    parser.add_argument("--range", type=float, nargs=2, metavar=("LOW", "HIGH"), help=about)
    add_imports(parser)


def run(args: argparse.Namespace) -> int:
    if args.steps is not None and args.steps < 1:
        raise InputError(f"--steps must be at least 1, not {args.steps}")

    from ..config.safe_yaml import parse
    from ..training.finetuning import finetune

    degradation = None if args.degradation is None else parse(args.degradation, "--degradation")
    flags = {"lq": args.lq, "steps": args.steps, "sharp": args.sharp, "value_range": args.range}
    finetune(args.model, args.gt, args.output, degradation=degradation, **flags)
    return 0
