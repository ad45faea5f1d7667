"""Entering our networks, model, dataset, losses and metric in BasicSR's registries, where there are any.

BasicSR takes seconds to import and restoring has no use for it, so this waits until something else imports it.
"""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import importing, repairs
from .errors import InputError

# Registering imports all of these, so it cannot begin while one of them is half imported.
_WATCHED = ("basicsr.", "crwkv_sr.data.", "crwkv_sr.losses.", "crwkv_sr.metrics.", "crwkv_sr.models.")
_under_way: set[str] = set()
_obstacle: str | None = None


class _Finder:
    """Finds the watched modules as Python would without it, and has `_Loader` run them."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not f"{name}.".startswith(_WATCHED):
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self.loader
        _under_way.add(name)
        try:
            if name == "basicsr":
                with suppress(Exception):  # a fork may do without; `register` reports it
                    repairs.mend_imports()
            self.loader.exec_module(module)
        finally:
            _under_way.discard(name)
        if sys.modules.get("basicsr") is not None and _Finder in sys.meta_path:
            register()


def register_with_basicsr() -> None:
    """Now if BasicSR has been imported, and otherwise as soon as it is."""
    importing.network_registries[:] = [_networks]
    if sys.modules.get("basicsr") is not None:
        register()
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _networks(may_import: bool) -> dict[str, Any]:
    if may_import or "basicsr" in sys.modules:
        with suppress(ImportError):  # it is absent, or a fork with no registry
            from basicsr.utils.registry import ARCH_REGISTRY

            return dict(iter(ARCH_REGISTRY))
    return {}


def register() -> None:
    """Safe to repeat. With no BasicSR, or one that cannot take plugins, all but training and testing still works."""
    global _obstacle
    if _under_way:  # the outermost of those imports comes back here
        return
    with suppress(ValueError):
        sys.meta_path.remove(_Finder)
    _obstacle = None
    try:
        if sys.modules.get("basicsr") is None and importlib.util.find_spec("basicsr") is None:
            _obstacle = "it is not installed (it needs Python 3.12 or older)"
        else:
            repairs.mend_imports()
            _register()
    except Exception as error:  # a fork with no registry, or a broken install, must not take inference down with it
        _obstacle = f"it cannot be used: {type(error).__name__}: {error}"
        if not (isinstance(error, ImportError) and str(error.name).startswith("basicsr")):  # not just a fork
            warnings.warn(f"crwkv_sr is not registered with BasicSR, as {_obstacle}", stacklevel=2)


def require_basicsr() -> None:
    """Register the plugin, or raise the reason why that cannot be done."""
    register()
    if _obstacle is not None:
        raise InputError(f"this command needs BasicSR, but {_obstacle}")


def register_networks(registry: Any, find_scale: Callable[[], int] | None = None) -> None:
    """Enter the networks alone in a relative of BasicSR, which passes `scale=` or keeps it where `find_scale` looks."""
    from . import archs

    def at_scale(network: Any) -> Callable[..., Any]:
        def build(*, scale: int | None = None, **arguments: Any) -> Any:
            scale = find_scale() if scale is None and find_scale else scale
            if scale is not None and network is archs.OmniRWKVSR:
                arguments.setdefault("upscale", scale)
            net = network(**arguments)
            if scale not in (None, net.upscale):
                raise InputError(f"scale is {scale}, but this {network.__name__} works at x{net.upscale}")
            return net

        build.__name__ = network.__name__
        return build

    _add(registry, at_scale(archs.CRWKV), at_scale(archs.OmniRWKVSR))


def _register() -> None:
    from basicsr.utils import registry

    from .archs import CRWKV, OmniRWKVSR

    # The networks go first: from an arch file of a fork, whose import is still under way, they are all that can load.
    _add(registry.ARCH_REGISTRY, CRWKV, OmniRWKVSR)

    from .data import RestorationDataset, open_lmdb
    from .losses import LOSSES, FeatureCritic
    from .metrics import METRICS
    from .models import RestorationModel

    _add(registry.DATASET_REGISTRY, RestorationDataset)
    _add(registry.ARCH_REGISTRY, FeatureCritic)
    _add(registry.LOSS_REGISTRY, *LOSSES)
    _add(registry.METRIC_REGISTRY, *METRICS)
    _add(registry.MODEL_REGISTRY, RestorationModel)
    repairs.share_lmdb_handles(open_lmdb)


def _add(registry: Any, *entries: Any) -> None:
    for entry in entries:
        if entry.__name__ not in registry:  # a name that the host already has stays the host's
            registry.register(entry)
