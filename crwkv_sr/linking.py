"""Letting BasicSR's own train.py and test.py find the plugin, through its scan for files with certain endings."""

import importlib.util
from pathlib import Path

from . import repairs
from .atomic import replacing
from .errors import InputError

_MARK = "# Written by `crwkv-sr link`; `crwkv-sr link --remove` deletes it.\n"
# BasicSR scans archs/ before it reaches its broken import, and models/ once all that the plugin needs is there.
_REPAIRS, _PLUGIN = "archs/crwkv_sr_link_arch.py", "models/crwkv_sr_link_model.py"
_IMPORT_PLUGIN = """\
import importlib.util

if importlib.util.find_spec("crwkv_sr") is not None:
    from crwkv_sr.registration import register

    register()  # an arch file may have imported the plugin already, too early for all but its networks
"""


def find_basicsr(folder: Path | None) -> Path:
    """The package's folder, from itself, a checkout's root or, by default, the installed package."""
    if folder is None:
        spec = importlib.util.find_spec("basicsr")
        if spec is None or not spec.submodule_search_locations:
            raise InputError("BasicSR is not installed; name the folder of a checkout")
        folder = Path(next(iter(spec.submodule_search_locations)))
    for package in (folder / "basicsr", folder):
        if all((package / part).exists() for part in ("archs", "models", "utils/registry.py")):
            return package
    raise InputError(
        f"{folder} is not a BasicSR with registries. In a fork without them, such as NAFNet's or Restormer's, "
        "write `from crwkv_sr.archs import CRWKV, OmniRWKVSR` in basicsr/models/archs/crwkv_arch.py"
    )


def link(package: Path) -> list[Path]:
    """Write the two files, and return them."""
    mend = Path(repairs.__file__).read_text(encoding="utf-8") + "\n\nmend_imports()\n"
    files = _our_files(package)
    for file, code in zip(files, (mend, _IMPORT_PLUGIN), strict=True):
        with replacing(file) as stream:
            stream.write((_MARK + code).encode())
    return files


def unlink(package: Path) -> list[Path]:
    """Delete the files that `link` wrote, and return them."""
    files = [file for file in _our_files(package) if file.exists()]
    for file in files:
        file.unlink()
    return files


def _our_files(package: Path) -> list[Path]:
    files = [package / _REPAIRS, package / _PLUGIN]
    for file in files:
        if file.exists() and not file.read_bytes().startswith(_MARK.strip().encode()):
            raise InputError(f"{file} was not written by this command, which leaves it alone")
    return files
