"""What a run's options say about the weights that it saves, and whether given weights are of its network."""

import inspect
import json
from collections import Counter

from torch import nn

from ..archs import CRWKV, OmniRWKVSR
from ..archs.switches import NOT_DATA, Network, lineage
from ..checkpoints.description import Description
from ..checkpoints.loading import description_of
from ..checkpoints.reading import Checkpoint
from ..config import Options
from ..config.types import several
from ..errors import InputError
from .normalisation import normalisation


def described(net: nn.Module, label: str, opt: Options) -> Description:
    """`label` is BasicSR's: net_g, net_d."""
    network = opt.get(label.replace("net_", "network_", 1))
    built = description_of(net) if network is None else Description(network=network, classes=lineage(type(net)))
    if label != "net_g":
        return Description(network=built.network, classes=built.classes)
    data = (opt.get("datasets") or {}).get("train") or {}
    return Description(
        network=built.network,
        classes=built.classes,
        scale=opt.get("scale"),
        normalisation=normalisation(data),
        value_range=data.get("value_range") and [float(end) for end in data["value_range"]],
        degradation=_degradation(data),
        adversarial=bool((opt.get("train") or {}).get("gan_opt")),
    )


def _degradation(data: Options) -> object:
    """Of a mix of sources, the one that made most of the inputs."""
    kinds, weights = {}, Counter[str]()
    for source in several(data.get("sources") or [{}], "sources"):
        shared = None if source.get("dataroot_lq") else data.get("degradation")
        if kind := source.get("degradation") or shared:
            kinds[repr(kind)] = kind
            weights[repr(kind)] += float(source.get("weight") or 1)  # type: ignore[assignment]
    return kinds[weights.most_common(1)[0][0]] if kinds else None


def check_class(about: Description, net: nn.Module, opt: Options, source: object) -> None:
    """Refuse a variant's weights for its parent, or for other arguments of its own: the tensors may be the same."""
    if about.network is None:
        return
    if isinstance(net, Network) and about.network["type"] == type(net).__name__:
        _check_arguments(about.network, net, source)
    sections = (section for key, section in opt.items() if key.startswith("network_") and section)
    named = {section["type"] for section in sections} or {about.network["type"]}
    if about.network["type"] not in named and type(net).__name__ in about.classes and named & {*about.classes}:
        raise InputError(
            f"{source} holds the weights of a {about.network['type']}, not of a plain {type(net).__name__}: "
            f"give that as network_g:type, with --import FILE, or leave network_g out"
        )


def _check_arguments(trained: Options, net: Network, source: object) -> None:
    """Those of our own two networks show in the shapes and the switches, or only set start values."""
    ours = {name for network in (CRWKV, OmniRWKVSR) for name in inspect.signature(network).parameters}
    built = Checkpoint.of(net.state_dict()).description.network or {}
    for name, parameter in inspect.signature(type(net)).parameters.items():
        before, now = (json.dumps(given.get(name, parameter.default), default=str) for given in (trained, built))
        if name not in ours and before != now and NOT_DATA not in before + now:
            raise InputError(f"{source} was trained with {name}: {before}, but network_g has {now}")
