"""The process that compiles what `deferring` left. It imports nothing heavy until it knows that it is the only one."""

import pickle
import sys
from importlib import import_module

from filelock import FileLock


def main(lock: str) -> None:
    kernels = pickle.load(sys.stdin.buffer)
    with FileLock(lock, timeout=0):  # a loop over many small jobs must not start a compiler for each
        from .launch import WORKER

        WORKER.address()
        for module, name, constants in kernels:
            getattr(import_module(module), name).code(*constants).address()


if __name__ == "__main__":
    main(sys.argv[1])
