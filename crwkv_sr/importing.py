"""A user's own code, which `--import` and an option file's `imports` name. Importing it registers what it defines."""

import importlib
import importlib.util
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError, out_of_memory

# `registration` hands down BasicSR's, to rebuild checkpoints by. The argument says whether it is worth its slow import.
network_registries: list[Callable[[bool], dict[str, Any]]] = []
_imported: dict[str, ModuleType] = {}


def imported() -> list[str]:
    """What `import_code` has imported, as another process can name it."""
    return list(_imported)


def imported_files() -> list[Path]:
    """The source of what has been imported; of a package, all of it."""
    origins = (str(getattr(module, "__file__", None)) for module in _imported.values())
    files = [Path(origin) for origin in origins if origin.endswith(".py")]
    inside = [file for first in files if first.name == "__init__.py" for file in first.parent.rglob("*.py")]
    return sorted(file for file in {*files, *inside} if file.exists())


class Again:
    """Unpickling one imports the same code in that process, before whatever follows it in the pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return import_code, (imported(),)


def beside(name: str, folder: Path) -> str:
    """The full path of the file or package that `name` stands for in `folder`; if there is none, `name`."""
    places = (folder / name, folder / f"{name}.py", folder / name / "__init__.py")
    return next((str(path.resolve()) for path in places if path.is_file()), name)


def import_code(names: Iterable[str | os.PathLike[str]]) -> None:
    """Import each file, package folder or module, once. A module may also be in the working directory."""
    for given in (os.fspath(name) for name in names):
        path = Path(os.path.expanduser(given))
        is_file = path.suffix == ".py" or not all(part.isidentifier() for part in given.split("."))
        name = str(path.resolve()).removesuffix(f"{os.sep}__init__.py") if is_file else given
        try:
            if name not in _imported:
                _imported[name] = _from_file(Path(name)) if is_file else _by_name(name)
        except InputError:
            raise
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"cannot import {given}: {_fault(error)}") from error


def _by_name(name: str) -> ModuleType:
    top = name.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        sys.path.append(os.getcwd())
        importlib.invalidate_caches()
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    """Under the name that `import` would give it, so that its neighbours, and pickles, find the same module."""
    if not (path / "__init__.py" if path.is_dir() else path).is_file() or path.suffix not in (".py", ""):
        raise InputError(f"cannot import {path}: no such Python file or package")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    if str(root) not in sys.path:
        sys.path.append(str(root))  # last, so that it hides nothing
    importlib.invalidate_caches()
    found = None if "." in parts[0] or parts[0] == "__main__" else importlib.util.find_spec(parts[0])
    if found and found.origin and Path(found.origin).resolve() in (root / parts[0] / "__init__.py", path):
        return importlib.import_module(".".join(parts))
    alias = f"imported_{zlib.crc32(os.fsencode(path)):08x}"  # its own name is taken, or has a dot
    spec = importlib.util.spec_from_file_location(alias, path / "__init__.py" if path.is_dir() else path)
    assert spec and spec.loader
    module = sys.modules[alias] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _fault(error: Exception) -> str:
    """The error, and the last line of the user's code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
