"""Count a network's parameters, FLOPs and multiply-adds, in all and by stage, and measure its time and memory."""

import argparse
import json

from ..errors import InputError
from ._flags import MODEL_HELP, add_network_flags, network_options, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("--size", type=size, default=(256, 256), metavar="WxH", help="of the input (default: 256x256)")
    add("--json", action="store_true", help="print JSON")
    add("--no-timing", action="store_true", help="count only, which is quick at any size")
    add_network_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.model is None and args.opt is None:
        raise InputError("name a MODEL, or an option file with -opt")
    from ..studies.info import info

    found = info(args.model, opt=network_options(args), size=args.size, timing=not args.no_timing, device=args.device)
    print(json.dumps(found.as_dict(), indent=2) if args.json else found)
    return 0
