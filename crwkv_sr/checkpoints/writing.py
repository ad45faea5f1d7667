"""Weights and their description, in the layouts that `reading` and stock BasicSR read."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .description import KEY, Description
from .loading import our_class
from .reading import Checkpoint


def stored_state(state: dict[str, Tensor], description: Description) -> dict[str, Tensor]:
    return Checkpoint(state, description).self_describing() if our_class(state) else state


def pth_content(states: Mapping[str, dict[str, Tensor]], description: Description) -> dict[str, Any]:
    """`states` are under BasicSR's keys, `params` and `params_ema`."""
    return {key: stored_state(state, description) for key, state in states.items()} | {KEY: description.to_json()}
