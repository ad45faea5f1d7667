"""Checking a network's input, and recording in its state dict what the shapes of its weights do not show."""

import inspect
import json
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import InputError

PREFIX = "switches."
DESCRIPTION = f"{PREFIX}description="  # JSON follows, as in `checkpoints.description`
NOT_DATA = "<not plain data>"


class Network(nn.Module):
    """Makes a subclass name itself and its arguments among the keys of its state dict, whoever saves that.

    A strict `load_state_dict` then takes the weights of the network's own class and of its parents, and of no other.
    """

    upscale: int
    in_channels: int
    out_channels: int
    _subclass: str | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._subclass = None
        if lineage(cls) not in (["CRWKV"], ["OmniRWKVSR"]):
            names = list(inspect.signature(cls.__init__).parameters)[1:]
            network = {"type": cls.__name__, **dict(zip(names, args, strict=False)), **kwargs}
            self._subclass = json.dumps({"network": network, "classes": lineage(cls)}, default=lambda _: NOT_DATA)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._subclass:
            destination[prefix + DESCRIPTION + self._subclass] = torch.empty(0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        for key in [key for key in state_dict if key.startswith(prefix + DESCRIPTION)]:
            own, theirs = lineage(type(self)), json.loads(key.removeprefix(prefix + DESCRIPTION)).get("classes", [])
            if own[len(own) - len(theirs) :] == theirs:
                del state_dict[key]  # from torch's own copy
        super()._load_from_state_dict(state_dict, prefix, *args)


def lineage(network: type) -> list[str]:
    """The names of a class and of the networks that it derives from, its own first."""
    common = (Network, nn.Module, nn.Sequential)
    return [base.__name__ for base in network.__mro__ if issubclass(base, nn.Module) and base not in common]


class Switches(nn.Module):
    """One empty tensor named `switch=value` for each switch away from its default.

    Names survive every format, cast and weight average, and a strict `load_state_dict` refuses weights that were
    trained with other switches.
    """

    def __init__(self, **values_and_defaults: tuple[object, object]) -> None:
        super().__init__()
        for name, (value, default) in values_and_defaults.items():
            if value != default:
                self.register_buffer(f"{name}={value}", torch.empty(0))


def recorded(keys: Iterable[str]) -> dict[str, str]:
    """The switches named among the keys of a state dict."""
    pairs = (key.removeprefix(PREFIX).partition("=") for key in keys if key.startswith(PREFIX))
    return {name: value for name, _, value in pairs}


def check_images(x: Tensor, channels: int) -> None:
    if x.dim() != 4 or x.shape[1] != channels or x.shape[2] == 0 or x.shape[3] == 0:
        raise InputError(f"the network takes images of shape [B, {channels}, H, W], not {list(x.shape)}")
