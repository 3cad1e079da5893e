"""Loops that only some plants need, and that are compiled only for those."""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding as llvm
import numba
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

from idaes_estim.model.machine.loops import Function, compiled


def optional(function: Function) -> Function:
    """As `compiled`, but its callers do not compile it. Python must `enable` it before any call is made."""
    return cast(Function, _Optional(function))


def enable(*functions: Callable[..., Any]) -> None:
    for function in functions:
        cast(_Optional, function).enable()


class _Optional:
    """Callers read its address from a slot that has a name, so their own machine code can be cached."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._loop = cast(Any, compiled(function))
        self._slot, self._symbol = ctypes.c_void_p(), f"{self._loop.symbol}.address"
        signature = self._loop.signature
        # A caller's fingerprint holds this name, and must change with the signature.
        self.__name__ = f"{self._symbol}{signature}"
        llvm.add_symbol(self._symbol, ctypes.addressof(self._slot))
        template = type(self._symbol, (ConcreteTemplate,), {"key": self, "cases": [signature]})
        infer_global(self, numba.types.Function(template))
        lower_builtin(self, *signature.args)(self._write_call)

    def __call__(self, *arguments: Any) -> Any:
        return self._loop(*arguments)

    def enable(self) -> None:
        with global_compiler_lock:
            self._loop.load()
            self._slot.value = llvm.address_of_symbol(self._loop.symbol)

    def _write_call(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention, result, module = context.call_conv, signature.return_type, builder.module
        kind = convention.get_function_type(result, signature.args).as_pointer()
        slot = module.globals.get(self._symbol) or cgutils.add_global_variable(module, kind, self._symbol)
        callee = builder.load(slot)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, callee)):
            convention.return_user_exc(builder, RuntimeError, (f"{self._loop.symbol} is not enabled",))
        status, value = convention.call_function(builder, callee, result, signature.args, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return value
