"""A user's own code, which `--import` and an option file's `imports` name. Importing it registers what it defines."""

import importlib
import importlib.util
import os
import sys
import traceback
import zlib
from collections.abc import Iterable
from pathlib import Path

from .errors import InputError, out_of_memory

_imported: dict[str, None] = {}


def imported() -> list[str]:
    """What `import_code` has imported, as another process can name it."""
    return list(_imported)


def import_code(names: Iterable[str | os.PathLike[str]]) -> None:
    """Import each file, package folder or module, once. A module may also be in the working directory."""
    for given in map(os.fspath, names):
        path = Path(os.path.expanduser(given))
        is_file = path.suffix == ".py" or not all(part.isidentifier() for part in given.split("."))
        try:
            module = _from_file(path) if is_file else _by_name(given)
        except InputError:
            raise
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"cannot import {given}: {_fault(error)}") from error
        _imported[module] = None


def _by_name(name: str) -> str:
    top = name.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        sys.path.append(os.getcwd())
        importlib.invalidate_caches()
    importlib.import_module(name)
    return name


def _from_file(path: Path) -> str:
    """Under the name that `import` would give it, so that its neighbours, and pickles, find the same module."""
    path = path.resolve()
    if not (path / "__init__.py" if path.is_dir() else path).is_file() or path.suffix not in (".py", ""):
        raise InputError(f"cannot import {path}: no such Python file or package")
    path = path.parent if path.name == "__init__.py" else path
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    if str(root) not in sys.path:
        sys.path.append(str(root))  # last, so that it hides nothing
    importlib.invalidate_caches()
    found = None if "." in parts[0] else importlib.util.find_spec(parts[0])
    if found and found.origin and Path(found.origin).resolve() in (root / parts[0] / "__init__.py", path):
        importlib.import_module(".".join(parts))
    elif (
        alias := f"imported_{zlib.crc32(os.fsencode(path)):08x}"
    ) not in sys.modules:  # its name is taken, or has a dot
        spec = importlib.util.spec_from_file_location(alias, path / "__init__.py" if path.is_dir() else path)
        assert spec and spec.loader
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    return str(path)


def _fault(error: Exception) -> str:
    """The error, and the last line of the user's code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
