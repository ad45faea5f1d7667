"""Explicit vectors for Numba, whose auto-vectoriser cannot be relied on for recurrences and register tiles.

A `Vec` is one or more rows of 16 lanes, held in registers. Arithmetic is element-wise, and a number or a single row
is repeated to fit the other operand. LLVM splits a row to suit the machine: one AVX-512 register, two AVX2, four NEON.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .processor import AVX512

LANES = 16
Vec: TypeAlias = Any
Floats: TypeAlias = Any  # float32*, with `pointer + elements` and `pointer[index]`
Doubles: TypeAlias = Any  # float64*
Operands: TypeAlias = Any  # float32* or bfloat16*, which loads and stores convert

I32 = ir.IntType(32)
_FUSE = ("contract",)  # a * b + c may become one instruction; nothing is reordered
_ELEMENTS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType(), types.int32: I32}


class VecType(types.Type):
    def __init__(self, dtype: Any = types.float32, rows: int = 1) -> None:
        self.dtype, self.rows = dtype, rows
        super().__init__(f"vec({dtype}, {rows})")

    @property
    def row(self) -> Any:
        return ir.VectorType(_ELEMENTS[self.dtype], LANES)


class PointerType(types.CPointer):
    """A subclass, so that its arithmetic does not leak into other users of Numba."""


register_model(PointerType)(models.PointerModel)
register_model(VecType)(lambda manager, t: models.PrimitiveModel(manager, t, ir.ArrayType(t.row, t.rows)))


class BFloat16(ir.Type):
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat16)

    def __hash__(self) -> int:
        return hash(BFloat16)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    """One of LLVM's intrinsic functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), arguments)


def repeat(b: Any, scalar: Any) -> Any:
    one = b.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return b.shuffle_vector(one, one, ir.VectorType(I32, LANES)(None))


def rows_of(context: Any, b: Any, value: Any, kind: Any, like: VecType) -> list[Any]:
    if isinstance(kind, VecType):
        return [b.extract_value(value, i % kind.rows) for i in range(like.rows)]
    return [repeat(b, context.cast(b, value, kind, like.dtype))] * like.rows


def _widest(*kinds: Any) -> Any:
    return max((k for k in kinds if isinstance(k, VecType)), key=lambda k: k.rows, default=None)


def rowwise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generator that applies `emit(builder, *rows)` to each row of its operands."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        columns = [rows_of(context, b, *pair, signature.return_type) for pair in zip(args, signature.args, strict=True)]
        return cgutils.pack_array(b, [emit(b, *row) for row in zip(*columns, strict=True)])

    return generate


def _arithmetic(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda context: lambda x, y: _widest(x, y))
    for pair in (VecType, VecType), (VecType, types.Number), (types.Number, VecType):
        lower_builtin(symbol, *pair)(rowwise(lambda b, x, y: getattr(b, instruction)(x, y, flags=_FUSE)))


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, "i" + _name), _instruction)
type_callable(operator.neg)(lambda context: lambda x: _widest(x))
lower_builtin(operator.neg, VecType)(rowwise(lambda b, x: b.fneg(x)))
type_callable(operator.add)(lambda context: lambda p, n: p if isinstance(p, PointerType) else None)
lower_builtin(operator.add, PointerType, types.Integer)(lambda context, b, signature, args: b.gep(args[0], [args[1]]))


def _where_greater(b: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), then, otherwise)


def _splat(like: Any, value: float) -> Any:
    return like.type([value] * LANES)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return b.fadd(b.fmul(x, y, flags=_FUSE), z, flags=_FUSE)


