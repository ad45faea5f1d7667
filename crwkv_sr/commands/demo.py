"""Train a small network on scikit-image's photos, and score it on two that it has not seen."""

import argparse
from pathlib import Path

from crwkv_sr.errors import InputError
from crwkv_sr.registration import require_basicsr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", choices=("sr", "denoise"), default="sr", help="OmniRWKVSR x2 (default) or CRWKV")
    parser.add_argument("--iterations", type=int, metavar="N", help="the default takes about 3 minutes on two cores")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="DIR", help="gets experiments/ and results/ (default: .)"
    )


def run(args: argparse.Namespace) -> int:
    if args.iterations is not None and args.iterations < 1:
        raise InputError(f"--iterations must be at least 1, not {args.iterations}")
    require_basicsr()

    from crwkv_sr.demo import run_demo

    run_demo(args.task, args.output, args.iterations)
    return 0
