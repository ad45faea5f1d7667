"""The `crwkv-sr` command line: one subcommand per module in `crwkv_sr.commands`."""

import argparse
import gc
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from crwkv_sr import commands
from crwkv_sr.errors import InputError, out_of_memory
from crwkv_sr.importing import import_code
from crwkv_sr.kernels.cpu.runtime import deferring
from crwkv_sr.memory import keep_freed_memory
from crwkv_sr.version import __version__

PROGRAM = "crwkv-sr"
_BRIEF = ("restore", "export")  # whose work may take less time than starting does
# Warnings that the user of a command can do nothing about: of damaged EXIF, which is copied as it is, of other people's
# networks and pickles, and of tracing for ONNX, whose result is checked.
_TALKATIVE = r"(PIL|spandrel\w*|torch\.(jit|onnx|serialization|_weights_only_unpickler))\b"
_REMARKS = r"torch\.meshgrid|.*(in the trace|the trace to|legacy TorchScript-based ONNX)"
_TRAINING = ("train", "finetune", "ablate", "demo")


def build_parser() -> argparse.ArgumentParser:
    """Each command is described by its module's docstring, whose first line goes in the list of commands."""
    parser = argparse.ArgumentParser(
        prog=PROGRAM, description="RWKV image restoration: denoising and super-resolution."
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for found in pkgutil.iter_modules(commands.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{commands.__name__}.{found.name}")
            about = module.__doc__ or ""
            subparser = subparsers.add_parser(found.name, help=about.partition("\n")[0], description=about)
            # No shell expands the ~ of --output=~/out, and Windows' expand none.
            subparser.register("type", Path, lambda text: Path(os.path.expanduser(text)))
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Return 2 for bad input or too little memory, 1 for a system error and 130 for Ctrl-C.

    With no `argv` it is the process's own command line, and the process is tuned to start and end quickly.
    """
    if argv is None:
        _own_the_output()
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.exit(2, parser.format_help())
    if args.command in _TRAINING:
        keep_freed_memory()
    try:
        return _run_briefly(args) if argv is None and args.command in _BRIEF else _run(args)
    except InputError as error:
        message, code = f"error: {error}", 2
    except OSError as error:
        message, code = f"error: {error.strerror}: {error.filename}" if error.filename else f"error: {error}", 1
    except KeyboardInterrupt:
        message, code = "interrupted", 130
    except Exception as error:
        if not out_of_memory(error):
            raise
        message, code = "error: out of memory; free some, or use smaller images or fewer at once", 2
    print(f"{PROGRAM} {args.command}: {message}", file=sys.stderr)
    return code


def _own_the_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it has a code page that lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module=_TALKATIVE, append=True)
    warnings.filterwarnings("ignore", _REMARKS, append=True)


def _run(args: argparse.Namespace) -> int:
    import_code(getattr(args, "imports", ()))
    return args.run(args)


def _run_briefly(args: argparse.Namespace) -> int:
    """Python's collector would search torch's objects many times over, as they load and at exit, and free none."""
    gc.disable()
    try:
        importlib.import_module("torch")
    finally:
        gc.freeze()
        gc.enable()
    with deferring.allowed():
        code = _run(args)
    gc.freeze()
    return code
