"""Writing a network to a file whose suffix chooses the format."""

import io
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..atomic import replacing
from ..checkpoints.description import KEY, Description
from ..checkpoints.loading import description_of
from ..checkpoints.writing import pth_content, stored_state
from ..errors import InputError

MAX_SIDE = 2048  # of an ONNX model of one size, which is traced and checked whole


def _state(net: nn.Module, float16: bool) -> dict[str, Tensor]:
    """Each tensor with memory of its own, since safetensors refuses tied ones."""
    state = {name: x.to("cpu", copy=True).contiguous() for name, x in net.state_dict().items()}
    if not float16:
        return state
    halves = {name: x.half() for name, x in state.items() if x.is_floating_point()}
    return state | {name: half for name, half in halves.items() if half.isfinite().all()}


def _safetensors(state: dict[str, Tensor], about: Description) -> bytes:
    return safetensors.torch.save(stored_state(state, about), {KEY: about.to_json()})


def _pth(state: dict[str, Tensor], about: Description) -> bytes:
    """BasicSR reads `params` by default, and falls back on it when it is asked for `params_ema`."""
    file = io.BytesIO()
    torch.save(pth_content({"params": state}, about), file)
    return file.getvalue()


def _onnx(net: nn.Module, about: Description, size: tuple[int, int] | None) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("ONNX export needs two more packages: pip install onnx onnxruntime")
    from .onnx_model import checked

    return checked(net, {KEY: about.to_json()}, size)


_OF_WEIGHTS = {".safetensors": _safetensors, ".pth": _pth}


def export(
    net: nn.Module,
    path: str | os.PathLike[str],
    *,
    float16: bool = False,
    size: tuple[int, int] | None = None,
    **stated: Any,
) -> None:
    """Write a float32 network on the CPU to a `.safetensors`, `.pth` or `.onnx` file, replacing any that is there.

    `float16` halves a file of weights. `size` is the one (width, height) that an ONNX model is to take. `stated` are
    fields of the network's `Description`, in place of those that it was loaded with.
    """
    path = Path(os.path.expanduser(path))
    suffix, about = path.suffix.lower(), replace(description_of(net), **stated)
    if suffix not in (*_OF_WEIGHTS, ".onnx"):
        raise InputError(f"{path}: the name must end in .safetensors, .pth or .onnx")
    if float16 if suffix == ".onnx" else size:
        raise InputError("--size is for ONNX alone, and --float16 for the other formats")
    if size and not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise InputError(f"each side must be from 1 to {MAX_SIDE} pixels, not {size[0]} x {size[1]}")
    content = _onnx(net, about, size) if suffix == ".onnx" else _OF_WEIGHTS[suffix](_state(net, float16), about)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
