"""The flowsheet's own bounds and inequalities, as a controller keeps them."""

from dataclasses import replace

import casadi as ca
import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.machine.equations import BUILDING, MachineFunction
from idaes_estim.model.machine.loops import entry_point
from idaes_estim.model.machine.memory import (
    Code,
    InputRows,
    OutputRows,
    Structure,
    data,
    evaluate,
    raise_pending,
)
from idaes_estim.model.timed_bounds import FlowsheetLimits
from idaes_estim.uncertainty.flowsheet_bounds import gather_limits

# Violations smaller than these, in units of a quantity's scale, are rounding, or the scheme's own error
# where a variable nears the end of its physical range.
NOTICED, BREACHED = 1e-6, 1e-4


class Limits:
    """The constant bounds on variables, and then the rest. Each is soft."""

    def __init__(self, model: CompiledModel, given: FlowsheetLimits) -> None:
        self._given, variables = given, model.variables
        lower, upper = variables.lower.copy(), variables.upper.copy()
        lower[given.superseded], upper[given.superseded] = -np.inf, np.inf
        unbound = replace(model, variables=replace(variables, lower=lower, upper=upper))
        constant = gather_limits(unbound, by_inputs=True)
        on_states, on_inputs = model.responds(given.quantities)
        self._rows = np.flatnonzero(on_states | on_inputs)
        self._held = ~on_states[self._rows]
        self.quantities = constant.quantities + given.quantities.select(self._rows)
        self._constant = np.array([constant.lower, constant.upper])
        _, values, jacobian = self.quantities.linearize(model.start)
        self.scale = np.abs(jacobian).sum(axis=1) + 0.01 * np.abs(values)
        by_inputs = np.abs(self.quantities.input_jacobian(model.nearby[-1])) @ np.fmax(
            np.abs(model.start.u), 1
        )
        self.scale = np.where(self.scale > 1e-2 * by_inputs, self.scale, by_inputs)
        self.scale[self.scale < 1e-12] = 1.0
        self.tolerance = np.where(np.arange(len(jacobian)) < len(constant.lower), BREACHED, NOTICED)
        self.sides = np.hstack([np.isfinite(self._constant), _sides(given)[:, self._rows]])
        # A limit on what the sensors read holds for their readings, so it shares their offsets.
        H = model.tags.readout.linearize(model.start)[2][: len(model.tags.measured)]
        norms = np.linalg.norm(H, axis=1) + 1e-300
        by_sensor = jacobian @ np.linalg.pinv(H / norms[:, None], 1e-8) / norms
        sensed = np.abs(by_sensor @ H - jacobian).sum(axis=1) < 1e-6 * self.scale
        self.by_sensor = by_sensor * sensed[:, None]
        self.is_sensed = bool(self.by_sensor.any())
        self._formulas: dict[Chart, _Formula | None] = {}
        self._bounds: Matrix | None = None

    def accepts(self, given: FlowsheetLimits) -> bool:
        """Take over these limits if they differ from the present ones in their numbers alone."""
        old = self._given
        if (given.keys, given.superseded) != (old.keys, old.superseded) or (
            _sides(given) != _sides(old)
        ).any():
            return False
        self._given, self._bounds = given, None
        return True

    def bounds(self, times: Vector, length: int, reach: float) -> Matrix:
        """The lower and the upper bounds at each of `times` but the first, and open ones up to `length`."""
        bounds, timed, count = self._bounds, self._given.bounds, len(times) - 1
        if bounds is None or count < length:
            rest = np.where(
                self._held,
                np.array(timed.while_held(times))[:, :, self._rows],
                np.array(timed.at_ends(times, reach))[:, :, self._rows],
            )
            bounds = np.array([-np.inf, np.inf])[:, None, None] + np.zeros((length, len(self.scale)))
            bounds[:, :count] = np.concatenate([np.repeat(self._constant[:, None], count, 1), rest], axis=2)
            self._bounds = None if timed.varies or count < length else bounds
        return bounds

    def excess(self, start: Point, states: Matrix, inputs: Matrix, bounds: Matrix) -> Vector:
        """How far a plan goes past each limit, at worst, in units of its scale."""
        if not len(self.scale):
            return self.scale
        if start.chart not in self._formulas:
            self._formulas[start.chart] = self._explicit(start.chart)
        values = np.empty((len(states), len(self.scale)))
        if (formula := self._formulas[start.chart]) is not None:
            _evaluate_rows(formula, np.ascontiguousarray(states), np.ascontiguousarray(inputs), values)
        else:
            point = start
            for k, (x, u) in enumerate(zip(states, inputs, strict=True)):
                point, values[k] = self.quantities.values(Point(start.chart, x, point.z, u))
        return np.maximum(bounds[0] - values, values - bounds[1]).max(axis=0) / self.scale

    def _explicit(self, chart: Chart) -> "_Formula | None":
        """The quantities in terms of the states and the inputs, if they need no algebraic unknown."""
        with BUILDING:
            (x, z, u), y = chart.symbols, chart.express(self.quantities.quantities)
            if ca.depends_on(y, z):
                return None
            code = MachineFunction.of(x, u, ca.densify(y))
            return _Formula(code=code, n_states=x.numel(), n_inputs=u.numel(), n_values=y.numel())


class _Formula(Structure):
    code: Code
    n_states: int
    n_inputs: int
    n_values: int


@entry_point
def _evaluate_rows(formula: _Formula, states: InputRows, inputs: InputRows, values: OutputRows) -> None:
    count, n, m, size = len(states), formula.n_states, formula.n_inputs, formula.n_values
    if states.size != count * n or inputs.size != count * m or values.size != count * size:
        raise ValueError("the plan does not fit the limits")
    for k in range(count):
        evaluate(formula.code, data(states) + k * n, data(inputs) + k * m, data(values) + k * size)
    raise_pending()


def _sides(given: FlowsheetLimits) -> Mask:
    return np.asarray(np.isfinite([given.bounds.lower, given.bounds.upper]).any(axis=1))
