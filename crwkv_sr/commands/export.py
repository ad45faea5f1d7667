"""Write a model as safetensors, .pth or ONNX.

A .pth file is what stock BasicSR loads; the matching network_g section is printed. An ONNX model has standard operators
only, and takes float32 [B, C, H, W] images in 0..1 of any number and size. It is checked against torch in ONNX Runtime
before it is written.
"""

import argparse
from pathlib import Path

from ..errors import InputError
from ._flags import MODEL_HELP, add_imports, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .safetensors, .pth or .onnx file")
    add("--float16", action="store_true", help="store the weights in half the size; they load as float32")
    add("--size", type=size, metavar="WxH", help="ONNX for one image of this size, if a network allows no free sizes")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add_imports(parser)


def run(args: argparse.Namespace) -> int:
    import yaml

    from ..checkpoints.loading import description_of, load
    from ..checkpoints.locating import locate
    from ..export.writing import export

    target = args.output.resolve()
    if target.is_dir():
        raise InputError(f"{args.output}: is a folder; give the name of a file")
    if target.exists():
        if target.samefile(locate(args.model)):
            raise InputError(f"{args.output}: is the model itself; choose another name")
        if not args.overwrite:
            raise InputError(f"{args.output}: already exists; --overwrite replaces it")
    net = load(args.model)
    export(net, args.output, float16=args.float16, size=args.size)
    about = description_of(net)
    if args.output.suffix.lower() == ".pth" and about.network:  # all that is printed is YAML, to paste or redirect
        print(f"# wrote {args.output}; name it in path:pretrain_network_g")
        options = {"scale": net.upscale, "network_g": about.network}
        print(yaml.safe_dump(options, sort_keys=False, default_flow_style=None), end="")
    else:
        print(f"wrote {args.output}")
    return 0
