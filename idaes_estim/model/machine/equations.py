"""A CasADi function as machine code, made in this process by LLVM and freed with the object that holds it."""

import ctypes
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import casadi as ca
import llvmlite.binding as llvm
import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.model.kernel import nonzeros
from idaes_estim.model.machine import llvm_text
from idaes_estim.model.merging import merged_function

# Held while symbolic expressions or machine code are built, since neither CasADi nor LLVM may be shared then.
BUILDING = threading.RLock()

# This kind of call keeps the GIL, and raises what a Python function inside the equations has raised.
_Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_CALLEES_KEPT = 256
_SHORT_TEXT = 50_000
_callees: "OrderedDict[int, MachineFunction]" = OrderedDict()
_callbacks: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


Built = TypeVar("Built")


class built_once(Generic[Built]):
    """As `functools.cached_property`, under `BUILDING`, so that all threads get the same object."""

    def __init__(self, build: Callable[[Any], Built]) -> None:
        self._build, self.__doc__ = build, build.__doc__

    def __get__(self, owner: object, cls: type | None = None) -> Built:
        if owner is None:
            return self  # type: ignore[return-value]
        with BUILDING:
            if self._build.__name__ not in vars(owner):
                vars(owner)[self._build.__name__] = self._build(owner)
        return vars(owner)[self._build.__name__]


class _Code:
    def __init__(self, text: str) -> None:
        engine = _compile(text)
        self.address: int = engine.get_function_address(llvm_text.ENTRY)
        weakref.finalize(self, engine.close).atexit = False


# Each copy of a model, as in a comparison's runs, asks for the same few dozen short functions again.
_shared_code = lru_cache(maxsize=128)(_Code)


class MachineFunction:
    """`void (double *inputs, double *held, double *outputs)` at `address`, for as long as this object lives.

    `inputs` and `outputs` are the nonzeros of the function's arguments and results, one after another. With
    `held`, the last argument is read from the second pointer instead. The code keeps nothing between calls.
    An SX function that it calls is compiled once for all callers. Any other is called back in Python, so the
    caller must hold the GIL; if that raises, the results are NaN and the exception is left pending.
    """

    def __init__(self, function: ca.Function, held: bool = False) -> None:
        self.function = function
        self._n_held = function.nnz_in(function.n_in() - 1) if held else 0
        self._n_inputs, self._n_outputs = function.nnz_in() - self._n_held, function.nnz_out()
        self._needs: list[object] = []  # All that the code has the address of.
        with BUILDING:
            if function.is_a("SXFunction"):
                text = llvm_text.of_function(function, held, self._address_of)
            else:
                self._needs.append(_in_python(function))
                text = llvm_text.of_callback(self._needs[0], self._n_outputs)
            self._code = _shared_code(text) if len(text) < _SHORT_TEXT else _Code(text)
        self.address = self._code.address
        self._entry = _Entry(self.address)

    @classmethod
    def of(cls, inputs: ca.SX, held: ca.SX, *outputs: ca.SX) -> "MachineFunction":
        """The nonzeros of `outputs`, as a function of two vectors of symbols."""
        with BUILDING:
            # As vectors, since CasADi makes a sparse matrix dense to merge its terms.
            vectors = [nonzeros(output) for output in outputs]
            return cls(merged_function("equations", [inputs, held], vectors), held=True)

    def __call__(self, inputs: Vector, held: Vector | tuple[float, ...] = ()) -> Vector:
        first, second = (np.ascontiguousarray(part, dtype=float) for part in (inputs, held))
        if (first.size, second.size) != (self._n_inputs, self._n_held):
            raise ValueError(f"{self.function.name()} takes {self._n_inputs} and {self._n_held} numbers")
        outputs = np.empty(self._n_outputs)
        self._entry(first.ctypes.data, second.ctypes.data, outputs.ctypes.data)
        return outputs

    def _address_of(self, callee: ca.Function) -> int:
        key = hash(callee)  # Its place in memory, which is its own while `_callees` holds it.
        code = _callees.pop(key) if key in _callees else MachineFunction(callee)
        _callees[key] = code
        if len(_callees) > _CALLEES_KEPT:
            _callees.popitem(last=False)
        self._needs.append(code)
        return code.address


def call_directly(callback: ca.Callback) -> None:
    """Have machine code call `callback.on_numbers(inputs)`, past CasADi, which would swallow a Ctrl-C."""
    _callbacks[callback.name()] = callback


def _in_python(function: ca.Function) -> Callable[[int, int], None]:
    """A function of the addresses of the inputs and the outputs."""
    Inputs, Outputs = ctypes.c_double * function.nnz_in(), ctypes.c_double * function.nnz_out()
    patterns = [function.sparsity_in(i) for i in range(function.n_in())]
    ends = np.cumsum([pattern.nnz() for pattern in patterns])[:-1]

    def through_casadi(inputs: Vector) -> list[float]:
        arguments = [ca.DM(*pair) for pair in zip(patterns, np.split(inputs, ends), strict=True)]
        return [number for result in function.call(arguments) for number in result.nonzeros()]

    direct = _callbacks.get(function.name())
    evaluate = through_casadi if direct is None else direct.on_numbers

    def call(inputs: int, outputs: int) -> None:
        Outputs.from_address(outputs)[:] = evaluate(np.array(Inputs.from_address(inputs)))

    return call


def _compile(text: str) -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Optimising takes ten times as long, and gains little on straight-line code whose terms are merged.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    # A context never forgets a constant, so each function has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        engine.remove_module(module)
    return engine
