"""Score one or several checkpoints on the test sets of an option file.

Prints one table, and writes each image's scores to results/NAME/scores.csv under the working directory.
"""

import argparse

from ._flags import MODEL_HELP, add_option_flags, options_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser)
    parser.add_argument(
        "-m",
        "--model",
        nargs="+",
        action="extend",
        default=[],
        help=f"in place of path:pretrain_network_g, each {MODEL_HELP}",
    )


def run(args: argparse.Namespace) -> int:
    from ..training.scoring import test

    test(options_from(args, is_train=False), args.model, launcher=args.launcher)
    return 0
