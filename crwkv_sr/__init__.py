"""RWKV image restoration: CRWKV and OmniRWKVSR as a BasicSR plugin. Importing the package registers them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .registration import register_with_basicsr
from .version import __version__

if TYPE_CHECKING:
    from . import archs, ops
    from .checkpoints.loading import load
    from .files.task import restore_file
    from .inference.restoring import restore

__all__ = ["__version__", "archs", "load", "ops", "restore", "restore_file"]

# Imported on first use, because the networks must import with torch alone and `restore` needs NumPy.
_FUNCTIONS = {"load": ".checkpoints.loading", "restore": ".inference.restoring", "restore_file": ".files.task"}


def __getattr__(name: str) -> Any:
    if name in _FUNCTIONS:
        return getattr(import_module(_FUNCTIONS[name], __name__), name)
    if name in ("archs", "ops"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register_with_basicsr()
