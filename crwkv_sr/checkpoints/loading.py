"""From a bundled name or a checkpoint file to weights, and on to a network."""

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..archs import CRWKV, OmniRWKVSR, from_state
from ..archs.release_layout import convert_release
from ..errors import InputError

BUNDLED = ("sr-x2", "sr-x3", "sr-x4", "denoise", "photo-x2", "photo-x4")


def locate(name_or_path: str | os.PathLike[str]) -> Path:
    """The file that holds a model. A bundled name wins over a file of that name; write ./denoise for the file."""
    if name_or_path in BUNDLED:
        return Path(__file__).parents[1] / "weights" / f"{name_or_path}.safetensors"
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint file, and not a bundled model ({', '.join(BUNDLED)})")
    return path


def read_checkpoint(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's remarks on a foreign pickle would bury the error below
            return torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, ImportError):
        raise
    except pickle.UnpicklingError as error:
        raise InputError(f"{path}: not a checkpoint of plain tensors: it is corrupt, or holds code") from error
    except Exception as error:  # a damaged file surfaces as almost any type
        raise InputError(f"{path}: not a readable checkpoint: it is corrupt or cut short") from error


def read_state(name_or_path: str | os.PathLike[str], key: str | None = None) -> dict[str, Tensor]:
    """The state dict of any network: the entry `key`, else `params_ema`, else `params`, else the file as a whole."""
    path = locate(name_or_path)
    state = read_checkpoint(path)
    if isinstance(state, dict):
        state = next((state[name] for name in (key, "params_ema", "params") if name in state), state)
    is_state = isinstance(state, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items())
    if not is_state or not state:
        raise InputError(f"{path}: holds no network weights")
    # DistributedDataParallel and torch.compile put their own names before the network's.
    return convert_release({k.replace("_orig_mod.", "").removeprefix("module."): v for k, v in state.items()})


def read_normalisation(name_or_path: str | os.PathLike[str]) -> dict[str, list[float]] | None:
    """The `mean` and `std` of the data that a checkpoint was trained on, unless that was plain 0..1."""
    path = locate(name_or_path)
    content = None if path.suffix.lower() == ".safetensors" else read_checkpoint(path)
    return content.get("normalisation") if isinstance(content, dict) else None


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, if it can be used. None gives a CUDA or ROCm GPU if there is one, else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # by the kind of device, and torch's build
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
    return torch.device(name)


def load(name_or_path: str | os.PathLike[str], device: str | torch.device | None = "cpu") -> CRWKV | OmniRWKVSR:
    """A network in eval mode, from one of the names in `BUNDLED` or a checkpoint file. None picks the best device."""
    device = choose_device(device)
    state = read_state(name_or_path)
    if found := read_normalisation(name_or_path):
        raise InputError(
            f"{name_or_path} was trained on images normalised with mean {found['mean']} and std {found['std']}, and "
            "would be wrong on plain ones. Run it with `crwkv-sr test` and the same `mean` and `std`, or normalise "
            "by yourself around crwkv_sr.archs.from_state(checkpoint['params'])"
        )
    try:
        network = from_state(state)
    except InputError as error:
        raise InputError(f"{name_or_path}: {error}") from error
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise InputError(f"{name_or_path}: the weights hold NaN or infinity")
    return network.to(device).eval()
