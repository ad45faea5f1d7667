"""Reading state dicts in the key layout of CRWKV's authors (github.com/Seeker98/CRWKV)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..archs.switches import PREFIX
from ..errors import InputError

_NAMES = {
    "patch_embed": "stem",
    **{f"encoder_level{level + 1}": f"encoders.{level}" for level in range(3)},
    **{f"decoder_level{level + 1}": f"decoders.{level}" for level in range(3)},
    **{f"down{level + 1}_{level + 2}": f"downs.{level}" for level in range(3)},
    **{f"up{level + 2}_{level + 1}": f"ups.{level}" for level in range(3)},
    **{f"reduce_chan_level{level + 1}": f"reduces.{level}" for level in (1, 2)},
    "ln1": "norm1",
    "ln2": "norm2",
    "gamma1": "scale1",
    "gamma2": "scale2",
    "att": "spatial",
    "ffn": "channel",
    "spatial_decay": "decay",
    "spatial_first": "bonus",
    "weighted": "filter",
    "ln": "norm",
}


def convert_release(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same weights under our names, with the shift that they were trained with. Any other state passes as it is."""
    if "patch_embed.weight" not in state or "down1_2.body.0.weight" not in state:
        return dict(state)
    if len(state["patch_embed.weight"]) % 8:
        raise InputError("weights in the layout of CRWKV's authors must have a dim that is a multiple of 8")
    ours = {f"{PREFIX}shift=cts-release": torch.empty(0)}
    for key, tensor in state.items():
        name = ".".join(_NAMES.get(part, part) for part in key.replace(".body.0", "").split("."))
        if name.startswith("output."):
            ours[name.replace("output", "head")] = tensor
        elif name.endswith("spatial_mix_k"):
            rows = [state[key[:-1] + row] for row in "kvr" if key[:-1] + row in state]
            ours[name.replace("spatial_mix_k", "mix")] = torch.cat(rows).flatten(1)
        elif "spatial_mix_" not in name:
            ours[name] = tensor.flatten(1) if name.endswith("filter.weight") else tensor
    return ours
