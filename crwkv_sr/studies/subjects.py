"""The networks under study, however they are given."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import nn

from ..checkpoints.foreign import architecture
from ..checkpoints.loading import as_network_g, for_plain_images, rebuild
from ..checkpoints.locating import short_names
from ..checkpoints.reading import read
from ..config import Options
from ..errors import InputError, out_of_memory

Model = str | os.PathLike[str] | nn.Module
Models = Model | Iterable[str | os.PathLike[str]] | Mapping[str, Model]


def network(model: Model | None, opt: Options | None = None) -> nn.Module:
    """A network as it is given, or on the CPU from a checkpoint or a bundled name.

    A checkpoint with no description runs as `opt`'s `network_g` if it fits that. With no model, it is `network_g`
    untrained, or else `opt`'s own checkpoint.
    """
    if isinstance(model, nn.Module):
        return model
    network_g = opt.get("network_g") if opt else None
    if model is None:
        if network_g:
            return _built(network_g)
        if not opt or (model := opt["path"]["pretrain_network_g"]) is None:
            raise InputError("there is no network: name a model, or an option file that has network_g")
    key = opt["path"].get("param_key_g") if opt else None
    if network_g := as_network_g(model, network_g):
        built, checkpoint = _built(network_g), read(model, key)
        with suppress(RuntimeError):
            built.load_state_dict(checkpoint.state)
            return for_plain_images(built, checkpoint.description.normalisation)
    return for_plain_images(rebuild(model, key))


def trained(models: Models, opt: Options | None, device: torch.device) -> dict[str, nn.Module]:
    """Networks for images in 0..1, each under its name. One that is given as a module stays on its device."""
    if isinstance(models, nn.Module):
        return {architecture(models): models}
    named: Mapping[str, Model]
    if isinstance(models, Mapping):
        named = models
    else:
        listed = [models] if isinstance(models, str | os.PathLike) else list(models)
        named = short_names(listed or filter(None, [opt["path"]["pretrain_network_g"]] if opt else []))
    if not named:
        raise InputError("there are no weights: name a model with -m")
    return {name: m if isinstance(m, nn.Module) else network(m, opt).to(device) for name, m in named.items()}


def _built(network_g: Options) -> nn.Module:
    from ..config.messages import blamed_on, look_up
    from ..models.settings import choices

    arguments = dict(network_g)
    with blamed_on("network_g"):
        return look_up(arguments.pop("type"), "type", choices()["network"][0])(**arguments).eval()


def channels(net: nn.Module, opt: Options | None = None) -> int:
    """Of its input: as the network says, or else as the option file's first dataset has them."""
    dataset = next(iter(opt["datasets"].values())) if opt else {}
    return getattr(net, "in_channels", 3 if str(dataset.get("color") or "rgb").lower() == "rgb" else 1)


def device_of(net: nn.Module) -> torch.device:
    return next((parameter.device for parameter in net.parameters()), torch.device("cpu"))


@contextmanager
def running(net: nn.Module, name: str, shape: Iterable[int]) -> Iterator[None]:
    """Hold a network in eval mode, and report its failure on an input of this shape as the user's to put right."""
    modes = {module: module.training for module in net.modules()}
    net.eval()
    try:
        yield
    except (RuntimeError, ValueError, AssertionError, TypeError, LookupError) as error:
        if out_of_memory(error):
            raise
        raise InputError(f"{name} fails on an input of {list(shape)}: {str(error).partition(chr(10))[0]}") from error
    finally:
        for module, mode in modes.items():
            module.training = mode
