"""What compiled loops work on: pointers, and structures of them that Python can fill too.

numba compiles loops on bare pointers several times sooner than loops on arrays, and passes a structure as
one address. Nothing checks an index, so an entry point checks the sizes of the arrays that it is given.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, TypeVar, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import NativeValue, intrinsic, lower_builtin, models, register_model, typeof_impl, unbox

Number = TypeVar("Number", int, float)
_BYTES, _WORD = ir.IntType(8).as_pointer(), ir.IntType(64)


class Pointer(Generic[Number]):
    """Numbers in a row. It can be indexed from zero, and `pointer + k` starts k numbers later."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> Number: ...
        def __setitem__(self, index: int, value: Number) -> None: ...
        def __add__(self, offset: int) -> Self: ...


Floats = Pointer[float]
Ints = Pointer[int]
# For entry points: C-contiguous arrays. Those that are only read may be read-only.
Input = Annotated[np.ndarray, types.Array(types.float64, 1, "C", readonly=True)]
Output = Annotated[np.ndarray, types.float64[::1]]
InputRows = Annotated[np.ndarray, types.Array(types.float64, 2, "C", readonly=True)]
OutputRows = Annotated[np.ndarray, types.float64[:, ::1]]
OutputInts = Annotated[np.ndarray, types.int64[::1]]
OutputMask = Annotated[np.ndarray, types.boolean[::1]]


class Code:
    """A field that holds a `MachineFunction`, for `evaluate`."""


class _PointerType(types.CPointer):
    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"pointer({dtype})"


