"""Pyomo's `ExternalFunction` as a CasADi function, with derivatives of any order."""

import math
from collections.abc import Hashable
from itertools import count
from types import MethodType
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core.base.external import AMPLExternalFunction, PythonCallbackFunction, _PythonCallbackFunctionID
from pyomo.core.base.param import ParamData
from pyomo.core.expr.numvalue import NonNumericValue

from idaes_estim.arrays import Vector
from idaes_estim.compiler.elements import Term
from idaes_estim.errors import FlowsheetError
from idaes_estim.model.machine.equations import call_directly
from idaes_estim.properties.function import SharedCalls
from idaes_estim.properties.kernel_output import KernelOutput
from idaes_estim.properties.pyomo_functions import own_version

# CasADi does not keep a callback alive, and crashes if one is collected while a function still calls it.
_CALLBACKS: dict["ExternalCall", "_Partial"] = {}
# CasADi merges calls of functions that have the same name and the same arguments.
_SERIAL_NUMBERS = count()
# A difference below this share of the function's value is mostly rounding.
_RESOLVED = 1e-9


class ExternalCall:
    """An external function together with those of its arguments that are not numbers.

    `failure` is the latest exception that the function raised, in words.
    """

    def __init__(self, expression: Term) -> None:
        self._function = function = expression._fcn
        self.name: str = function.name
        self.failure = ""
        self.numeric = [i for i, argument in enumerate(expression.args) if _is_number(argument)]
        # A list or the like stays in its wrapper, since Pyomo takes the value of each argument of a call.
        self._arguments = [a.value if _is_text(a) else a for a in expression.args]
        for i in self.numeric:
            self._arguments[i] = 0.0
        plain = [a.value if isinstance(a, NonNumericValue) else a for a in self._arguments]
        self._highest_order = 2
        self._builtin = own_version(function, [a for a in plain if isinstance(a, str)])
        source: tuple[Any, ...] = (function,)
        # IDAES declares the same function anew on each time point's block.
        if isinstance(function, AMPLExternalFunction):
            source = function._library, function._function
        elif isinstance(function, PythonCallbackFunction):
            source = function._fgh, function._fcn, function._grad, function._hess
            if function._fgh is None:
                self._highest_order = 0 if function._grad is None else 1 if function._hess is None else 2
        constants = (a for a in plain if not isinstance(a, _PythonCallbackFunctionID))
        self._key = tuple(map(_identity, source)), tuple(map(_identity, constants))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExternalCall) and self._key == other._key

    def __call__(self, arguments: list[ca.SX], shared: SharedCalls, strict: bool) -> ca.SX:
        """`shared` and `strict` are for IDAES's property functions, as in `PropertyFunction`."""
        if self._builtin is not None:
            return self._builtin(arguments, shared, strict)
        if isinstance(self._function, KernelOutput):
            return self._function.symbolic(arguments, shared)
        if self not in _CALLBACKS:
            self._load()
            _CALLBACKS[self] = _Partial(self, ())
        if not arguments:
            return ca.SX(self.partial(np.zeros(0), ()))
        return _CALLBACKS[self](ca.vcat(arguments))

    def _load(self) -> None:
        function = self._function
        if isinstance(function, AMPLExternalFunction):
            try:
                if function._so is None:
                    function.load_library()
                function._known_functions[function._function]
            except (OSError, AttributeError, KeyError, TypeError):
                raise FlowsheetError(
                    f"{function.name} calls '{function._function}' in the library {function._library}, which "
                    "cannot be loaded."
                ) from None

    def partial(self, values: Vector, along: tuple[int, ...]) -> float:
        """The derivative in the arguments listed; by differences past the orders that are given."""
        if len(along) > self._highest_order:
            return self._difference(values, along)
        numbers = values.tolist()
        try:
            try:
                return self._evaluate(numbers, along)
            except (TypeError, IndexError):
                # CasADi has only floats, and the function may count or index with an argument.
                return self._evaluate([int(n) if n.is_integer() else n for n in numbers], along)
        except Exception as error:  # It is the user's code, and CasADi cannot pass an exception on.
            if along:
                return self._difference(values, along)
            if np.isfinite(values).all():
                shown = ", ".join(f"{number:g}" for number in numbers)
                self.failure = f"the ExternalFunction {self.name}({shown}) raised {error!r}"
            return math.nan

    def _evaluate(self, numbers: list[float], along: tuple[int, ...]) -> float:
        arguments = list(self._arguments)
        for i, number in zip(self.numeric, numbers, strict=True):
            arguments[i] = number
        f, g, h = self._function.evaluate_fgh(arguments, fgh=len(along))
        places = [self.numeric[i] for i in along]
        if len(places) == 2:
            f = h[places[0] + places[1] * (places[1] + 1) // 2]
        elif places:
            f = g[places[0]]
        number = np.asarray(f).item()  # SciPy's interpolators return arrays.
        return math.nan if isinstance(number, complex) else float(number)

    def _difference(self, values: Vector, along: tuple[int, ...]) -> float:
        """Central, or one-sided at the edge of the function's domain."""
        *lower_orders, i = along
        failure, size = self.failure, abs(values[i])

        def shifted(shift: float) -> float:
            moved = values.copy()
            moved[i] += shift
            return self.partial(moved, tuple(lower_orders))

        relative = 1e-5 if len(along) <= self._highest_order + 1 else 1e-3
        h = relative * (size or 1.0)
        above, below = shifted(h), shifted(-h)
        if 0 < size < 1e-2 and abs(above - below) <= _RESOLVED * abs(above):
            h = relative
            above, below = shifted(h), shifted(-h)
        if math.isfinite(above - below):
            return (above - below) / (2 * h)
        here, self.failure = shifted(0.0), failure
        # With no value on either side, the argument is a count or an index.
        sides = [(above - here) / h, (here - below) / h, 0.0 * here]
        return next((side for side in sides if math.isfinite(side)), math.nan)


def _is_text(argument: Any) -> bool:
    """Whether it is a mutable Param that holds text."""
    return isinstance(argument, ParamData) and isinstance(argument(exception=False), str)


def _is_number(argument: Any) -> bool:
    return not (
        argument is None
        or _is_text(argument)
        or isinstance(argument, str | bytes | NonNumericValue | _PythonCallbackFunctionID)
    )


def _identity(item: Any) -> Hashable:
    """Text, numbers and bound methods are told apart by value, and all else by being the same object."""
    return item if isinstance(item, str | bytes | float | MethodType) else id(item)


def take_failures() -> list[str]:
    """What external functions have raised since this was last called."""
    failures = [call.failure for call in _CALLBACKS if call.failure]
    for call in _CALLBACKS:
        call.failure = ""
    return failures


class _Partial(ca.Callback):
    def __init__(self, call: ExternalCall, along: tuple[int, ...]) -> None:
        ca.Callback.__init__(self)
        self.source, self.along = call, along
        self.next_order: list[_Partial] = []
        self.construct(f"external_{next(_SERIAL_NUMBERS)}", {})
        call_directly(self)

    def get_sparsity_in(self, _: int) -> ca.Sparsity:
        return ca.Sparsity.dense(len(self.source.numeric))

    def eval(self, arguments: list[ca.DM]) -> list[float]:
        return self.on_numbers(arguments[0].full().ravel())

    def on_numbers(self, values: Vector) -> list[float]:
        return [self.source.partial(values, self.along)]

    def has_jacobian(self) -> bool:
        return True

    def get_jacobian(self, name: str, inputs: list[str], outputs: list[str], options: Any) -> ca.Function:
        size = len(self.source.numeric)
        if not self.next_order:
            self.next_order = [_Partial(self.source, tuple(sorted((*self.along, i)))) for i in range(size)]
        x = ca.SX.sym("x", size)
        row = ca.hcat([partial(x) for partial in self.next_order])
        return ca.Function(name, [x, ca.SX.sym("f")], [row], inputs, outputs, options)
