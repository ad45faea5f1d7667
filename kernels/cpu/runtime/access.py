"""Moves a `Vec` to and from memory. That may hold bfloat16, which is converted on the way."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import I32, LANES, BFloat16, Floats, Operands, PointerType, Vec, VecType, call, repeat, rows_of

BFLOAT16, _PAIR = types.uint16, types.int32  # what stands for one bfloat16, and for two
_SHORTS, _WORDS = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(I32, LANES)


def _cast(context: Any, b: Any, signature: Any, args: Any) -> Any:
    return b.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def given(_: Any, pointer: Operands) -> Any:
    """Whether the kernel's caller gave this pointer, and not None."""
    return types.boolean(pointer), lambda context, b, signature, args: cgutils.is_not_null(b, args[0])


@intrinsic
def absent(_: Any, other: Operands) -> Operands:
    """A pointer of another's type that is not `given`."""
    return other(other), lambda context, b, signature, args: args[0].type(None)


@intrinsic
def like(_: Any, pointer: Floats, other: Operands) -> Operands:
    """The same memory, in the type of another."""
    return other(pointer, other), _cast


@intrinsic
def floats(_: Any, pointer: Operands) -> Floats:
    """The same memory, as float32."""
    return PointerType(types.float32)(pointer), _cast


@intrinsic
def words(_: Any, pointer: Operands) -> Any:
    """The same memory in units of 32 bits, as `multiply_add` takes them."""
    return PointerType(_PAIR if pointer.dtype == BFLOAT16 else pointer.dtype)(pointer), _cast


@intrinsic
def per_word(_: Any, pointer: Operands) -> Any:
    return types.int64(pointer), lambda *_: ir.IntType(64)(1 if pointer.dtype == types.float32 else 2)


def _vec(pointer: Any, rows: int = 1) -> VecType:
    return VecType(types.float32 if pointer.dtype == BFLOAT16 else pointer.dtype, rows)


def _addresses(b: Any, pointer: Any, rows: int, stride: Any) -> list[Any]:
    return [b.gep(pointer, [b.mul(stride, stride.type(i))]) for i in range(rows)]


def _diverted(b: Any, addresses: list[Any], count: Any, spare: Any) -> list[Any]:
    """Sends the rows from `count` on to a spare one, with no branch."""
    spare = b.bitcast(spare, addresses[0].type)
    return [b.select(b.icmp_signed(">", count, count.type(i)), at, spare) for i, at in enumerate(addresses)]


def _keep_loops(b: Any) -> None:
    b.function.attributes.add("optsize")


@intrinsic
def keep_loops(_: Any) -> Any:
    """Keeps LLVM from unrolling a function's loops, most of which run one to six times. A load of its own does too."""
    return types.void(), lambda context, b, signature, args: _keep_loops(b)


def _load(b: Any, pointer: Any, addresses: list[Any]) -> Any:
    _keep_loops(b)
    row = _vec(pointer).row

    def one(at: Any) -> Any:
        if pointer.dtype != BFLOAT16:
            return b.load(b.bitcast(at, row.as_pointer()), align=4)
        wide = b.zext(b.load(b.bitcast(at, _SHORTS.as_pointer()), align=2), _WORDS)
        return b.bitcast(b.shl(wide, _WORDS([16] * LANES)), row)

    return cgutils.pack_array(b, list(map(one, addresses)))


