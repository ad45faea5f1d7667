"""VGG-16 with torchvision's ImageNet weights, from the model hub, and the maps that losses and critics compare."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..errors import InputError

REPOSITORY = "timm/vgg16.tv_in1k"
SMALLEST_SIDE = 16  # four poolings halve it
_STAGE_ENDS = (3, 8, 15, 22, 29)  # relu1_2 to relu5_3

_shared: ContextVar[dict[Tensor, list[Tensor]]] = ContextVar("shared")


@cache
def vgg16_weights() -> dict[str, Tensor]:
    """The convolutions' weights. The hub's client downloads them once, and keeps them under HF_HOME."""
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(REPOSITORY, "model.safetensors")
    except OSError as error:
        raise InputError(f"cannot fetch VGG-16 ({REPOSITORY}) from the Hugging Face Hub: {error}") from error
    with safe_open(path, "pt") as file:
        keys = [key for key in file.keys() if key.startswith("features.")]  # noqa: SIM118
        return {key.removeprefix("features."): file.get_tensor(key) for key in keys}


def vgg16_layers() -> nn.Sequential:
    """A frozen `torchvision.models.vgg16().features`. Making it draws no random numbers."""
    from torchvision.models import vgg

    with torch.device("meta"):
        layers = vgg.make_layers(vgg.cfgs["D"])
    layers.load_state_dict(vgg16_weights(), assign=True)
    return layers.requires_grad_(False)


@cache
def _stages(device: torch.device, dtype: torch.dtype) -> nn.Sequential:
    with torch.inference_mode(False):
        return vgg16_layers()[: _STAGE_ENDS[-1] + 1].to(device, dtype).to(memory_format=torch.channels_last)


@contextmanager
def sharing_maps() -> Iterator[None]:
    """Inside, a tensor goes through VGG once, however many ask for its maps."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def unit_maps(images: Tensor) -> list[Tensor]:
    """The last map of each of the five stages, each pixel scaled to unit length, for RGB or grey images in 0..1."""
    known = _shared.get({})
    if images in known:
        return known[images]
    if images.shape[1] not in (1, 3) or min(images.shape[2:]) < SMALLEST_SIDE:
        raise InputError(f"VGG-16 takes RGB or grey of {SMALLEST_SIDE} pixels or more a side, not {list(images.shape)}")
    kind = images.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else images.dtype
    x = ((images - 0.45) / 0.226).expand(-1, 3, -1, -1).to(dtype).contiguous(memory_format=torch.channels_last)
    maps = known[images] = []
    with torch.autocast(kind, enabled=False):  # which would widen the norms, and with them every map
        for index, layer in enumerate(_stages(images.device, dtype)):
            x = layer(x)
            if index in _STAGE_ENDS:
                maps.append(x / (torch.linalg.vector_norm(x, dim=1, keepdim=True) + 1e-2))
    return maps
