"""The decorators that make a Python function a compiled loop, which is the same for every plant.

    @compiled
    def total(n: int, values: Floats) -> float: ...

    @entry_point
    def mean(values: Input) -> float:
        return total(len(values), data(values)) / len(values)

The annotations are the function's one signature; `memory.py` has the types. It is compiled by numba when an
entry point that needs it is first called, and kept on disk by `cache.py`. Compiled functions call each other
by name, so each is compiled once, where numba would optimise it again inside every caller. They hold the GIL,
and divide by zero as NumPy does.
"""

import gc
import hashlib
import inspect
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, update_wrapper
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar, cast

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import cgutils, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

from idaes_estim.model.machine import cache as disk
from idaes_estim.model.machine import memory, simd

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """For a function that only other compiled functions call."""
    return cast(Function, _Loop(function, from_python=False))


def entry_point(function: Function) -> Function:
    """For a function that Python calls too. It takes numbers, arrays and structures, and no pointers."""
    return cast(Function, _Loop(function, from_python=True))


def load_now(loop: Any) -> None:
    """Compile or load an entry point ahead of its first call."""
    with global_compiler_lock:
        loop.load()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """numba makes millions of objects, and each collection that they set off walks through all of IDAES."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Loop:
    def __init__(self, function: Callable[..., Any], from_python: bool) -> None:
        update_wrapper(self, function)
        self.function, self._from_python = function, from_python
        self.symbol = f"{function.__module__}.{function.__qualname__}"
        *arguments, result = map(memory.numba_type, function.__annotations__.values())
        self.signature = result(*arguments)
        self._dispatcher: Any = None
        self._call: Callable[..., Any] = self._first_call
        template = type(self.symbol, (ConcreteTemplate,), {"key": self, "cases": [self.signature]})
        infer_global(self, numba.types.Function(template))
        lower_builtin(self, *arguments)(self._write_call)

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)

    def _first_call(self, *arguments: Any) -> Any:
        if not self._from_python:
            raise TypeError(f"{self.symbol} is not an entry point")
        with global_compiler_lock:
            self.load()
        self._call = self._dispatcher
        return self._call(*arguments)

    @_collector_paused()
    def load(self) -> None:
        if self._dispatcher is not None:
            return
        for used in _globals_of(self.function):
            if isinstance(used, _Loop):
                used.load()
        dispatcher = numba.njit(
            error_model="numpy", no_cpython_wrapper=not self._from_python, no_cfunc_wrapper=True
        )(self.function)
        dispatcher._cache = _Cache(self._fingerprint())
        dispatcher.compile(self.signature)
        dispatcher.disable_compile()
        result = dispatcher.overloads[self.signature.args]
        llvm.add_symbol(self.symbol, result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
        self._dispatcher = dispatcher

    def _fingerprint(self) -> str:
        """Of all that the machine code depends on. The functions that it calls count by their signatures."""
        own = _described(self), self._from_python, _described(self.function.__code__)
        return repr((own, [_described(used) for used in _globals_of(self.function)]))

    def _write_call(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention, result = context.call_conv, signature.return_type
        kind = convention.get_function_type(result, signature.args)
        callee = cgutils.get_or_insert_function(builder.module, kind, self.symbol)
        status, value = convention.call_function(builder, callee, result, signature.args, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return value


def _globals_of(function: Callable[..., Any]) -> Iterator[Any]:
    """The module's values that a function names, also through any plain numba functions among them."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in code.co_names:
            value = function.__globals__.get(name)
            yield value
            if value is not None and numba.extending.is_jitted(value):
                yield value.py_func.__code__
                yield from _globals_of(value.py_func)


def _described(item: Any) -> Any:
    """Plain data that changes whenever the item would compile to other code."""
    if isinstance(item, CodeType):
        return item.co_code, item.co_names, _described(item.co_consts)
    if isinstance(item, _Loop):
        return item.symbol, _described((item.signature.return_type, *item.signature.args))
    if isinstance(item, tuple):
        return [_described(part) for part in item]
    if isinstance(item, np.ndarray):
        return item.dtype.str, item.shape, item.tobytes()
    if isinstance(item, numba.types.Type):
        return item.name, _described(tuple(getattr(item, "fields", {}).items()))
    if inspect.isclass(item) and issubclass(item, memory.Structure):
        return _described(item._numba_type_)
    if isinstance(item, int | float | str | np.number):
        return item
    return getattr(item, "__name__", None)


@cache
def _versions() -> str:
    files = __file__, memory.__file__, simd.__file__
    sources = hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()
    settings = numba.config.OPT, numba.config.BOUNDSCHECK
    python = sys.implementation.cache_tag
    return repr((sources, python, numba.__version__, llvmlite.__version__, np.__version__, settings))


@cache
def _say_why_it_is_slow() -> None:
    folder = disk.folder()
    where = f"Later runs load them from {folder}."
    if folder is None:
        where = f"They cannot be kept: set {disk.VARIABLE} to a folder that only you can write to."
    logging.getLogger("idaes_estim").warning(
        "idaes-estim is compiling its numerical loops for this machine, which takes some seconds. %s", where
    )


class _Cache(NullCache):
    """In place of numba's own, which goes by the time of one source file, and fails on a damaged entry."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        self._key = repr((self._fingerprint, _versions(), context.codegen().magic_tuple()))
        content = disk.read(self._key)
        if content is None:
            _say_why_it_is_slow()
            context.refresh()
            return None
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        if not result.library.has_dynamic_globals:
            disk.write(self._key, serialize.dumps(result._reduce()))
