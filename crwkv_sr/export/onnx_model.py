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
from ..checkpoints.foreign import Sizes, architecture
from ..errors import InputError, out_of_memory
from ..layers import frequency_mix, shifts
from . import onnx_fixed_decay, onnx_forms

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
            if form := self._form(function, args, kwargs):
                with self:
                    return form(*args, **kwargs)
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

    def _form(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The forms of torch's own functions are for our networks' calls. Other people's code makes other ones."""
        if function is torch.ops.crwkv_sr.bi_wkv.default and id(args[0]) not in self.dependent:
            return onnx_fixed_decay.bi_wkv
        if function is Tensor.mean:
            applies = len(args) == 2 and isinstance(args[1], tuple | list) and kwargs == {"keepdim": True}
        elif function is F.interpolate:
            is_plain = not (kwargs.get("align_corners") or kwargs.get("antialias")) and args[0].dim() == 4
            applies = is_plain and kwargs.get("mode") == "bicubic" and type(kwargs.get("scale_factor")) is int
        else:
            applies = True
        return _FORMS.get(function) if applies else None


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
            torch._C._jit_set_onnx_log_enabled(False)  # the exporter turns it on, and at a failure prints all the graph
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


def to_onnx(net: Any, size: tuple[int, int] | None = None) -> onnx.ModelProto:
    """A model that takes float32 [B, C, H, W] in 0..1: with any B, H and W, or one image of `size`, (width, height)."""
    frozen = deepcopy(net).eval().requires_grad_(False)
    shape: list[str | int]
    if size:
        model = trace(frozen, torch.zeros(1, net.in_channels, *size[::-1]), {})
        shape = [1, net.out_channels, *(net.upscale * side for side in size[::-1])]
    else:
        example = torch.zeros(2, net.in_channels, *_at_least(net, 19, 27))  # odd sides, so that any padding is traced
        model = trace(frozen, example, {0: "batch", 2: "height", 3: "width"})
        sides = [side if net.upscale == 1 else f"{net.upscale}*{side}" for side in ("height", "width")]
        shape = ["batch", net.out_channels, *sides]
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("restored", onnx.TensorProto.FLOAT, shape))
    return model


def _at_least(net: nn.Module, *sides: int) -> list[int]:
    sizes = getattr(net, "sizes", Sizes())
    return [side + max(sizes.minimum, sizes.multiple) // 2 * 2 for side in sides]


@torch.no_grad()
def checked(net: Any, metadata: dict[str, str], size: tuple[int, int] | None = None) -> bytes:
    """The model's file, once ONNX Runtime has given torch's result on batches of other shapes than the traced one."""
    shapes = [(1, *size[::-1])] if size else [(3, *_at_least(net, 45, 34)), (1, *_at_least(net, 64, 128))]
    hint = "" if size else "; if its code fixes the size, give one with --size"
    random = torch.Generator().manual_seed(0)
    try:
        model = to_onnx(net, size)
        onnx.helper.set_model_props(model, metadata)
        content = model.SerializeToString()
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4  # its errors are raised as well as logged
        session = onnxruntime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])
        for batch, *sides in shapes:
            smooth = F.interpolate(torch.rand(batch, net.in_channels, 5, 7, generator=random), sides, mode="bilinear")
            images = 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=random)
            with ops.plain():  # for small images, quicker than compiling the kernels
                error = (net(images) - torch.from_numpy(session.run(None, {"image": images.numpy()})[0])).abs().max()
            if not error <= TOLERANCE:
                raise InputError(f"ONNX Runtime differs from torch by {error:.2g}, so nothing was written{hint}")
    except Exception as fault:  # of other people's code, the exporter or the runtime, which share no type
        if isinstance(fault, InputError) or out_of_memory(fault):
            raise
        reason = " ".join(str(fault).split()).partition(". ")[0].rstrip(".")[:200]
        raise InputError(f"{architecture(net)} cannot be written as ONNX: {reason}{hint}") from fault
    return content
