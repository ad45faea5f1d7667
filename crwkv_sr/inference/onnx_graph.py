"""Writing ONNX graphs as expressions: `op.Exp(x * 2.0)` is a `Node`, and `build` collects what a node depends on."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

OPSET = 18

_serials = count()


class Node:
    """The last output of one ONNX operator. Inputs are nodes, constants (floats become float32), or None if omitted."""

    def __init__(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> None:
        self.kind, self.inputs, self.outputs, self.attributes = kind, inputs, outputs, attributes
        self.serial = next(_serials)

    def __add__(self, other: Any) -> "Node":
        return Node("Add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return Node("Sub", self, other)

    def __mul__(self, other: Any) -> "Node":
        return Node("Mul", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return Node("Div", self, other)

    def __matmul__(self, other: Any) -> "Node":
        return Node("MatMul", self, other)

    def __neg__(self) -> "Node":
        return Node("Neg", self)

    def permute(self, *axes: int) -> "Node":
        return Node("Transpose", self, perm=axes)

    def size(self, axis: int) -> "Node":
        """The length of one axis, as int64 [1]."""
        return Node("Shape", self, start=axis, end=axis + 1)

    def reshape(self, *sizes: "int | Node") -> "Node":
        """A size of 0 keeps the one at that place."""
        if all(isinstance(size, int) for size in sizes):
            return Node("Reshape", self, sizes)
        return Node("Reshape", self, Node("Concat", *(s if isinstance(s, Node) else [s] for s in sizes), axis=0))

    def cast(self, dtype: type) -> "Node":
        return Node("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class _Operators:
    def __getattr__(self, kind: str) -> Callable[..., Node]:
        return partial(Node, kind)


op = _Operators()


def _array(constant: Any) -> np.ndarray:
    if isinstance(constant, Tensor):
        return constant.detach().float().cpu().numpy()
    return np.asarray(constant, np.float32 if isinstance(constant, float) else None)


def build(
    function: Callable[[Node], Node], source: onnx.ValueInfoProto, result: onnx.ValueInfoProto
) -> onnx.ModelProto:
    """The model that computes `result` as `function(source)`."""
    first = Node("input")
    last = function(first)
    needed, waiting = {first}, [last]
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += [value for value in node.inputs if isinstance(value, Node)]
    nodes = sorted(needed - {first}, key=lambda node: node.serial)
    names = {node: f"{node.kind}_{i}" for i, node in enumerate(nodes)} | {first: source.name, last: result.name}
    constants: dict[object, onnx.TensorProto] = {}

    def name(value: Any) -> str:
        if value is None or isinstance(value, Node):
            return names[value] if value else ""
        array = _array(value)
        key = array.dtype, array.shape, array.tobytes()
        if key not in constants:
            constants[key] = numpy_helper.from_array(array, f"constant_{len(constants)}")
        return constants[key].name

    def proto(node: Node) -> onnx.NodeProto:
        outputs = [*(f"{names[node]}_{i}" for i in range(node.outputs - 1)), names[node]]
        return helper.make_node(node.kind, [name(value) for value in node.inputs], outputs, **node.attributes)

    graph = helper.make_graph([proto(node) for node in nodes], "crwkv_sr", [source], [result], list(constants.values()))
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
