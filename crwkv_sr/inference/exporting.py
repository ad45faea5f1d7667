"""Writing a network for use elsewhere, as safetensors or ONNX."""

import os
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
from torch.nn import functional as F

from crwkv_sr import ops
from crwkv_sr.atomic import replacing
from crwkv_sr.errors import InputError
from crwkv_sr.inference.restoring import Network

ONNX_TOLERANCE = 1e-3


def export(net: Network, path: str | os.PathLike[str]) -> None:
    """Write a float32 network on the CPU to a `.safetensors` or `.onnx` file, replacing any that is there."""
    path = Path(path)
    if path.suffix.lower() == ".safetensors":
        content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in net.state_dict().items()})
    elif path.suffix.lower() == ".onnx":
        content = _checked_onnx(net)
    else:
        raise InputError(f"{path}: the name must end in .safetensors or .onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)


@torch.no_grad()
def _checked_onnx(net: Network) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("ONNX export needs two more packages: pip install onnx onnxruntime")
    import onnxruntime

    from crwkv_sr.inference.onnx_networks import to_onnx

    content = to_onnx(net).SerializeToString()
    random = torch.Generator().manual_seed(0)
    shapes = F.interpolate(torch.rand(1, net.in_channels, 5, 7, generator=random), (45, 67), mode="bilinear")
    image = 0.9 * shapes + 0.1 * torch.rand(shapes.shape, generator=random)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with ops.plain():  # for one small image, quicker than compiling the kernels
        error = (net(image) - torch.from_numpy(session.run(None, {"image": image.numpy()})[0])).abs().max()
    if not error <= ONNX_TOLERANCE:
        raise InputError(f"with these weights ONNX Runtime differs from torch by {error:.2g}, so nothing was written")
    return content
