"""Rebuilding either of our networks from the names and shapes of its weights."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..archs import CRWKV, OmniRWKVSR
from ..archs.switches import recorded
from ..errors import InputError

State = Mapping[str, Tensor]


def _count(state: State, before: str, after: str = r"\.") -> int:
    """How many different indices stand between two patterns, from the start of a key."""
    return len({match[1] for key in state if (match := re.match(rf"{before}\.(\d+){after}", key))})


def _has(state: State, ending: str) -> bool:
    return any(key.endswith(ending) for key in state)


def _first(state: State, ending: str) -> Tensor | None:
    return next((tensor for key, tensor in state.items() if key.endswith(ending)), None)


def _hidden_ratio(state: State) -> float:
    key = _first(state, ".channel.key.weight")
    return 4 if key is None else key.shape[0] / key.shape[1]


def _crwkv_arguments(state: State) -> dict[str, Any]:
    levels = ["encoders.0", "encoders.1", "encoders.2", "latent"]
    in_crm, in_cmix = _has(state, ".spatial.mix"), _has(state, ".channel.mix")
    return {
        "inp_channels": state["stem.weight"].shape[1],
        "out_channels": state["head.weight"].shape[0],
        "dim": state["stem.weight"].shape[0],
        "num_blocks": [_count(state, level) for level in levels],
        "num_refinement_blocks": _count(state, "refinement"),
        "num_fmix_blocks": [_count(state, level, r"\.spatial\.filter") for level in levels],
        "shift": recorded(state).get("shift", "cts"),
        "shift_in": ("none", "cmix", "crm", "both")[2 * in_crm + in_cmix],
        "hidden_ratio": _hidden_ratio(state),
    }


def _omnirwkvsr_arguments(state: State) -> dict[str, Any]:
    dim, channels = state["stem.weight"].shape[:2]
    switches, bonus = recorded(state), _first(state, ".bonus")
    return {
        "upscale": math.isqrt(state["head.weight"].shape[0] // channels),
        "in_chans": channels,
        "embed_dim": dim,
        "depths": [_count(state, f"groups.{group}") for group in range(_count(state, "group_convs"))],
        "head_size": dim if bonus is None else bonus.shape[1],
        "shift": "omni-quad" if _has(state, ".kernels.3") else "omni" if _has(state, ".kernels.0") else "quad",
        "channel_mix": "vrcm" if _has(state, ".channel.mix") else "mlp",
        "scans": 2 if _has(state, ".scans.1.mix") else 1,
        "bidirectional": "bidirectional" in switches,
        "dilation": int(switches.get("dilation", 1)),
        "bicubic_base": "bicubic_base" in switches,
        "hidden_ratio": _hidden_ratio(state),
    }


def describe(state: State) -> tuple[type[CRWKV] | type[OmniRWKVSR], dict[str, Any]]:
    """The class and the arguments of the network that has this state dict."""
    if "stem.weight" in state and "head.weight" in state:
        if "downs.0.weight" in state:
            return CRWKV, _crwkv_arguments(state)
        if "body_conv.weight" in state:
            return OmniRWKVSR, _omnirwkvsr_arguments(state)
    raise InputError("these are not the weights of a CRWKV or an OmniRWKVSR")


def from_state(state: State) -> CRWKV | OmniRWKVSR:
    """The float32 network that has this state dict."""
    try:
        network_class, arguments = describe(state)
        network = network_class(**arguments)
        missing, unexpected = network.load_state_dict(state, strict=False)
    except InputError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        raise InputError(f"the weights do not fit together: {str(error).splitlines()[-1].strip()}") from error
    if missing or unexpected:
        fault = f"lack {missing[0]}" if missing else f"hold an unknown tensor, {unexpected[0]}"
        raise InputError(f"these {network_class.__name__} weights {fault}")
    return network
