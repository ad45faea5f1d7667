"""From a file of any layout to weights and their description. Nothing in a file is run, or causes an import."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..archs.switches import DESCRIPTION
from ..errors import InputError, out_of_memory
from .authors_layout import convert_release
from .description import KEY, Description
from .locating import Location, locate

_NESTS = ("params_ema", "params", "model_state_dict", "state_dict", "params-ema", "model", "net")


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Tensor]
    description: Description

    @classmethod
    def of(cls, state: Mapping[str, Tensor]) -> "Checkpoint":
        """Of a state dict that has been parted from its file, with what its own keys say."""
        # DistributedDataParallel and torch.compile put their own names before the network's.
        state = convert_release({k.replace("_orig_mod.", "").removeprefix("module."): v for k, v in state.items()})
        stated = [Description.from_json(key.removeprefix(DESCRIPTION)) for key in state if key.startswith(DESCRIPTION)]
        return cls(state, stated[0] if stated else Description())

    def self_describing(self) -> dict[str, Tensor]:
        """The state dict of one of our networks, with all that running it takes among its keys.

        spandrel and the programs built on it drop the rest of a file.
        """
        about = self.description
        if about.normalisation is None and (about.network is None or [about.network["type"]] == about.classes):
            return self.state
        needed = Description(network=about.network, classes=about.classes, normalisation=about.normalisation)
        weights = {key: tensor for key, tensor in self.state.items() if not key.startswith(DESCRIPTION)}
        return weights | {DESCRIPTION + needed.to_json(): torch.empty(0)}


def read(model: Location, key: str | None = None) -> Checkpoint:
    """Of any network. The weights are the entry `key`, else `params_ema`, else `params`, else the file as a whole."""
    path = locate(model)
    try:
        content, stated = _content(path)
        checkpoint = Checkpoint.of(_weights(content, key))
        if stated is not None:
            return replace(checkpoint, description=Description.from_json(stated))
        if "normalisation" in content:  # all that the first releases stated
            earlier = Description.from_json(json.dumps({"normalisation": content["normalisation"]}, default=str))
            return replace(checkpoint, description=replace(checkpoint.description, normalisation=earlier.normalisation))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return checkpoint


def read_state(model: Location, key: str | None = None) -> dict[str, Tensor]:
    return read(model, key).state


def _content(path: Path) -> tuple[Any, Any]:
    """What a file holds, and its description's text. The format shows in its first bytes, whatever its name."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            if is_safetensors:
                from safetensors import safe_open

                with safe_open(path, "pt") as tensors:
                    names = tensors.keys()
                    return {name: tensors.get_tensor(name) for name in names}, (tensors.metadata() or {}).get(KEY)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except ImportError:
            raise
        except pickle.UnpicklingError as error:
            raise InputError("not a checkpoint of plain tensors: it is corrupt, or holds code") from error
        except Exception as error:  # a damaged file surfaces as almost any type
            if out_of_memory(error):
                raise
            raise InputError("not a readable checkpoint: it is corrupt or cut short") from error
    return content, content.get(KEY) if isinstance(content, dict) else None


def _weights(content: Any, key: str | None) -> dict[str, Tensor]:
    if isinstance(content, dict):
        content = next((content[name] for name in (key, *_NESTS) if isinstance(content.get(name), dict)), content)
    if isinstance(content, dict) and len(content) == 1 and isinstance(only := next(iter(content.values())), dict):
        content = only
    is_named = isinstance(content, dict) and content and all(isinstance(name, str) for name in content)
    if not is_named or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError("holds no network weights")
    return content
