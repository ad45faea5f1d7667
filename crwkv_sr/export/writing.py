"""Writing a network to a file whose suffix chooses the format."""

import io
import os
from collections.abc import Callable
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


def _state(net: nn.Module, float16: bool) -> dict[str, Tensor]:
    """Each tensor with memory of its own, since safetensors refuses tied ones."""
    state = {name: x.to("cpu", copy=True).contiguous() for name, x in net.state_dict().items()}
    if not float16:
        return state
    halves = {name: x.half() for name, x in state.items() if x.is_floating_point()}
    return state | {name: half for name, half in halves.items() if half.isfinite().all()}


def _safetensors(net: nn.Module, about: Description, float16: bool) -> bytes:
    return safetensors.torch.save(stored_state(_state(net, float16), about), {KEY: about.to_json()})


def _pth(net: nn.Module, about: Description, float16: bool) -> bytes:
    """BasicSR reads `params` by default, and falls back on it when it is asked for `params_ema`."""
    file = io.BytesIO()
    torch.save(pth_content({"params": _state(net, float16)}, about), file)
    return file.getvalue()


def _onnx(net: nn.Module, about: Description, float16: bool) -> bytes:
    if float16:
        raise InputError("an ONNX model stays in float32")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("ONNX export needs two more packages: pip install onnx onnxruntime")
    from .onnx_model import checked

    return checked(net, {KEY: about.to_json()})


_FORMATS: dict[str, Callable[[nn.Module, Description, bool], bytes]]
_FORMATS = {".safetensors": _safetensors, ".pth": _pth, ".onnx": _onnx}


def export(net: nn.Module, path: str | os.PathLike[str], *, float16: bool = False, **stated: Any) -> None:
    """Write a float32 network on the CPU to a `.safetensors`, `.pth` or `.onnx` file, replacing any that is there.

    `float16` halves the file. `stated` are fields of its `Description`, in place of those that it was loaded with.
    """
    path = Path(os.path.expanduser(path))
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: the name must end in .safetensors, .pth or .onnx")
    content = _FORMATS[path.suffix.lower()](net, replace(description_of(net), **stated), float16)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
