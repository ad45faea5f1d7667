"""From weights and their description to a network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..archs import CRWKV, OmniRWKVSR
from ..archs.switches import NOT_DATA, Network, lineage
from ..errors import InputError, out_of_memory
from ..importing import network_registries
from .description import Description, Normalisation
from .foreign import Foreign, by_spandrel, for_any_image
from .locating import Location
from .reading import Checkpoint, read
from .shapes import describe, from_state

_OURS = (CRWKV.__name__, OmniRWKVSR.__name__)


def load(name_or_path: Location, device: str | torch.device | None = "cpu") -> nn.Module:
    """A float32 network in eval mode, for [B, C, H, W] in 0..1, with its `upscale`, `in_channels` and `out_channels`.

    The model is a bundled name, a checkpoint file or hf://OWNER/REPO/FILE. A `device` of None picks the best.
    """
    device = choose_device(device)
    return for_plain_images(rebuild(name_or_path)).to(device)


def rebuild(model: Location, key: str | None = None) -> nn.Module:
    """A checkpoint's network as it was trained, on images that may have been normalised. `key` is `read`'s."""
    checkpoint = read(model, key)
    try:
        return network_of(checkpoint)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error


def as_network_g(model: Location, network_g: dict[str, Any] | None) -> dict[str, Any] | None:
    """What to try for a model that is named beside an option file: never another network than it says that it is."""
    stated = read(model).description.network
    if stated is None or network_g is None:
        return network_g
    return stated if stated["type"] == network_g["type"] else None


def network_of(checkpoint: Checkpoint) -> nn.Module:
    """As its description says; else as the shapes show, to us or to spandrel."""
    state, about = checkpoint.state, checkpoint.description
    net: Any
    if about.network is not None and (about.network["type"] not in _OURS or len(about.classes) > 1):
        net = _described(about.network, state)
    elif about.network is not None or our_class(state):
        net = from_state(state)  # the shapes give the same arguments, and cannot ask for more memory than the file has
    else:
        net = by_spandrel(state)
    if not all(parameter.isfinite().all() for parameter in net.parameters()):
        raise InputError("the weights hold NaN or infinity")
    for numbers in (about.normalisation or {}).values():
        if len(numbers) not in (1, net.in_channels):
            raise InputError(f"its normalisation is for {len(numbers)} channels, and its network for {net.in_channels}")
    return with_description(net.eval(), about)


def our_class(state: dict[str, Tensor]) -> type[nn.Module] | None:
    """Which of our networks has weights of these names, if any. They may be of a subclass."""
    try:
        return describe(state)[0]
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):  # others may share a few names
        return None


def with_description(net: Any, about: Description) -> Any:
    net.crwkv_sr_description, net.value_range = about, about.value_range and tuple(about.value_range)
    return net


def description_of(net: Any) -> Description:
    """What a network's checkpoint said, and the rest as far as the network itself shows it."""
    about = getattr(net, "crwkv_sr_description", None) or Checkpoint.of(net.state_dict()).description
    if about.network is None and type(net) in (CRWKV, OmniRWKVSR):
        about = replace(about, network={"type": type(net).__name__, **describe(net.state_dict())[1]})
    classes = lineage(type(net.model if isinstance(net, Foreign) else net)) if about.network else []
    scale = getattr(net, "upscale", None)
    return replace(about, classes=classes, scale=scale if isinstance(scale, int) else about.scale)


def for_plain_images(net: nn.Module, normalisation: Normalisation | None = None) -> nn.Module:
    """Have `net` itself apply and undo the normalisation that it was trained with, if there was one."""
    if found := normalisation or getattr(net, "crwkv_sr_description", Description()).normalisation:
        net.register_forward_pre_hook(partial(_normalised, found))
        net.register_forward_hook(partial(_plain, found))
    return net


def _mean_and_std(found: Normalisation, like: Tensor) -> Iterator[Tensor]:
    return (torch.tensor(found[key], dtype=like.dtype, device=like.device)[:, None, None] for key in ("mean", "std"))


def _normalised(found: Normalisation, _net: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    mean, std = _mean_and_std(found, inputs[0])
    return (inputs[0] - mean) / std


def _plain(found: Normalisation, _net: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    mean, std = _mean_and_std(found, output)
    return output * std + mean


def _described(network: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    arguments = dict(network)
    name = arguments.pop("type")
    build = _registered(name)
    if NOT_DATA in repr(arguments):
        raise InputError(f"an argument of its {name} was not plain data: build it yourself, and load the weights")
    try:
        net = build(**arguments).eval()
        net.load_state_dict(state)
    except Exception as error:  # the user's own code, which may have changed since
        if out_of_memory(error):
            raise
        raise InputError(f"does not fit {name} as it is now: {' '.join(str(error).split())[:300]}") from error
    return for_any_image(net)


def _registered(name: str) -> Callable[..., nn.Module]:
    """What `type: name` stands for. A subclass of our networks need not be registered, so it runs without BasicSR."""
    subclasses = {cls.__module__: cls for cls in _subclasses(Network) if cls.__name__ == name}
    for known in (registry(not subclasses) for registry in network_registries):
        if build := known.get(name, known.get(f"{name}_basicsr")):
            return build
    if len(subclasses) == 1:
        return subclasses.popitem()[1]
    raise InputError(
        f"its network is a {name}, which is not registered; name the file that defines it with --import FILE "
        "(in an option file, `imports: [FILE]`; in Python, import it first)"
    )


def _subclasses(base: type[Network]) -> Iterator[type[Network]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, if it can be used. None gives a CUDA or ROCm GPU if there is one, else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # by the kind of device, and torch's build
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
    return torch.device(name)