def _store(b: Any, pointer: Any, addresses: list[Any], value: Any) -> None:
    for i, at in enumerate(addresses):
        row = b.extract_value(value, i)
        if pointer.dtype == BFLOAT16:
            row = b.bitcast(call(b, "x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat16(), LANES), row), _SHORTS)
        b.store(row, b.bitcast(at, row.type.as_pointer()), align=2)


@intrinsic
def load(_: Any, pointer: Operands) -> Vec:
    return _vec(pointer)(pointer), lambda context, b, signature, args: _load(b, pointer, [args[0]])


@intrinsic(prefer_literal=True)
def load_rows(_: Any, pointer: Operands, rows: Any, stride: Any) -> Vec:
    """A constant number of rows, `stride` elements apart."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return _load(b, pointer, _addresses(b, args[0], rows.literal_value, args[2]))

    return _vec(pointer, rows.literal_value)(pointer, rows, types.int64), generate


@intrinsic(prefer_literal=True)
def load_first(_: Any, pointer: Operands, rows: Any, stride: Any, count: Any) -> Vec:
    """As `load_rows`, but reads `count` rows at most, and gives zeros for the rest."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        zeros = cgutils.global_constant(b.module, "zeros", _WORDS(None))
        return _load(b, pointer, _diverted(b, _addresses(b, args[0], rows.literal_value, args[2]), args[3], zeros))

    return _vec(pointer, rows.literal_value)(pointer, rows, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def spread(_: Any, pointer: Floats, rows: Any, stride: Any) -> Vec:
    """A constant number of rows, where row i has `pointer[i * stride]` in every lane."""
    out = VecType(pointer.dtype, rows.literal_value)

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(b, [repeat(b, b.load(at)) for at in _addresses(b, args[0], out.rows, args[2])])

    return out(pointer, rows, types.int64), generate


@intrinsic
def store(_: Any, pointer: Operands, x: Vec) -> Any:
    assert x == _vec(pointer)
    return types.void(pointer, x), lambda context, b, signature, args: _store(b, pointer, [args[0]], args[1])


@intrinsic
def store_rows(_: Any, pointer: Operands, x: Vec, stride: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        _store(b, pointer, _addresses(b, args[0], x.rows, args[2]), args[1])

    return types.void(pointer, x, types.int64), generate


@intrinsic
def store_first(_: Any, pointer: Operands, x: Vec, stride: Any, count: Any) -> Any:
    """As `store_rows`, but writes `count` rows at most."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        with b.goto_entry_block():
            spare = b.alloca(x.row)
        _store(b, pointer, _diverted(b, _addresses(b, args[0], x.rows, args[2]), args[3], spare), args[1])

    return types.void(pointer, x, types.int64, types.int64), generate


@intrinsic
def push(_: Any, target: Any, previous: Any, x: Vec) -> Any:
    """Stores rows end to end as `words`. A pair takes its number second, after the second of the `previous` pair."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        value, stride = args[2], ir.IntType(64)(LANES)
        if target.dtype == _PAIR:
            before, pairs = _load(b, previous, _addresses(b, args[1], x.rows, stride)), []
            for i in range(x.rows):
                rounded = b.add(b.bitcast(b.extract_value(value, i), _WORDS), _WORDS([0x8000] * LANES))
                first = b.lshr(b.extract_value(before, i), _WORDS([16] * LANES))
                pairs.append(b.or_(b.and_(rounded, _WORDS([-0x10000] * LANES)), first))
            value = cgutils.pack_array(b, pairs)
        _store(b, target, _addresses(b, args[0], x.rows, stride), value)

    return types.void(target, previous, x), generate


@intrinsic
def unpair(_: Any, x: Vec, first: Any) -> Vec:
    """The `first` or the second number of each pair. Floats stay as they are."""
    out = VecType(rows=x.rows)

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if x == out:
            return args[0]
        distance = repeat(b, b.shl(b.trunc(args[1], I32), I32(4)))
        rows = (b.and_(b.shl(row, distance), _WORDS([-0x10000] * LANES)) for row in rows_of(context, b, args[0], x, x))
        return cgutils.pack_array(b, [b.bitcast(row, out.row) for row in rows])

    return out(x, types.int64), generate


def _lanes_below(b: Any, stop: Any) -> Any:
    return b.icmp_signed("<", _WORDS(list(range(LANES))), repeat(b, b.trunc(stop, I32)))


@intrinsic
def load_lanes(_: Any, pointer: Floats, start: Any, stop: Any) -> Vec:
    """Reads the lanes from `start` up to `stop`, and gives zeros for the rest."""
    out = VecType()

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        mask = b.and_(b.not_(_lanes_below(b, args[1])), _lanes_below(b, args[2]))
        row = call(b, f"masked.load.v{LANES}f32.p0", out.row, args[0], I32(4), mask, out.row(None))
        return cgutils.pack_array(b, [row])

    return out(pointer, types.int64, types.int64), generate


@intrinsic
def store_lanes(_: Any, pointer: Floats, x: Vec, stop: Any) -> Any:
    """Writes the lanes below `stop`."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        row, mask = b.extract_value(args[1], 0), _lanes_below(b, args[2])
        call(b, f"masked.store.v{LANES}f32.p0", ir.VoidType(), row, args[0], I32(4), mask)

    return types.void(pointer, x, types.int64), generate


@intrinsic
def prefetch(_: Any, pointer: Operands) -> Any:
    """Asks for a cache line ahead of its use. Any address is safe."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        call(b, "prefetch.p0", ir.VoidType(), b.bitcast(args[0], cgutils.voidptr_t), I32(0), I32(3), I32(1))

    return types.void(pointer), generate
