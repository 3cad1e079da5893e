"""Values of chosen quantities at a point, and their Jacobian in the states."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.model.blockwise import MOST_DENSE, AnyMatrix
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.kernel import jacobian, pick
from idaes_estim.model.linear import to_scipy
from idaes_estim.model.newton import HUGE
from idaes_estim.model.reading import NO_SOLUTION, READ, Reading, read_point, read_rows
from idaes_estim.properties.ranges import blame_fluid

_WIDE = 300


class Readout:
    """Named quantities, given as one function of the flowsheet's variables."""

    def __init__(
        self,
        names: Sequence[str],
        quantities: ca.Function,
        places: Indices | None = None,
        origin: Hashable = None,
    ) -> None:
        """`places` says which variables the quantities are, if they are nothing else.

        `origin` says how they were made from other readouts. Equal choices share their machine code.
        """
        self.names, self.quantities, self._places = list(names), quantities, places
        self._key: Hashable = (origin or self) if places is None else places.tobytes()

    @classmethod
    def of_variables(cls, names: Sequence[str], places: Sequence[int] | np.ndarray) -> "Readout":
        """The variables at `places`, among all those that `names` lists."""
        w = ca.SX.sym("w", len(names))
        function = ca.Function("variables", [w], [pick(w, places)])
        return cls([names[i] for i in places], function, np.array(places, dtype=int))

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, other: "Readout") -> "Readout":
        w = ca.SX.sym("w", self.quantities.size1_in(0))
        both = ca.vertcat(self.quantities(w), other.quantities(w))
        places = (
            None if self._places is None or other._places is None else np.append(self._places, other._places)
        )
        origin = "joined", self._key, other._key
        return Readout(self.names + other.names, ca.Function("joined", [w], [both]), places, origin)

    def select(self, rows: Sequence[int] | np.ndarray) -> "Readout":
        w = ca.SX.sym("w", self.quantities.size1_in(0))
        chosen = ca.Function("selected", [w], [pick(self.quantities(w), rows)])
        places = None if self._places is None else self._places[np.array(rows, dtype=int)]
        return Readout(
            [self.names[i] for i in rows], chosen, places, ("selected", self._key, *map(int, rows))
        )

    @cached_property
    def _whole(self) -> "Readout | None":
        """All the variables, if this is a wide choice of them, whose own code would take seconds to make."""
        size, places = self.quantities.size1_in(0), self._places
        if places is None or len(places) < max(_WIDE, size / 10) or np.array_equal(places, np.arange(size)):
            return None
        return Readout.of_variables([""] * size, np.arange(size))

    def linearize(self, point: Point) -> tuple[Point, Vector, Matrix]:
        """The point with its unknowns solved, the values there, and their Jacobian in x."""
        return self._evaluate(point, "x")

    def linearize_sparsely(self, point: Point) -> tuple[Point, Vector, AnyMatrix]:
        """As `linearize`, but the Jacobian of a large plant is sparse."""
        if len(point.x) <= MOST_DENSE:
            return self.linearize(point)
        if self._whole is not None:
            with suppress(EvaluationError):
                solved, values, derivatives = self._whole.linearize_sparsely(point)
                return solved, values[self._places], derivatives[self._places]
        chart, (point, values) = point.chart, self.values(point)
        function, places = chart.built((self._key, "sparse"), lambda: self._partial_derivatives(chart))
        parts = function(point.x, point.z[places], point.u)
        y_x, y_z, g_x, g_z = (to_scipy(part.sparsity(), np.array(part.nonzeros())) for part in parts)
        if not all(np.isfinite(part.data).all() for part in (y_x, y_z, g_x, g_z)):
            return self.linearize(point)  # It names the cause.
        if y_z.nnz:
            weights = spsolve(g_z.T.tocsc(), y_z.T.tocsc()).reshape(len(places), -1)
            y_x = y_x - sparse.csr_array(weights.T) @ g_x
        return point, values, sparse.csr_array(y_x)

    def _partial_derivatives(self, chart: Chart) -> tuple[ca.Function, Indices]:
        y = chart.express(self.quantities)
        dae, places = chart.subsystem(y, dynamics=False)
        matrices = [jacobian(rows, columns) for rows in (y, dae.g) for columns in (dae.x, dae.z)]
        return ca.Function("partial_derivatives", [dae.x, dae.z, dae.u], matrices), places

    def values(self, point: Point) -> tuple[Point, Vector]:
        return self._evaluate(point, "")[:2]

    def check(self, point: Point) -> None:
        """Raise what `linearize` would, without the dense Jacobian that a large plant has no room for."""
        x, z, ok = np.array([point.x], float), np.array([point.z], float), np.ones(1, bool)
        read_rows(self.reading(point.chart), x, z, np.array(point.u, float), np.empty((1, len(self))), ok)
        if not ok[0]:
            self.linearize(point)

    def input_jacobian(self, point: Point) -> Matrix:
        """The Jacobian in the inputs, with the states held."""
        return self._evaluate(point, "u")[2]

    def is_linear(self, chart: Chart) -> bool:
        """Whether the Jacobian in x is the same everywhere."""
        (x, z, u), y = chart.symbols, chart.express(self.quantities)
        return not (ca.depends_on(y, z) or ca.depends_on(jacobian(y, x), ca.vertcat(x, u)))

    def reading(self, chart: Chart, along: str = "x") -> Reading:
        """What compiled loops pass to `read`. The Jacobian is `along` "x" or "u", or there is none for ""."""
        try:
            return chart.cache[self._key, along]
        except KeyError:
            return chart.built(
                (self._key, along), lambda: Reading.of(chart, chart.express(self.quantities), along)
            )

    def _evaluate(self, point: Point, along: str) -> tuple[Point, Vector, Matrix]:
        if self._whole is not None:
            with suppress(EvaluationError):
                solved, values, derivatives = self._whole._evaluate(point, along)
                return solved, values[self._places], derivatives[self._places]
        reading = self.reading(point.chart, along)
        x, u = np.ascontiguousarray(point.x, float), np.ascontiguousarray(point.u, float)
        z = np.array(point.z, float)
        values, derivatives = np.empty(reading.n_values), np.zeros((reading.n_values, reading.n_varied))
        status = read_point(reading, x, z, u, values, derivatives)
        if status == READ:
            solved = Point(point.chart, point.x, z, point.u, point.step) if reading.n_unknowns else point
            return solved, values, derivatives
        if status == NO_SOLUTION:
            dae, places = point.chart.subsystem(point.chart.express(self.quantities))
            raise dae.no_solution(x, z[places], u)
        bad = ~(np.abs(values) + np.abs(derivatives).sum(axis=1) < HUGE)
        names = dict.fromkeys(name for name, at_fault in zip(self.names, bad, strict=True) if at_fault)
        variables = point.chart.variables(x, z, u)
        cause = point.chart.blame_fluid(x, z, u) or blame_fluid(self.quantities, [variables])
        raise EvaluationError(f"{listing(names, 3) or 'the rates of change'} cannot be evaluated{cause}")
