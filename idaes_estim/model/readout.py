"""Values of chosen quantities at a point, and their Jacobian in the states."""

from collections.abc import Sequence

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.dae import HUGE, Algebra, magnitude
from idaes_estim.model.kernel import Kernel, jacobian, pick
from idaes_estim.model.linear import Solve

STOPPED = 1e-4  # A flow below this may be all that is left of none.


class Readout:
    """Named quantities, given as one function of the flowsheet's variables."""

    def __init__(self, names: Sequence[str], quantities: ca.Function) -> None:
        self.names, self.quantities = list(names), quantities

    @classmethod
    def of_variables(cls, names: Sequence[str], places: Sequence[int] | np.ndarray) -> "Readout":
        """The variables at `places`, among all those that `names` lists."""
        w = ca.SX.sym("w", len(names))
        return cls([names[i] for i in places], ca.Function("variables", [w], [pick(w, places)]))

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, other: "Readout") -> "Readout":
        w = ca.SX.sym("w", self.quantities.size1_in(0))
        both = ca.vertcat(self.quantities(w), other.quantities(w))
        return Readout(self.names + other.names, ca.Function("joined", [w], [both]))

    def select(self, rows: Sequence[int] | np.ndarray) -> "Readout":
        w = ca.SX.sym("w", self.quantities.size1_in(0))
        chosen = ca.Function("selected", [w], [pick(self.quantities(w), rows)])
        return Readout([self.names[i] for i in rows], chosen)

    def linearize(self, point: Point) -> tuple[Point, Vector, Matrix]:
        """The point with its unknowns solved, the values there, and their Jacobian in x."""
        return self._evaluator(point.chart, "x")(point)

    def values(self, point: Point) -> tuple[Point, Vector]:
        return self._evaluator(point.chart, "")(point)[:2]

    def input_slopes(self, point: Point) -> Matrix:
        """The Jacobian in the inputs, with the states held."""
        return self._evaluator(point.chart, "u")(point)[2]

    def is_linear(self, chart: Chart) -> bool:
        """Whether the Jacobian in x is the same everywhere."""
        (x, z, u), y = chart.symbols, chart.express(self.quantities)
        return not (ca.depends_on(y, z) or ca.depends_on(jacobian(y, x), ca.vertcat(x, u)))

    def _evaluator(self, chart: Chart, along: str) -> "_Evaluator":
        try:
            return chart.cache[self, along]
        except KeyError:
            return chart.cache.setdefault((self, along), _Evaluator(self, chart, along))


class _Evaluator:
    def __init__(self, readout: Readout, chart: Chart, along: str) -> None:
        y = chart.express(readout.quantities)
        dae, self._places = chart.subsystem(y)
        self._names, self._algebra = readout.names, dae.algebra if len(self._places) else None
        varied = {"x": dae.x, "u": dae.u, "": ca.SX(0, 1)}[along]
        matrices = [jacobian(y, varied)]
        self._implicit = bool(along) and self._algebra is not None
        if self._implicit:
            matrices += [jacobian(y, dae.z), jacobian(dae.g, varied)]
        # The rates count too: from a point where they have no value, no later step could succeed.
        size = magnitude(y, dae.f, *matrices)
        self._kernel = Kernel([dae.x, dae.z, dae.u], [size, y], matrices)

    def _solve(self, algebra: Algebra, point: Point) -> tuple[Vector, Solve]:
        guess = point.z[self._places]
        try:
            return algebra.solve(point.x, guess, point.u)
        except EvaluationError:
            # Newton's method cannot leave a flow of zero, and a plant that starts shut has no better guess.
            stopped = (point.chart.unknowns.lower[self._places] == 0) & (guess < STOPPED)
            if not stopped.any():
                raise
            return algebra.solve(point.x, np.where(stopped, 1.0, guess), point.u)

    def __call__(self, point: Point) -> tuple[Point, Vector, Matrix]:
        kernel = self._kernel
        x, z, u = kernel.inputs
        x[:], u[:] = point.x, point.u
        if self._algebra is not None:
            z[:], solve = self._solve(self._algebra, point)
            point = point.with_unknowns(self._places, z)
        kernel.run()
        size, y, slopes, *implicit = kernel.outputs
        if not size[0] < HUGE:
            bad = ~(np.abs(y) + np.abs(slopes).sum(axis=1) < HUGE)
            names = dict.fromkeys(name for name, at_fault in zip(self._names, bad, strict=True) if at_fault)
            raise EvaluationError(f"{listing(names, 3) or 'the rates of change'} cannot be evaluated")
        if self._implicit:
            return point, y.copy(), slopes - implicit[0].dot(solve(implicit[1]))
        return point, y.copy(), slopes.copy()
