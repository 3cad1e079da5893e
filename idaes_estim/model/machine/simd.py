"""Four numbers at a time, for compiled loops on short rows, which LLVM would not vectorise by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from idaes_estim.model.machine.memory import Floats, numba_type, primitive

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    pass


_LANES, _FLOATS = _LanesType("lanes"), numba_type(Floats)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, _VECTOR)


def padded(count: int) -> int:
    """The length of a row that holds so many numbers in whole vectors."""
    return -(-count // LANES) * LANES


def _repeated(builder: ir.IRBuilder, number: Any) -> Any:
    vector = ir.Constant(_VECTOR, ir.Undefined)
    for lane in range(LANES):
        vector = builder.insert_element(vector, number, ir.IntType(32)(lane))
    return vector


def _vector_at(builder: ir.IRBuilder, row: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(row, [offset]), _VECTOR.as_pointer())


def _multiply_add(builder: ir.IRBuilder, total: Any, first: Any, second: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])


@primitive
def zeros(typing: Any) -> Any:
    return _LANES(), lambda context, builder, signature, arguments: ir.Constant(_VECTOR, None)


@primitive
def load(typing: Any, source: Any) -> Any:
    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[0], _VECTOR.as_pointer()), align=8)

    return _LANES(_FLOATS), write


@primitive
def store(typing: Any, target: Any, vector: Any) -> Any:
    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.bitcast(arguments[0], _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.none(_FLOATS, _LANES), write


@primitive
def plus(typing: Any, total: Any, factor: Any, vector: Any) -> Any:
    """`total + factor * vector`, with a number for the factor."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return _multiply_add(builder, arguments[0], _repeated(builder, arguments[1]), arguments[2])

    return _LANES(_LANES, types.float64, _LANES), write


def _add_vectors(builder: ir.IRBuilder, count: Any, factor: Any, source: Any, target: Any) -> None:
    repeated = _repeated(builder, factor)
    with cgutils.for_range_slice(builder, count.type(0), count, count.type(LANES)) as (i, _):
        read, written = _vector_at(builder, source, i), _vector_at(builder, target, i)
        total = _multiply_add(builder, builder.load(written, align=8), repeated, builder.load(read, align=8))
        builder.store(total, written, align=8)


@primitive
def add_row(typing: Any, width: Any, factor: Any, source: Any, target: Any) -> Any:
    """Add a multiple of one row to another. The `width` is a multiple of `LANES`."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        _add_vectors(builder, *arguments)
        return context.get_dummy_value()

    return types.none(types.int64, types.float64, _FLOATS, _FLOATS), write


@primitive
def add_any_row(typing: Any, width: Any, factor: Any, source: Any, target: Any) -> Any:
    """As `add_row`, for any width."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        count, factor, *rows = arguments
        whole = builder.and_(count, count.type(-LANES))
        _add_vectors(builder, whole, factor, *rows)
        with cgutils.for_range(builder, builder.and_(count, count.type(LANES - 1))) as loop:
            read, written = (builder.gep(row, [builder.add(whole, loop.index)]) for row in rows)
            builder.store(_multiply_add(builder, builder.load(written), factor, builder.load(read)), written)
        return context.get_dummy_value()

    return types.none(types.int64, types.float64, _FLOATS, _FLOATS), write


@primitive
def inner(typing: Any, width: Any, first: Any, second: Any) -> Any:
    """The inner product of two such rows."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        count, total = arguments[0], cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None))
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(LANES)) as (i, _):
            a, b = (builder.load(_vector_at(builder, row, i), align=8) for row in arguments[1:])
            builder.store(_multiply_add(builder, builder.load(total), a, b), total)
        a, b, c, d = (builder.extract_element(builder.load(total), ir.IntType(32)(i)) for i in range(LANES))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(types.int64, _FLOATS, _FLOATS), write
