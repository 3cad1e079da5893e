"""Steps on the flowsheet's own finite elements, for `integration="flowsheet"`.

A long implicit step passes over a fast transient that the continuous equations cannot get through. These
steps solve the flowsheet's unreduced equations within its bounds, as Ipopt does on the discretised model.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import casadi as ca
import numpy as np
from pyomo.dae import ContinuousSet
from scipy import sparse

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.compiler.roots import SOLVED, damped_inverse, misfit, project, solve_square
from idaes_estim.compiler.scaling import row_weights
from idaes_estim.compiler.system import System
from idaes_estim.errors import EvaluationError, FlowsheetError, listing
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel

# In scales. An estimate can be a little past a bound, but a root further out is another solution.
_BOUND_SLACK, _MOST_SHORTFALL = 1e-2, 0.1


def has_implicit_scheme(time: ContinuousSet) -> bool:
    return time.get_discretization_info().get("scheme") in ("BACKWARD Difference", "LAGRANGE-RADAU")


@dataclass(eq=False)
class OwnGrid:
    """Radau collocation on elements of `length` samples. With one point, that is backward differences."""

    system: System
    points: int
    length: float
    sample_time: float

    @classmethod
    def of(cls, time: ContinuousSet, system: System, sample_time: float) -> "OwnGrid":
        info = time.get_discretization_info()
        if not has_implicit_scheme(time):
            found = f"has the scheme {info['scheme']}" if "scheme" in info else "is not discretised"
            raise FlowsheetError(
                f"integration='flowsheet' steps on the finite elements of {time.name}, which {found}. "
                "Discretise it with backward differences or Radau collocation, or leave out `integration`."
            )
        length = float(np.median(np.diff(time.get_finite_elements())))
        return cls(system, info.get("ncp", 1), length / sample_time, sample_time)

    def elements_in(self, span: float) -> int:
        return max(1, round(span / self.length))

    def advance(
        self, model: CompiledModel, point: Point, u: Vector, span: float, with_jacobian: bool
    ) -> tuple[Point, Matrix | None]:
        """The point `span` samples on, and if asked for, the Jacobian of its x in the old."""
        system, chart = self.system, point.chart
        if with_jacobian:
            point, values, jacobian = model.everything.linearize(point)
        else:
            (point, values), jacobian = model.everything.values(point), None
        if span > 0:
            # How far each given value moves in a sample.
            drift = np.zeros(len(values))
            drift[system.clock] = self.sample_time
            for place, target in zip(system.inputs, u, strict=True):
                if place in system.ramps:
                    target = drift[system.ramps[place]] = (target - values[system.ramps[place]]) / span
                values[place] = target
            for _ in range(count := self.elements_in(span)):
                values, jacobian = self._element(values, jacobian, drift, span / count)
        reached = Point(
            chart, values[chart.states] / chart.scale, chart.guess_unknowns(values), u, point.step
        )
        return reached, None if jacobian is None else jacobian[chart.states] / chart.scale[:, None]

    @cached_property
    def _nodes(self) -> Vector:
        return np.array(ca.collocation_points(self.points, "radau"))

    @cached_property
    def _collocation(self) -> System:
        """Its variables are the system's at each node, the states before, and the element's length."""
        system, count, states = self.system, self.points, self.system.states
        rates = [system.rate_of[state] for state in states]
        at_nodes = ca.SX.sym("v", len(system.names), count)
        before, length = ca.SX.sym("before", len(states)), ca.SX.sym("length")
        weights = ca.collocation_coeff(self._nodes.tolist())[0]
        defects = ca.horzcat(before, at_nodes[states, :]) @ weights - length * at_nodes[rates, :]
        residuals = [ca.vertcat(system.residual(at_nodes[:, i]), defects[:, i]) for i in range(count)]
        names, unbounded = [system.names[i] for i in states], np.full(len(states) + 1, np.inf)
        return System(
            ca.Function("element", [ca.vertcat(ca.vec(at_nodes), before, length)], [ca.vcat(residuals)]),
            (system.equations + [f"the discretisation of {name}" for name in names]) * count,
            [*system.names * count, *names, "the element's length"],
            np.empty(0),
            np.concatenate([np.tile(system.scale, count), system.scale[states], [self.sample_time]]),
            np.append(np.tile(system.lower, count), -unbounded),
            np.append(np.tile(system.upper, count), unbounded),
        )

    @cached_property
    def _free(self) -> Indices:
        own = np.union1d(self.system.unknowns, self.system.states)
        return (own + len(self.system.names) * np.arange(self.points)[:, None]).ravel()

    @cached_property
    def _floors(self) -> Vector:
        """The least that each differentiated variable can be. IDAES gives its holdups no bound."""
        system = self.system
        holdups = ["material_holdup[" in system.names[i] for i in system.states]
        return np.fmax(system.lower[system.states], np.where(holdups, 0.0, -np.inf))

    def _element(
        self, values: Vector, jacobian: Matrix | None, drift: Vector, span: float
    ) -> tuple[Vector, Matrix | None]:
        states, size = self.system.states, len(values)
        at_nodes = values + np.outer(span * self._nodes, drift)
        solved = self._solve(np.concatenate([at_nodes.ravel(), values[states], [span * self.sample_time]]))
        last = slice((self.points - 1) * size, self.points * size)
        if jacobian is None:
            return solved[last], None
        moves = np.vstack([*[jacobian] * self.points, jacobian[states], np.zeros(jacobian.shape[1])])
        moves[self._free] = 0.0
        scale, in_all = self._collocation.scale[self._free], self._collocation.linearize(solved)[1]
        in_free = in_all[:, self._free] @ sparse.diags_array(scale)
        weights = sparse.diags_array(row_weights(in_free))
        pushes = weights @ (in_all @ moves)
        response = damped_inverse(weights @ in_free, 1e-13)(np.vstack([pushes, 0 * pushes]))[len(pushes) :]
        moves[self._free] = -scale[:, None] * response
        return solved[last], moves[last]

    def _solve(self, guess: Vector) -> Vector:
        exact, rows = self._collocation, np.arange(len(self._free))
        slack = _BOUND_SLACK * exact.scale
        relaxed = replace(exact, lower=exact.lower - slack, upper=exact.upper + slack)
        mobility = np.zeros(len(guess))
        mobility[self._free] = 1.0
        for system in (exact, relaxed):
            if (solved := project(system, guess, mobility)) is not None:
                return solved
        # A filter can leave a species that is used up slightly negative, and its rate law then has no root.
        before = slice(len(guess) - 1 - len(self._floors), -1)
        shortfall = self._floors - guess[before]
        if (low := (shortfall > 0) & (shortfall < _MOST_SHORTFALL * exact.scale[before])).any():
            raised = guess.copy()
            raised[before][low] = self._floors[low]
            if (solved := project(relaxed, raised, mobility)) is not None:
                return solved
        found = solve_square(replace(exact, values=guess), rows, self._free)
        if (solved := project(relaxed, found, mobility)) is not None:
            return solved
        errors = misfit(exact, found)
        worst = dict.fromkeys(exact.equations[i] for i in np.argsort(-errors)[:3] if errors[i] > SOLVED)
        raise EvaluationError(
            f"a finite element has no solution within the bounds; furthest off: {listing(worst)}"
        )
