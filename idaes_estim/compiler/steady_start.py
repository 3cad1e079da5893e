"""Starting a flowsheet at its steady state, with no solver executable."""

from math import inf

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import identify_variables
from pyomo.dae import DerivativeVar
from pyomo.dae.flatten import flatten_dae_components
from scipy import sparse
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Vector
from idaes_estim.compiler.translation import Graph
from idaes_estim.errors import FlowsheetError

_MOST_STEPS = 1000
_MOST_ITERATIONS = 8
_AS_GOOD_AS_FOREVER = 1e5  # In units of the first step.


def start_at_steady_state(fs: pyo.Block) -> None:
    """Let the discretised flowsheet settle from its stored values, and fix the result as its start.

    It takes backward Euler steps of growing length, since Newton's method alone may find a steady state
    that the plant would leave, such as one with no nitrifiers. Fix every input and constant of the
    flowsheet `fs` first. It raises `FlowsheetError` if the plant does not settle.

    Example::

        ie.start_at_steady_state(m.fs)
    """
    start = fs.time.first()
    equations = _Equations(fs)
    values = equations.step(np.array([v.value for v in equations.unknowns], dtype=float), 0.0)
    length = first = fs.time.at(2) - start
    for _ in range(_MOST_STEPS if values is not None else 0):
        assert values is not None
        forever = length > _AS_GOOD_AS_FOREVER * first
        reached = equations.step(values, inf if forever else length)
        if reached is None:
            length /= 4
        elif forever:
            equations.store(reached)
            break
        else:
            values, length = reached, length * (50 if equations.iterations == 1 else 3)
    else:
        raise FlowsheetError(
            f"{fs.model().name}: no steady state was found within the bounds. Check the sizes and flows, "
            "or give the states better values to start from."
        )
    for history in flatten_dae_components(fs, fs.time, pyo.Var)[1]:
        for variable in history.values():
            if not variable.fixed:
                variable.set_value(history[start].value, skip_validation=True)
    for place in equations.states:
        equations.unknowns[place].fix()


class _Equations:
    """Those of the first time point, with the states left free."""

    def __init__(self, fs: pyo.Block) -> None:
        start = fs.time.first()
        histories = flatten_dae_components(fs, fs.time, pyo.Constraint)[1]
        constraints = [history[start] for history in histories if start in history and history[start].active]
        residuals = [constraint.body - constraint.upper for constraint in constraints]
        present = {id(v): v for residual in residuals for v in identify_variables(residual)}
        pairs = [
            (rate.get_state_var()[index], element)
            for rate in fs.component_objects(pyo.Var)
            if isinstance(rate, DerivativeVar)
            for index, element in rate.items()
            if id(element) in present
        ]
        for state, _ in pairs:
            state.unfix()
        self.unknowns = [variable for variable in present.values() if not variable.fixed]
        if len(self.unknowns) != len(constraints) + len(pairs):
            raise FlowsheetError(
                f"{fs.model().name}: {len(self.unknowns) - len(pairs)} variables are free at the first time "
                f"point, for {len(constraints)} equations. Fix every input and constant, and nothing else."
            )
        places = {id(v): i for i, v in enumerate(self.unknowns)}
        self.states, self._rates = np.array([[places[id(v)] for v in pair] for pair in pairs]).T
        self._lowest = np.array([-inf if state.lb is None else state.lb for state, _ in pairs])
        self.iterations = 0
        # Evaluating Pyomo's own derivatives at every iteration would take most of the time of a build.
        symbols = ca.SX.sym("v", len(places))
        known = dict(zip(places, ca.vertsplit(symbols), strict=True))

        def identify(item: pyo.Var) -> tuple[int, None]:
            if id(item) not in known:
                known[id(item)] = ca.SX(pyo.value(item))
            return id(item), None

        graph = Graph(identify, guard_roots=False)
        misfit = ca.vcat(graph.build([graph.add(residual)[0] for residual in residuals], known.__getitem__))
        self._linearise = ca.Function("linearise", [symbols], [misfit, ca.jacobian(misfit, symbols)])

    def store(self, values: Vector) -> None:
        for variable, value in zip(self.unknowns, values.tolist(), strict=True):
            variable.set_value(value, skip_validation=True)

    def step(self, before: Vector, length: float) -> Vector | None:
        """The values after one backward Euler step, which may be of zero or infinite length."""
        on_rate, on_change = (1.0, 0.0) if length == inf else (length, 1.0)
        identity = sparse.eye_array(len(before), format="csr")
        euler = on_rate * identity[self._rates] - on_change * identity[self.states]
        values, tolerance = before.copy(), 1e-9 if length == inf else 1e-2
        for iteration in range(1, _MOST_ITERATIONS + 1):
            residuals, derivatives = self._linearise(values)
            matrix = sparse.vstack([sparse.csr_array(derivatives.sparse()), euler])
            right = np.append(residuals.full(), euler @ values + on_change * before[self.states])
            weights = 1 / np.maximum(abs(matrix).max(axis=1).toarray().ravel(), 1e-100)
            try:
                move = splu(sparse.csc_array(sparse.diags_array(weights) @ matrix)).solve(weights * right)
            except RuntimeError:
                return None
            values -= move
            values[self.states] = np.maximum(values[self.states], self._lowest)
            if np.delete(np.abs(move) / (np.abs(values) + 1e-2), self._rates).max() < tolerance:
                self.iterations = iteration
                if length == inf:
                    values[self._rates] = 0.0
                return values
        return None
