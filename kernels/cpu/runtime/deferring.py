"""Lets a small job finish on plain torch, sooner than its kernels would compile, and leaves them to `background`."""

import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SMALL = 4_000_000  # elements of the largest map on which plain torch is quicker than the compiler
PATIENCE = 5.0  # seconds of plain torch, after which the job has turned out not to be small


class NotCompiled(Exception):
    """An operator has not run, and its caller is to use plain torch."""


class _Attempt(threading.local):
    under_way = False
    skipping = False


_attempt = _Attempt()
_deadline = -math.inf  # after which kernels compile as they are needed
_missing: dict[tuple[str, str, tuple[Any, ...]], Any] = {}  # module, kernel and constants, to their `Code`


@contextmanager
def allowed() -> Iterator[None]:
    """Defer compiling within this block. What is still missing at its end compiles in the background."""
    global _deadline
    _deadline = math.inf
    try:
        yield
        if missing := {key: code for key, code in _missing.items() if not code.is_ready()}:
            _start_compiler(list(missing), next(iter(missing.values())).cache())
    finally:
        _deadline = -math.inf
        _missing.clear()


def applies(elements: int) -> bool:
    """Whether to `attempt` an operator on a map of this size. Once it is not, it never is again."""
    global _deadline
    if elements > SMALL:
        _deadline = -math.inf
    return time.monotonic() < _deadline


@contextmanager
def attempt() -> Iterator[None]:
    """Raises `NotCompiled` if a kernel is missing, but only at the end, so that all the operator's kernels are seen."""
    global _deadline
    _attempt.under_way, _attempt.skipping = True, False
    try:
        yield
    finally:
        _attempt.under_way = False
    if _attempt.skipping:
        _deadline = min(_deadline, time.monotonic() + PATIENCE)
        raise NotCompiled


def skips(code: Any, constants: tuple[Any, ...]) -> bool:
    """Whether to leave out a kernel's call: it is missing, or would read what a missing one has not written."""
    if _attempt.under_way and not code.is_ready():
        _missing[code.function.__module__, code.function.__name__, constants] = code
        _attempt.skipping = True
    return _attempt.under_way and _attempt.skipping


def _start_compiler(kernels: list[Any], cache: Any) -> None:
    """It outlives this process, and shares neither its output nor its signals."""
    if cache is None:
        return
    command = [sys.executable, "-P", "-m", f"{__package__}.background", str(Path(cache.cache_path, "compiling.lock"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    unseen: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with suppress(OSError):  # the job is done, and the next one will try again
        pipe = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, **unseen).stdin
        assert pipe is not None
        with pipe:
            pickle.dump(kernels, pipe)
