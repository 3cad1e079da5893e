"""Pyomo's `ExternalFunction` as a CasADi function, with derivatives of any order."""

import math
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core.base.external import AMPLExternalFunction, _PythonCallbackFunctionID
from pyomo.core.expr.numvalue import NonNumericValue

from idaes_estim.arrays import Vector
from idaes_estim.errors import FlowsheetError

# CasADi does not keep a callback alive, and crashes if one is collected while a function still calls it.
_CALLBACKS: dict["ExternalCall", "_Partial"] = {}


class ExternalCall:
    """An external function together with those of its arguments that are text."""

    def __init__(self, expression: Any) -> None:
        self._function = function = expression._fcn
        self._arguments = [a.value if isinstance(a, NonNumericValue) else a for a in expression.args]
        fixed = (str, _PythonCallbackFunctionID)
        self.numeric = [i for i, a in enumerate(self._arguments) if not isinstance(a, fixed)]
        for i in self.numeric:
            self._arguments[i] = 0.0
        # IDAES declares the same function anew on each time point's block.
        if isinstance(function, AMPLExternalFunction):
            source = function._library, function._function
        else:
            source = function._fgh or function._fcn, function._grad
        self._key = source, tuple(a for a in self._arguments if not isinstance(a, _PythonCallbackFunctionID))
        self._highest_order = 2
        if not isinstance(function, AMPLExternalFunction) and function._fgh is None:
            self._highest_order = 0 if function._grad is None else 1 if function._hess is None else 2

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExternalCall) and self._key == other._key

    def __call__(self, arguments: list[ca.SX]) -> ca.SX:
        if self not in _CALLBACKS:
            self._load()
            _CALLBACKS[self] = _Partial(self, ())
        return _CALLBACKS[self](ca.vcat(arguments))

    def _load(self) -> None:
        function = self._function
        if isinstance(function, AMPLExternalFunction) and function._so is None:
            try:
                function.load_library()
                function._known_functions[function._function]
            except (OSError, AttributeError, KeyError, TypeError):
                raise FlowsheetError(
                    f"{function.name} calls '{function._function}' in the library {function._library}, which "
                    "cannot be loaded. IDAES's own libraries come with `idaes get-extensions`."
                ) from None

    def partial(self, values: Vector, along: tuple[int, ...]) -> float:
        """The derivative in the arguments listed; by central differences past the orders that are given."""
        if len(along) > self._highest_order:
            shift = np.zeros(len(values))
            relative = 1e-5 if len(along) == self._highest_order + 1 else 1e-3
            shift[along[-1]] = h = relative * (abs(values[along[-1]]) or 1.0)
            return (self.partial(values + shift, along[:-1]) - self.partial(values - shift, along[:-1])) / (
                2 * h
            )
        arguments = list(self._arguments)
        for i, value in zip(self.numeric, values, strict=True):
            arguments[i] = float(value)
        try:
            f, g, h = self._function.evaluate_fgh(arguments, fgh=len(along))
        except (ArithmeticError, ValueError):
            return math.nan
        places = [self.numeric[i] for i in along]
        if len(places) == 2:
            return h[places[0] + places[1] * (places[1] + 1) // 2]
        return g[places[0]] if places else f if isinstance(f, int | float) else math.nan


class _Partial(ca.Callback):
    def __init__(self, call: ExternalCall, along: tuple[int, ...]) -> None:
        ca.Callback.__init__(self)
        self.source, self.along = call, along
        self.next_order: list[_Partial] = []
        self.construct("external", {})

    def get_sparsity_in(self, _: int) -> ca.Sparsity:
        return ca.Sparsity.dense(len(self.source.numeric))

    def eval(self, arguments: list[ca.DM]) -> list[float]:
        return [self.source.partial(arguments[0].full().ravel(), self.along)]

    def has_jacobian(self) -> bool:
        return True

    def get_jacobian(self, name: str, inputs: list[str], outputs: list[str], options: Any) -> ca.Function:
        size = len(self.source.numeric)
        if not self.next_order:
            self.next_order = [_Partial(self.source, tuple(sorted((*self.along, i)))) for i in range(size)]
        x = ca.SX.sym("x", size)
        row = ca.hcat([partial(x) for partial in self.next_order])
        return ca.Function(name, [x, ca.SX.sym("f")], [row], inputs, outputs, options)
