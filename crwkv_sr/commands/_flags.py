"""BasicSR's flags, which `train`, `test` and `check` share."""

import argparse
from typing import Any


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-opt", "--opt", required=True, metavar="FILE", help="an option file, or the name of a shipped recipe")
    add(
        "--force_yml",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override options, as in train:optim_g:lr=1e-4",
    )
    add("--auto_resume", action="store_true", help="continue training from the newest whole state, if there is one")
    add(
        "--debug", action="store_true", help="log every iteration, save and validate every 8, under the name debug_NAME"
    )
    add("--launcher", choices=["none", "pytorch", "slurm"], default="none", help="torchrun is noticed without this")
    add("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # the environment says the same


def options_from(args: argparse.Namespace, is_train: bool | None) -> dict[str, Any]:
    from ..training.options import read_options

    return read_options(args.opt, is_train=is_train, overrides=args.force_yml, debug=args.debug)
