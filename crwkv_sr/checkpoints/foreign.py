"""Other people's networks, made to take images as ours do: of any size, unclipped and with gradients."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError, out_of_memory
from .description import Description

_HALVES = (torch.bfloat16, torch.float16)
_PROBED_SIDE = 64


class Sizes(NamedTuple):
    """What a network asks of an image's sides."""

    multiple: int = 1
    minimum: int = 0
    square: bool = False


class Foreign(nn.Module):
    """Its state dict is that of the `model` inside, so what is saved opens wherever the original did."""

    dtypes: tuple[torch.dtype, ...] = (torch.float32, *_HALVES)  # in which it may compute
    tileable = True

    def __init__(
        self,
        model: nn.Module,
        *,
        architecture: str,
        upscale: int,
        channels: tuple[int, int],
        sizes: Sizes,
        call: Callable[[nn.Module, Tensor], Tensor] = nn.Module.__call__,
    ) -> None:
        super().__init__()
        self.model, self.architecture, self.upscale = model, architecture, upscale
        self.in_channels, self.out_channels = channels
        self.sizes, self._call = sizes, call

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        sides = [max(side, self.sizes.minimum) for side in (height, width)]
        sides = [side + -side % self.sizes.multiple for side in ([max(sides)] * 2 if self.sizes.square else sides)]
        below, right = sides[0] - height, sides[1] - width
        if right or below:
            mirrored = min(right, width - 1), min(below, height - 1)
            image = F.pad(image, (0, mirrored[0], 0, mirrored[1]), "reflect")
            image = F.pad(image, (0, right - mirrored[0], 0, below - mirrored[1]), "replicate")
        return self._call(self.model, image)[..., : height * self.upscale, : width * self.upscale]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)


def architecture(network: nn.Module) -> str:
    """As its checkpoint names it, which may be by a function that builds it."""
    if stated := getattr(network, "crwkv_sr_description", Description()).network:
        return stated["type"]
    return network.architecture if isinstance(network, Foreign) else type(network).__name__


def by_spandrel(state: Mapping[str, Tensor]) -> Foreign:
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
        found = registry.load(spandrel.canonicalize_state_dict(dict(state)))
    except spandrel.UnsupportedModelError as error:
        raise InputError(f"{unknown}, nor of a network that spandrel knows; {advice}") from error
    except Exception as error:  # each architecture reads the shapes in its own way
        if out_of_memory(error):
            raise
        raise InputError(f"spandrel cannot load these weights: {' '.join(str(error).split())[:200]}") from error
    if not isinstance(found, spandrel.ImageModelDescriptor):
        raise InputError(f"{found.architecture.name} takes more than an image")
    sizes = found.size_requirements
    net = Foreign(
        found.model,
        architecture=found.architecture.name,
        upscale=found.scale,
        channels=(found.input_channels, found.output_channels),
        sizes=Sizes(sizes.multiple_of, sizes.minimum, sizes.square),
        call=found._call_fn,
    )
    supported = (True, found.supports_bfloat16, found.supports_half)
    net.dtypes = tuple(dtype for dtype, works in zip(net.dtypes, supported, strict=True) if works)
    net.tileable = found.tiling is not spandrel.ModelTiling.INTERNAL  # where they are discouraged, memory still counts
    return net


def for_any_image(net: nn.Module) -> nn.Module:
    """`net` if it states its `upscale`, `in_channels` and `out_channels`; else a `Foreign` that has tried them out."""
    if all(isinstance(getattr(net, name, None), int) for name in ("upscale", "in_channels", "out_channels")):
        return net
    first = next((parameter for parameter in net.parameters() if parameter.dim() == 4), torch.empty(1, 3, 1, 1))
    window = getattr(net, "window_size", None)
    multiples = [window] if isinstance(window, int) else [2**power for power in range(7)]
    for channels in dict.fromkeys((3, 1, first.shape[1])):
        for multiple in multiples:
            side = (_PROBED_SIDE // multiple | 1) * multiple  # an odd multiple, which no coarser grid divides
            with suppress(RuntimeError, ValueError, AssertionError, TypeError), torch.no_grad():
                _, outputs, height, width = net(first.new_zeros(1, channels, side, side)).shape
                if height == width and height % side == 0:
                    found: Any = {"upscale": height // side, "channels": (channels, outputs), "sizes": Sizes(multiple)}
                    return Foreign(net, architecture=type(net).__name__, **found).train(net.training)
    raise InputError(f"{type(net).__name__} does not turn one image, [B, C, H, W], into another")
