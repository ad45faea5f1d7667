"""The networks under study, however they are given."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import nn

from ..checkpoints.foreign import architecture, rebuild, short_names
from ..checkpoints.loading import read_normalisation, read_state
from ..config import Options
from ..errors import InputError, out_of_memory

Model = str | os.PathLike[str] | nn.Module
Models = Model | Iterable[str | os.PathLike[str]] | Mapping[str, Model]


def network(model: Model | None, opt: Options | None = None) -> nn.Module:
    """A network as it is given, or on the CPU from a checkpoint or a bundled name.

    A checkpoint that fits `opt`'s `network_g` runs as that, which serves any network that BasicSR has registered.
    With no model, it is `network_g` untrained, or else `opt`'s own checkpoint.
    """
    if isinstance(model, nn.Module):
        return model
    built = _built(opt) if opt and opt.get("network_g") else None
    if model is None:
        if built is not None:
            return built
        if not opt or (model := opt["path"]["pretrain_network_g"]) is None:
            raise InputError("there is no network: name a model, or an option file that has network_g")
    key = opt["path"].get("param_key_g") if opt else None
    if built is not None:
        with suppress(RuntimeError, InputError):
            built.load_state_dict(read_state(model, key))
            return built
    return rebuild(model, key)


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
    for model in named.values():
        if not isinstance(model, nn.Module) and read_normalisation(model):
            raise InputError(f"{model} was trained on normalised images, and would be wrong on plain ones")
    return {name: m if isinstance(m, nn.Module) else network(m, opt).to(device) for name, m in named.items()}


def _built(opt: Options) -> nn.Module:
    from ..config.messages import blamed_on, look_up
    from ..models.settings import choices

    arguments = dict(opt["network_g"])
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
