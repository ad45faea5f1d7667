"""The parameters of a kernel, by their annotations, and the 64-bit words in which their arguments reach it.

| Annotation        | The caller gives    | The kernel sees                                                  |
|-------------------|---------------------|------------------------------------------------------------------|
| `int`, `bool`     | one                 | an integer                                                       |
| `Constant`        | an integer          | a literal: the kernel is compiled for each value                 |
| `Floats`          | a float32 tensor    | its address; likewise `Doubles`                                  |
| `Operands`        | a float32 tensor    | its address, as bfloat16 if the kernel's constant `half` is set  |
| `Scratch`         | a number of floats  | that much uninitialised memory of its thread's own               |
| `ScratchOperands` | a number of floats  | the same, in the type of `Operands`                              |
| a `NamedTuple`    | one                 | a record of any of these but `Constant`                          |

A pointer whose annotation starts with `Optional` may be None, which the kernel learns from `access.given`.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from numba import types

from .access import BFLOAT16
from .simd import LANES, PointerType

Constant: TypeAlias = int
Scratch: TypeAlias = Any
ScratchOperands: TypeAlias = Any
OptionalFloats: TypeAlias = Any
OptionalOperands: TypeAlias = Any
OptionalScratch: TypeAlias = Any

_INTEGERS, _SCRATCH = ("int", "bool", "Constant"), ("Scratch", "ScratchOperands")
_DTYPES = {"Floats": torch.float32, "Operands": torch.float32, "Doubles": torch.float64}


class _Parameter(NamedTuple):
    name: str
    kind: str
    optional: bool
    record: Any = None  # its class, if it is one
    fields: Sequence["_Parameter"] = ()


def _parsed(name: str, annotation: str, module: Mapping[str, Any]) -> _Parameter:
    """From text, which needs `from __future__ import annotations`: to Python, all the pointer types are `Any`."""
    kind = annotation.removeprefix("Optional")
    if kind in (*_INTEGERS, *_SCRATCH, *_DTYPES):
        return _Parameter(name, kind, kind != annotation)
    record = module[kind]
    home = vars(sys.modules[record.__module__])
    fields = [_parsed(field, text.__forward_arg__, home) for field, text in record.__annotations__.items()]
    return _Parameter(name, kind, False, record, fields)


def _leaves(parameters: Sequence[_Parameter]) -> Iterator[_Parameter]:
    for parameter in parameters:
        yield from _leaves(parameter.fields) if parameter.record else [parameter]


def _flattened(values: Sequence[Any], into: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple):
            _flattened(value, into)
        else:
            into.append(value)
    return into


class Parameters:
    """Those of a kernel, of which the first is its task and is not the caller's to give."""

    def __init__(self, function: Callable[..., None]) -> None:
        declared = inspect.signature(function).parameters.values()
        self._all = [_parsed(each.name, each.annotation, function.__globals__) for each in declared]
        self._names = [each.name for each in self._all[1:]]
        self.constants = [each.name for each in self._all if each.kind == "Constant"]
        leaves = list(_leaves(self._all[1:]))
        self._pointers = [(i, _DTYPES[each.kind], each) for i, each in enumerate(leaves) if each.kind in _DTYPES]
        self._scratch = [i for i, each in enumerate(leaves) if each.kind in _SCRATCH]
        self.count = len(leaves)

    def types(self, constants: Sequence[int]) -> list[Any]:
        """Numba's, given a value for each constant."""
        values = dict(zip(self.constants, constants, strict=True))

        def type_of(parameter: _Parameter) -> Any:
            if parameter.record:
                return types.BaseTuple.from_types(list(map(type_of, parameter.fields)), parameter.record)
            if parameter.kind in _INTEGERS:
                return types.literal(values[parameter.name]) if parameter.kind == "Constant" else types.int64
            if parameter.kind.endswith("Operands") and values.get("half"):
                return PointerType(BFLOAT16)
            return PointerType(types.float64 if parameter.kind == "Doubles" else types.float32)

        return list(map(type_of, self._all))

    def words(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[int], list[int], int]:
        """The arguments' words, which of them are offsets into scratch memory, and the floats of that in all."""
        if len(arguments) + len(named) != len(self._names):
            raise TypeError(f"the kernel takes {', '.join(self._names)}")
        words = _flattened([*arguments, *[named[name] for name in self._names[len(arguments) :]]], [])
        if len(words) != self.count:
            raise TypeError(f"the kernel takes {self.count} values, not {len(words)}")
        for i, dtype, parameter in self._pointers:
            if (tensor := words[i]) is None and parameter.optional:
                words[i] = 0
            elif tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous():
                words[i] = tensor.data_ptr()
            else:
                raise TypeError(f"{parameter.name} must be contiguous {dtype}, not {tensor.dtype} on {tensor.device}")
        offsets, floats = [], 0
        for i in self._scratch:
            if (size := words[i]) is None:
                words[i] = 0
            else:
                offsets.append(i)
                words[i], floats = 4 * floats, floats + size + -size % LANES
        return words, offsets, floats
