"""Other people's networks, rebuilt from their weights by spandrel, to be scored and studied beside ours."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..archs import from_state
from ..archs.rebuild import describe
from ..errors import InputError, out_of_memory
from .loading import locate, read_checkpoint, read_state


class Foreign(nn.Module):
    """Runs a network as spandrel's descriptor does, but unclipped and with gradients, like ours."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.model, self.architecture = descriptor.model, descriptor.architecture.name
        self.upscale, self.in_channels = descriptor.scale, descriptor.input_channels
        self._sizes, self._call = descriptor.size_requirements, descriptor._call_fn

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        right, below = self._sizes.get_padding(width, height)
        if right or below:
            mirrored = min(right, width - 1), min(below, height - 1)
            image = F.pad(image, (0, mirrored[0], 0, mirrored[1]), "reflect")
            image = F.pad(image, (0, right - mirrored[0], 0, below - mirrored[1]), "replicate")
        return self._call(self.model, image)[..., : height * self.upscale, : width * self.upscale]


def architecture(network: nn.Module) -> str:
    return network.architecture if isinstance(network, Foreign) else type(network).__name__


def short_names(models: Iterable[str | os.PathLike[str]], taken: Iterable[str] = ()) -> dict[str, str]:
    """Each model once, under its file's stem; where stems clash, under what tells the paths apart, or else its path."""
    paths = {os.fspath(model): PurePath(model) for model in models}

    def shortest(path: PurePath) -> str:
        namesakes = [other.parts for other in paths.values() if other.stem == path.stem]
        return "/".join(part for part in path.parts if any(part not in parts for parts in namesakes)) or path.stem

    names = {given: shortest(path) for given, path in paths.items()}
    uses = Counter([*taken, *names.values()])
    return {name if uses[name] == 1 else paths[given].as_posix(): given for given, name in names.items()}


def rebuild(name_or_path: str | os.PathLike[str], key: str | None = None) -> nn.Module:
    """The network of a checkpoint, ours or any that spandrel knows, with its weights. `key` is `read_state`'s."""
    try:
        state = read_state(name_or_path, key)
    except InputError:  # other programs nest their weights under other names, which spandrel knows
        state = read_checkpoint(locate(name_or_path))
    try:
        if _is_ours(state):
            return from_state(state).eval()
        with warnings.catch_warnings(action="ignore"):  # torch's remarks on spandrel's code are no use to its users
            return _by_spandrel(state).eval()
    except InputError as error:
        raise InputError(f"{name_or_path}: {error}") from error


def _is_ours(state: Any) -> bool:
    try:
        describe(state)
    except (InputError, TypeError, LookupError, RuntimeError):
        return False
    return True


def _by_spandrel(state: Any) -> Foreign:
    if not isinstance(state, Mapping) or not state:
        raise InputError("holds no network weights")
    unknown = "these are not the weights of a CRWKV or an OmniRWKVSR"
    if find_spec("spandrel") is None:
        raise InputError(f"{unknown}; for other networks install spandrel, or give network_g in an option file")
    import spandrel

    registry, advice = spandrel.MAIN_REGISTRY.copy(), "give network_g in an option file"
    if find_spec("spandrel_extra_arches") is None:
        advice = f"install spandrel_extra_arches, which has Restormer, or {advice}"
    else:
        from spandrel_extra_arches import EXTRA_REGISTRY

        registry.add(*EXTRA_REGISTRY, ignore_duplicates=True)
    try:
        descriptor = registry.load(spandrel.canonicalize_state_dict(dict(state)))
    except spandrel.UnsupportedModelError as error:
        raise InputError(f"{unknown}, nor of a network that spandrel knows; {advice}") from error
    except Exception as error:  # each architecture reads the shapes in its own way
        if out_of_memory(error):
            raise
        raise InputError(f"spandrel cannot load these weights: {' '.join(str(error).split())[:200]}") from error
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        raise InputError(f"{descriptor.architecture.name} takes more than an image")
    return Foreign(descriptor)
