"""The flags that several commands share, BasicSR's among them."""

import argparse
import re
from typing import Any

from ..errors import InputError

MODEL_HELP = "a bundled name, a checkpoint of ours or any that spandrel loads, or hf://OWNER/REPO/FILE"


def size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX×]([0-9]{1,9}))?", text)):
        raise argparse.ArgumentTypeError(f"write it as WIDTHxHEIGHT, such as 256x256, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def add_imports(parser: argparse.ArgumentParser) -> None:
    """`cli` imports them before it runs the command."""
    about = "a Python file or module of your own, which defines a network, a loss or a dataset; may be repeated"
    parser.add_argument("--import", action="append", default=[], dest="imports", metavar="FILE_OR_MODULE", help=about)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    add_imports(parser)
    parser.add_argument(
        "--force_yml",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override options, as in train:optim_g:lr=1e-4",
    )


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-opt", "--opt", required=True, metavar="FILE", help="an option file, or the name of a shipped recipe")
    add_overrides(parser)
    add("--auto_resume", action="store_true", help="continue training from the newest whole state, if there is one")
    add(
        "--debug", action="store_true", help="log every iteration, save and validate every 8, under the name debug_NAME"
    )
    add("--launcher", choices=["none", "pytorch", "slurm"], default="none", help="torchrun is noticed without this")
    add("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # the environment says the same


def options_from(args: argparse.Namespace, is_train: bool | None) -> dict[str, Any]:
    from ..training.options import read_options

    return read_options(args.opt, is_train=is_train, overrides=args.force_yml, debug=args.debug)


def add_network_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that needs an option file only if a checkpoint does not show its network."""
    parser.add_argument("-opt", "--opt", metavar="FILE", help="an option file or shipped recipe, for its network_g")
    add_overrides(parser)
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: a GPU if there is one)")


def network_options(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.opt is None:
        if args.force_yml:
            raise InputError("--force_yml changes an option file: name one with -opt")
        return None
    from ..training.options import read_options

    return read_options(args.opt, is_train=None, overrides=args.force_yml)