class _StructureType(types.Type):
    def __init__(self, name: str, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        super().__init__(name)

    @property
    def key(self) -> object:
        return self.name, tuple(self.fields.items())


def numba_type(annotation: Any) -> types.Type:
    """The type that an annotation stands for in compiled code."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return arguments[1]
    if origin is Pointer:
        return _PointerType(numba_type(arguments[0]))
    if origin is tuple:
        return types.Tuple([numba_type(part) for part in arguments])
    if isinstance(annotation, _StructureClass):
        return annotation._numba_type_
    plain = {int: types.int64, float: types.float64, bool: types.boolean, Code: types.voidptr}
    return types.none if annotation is None else plain[annotation]


class _StructureClass(type):
    _numba_type_: _StructureType


class Structure(metaclass=_StructureClass):
    """Subclass it, with annotated fields: `int`, `float`, `bool`, `Floats`, `Ints`, `Code` or a structure.

    Python makes one from keywords, and it keeps what its fields point to alive. Compiled code makes one with
    `new`. A field that is not given is zero, which `is_null` tells.
    """

    _numba_type_: ClassVar[_StructureType]
    address: int

    def __init_subclass__(cls) -> None:
        fields = {name: numba_type(kind) for name, kind in cls.__annotations__.items()}
        cls._numba_type_ = _StructureType(f"{cls.__module__}.{cls.__name__}", fields)

    def __init__(self, **fields: object) -> None:
        words = np.zeros(len(self._numba_type_.fields), dtype=np.int64)
        vars(self).update(_words=words, address=words.ctypes.data)
        for name, value in fields.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        fields, words = self._numba_type_.fields, vars(self)["_words"]
        kind, place = fields[name], list(fields).index(name)
        if value is None:
            words[place] = 0
        elif isinstance(kind, _PointerType):
            value = np.array(value, dtype=kind.dtype.name, order="C")
            words[place] = value.ctypes.data
        elif kind == types.float64:
            words.view(float)[place] = value
        else:
            words[place] = value if kind in (types.int64, types.boolean) else value.address
        vars(self)[name] = value

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} holds addresses, and cannot be copied")


register_model(_PointerType)(models.PointerModel)
register_model(_StructureType)(models.OpaqueModel)


@typeof_impl.register(_StructureClass)
def _type_of_class(cls: _StructureClass, context: Any) -> types.Type:
    return types.TypeRef(cls._numba_type_)


@unbox(_StructureType)
def _unbox(kind: _StructureType, structure: Any, call: Any) -> NativeValue:
    address = call.pyapi.object_getattr_string(structure, "address")
    pointer = call.pyapi.long_as_voidptr(address)
    call.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StructureType

    def generic_resolve(self, kind: _StructureType, name: str) -> types.Type | None:
        return kind.fields.get(name)


def _field(context: Any, builder: ir.IRBuilder, kind: _StructureType, structure: Any, name: str) -> Any:
    word = builder.gep(structure, [_WORD(8 * list(kind.fields).index(name))])
    return builder.bitcast(word, context.get_data_type(kind.fields[name]).as_pointer())


@lower_getattr_generic(_StructureType)
def _get_field(context: Any, builder: ir.IRBuilder, kind: _StructureType, structure: Any, name: str) -> Any:
    return context.unpack_value(builder, kind.fields[name], _field(context, builder, kind, structure, name))


@lower_setattr_generic(_StructureType)
def _set_field(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, arguments[1], given, kind.fields[name])
    context.pack_value(builder, kind.fields[name], value, _field(context, builder, kind, arguments[0], name))


@infer_global(operator.add)
class _Offset(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        pointer, offset = arguments[0], arguments[-1]
        fits = isinstance(pointer, _PointerType) and isinstance(offset, types.Integer)
        return pointer(pointer, types.int64) if fits else None


@lower_builtin(operator.add, _PointerType, types.Integer)
def _offset(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]], inbounds=True)


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operation for compiled code alone. It returns its signature, and a function that writes its code."""
    return intrinsic(function)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@primitive
def data(typing: Any, array: Any) -> Any:
    """A pointer to the numbers of a C-contiguous array, which must be kept alive while it is used."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return (_PointerType(array.dtype)(array), write) if array.layout == "C" else None


@primitive
def cast(typing: Any, kind: Any, address: Any) -> Any:
    """An address as a structure of that class, or as a pointer to `np.float64` or `np.int64`."""
    target = kind.instance_type
    target = target if isinstance(target, _StructureType) else _PointerType(target)

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[1], context.get_value_type(target))

    return target(kind, types.int64), write


@primitive
def address_of(typing: Any, structure: Any) -> Any:
    """The inverse of `cast`."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], _WORD)

    return types.int64(structure), write


@primitive
def is_null(typing: Any, pointer: Any) -> Any:
    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return cgutils.is_null(builder, arguments[0])

    return types.boolean(pointer), write


@primitive
def evaluate(typing: Any, code: Any, inputs: Any, held: Any, outputs: Any) -> Any:
    """Call a `MachineFunction`."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments[1:]])
        builder.call(builder.bitcast(arguments[0], kind.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return types.none(types.voidptr, *[numba_type(Floats)] * 3), write


@primitive
def interrupted(typing: Any) -> Any:
    """Whether a Python function in the equations has raised, or Ctrl-C has been pressed."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        with builder.if_then(cgutils.is_null(builder, _call(builder, "PyErr_Occurred", _BYTES))):
            _call(builder, "PyErr_CheckSignals", ir.IntType(32))
        return cgutils.is_not_null(builder, _call(builder, "PyErr_Occurred", _BYTES))

    return types.boolean(), write


@primitive
def read_clock(typing: Any, clock: Any) -> Any:
    """Call the Python function whose `id` this is, which takes nothing and returns a number."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        result = _call(builder, "PyObject_CallNoArgs", _BYTES, builder.inttoptr(arguments[0], _BYTES))
        number = _call(builder, "PyFloat_AsDouble", ir.DoubleType(), result)
        _call(builder, "Py_DecRef", ir.VoidType(), result)
        return number

    return types.float64(types.int64), write


@primitive
def raise_pending(typing: Any) -> Any:
    """Raise that exception, if there is one. Every entry point that evaluates equations ends with this."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        with builder.if_then(cgutils.is_not_null(builder, _call(builder, "PyErr_Occurred", _BYTES))):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), write


class Arena(Structure):
    """The scratch memory of one call: get it with `new_arena`, and end with `release`."""

    latest: int  # The address of a block, whose first word is the address of the one before.


def _allocate(context: Any, builder: ir.IRBuilder, words: Any, zeroed: bool) -> Any:
    if zeroed:
        block = _call(builder, "PyMem_Calloc", _BYTES, words, _WORD(8))
    else:
        block = _call(builder, "PyMem_Malloc", _BYTES, builder.mul(words, _WORD(8)))
    with builder.if_then(cgutils.is_null(builder, block), likely=False):
        _call(builder, "PyErr_NoMemory", _BYTES)
        context.call_conv.return_exc(builder)
    return builder.bitcast(block, _WORD.as_pointer())


def _take(context: Any, builder: ir.IRBuilder, arena: Any, words: Any, kind: types.Type) -> Any:
    block = _allocate(context, builder, builder.add(words, _WORD(2)), isinstance(kind, _StructureType))
    latest = builder.bitcast(arena, _WORD.as_pointer())
    builder.store(builder.load(latest), block)
    builder.store(builder.ptrtoint(block, _WORD), latest)
    return builder.bitcast(builder.gep(block, [_WORD(2)]), context.get_value_type(kind))


@primitive
def new_arena(typing: Any) -> Any:
    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(_allocate(context, builder, _WORD(1), True), _BYTES)

    return Arena._numba_type_(), write


@primitive
def release(typing: Any, arena: Any) -> Any:
    """Free an arena, and all that was taken from it."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        block = builder.phi(_BYTES)
        following = builder.load(builder.bitcast(block, _BYTES.as_pointer()))
        block.add_incoming(arguments[0], before)
        block.add_incoming(following, loop)
        _call(builder, "PyMem_Free", ir.VoidType(), block)
        builder.cbranch(cgutils.is_null(builder, following), after, loop)
        builder.position_at_end(after)
        return context.get_dummy_value()

    return types.none(Arena._numba_type_), write


def _numbers(kind: types.Type) -> Callable[..., Any]:
    def take(typing: Any, arena: Any, count: Any) -> Any:
        def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            return _take(context, builder, arguments[0], arguments[1], kind)

        return kind(Arena._numba_type_, types.int64), write

    return primitive(take)


# `floats(arena, count)` and `ints(arena, count)` are not set to any value.
floats, ints = _numbers(numba_type(Floats)), _numbers(numba_type(Ints))


@primitive
def new(typing: Any, arena: Any, cls: Any) -> Any:
    """A structure of that class, with all fields zero."""
    kind = cls.instance_type

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return _take(context, builder, arguments[0], _WORD(len(kind.fields)), kind)

    return kind(Arena._numba_type_, cls), write


@primitive
def copy(typing: Any, count: Any, source: Any, target: Any) -> Any:
    """Copy so many numbers from one pointer to another."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        cgutils.raw_memmove(builder, arguments[2], arguments[1], arguments[0], 8)
        return context.get_dummy_value()

    return types.none(types.int64, source, source), write


@primitive
def clear(typing: Any, count: Any, target: Any) -> Any:
    """Set so many numbers to zero."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        cgutils.memset(builder, arguments[1], builder.mul(arguments[0], _WORD(8)), 0)
        return context.get_dummy_value()

    return types.none(types.int64, target), write
