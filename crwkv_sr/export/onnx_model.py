"""An ONNX model from a network's own `forward`.

This uses torch's TorchScript tracer. With free sizes its successor, `dynamo=True`, takes minutes for these networks.
"""

import io
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import onnx
import onnx.parser
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .. import ops
from ..errors import InputError
from ..layers import frequency_mix, shifts
from . import onnx_forms

OPSET = 18
TOLERANCE = 1e-3


_FORMS: dict[Any, Any] = {
    torch.ops.crwkv_sr.bi_wkv.default: onnx_forms.bi_wkv,
    torch.ops.crwkv_sr.wkv6.default: onnx_forms.wkv6,
    frequency_mix.spectrum: onnx_forms.spectrum,
    frequency_mix.image: onnx_forms.image,
    shifts.move: onnx_forms.move,
    Tensor.mean: onnx_forms.mean,
    Tensor.unflatten: onnx_forms.unflatten,
    F.interpolate: onnx_forms.interpolate,
}


class _Tracing(TorchFunctionMode):
    """Puts the ONNX forms in place, and hides from the tracer whatever does not depend on the input.

    So a shift's kernel is stored ready, with the fixed shape that the exporter asks of a convolution.
    """

    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.dependent = {id(source): source}  # holding them keeps each id from being used again

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(id(x) in self.dependent for x in _tensors([args, *kwargs.values()])):
            if function in _FORMS:
                with self:
                    return _FORMS[function](*args, **kwargs)
            result = function(*args, **kwargs)
            changed = args[0] if function is Tensor.__setitem__ else result
            self.dependent.update((id(x), x) for x in _tensors(changed))
            return result
        tracer = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def _tensors(value: Any) -> list[Tensor]:
    """A traced size is a tensor too, and may stand in a shape or a slice."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return [x for part in value for x in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


@torch.no_grad()
def trace(function: Callable[[Tensor], Tensor], example: Tensor, free_axes: dict[int, str]) -> onnx.ModelProto:
    """A model from `image` to `restored`, in standard operators. Nothing that `function` reads may want a gradient."""

    class Traced(nn.Module):
        def forward(self, image: Tensor) -> Tensor:
            with ops.using("torch"), _Tracing(image):
                return function(image)

    file: Any = io.BytesIO()
    names: dict[str, Any] = {
        "input_names": ["image"],
        "output_names": ["restored"],
        "dynamic_axes": {"image": free_axes},
    }
    torch.onnx.export(Traced(), (example,), file, opset_version=OPSET, dynamo=False, **names)
    model = onnx.load_from_string(file.getvalue())
    for node in model.graph.node:
        if node.domain == "crwkv_sr":
            node.domain = ""
            node.attribute.append(onnx.helper.make_attribute("body", onnx.parser.parse_graph(onnx_forms.States.BODY)))
    del model.opset_import[1:], model.graph.value_info[:]
    _drop_repeats(model.graph)
    return model


def _drop_repeats(graph: onnx.GraphProto) -> None:
    """The tracer writes out each constant and each size anew at every use, which makes a model slow to open."""
    first: dict[bytes, onnx.NodeProto] = {}
    names: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        work = onnx.NodeProto(op_type=node.op_type, input=node.input, attribute=node.attribute)
        names.update(zip(node.output, first.setdefault(work.SerializeToString(), node).output, strict=True))
    del graph.node[:]
    graph.node.extend(first.values())


def to_onnx(net: Any) -> onnx.ModelProto:
    """A model that takes float32 [B, C, H, W] in 0..1, with any B, H and W."""
    frozen = deepcopy(net).eval().requires_grad_(False)
    model = trace(frozen, torch.zeros(2, net.in_channels, 19, 27), {0: "batch", 2: "height", 3: "width"})
    sides = [side if net.upscale == 1 else f"{net.upscale}*{side}" for side in ("height", "width")]
    shape: list[str | int] = ["batch", net.out_channels, *sides]
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("restored", onnx.TensorProto.FLOAT, shape))
    return model


@torch.no_grad()
def checked(net: Any, metadata: dict[str, str]) -> bytes:
    """The model's file, once ONNX Runtime has given torch's result on a batch of another shape than the traced one."""
    model = to_onnx(net)
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    random = torch.Generator().manual_seed(0)
    shapes = F.interpolate(torch.rand(3, net.in_channels, 5, 7, generator=random), (45, 34), mode="bilinear")
    images = 0.9 * shapes + 0.1 * torch.rand(shapes.shape, generator=random)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with ops.plain():  # for small images, quicker than compiling the kernels
        error = (net(images) - torch.from_numpy(session.run(None, {"image": images.numpy()})[0])).abs().max()
    if not error <= TOLERANCE:
        raise InputError(f"with these weights ONNX Runtime differs from torch by {error:.2g}, so nothing was written")
    return content
