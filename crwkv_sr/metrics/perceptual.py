"""LPIPS and DISTS, by their authors' packages. Images are BGR or grey in 0..255, and lower is better."""

import importlib
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..losses.vgg import SMALLEST_SIDE, vgg16_layers
from .ssim import cropped

_SMALLEST = {"vgg": SMALLEST_SIDE, "alex": 31, "squeeze": 17}
Distance = Callable[[Tensor, Tensor], Tensor]


def calculate_lpips(
    img: np.ndarray,
    img2: np.ndarray,
    crop_border: int = 0,
    input_order: str = "HWC",
    net: Literal["vgg", "alex", "squeeze"] = "vgg",
) -> float:
    """LPIPS 0.1 (Zhang et al., 2018). torchvision fetches the weights of `alex` and `squeeze` from its own host."""
    return _distance(partial(_lpips, net), cropped(img, img2, crop_border, input_order), _SMALLEST[net])


def calculate_dists(img: np.ndarray, img2: np.ndarray, crop_border: int = 0, input_order: str = "HWC") -> float:
    """DISTS (Ding et al., 2020), on the images at their own size."""
    return _distance(_dists, cropped(img, img2, crop_border, input_order), 1)


@torch.no_grad()
def _distance(build: Callable[[torch.device], Distance], images: list[np.ndarray], smallest: int) -> float:
    if images[0].shape[2] not in (1, 3) or min(images[0].shape[:2]) < smallest:
        raise InputError(f"it takes colour or grey of {smallest} pixels or more a side, not {images[0].shape}")
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # a run on the CPU leaves the GPU alone
    pair = (torch.from_numpy(image[None, ..., ::-1].astype(np.float32)).to(device) / 255 for image in images)
    return float(build(device)(*(x.permute(0, 3, 1, 2).expand(-1, 3, -1, -1) for x in pair)))


def _package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed: pip install 'crwkv_sr[perceptual]'") from error


def _on_the_hubs_vgg(module: ModuleType, torchvision_models: str, build: Callable[[], Any]) -> Any:
    """Both packages ask torchvision for VGG-16, whose host many machines cannot reach. The hub has the same weights."""
    from unittest import mock

    stand_in = SimpleNamespace(vgg16=lambda **_: SimpleNamespace(features=vgg16_layers()))
    with mock.patch.object(module, torchvision_models, stand_in):
        return build()


@cache
def _lpips(net: str, device: torch.device) -> Distance:
    lpips = _package("lpips")
    build = partial(lpips.LPIPS, net=net, verbose=False)
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):  # of torchvision's older arguments
        metric = _on_the_hubs_vgg(lpips.pretrained_networks, "tv", build) if net == "vgg" else build()
    return partial(metric.to(device), normalize=True)


@cache
def _dists(device: torch.device) -> Distance:
    module = _package("DISTS_pytorch.DISTS_pt")
    with torch.random.fork_rng([]):
        metric = _on_the_hubs_vgg(module, "models", partial(module.DISTS, load_weights=False))
    # By itself it looks in sys.prefix, where not every kind of install puts them.
    with (files("DISTS_pytorch") / "weights.pt").open("rb") as file:
        metric.load_state_dict(torch.load(file, "cpu", weights_only=True), strict=False)
    return metric.to(device)
