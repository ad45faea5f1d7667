"""Write a model as safetensors or ONNX.

An ONNX model has standard operators only, and takes one float32 [1, C, H, W] image in 0..1 of any height and width.
It is checked against torch in ONNX Runtime before it is written.
"""

import argparse
from pathlib import Path

from crwkv_sr.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a bundled name, or a .pth or .safetensors checkpoint")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .safetensors or .onnx file")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> int:
    from crwkv_sr.inference.exporting import export
    from crwkv_sr.inference.loading import load, locate

    target = args.output.resolve()
    if target.exists():
        if target.samefile(locate(args.model)):
            raise InputError(f"{args.output}: is the model itself; choose another name")
        if not args.overwrite:
            raise InputError(f"{args.output}: already exists; --overwrite replaces it")
    export(load(args.model), args.output)
    print(f"wrote {args.output}")
    return 0
