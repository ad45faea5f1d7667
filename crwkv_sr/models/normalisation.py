"""A dataset's `mean` and `std`, without which a network that was trained on it gives wrong pictures."""

from typing import Any

from ..checkpoints.description import Normalisation
from ..checkpoints.reading import read
from ..config import Options
from ..errors import InputError


def normalisation(dataset: Options) -> Normalisation | None:
    """None for plain 0..1. A number that all channels share is given once."""
    found = {key: _numbers(dataset.get(key), plain) for key, plain in (("mean", 0), ("std", 1))}
    return None if found == {"mean": [0], "std": [1]} else found


def _numbers(value: Any, plain: float) -> list[float]:
    numbers = [float(n) for n in value] if isinstance(value, list | tuple) else [float(value or plain)]
    return numbers[:1] if len(set(numbers)) == 1 else numbers


def check_normalisation(opt: Options) -> Normalisation | None:
    """Refuse a run in which a network would meet images in another range than the one that it has learned.

    Returns what the network must apply by itself: its own normalisation, in a test on plain images.
    """
    path, datasets = opt["path"], opt.get("datasets") or {}
    learned, source = None, path["pretrain_network_g"]
    if source is not None and (path["strict_load_g"] or path["resume_state"] or not opt["is_train"]):
        learned = read(source).description.normalisation
    if not opt["is_train"] and not any(map(normalisation, datasets.values())):
        return learned
    if learned is None:  # plain, or from a program that keeps no record
        if "train" not in datasets:
            return None
        learned, source = normalisation(datasets["train"]), "datasets:train"
    for key, values in datasets.items():
        if normalisation(values) != learned:
            wanted = f"mean {learned['mean']} and std {learned['std']}" if learned else "no mean and std"
            raise InputError(f"datasets:{key} must have {wanted}, as {source} has")
    return None
