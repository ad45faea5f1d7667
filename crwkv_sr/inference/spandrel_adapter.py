"""Lets spandrel's `ModelLoader` detect and run checkpoints of both networks. Call `install()` first."""

from functools import wraps
from typing import Any

from spandrel import (
    MAIN_REGISTRY,
    Architecture,
    ArchRegistry,
    ArchSupport,
    ImageModelDescriptor,
    ModelLoader,
    ModelTiling,
    StateDict,
)
from torch import nn

from ..archs import CRWKV, OmniRWKVSR
from ..checkpoints.authors_layout import convert_release
from ..checkpoints.loading import for_plain_images, network_of, our_class
from ..checkpoints.reading import Checkpoint, read
from .tiling import tiled
from .tiling.graph import has_crm


class _Architecture(Architecture[nn.Module]):
    def __init__(self, network_class: type[nn.Module]) -> None:
        super().__init__(id=network_class.__name__, detect=lambda state: _class_of(state) is network_class)

    def load(self, state_dict: StateDict) -> ImageModelDescriptor[nn.Module]:
        net: Any = for_plain_images(network_of(Checkpoint.of(state_dict)))
        # CRM judges noise by the whole picture. In a host's plain tiles it would take a fine texture for noise.
        own_tiles: Any = {"tiling": ModelTiling.INTERNAL, "call_fn": tiled} if has_crm(net) else {}
        return ImageModelDescriptor(
            net,
            net.state_dict(),
            architecture=self,
            purpose="Restoration" if net.upscale == 1 else "SR",
            tags=[f"{len(net.state_dict()['stem.weight'])}dim"],
            supports_half=True,
            supports_bfloat16=True,
            scale=net.upscale,
            input_channels=net.in_channels,
            output_channels=net.out_channels,
            **own_tiles,
        )


def _class_of(state: StateDict) -> type[nn.Module] | None:
    try:
        return our_class(convert_release(state))
    except ValueError:  # some other network, which may share a few names
        return None


_spandrels_reader = ModelLoader.load_state_dict_from_file


@wraps(_spandrels_reader)
def _reader(loader: ModelLoader, path: Any) -> StateDict:
    """spandrel's own drops what a file says beside its weights, such as the normalisation of our first releases."""
    state = _spandrels_reader(loader, path)
    return state if _class_of(state) is None else read(path).self_describing()


def install(registry: ArchRegistry = MAIN_REGISTRY) -> None:
    """Add both networks to a spandrel registry. Safe to repeat."""
    supports = (ArchSupport.from_architecture(_Architecture(network)) for network in (CRWKV, OmniRWKVSR))
    registry.add(*supports, ignore_duplicates=True)
    ModelLoader.load_state_dict_from_file = _reader  # type: ignore[method-assign, assignment]
