"""A run's folder and logs. Nothing that an earlier run wrote is deleted or overwritten."""

import errno
import itertools
import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from basicsr.utils import get_time_str
from basicsr.utils.logger import initialized_logger
from basicsr.utils.options import dict2str
from tqdm import tqdm

from ..config import Options
from ..errors import InputError
from ..models.checkpoints import logger
from .resuming import best_iteration, saved_iteration


class _Console(logging.Handler):
    """Our messages and BasicSR's warnings, written past any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tqdm.write(f"Warning: {record.getMessage()}", sys.stderr)
        elif record.name == logger.name:
            tqdm.write(record.getMessage())


class Log(logging.Handler):
    """Everything, for the log file. Lines wait here until the checks have passed and there is a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s: %(message)s"))
        self.waiting: list[str] = []
        self.file: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.waiting.append(self.format(record) + "\n")
        if self.file is not None:
            # A full disk is for the next save to report, and may have cleared by then.
            with suppress(OSError), self.file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.writelines(self.waiting)
                self.waiting.clear()

    def begin(self, opt: Options) -> None:
        kind = "train" if opt["is_train"] else "test"
        self.file = Path(opt["path"]["log"], f"{kind}_{opt['name']}_{get_time_str()}.log")
        logging.getLogger("basicsr").info(f"{command_line(sys.argv)}\n{dict2str(opt)}")
        logger.info(f"Output: {opt['path']['log']}")


@contextmanager
def logging_for(opt: Options) -> Iterator[Log]:
    """Take over BasicSR's logger for one run. Left to itself it obeys whoever asked for it first, for good."""
    root, log = logging.getLogger("basicsr"), Log()
    before, initialized = (root.handlers, root.level, root.propagate), dict(initialized_logger)
    root.handlers, root.propagate = [_Console(), log], False
    root.setLevel(logging.INFO if opt["rank"] == 0 else logging.ERROR)
    initialized_logger["basicsr"] = True
    try:
        yield log
    finally:
        root.handlers, level, root.propagate = before
        root.setLevel(level)
        initialized_logger.clear()
        initialized_logger.update(initialized)


def command_line(words: Iterable[str]) -> str:
    """To paste into this system's shell. Windows' own quoting, `list2cmdline`, leaves R&D for cmd.exe to split."""
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w:\\/.=-]+", word) else f'"{word}"' for word in words)


def board_folder(opt: Options) -> Path:
    return Path(opt["root_path"], "tb_logger", opt["name"])


@contextmanager
def claimed(folder: Path, *, afresh: bool) -> Iterator[None]:
    """Hold a run's folder, which keeps out a second run of the same name."""
    if afresh and folder.exists():
        _lock(folder).close()
        archive(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(folder):
        yield


def _lock(folder: Path) -> BinaryIO:
    """The system frees the lock however this process ends. Unlike filelock's, loader workers do not inherit it."""
    file = (folder / ".lock").open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: a file system without locks
            file.close()
            raise InputError(f"{folder} is in use by a run that is still going; choose another name") from error
    return file


def archive(folder: Path) -> None:
    """Rename an earlier run's folder, if there is one, as BasicSR does."""
    if folder.exists():
        logger.info(f"An earlier {folder.name} is now {folder.rename(_unused(f'{folder}_archived'))}")


def rewind(folder: Path, iteration: int) -> None:
    """Make `iteration` the newest save in a run's folder. Later ones would be overwritten, or resumed by mistake."""
    for leftover in folder.glob("*/.*.part"):  # of a save that was killed
        leftover.unlink()
    files = [*folder.glob("training_states/*.state"), *folder.glob("models/net_*.pth")]
    later = [file for file in files if (saved_iteration(file) or 0) > iteration]
    if states := [file for file in later if file.suffix == ".state"]:
        if best_iteration(max(states, key=lambda file: saved_iteration(file) or 0)) > iteration:
            later.append(folder / "models" / "net_g_best.pth")
        aside = _unused(str(folder / "superseded"))
        for file in files:
            if file in later or saved_iteration(file) is None:
                (aside / file.parent.name).mkdir(parents=True, exist_ok=True)
                (shutil.move if file in later else shutil.copy2)(file, aside / file.parent.name)
        logger.info(f"The saves after iteration {iteration} are now in {aside}")


def _unused(prefix: str) -> Path:
    stamped = f"{prefix}_{get_time_str()}"
    names = itertools.chain([stamped], (f"{stamped}_{count}" for count in itertools.count(2)))
    return next(Path(name) for name in names if not os.path.exists(name))
