"""Train a network from an option file.

Output goes to experiments/NAME under the working directory. Ctrl-C saves and stops; --auto_resume continues.
"""

import argparse

from ._flags import add_option_flags, options_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser)


def run(args: argparse.Namespace) -> int:
    from ..training.loop import train

    opt = options_from(args, is_train=True)
    train(opt, launcher=args.launcher, auto_resume=args.auto_resume)
    return 0
