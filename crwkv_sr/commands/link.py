"""Let BasicSR's own train.py and test.py find this plugin.

Adds two small files to BasicSR's package and changes none. They do no harm once the plugin is uninstalled.
"""

import argparse
from pathlib import Path

from ..linking import find_basicsr, link, unlink


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "BasicSR's package folder or a checkout's root (default: the installed package)"
    parser.add_argument("folder", nargs="?", type=Path, metavar="BASICSR_DIR", help=about)
    parser.add_argument("--remove", action="store_true", help="delete the two files again")


def run(args: argparse.Namespace) -> int:
    package = find_basicsr(args.folder)
    files = unlink(package) if args.remove else link(package)
    print("\n".join(f"{'Removed' if args.remove else 'Wrote'} {file}" for file in files) or f"{package} is not linked")
    return 0