def _polynomial(b: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    return reduce(lambda p, q: _fma(b, p, x, q), [_splat(x, value) for value in reversed(coefficients)])


def _reduced(b: Any, x: Any, octave: float) -> tuple[Any, Any]:
    """2^n and r, for x = n octave + r with r least. Saturates above, gives 0 below the normal range, and keeps NaN."""
    bits, mantissa, bias = (32, 23, 127) if x.type.element == ir.FloatType() else (64, 52, 1023)
    integers = ir.VectorType(ir.IntType(bits), LANES)
    low, high = _splat(x, -bias * octave), _splat(x, bias * octave)
    x = _where_greater(b, low, x, low, x)
    x = _where_greater(b, x, high, high, x)
    rounder = _splat(x, 1.5 * 2**mantissa + bias)  # adding it leaves n + bias in the lowest bits
    rounded = _fma(b, x, _splat(x, 1 / octave), rounder)
    power = b.bitcast(b.shl(b.bitcast(rounded, integers), integers([mantissa] * LANES)), x.type)
    return power, _fma(b, b.fsub(rounded, rounder), _splat(x, -octave), x)


@intrinsic
def exp(_: Any, x: Vec) -> Vec:
    """By a Taylor series, to the last bits. It is never infinite."""
    taylor = [1 / math.factorial(i) for i in range(7 if x.dtype == types.float32 else 13)]

    def emit(b: Any, row: Any) -> Any:
        power, rest = _reduced(b, row, math.log(2))
        return b.fmul(_polynomial(b, rest, taylor), power)

    return x(x), rowwise(emit)


@cache
def _near_one(degree: int) -> list[float]:
    """The polynomial for 2^x within a half of 0, where it has the exact value and slope."""
    nodes = np.polynomial.chebyshev.chebpts1(degree) / 2  # an odd number of them, so that the middle one is 0
    slopes = [math.expm1(x * math.log(2)) / x if x else math.log(2) for x in nodes]
    return [1.0, *np.polynomial.polynomial.polyfit(nodes, slopes, degree - 1).tolist()]


@intrinsic
def exp2(_: Any, x: Vec, rough: Any) -> Vec:
    """2^x of float32, within 3e-7, or within 2e-4 if the constant `rough` is set. It may be infinite."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        def near_one(rest: Any) -> Any:
            return b.select(args[1], _polynomial(b, rest, _near_one(3)), _polynomial(b, rest, _near_one(5)))

        def masked(name: str, first: Any, second: Any) -> Any:
            all_lanes, nearest = ir.IntType(LANES)(-1), I32(4)
            return call(b, f"x86.avx512.mask.{name}.ps.512", x.row, first, second, first, all_lanes, nearest)

        def emit(row: Any) -> Any:
            if AVX512:  # which has both steps as instructions
                return masked("scalef", near_one(masked("reduce", row, I32(8))), masked("rndscale", row, I32(8)))
            power, rest = _reduced(b, row, 1.0)
            return b.fmul(near_one(rest), power)

        return cgutils.pack_array(b, list(map(emit, rows_of(context, b, args[0], x, x))))

    return x(x, types.boolean), generate


@intrinsic
def where_greater(_: Any, x: Vec, y: Vec, then: Vec, otherwise: Vec) -> Vec:
    """`then` in the lanes where x > y, and `otherwise` in the rest."""
    return _widest(x, y, then, otherwise)(x, y, then, otherwise), rowwise(_where_greater)


@intrinsic
def maximum(_: Any, x: Vec, y: Vec) -> Vec:
    """Gives y if either is NaN."""
    return _widest(x, y)(x, y), rowwise(lambda b, x, y: _where_greater(b, x, y, x, y))


@intrinsic
def minimum(_: Any, x: Vec, y: Vec) -> Vec:
    """Gives y if either is NaN."""
    return _widest(x, y)(x, y), rowwise(lambda b, x, y: _where_greater(b, y, x, x, y))


@intrinsic
def any_nonzero(_: Any, x: Vec) -> Any:
    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        mask = b.bitcast(b.fcmp_unordered("!=", b.extract_value(args[0], 0), x.row(None)), ir.IntType(LANES))
        return b.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(x), generate


@intrinsic
def to_double(_: Any, x: Vec) -> Vec:
    out = VecType(types.float64)
    return out(x), rowwise(lambda b, row: b.fpext(row, out.row))


@intrinsic
def to_single(_: Any, x: Vec) -> Vec:
    out = VecType(types.float32)
    return out(x), rowwise(lambda b, row: b.fptrunc(row, out.row))


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, rows: Any) -> Vec:
    """A constant number of float32 rows, filled with `value`."""
    return VecType(rows=rows.literal_value)(value, rows), rowwise(lambda b, value, rows: value)


@intrinsic
def sum_rows(_: Any, x: Vec) -> Vec:
    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        def add(rows: list[Any]) -> Any:
            return reduce(lambda p, q: b.fadd(p, q, flags=_FUSE), rows)

        rows = rows_of(context, b, args[0], x, x)  # a few chains: most additions fuse with a product, and few wait
        chains = 4 if x.rows >= LANES else 2
        sums = [add(rows[i::chains]) for i in range(chains)]
        return cgutils.pack_array(b, [add([add(sums[::2]), add(sums[1::2])])])

    return VecType(x.dtype)(x), generate


@intrinsic
def running_sum(_: Any, x: Vec) -> Vec:
    """Row i is the sum of the rows up to it."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(b, list(accumulate(rows_of(context, b, args[0], x, x), b.fadd)))

    return x(x), generate


@intrinsic
def last_row(_: Any, x: Vec) -> Vec:
    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(b, [b.extract_value(args[0], x.rows - 1)])

    return VecType(x.dtype)(x), generate


@intrinsic
def sqrt(_: Any, x: Vec) -> Vec:
    return x(x), rowwise(lambda b, row: call(b, f"sqrt.v{LANES}f32", row.type, row))


@intrinsic
def multiply_add(_: Any, total: Vec, x: Vec, y: Vec) -> Vec:
    """total + x y. Lanes that hold pairs of bfloat16 add both of their products."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        def emit(total: Any, *factors: Any) -> Any:
            if x.dtype == types.float32:
                return b.fadd(total, b.fmul(*factors, flags=_FUSE), flags=_FUSE)
            pairs = [b.bitcast(factor, ir.VectorType(BFloat16(), 2 * LANES)) for factor in factors]
            return call(b, "x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

        columns = [rows_of(context, b, *pair, total) for pair in zip(args, signature.args, strict=True)]
        return cgutils.pack_array(b, list(map(emit, *columns)))

    return total(total, x, y), generate
