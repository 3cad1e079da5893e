"""`CompiledModel`: all that estimators and controllers know of a flowsheet."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError, FlowsheetError, listing
from idaes_estim.model.blockwise import AnyMatrix
from idaes_estim.model.chart import Chart, Point, incidence
from idaes_estim.model.dead_time import DeadTime
from idaes_estim.model.eigenvalues import eigenvalues
from idaes_estim.model.integrators.dormand_prince import Probe
from idaes_estim.model.integrators.jump import jump
from idaes_estim.model.integrators.stepping import integrate_point
from idaes_estim.model.integrators.system import ARRIVED, INCONSISTENT, STRAINED, System, Watch
from idaes_estim.model.kernel import jacobian, pick
from idaes_estim.model.machine.equations import BUILDING, built_once
from idaes_estim.model.ramps import jump_vectors
from idaes_estim.model.readout import Readout
from idaes_estim.properties.ranges import can_change_phase, which_change_phase

SIMULATION_TOLERANCE = 1e-8

# Choose other states once the dependent holdups are this much more sensitive to them than at first.
_STRAIN_LIMIT = 3.0
# In a large plant that takes as long as a hundred steps, so it waits until a fold is plainly near.
_MANY_STATES, _LARGE_STRAIN_LIMIT = 100, 100.0
_MOST_CHARTS_A_STEP = 1000
LEFT_REGION = "the model has left the region that it was reduced for"
# A variable this many times its usual size has run away.
_RUNAWAY = 1e3
_EXPLOSIVE = 10.0  # A rate of growth, per sample.
_NO_PROBE, _NO_JACOBIAN = (np.empty(0), np.empty(0)), np.empty((0, 0))


@dataclass(frozen=True)
class Variables:
    """Every variable of the flowsheet at one time point."""

    names: list[str]
    lower: Vector
    upper: Vector
    scale: Vector
    # The variables in which people think of the state, as lists of places, the most natural first.
    physical: list[Indices]
    temperatures: Indices
    parameters: Indices
    timed: bool = False  # Whether the equations use time, which is then the last parameter and entry of x.
    n_known: int = 0  # The last so many parameters are never uncertain: those of ramps, and time.


@dataclass(frozen=True)
class Tags:
    """The user's names. `readout` gives all of them but the inputs, the measured ones first."""

    inputs: list[str]
    measured: list[str]
    parameters: list[str]
    readout: Readout
    units: dict[str, str]
    bounds: dict[str, tuple[float, float]]  # The flowsheet's own, in the tag's unit.

    @property
    def outputs(self) -> list[str]:
        return self.readout.names


class Grid(Protocol):
    """Fixed implicit steps of about `length` samples, with that many Radau `points` in each."""

    points: int
    length: float

    def elements_in(self, span: float) -> int: ...

    def advance(
        self, model: "CompiledModel", point: Point, u: Vector, span: float, with_jacobian: bool
    ) -> tuple[Point, Matrix | None]: ...


class ChartMaker(Protocol):
    def __call__(self, values: Vector, avoided: Collection[int] = ()) -> Chart:
        """The best chart around these values of the variables, with few of the `avoided` as its states."""


class _StuckAtSaturation(EvaluationError):
    """An integration could not go on from a saturation line."""


@dataclass(eq=False)
class CompiledModel:
    """Steps, outputs and Jacobians on arrays. It holds no Pyomo object, and it pickles.

    Its machine code is made when first needed, and keeps nothing between calls, so threads may share it.
    """

    variables: Variables
    tags: Tags
    sample_time: float
    charts: list[Chart]
    make_chart: ChartMaker
    grid: Grid | None = None  # If given, it takes every step, in the place of the integrators.
    advice: str = ""  # Ends the message of a step that fails.
    dead_time: DeadTime | None = None  # `step` knows nothing of it: its callers split their steps.
    _strain_limits: dict[Chart, float] = field(default_factory=dict)

    @property
    def start(self) -> Point:
        return self.charts[0].anchor

    @property
    def n_states(self) -> int:
        """The number of independent states, without the parameters."""
        return len(self.start.x) - len(self.variables.parameters)

    @built_once
    def everything(self) -> Readout:
        return self.readout_of(np.arange(len(self.variables.names)))

    def readout_of(self, places: Indices) -> Readout:
        return Readout.of_variables(self.variables.names, places)

    def time_at(self, point: Point) -> float:
        """NaN if the equations do not use time."""
        return float(point.x[-1] * point.chart.scale[-1]) if self.variables.timed else np.nan

    def at_time(self, point: Point, time: float) -> Point:
        """The same states at another time of the flowsheet."""
        if not self.variables.timed:
            return point
        return point.moved_to(np.append(point.x[:-1], time / point.chart.scale[-1]))

    def without_time(self, derivatives: AnyMatrix) -> AnyMatrix:
        """The Jacobian in x, less those in time and in the ramps, which are never uncertain."""
        known = self.variables.n_known
        return (
            derivatives * (np.arange(derivatives.shape[1]) < derivatives.shape[1] - known)
            if known
            else derivatives
        )

    def with_inputs(self, point: Point, u: Vector) -> Point:
        """The same states, as if they had come there with `u`."""
        x = point.x.copy()
        for ramp in point.chart.ramps:
            x[ramp.value] = u[ramp.input] / ramp.value_scale
        return Point(point.chart, x, point.z, u, point.step)

    def input_between(self, earlier: Matrix, later: Matrix) -> Matrix:
        """The u of the step between two rows of a log: held from the earlier, or ramped to the later."""
        if not len(self.ramped):
            return earlier
        u = earlier.copy()
        u[..., self.ramped] = np.where(np.isnan(later), earlier, later)[..., self.ramped]
        return u

    def inputs_by_stride(self, before: Vector, u: Vector, count: int) -> Matrix:
        """The inputs of `count` equal steps that together make one step from `before` with `u`."""
        inputs, ramped = np.tile(u, (count, 1)), self.ramped
        inputs[:, ramped] = np.linspace(before[ramped], u[ramped], count + 1)[1:]
        return inputs

    @built_once
    def ramped(self) -> Indices:
        """The places of the inputs that move in a straight line to the value that they are given."""
        return np.array([ramp.input for ramp in self.charts[0].ramps], dtype=int)

    def state_names(self, chart: Chart) -> list[str]:
        return [self.variables.names[i] for i in chart.states]

    def step(self, point: Point, u: Vector, dt: float, tolerance: float = SIMULATION_TOLERANCE) -> Point:
        """The point after `u` has been held for `dt`. Raises `EvaluationError` if there is none."""
        return self._advance(point, u, dt, np.full(len(point.x), tolerance), False)[0]

    def linearize_step(
        self, point: Point, u: Vector, dt: float, tolerance: Vector, probe: Probe | None = None
    ) -> tuple[Point, Matrix]:
        """As `step`, with the Jacobian of the new x in the old, and a tolerance for each entry of x.

        Past 64 states the Jacobian is right to about 1e-3 along the probe, or to ten times its allowance.
        """
        return self._advance(point, u, dt, tolerance, True, probe)  # type: ignore[return-value]

    def _advance(
        self,
        point: Point,
        u: Vector,
        dt: float,
        tolerance: Vector,
        with_sensitivity: bool,
        probe: Probe | None = None,
    ) -> tuple[Point, Matrix | None]:
        try:
            return self._integrate(point, u, dt, tolerance, with_sensitivity, probe)
        except _StuckAtSaturation as error:
            try:
                return self._cross_saturation(point, u, dt, tolerance, with_sensitivity)
            except (EvaluationError, FlowsheetError):
                raise EvaluationError(str(error)) from None

    def _cross_saturation(
        self, point: Point, u: Vector, dt: float, tolerance: Vector, with_sensitivity: bool
    ) -> tuple[Point, Matrix | None]:
        """The step again: strictly, since a loose one can end on the wrong side, and then in other states.

        At a given pressure, a vessel holds the most energy just as it begins to boil. That holdup then folds
        with no warning, and the mass does not.
        """
        chart, strict = point.chart, np.minimum(tolerance, SIMULATION_TOLERANCE)
        if (strict < tolerance).any():
            with suppress(_StuckAtSaturation):
                return self._integrate(point, u, dt, strict, with_sensitivity)
        if not len(chart.dependent):
            raise EvaluationError("there are no other states")

        def other_states() -> Chart:
            other = self.make_chart(self.everything.values(point)[1], chart.states.tolist())
            self._strain_limits[other] = np.inf
            return other

        start, there = self.in_chart(point, chart.built("other states", other_states))
        end, across = self._integrate(start, u, dt, np.full(len(start.x), strict.min()), with_sensitivity)
        end, back = self.in_chart(end, chart)
        return end, None if across is None else back @ across @ there

    def _integrate(
        self,
        point: Point,
        u: Vector,
        dt: float,
        tolerance: Vector,
        with_sensitivity: bool,
        probe: Probe | None = None,
    ) -> tuple[Point, Matrix | None]:
        remaining, chart, total = dt / self.sample_time, point.chart, None
        if self.grid is not None:
            return self._advance_on_grid(self.grid, point, u, remaining, with_sensitivity)
        if len(chart.dependent) or chart.ramps:
            before, after = jump_vectors(chart.ramps, point.x, point.u, u, remaining)
            if (after != before)[chart.jumps].any():
                point, total = jump(replace(point, u=before), after, tolerance, with_sensitivity)
        u, tolerance = np.ascontiguousarray(u, float), np.ascontiguousarray(tolerance, float)
        direction, allowance = _NO_PROBE if probe is None else [np.ascontiguousarray(v, float) for v in probe]
        for _ in range(_MOST_CHARTS_A_STEP):
            system, x, z = self.system(point.chart), np.array(point.x, float), np.array(point.z, float)
            matrix = np.empty((len(x), len(x))) if with_sensitivity else _NO_JACOBIAN
            span = remaining
            status, remaining, step = integrate_point(
                system, x, z, u, span, float(point.step), tolerance, direction, allowance, matrix
            )
            point = Point(point.chart, x, z, u, step)
            if status not in (ARRIVED, STRAINED):
                if point.chart.is_at_saturation(point):
                    raise _StuckAtSaturation(why_stuck(self, point))
                self._raise_if_unsolved(point, status)
                # A correction may have put the point so near a fold that its chart cannot take one step.
                if remaining != span or not self._is_strained(point):
                    break
                matrix = np.eye(len(matrix))
            if with_sensitivity:
                total = matrix if total is None else matrix.dot(total)
            if status != ARRIVED:
                point, change = self.choose_again(point)
                total = None if total is None else change.dot(total)
            if remaining <= 0:
                return point, total
        raise EvaluationError(why_stuck(self, point))

    def _advance_on_grid(
        self, grid: Grid, point: Point, u: Vector, span: float, with_sensitivity: bool
    ) -> tuple[Point, Matrix | None]:
        with BUILDING:  # A grid evaluates the flowsheet's whole system, in buffers that all threads share.
            point, total = grid.advance(self, point, u, span, with_sensitivity)
        if self._is_strained(point):
            point, change = self.choose_again(point)
            total = None if total is None else change.dot(total)
        return point, total

    def _raise_if_unsolved(self, point: Point, status: int) -> None:
        """Say why the equations have no value where an integration has ended, if that is what ended it."""
        dae, places = point.chart.dynamics
        if self.strain_limit(point.chart) == np.inf:
            if status == INCONSISTENT:
                raise dae.no_solution(point.x, point.z[places], point.u)
            return
        try:
            self._strain(point)
        except EvaluationError as error:
            raise EvaluationError(
                f"{LEFT_REGION}, as a drum does that loses a phase: {error}{self.advice}"
            ) from None

    def system(self, chart: Chart) -> System:
        """What compiled loops pass to `integrate`. A jump, and a change of chart, are left to the caller."""
        try:
            return chart.cache[System]
        except KeyError:
            return chart.built(System, lambda: self._new_system(chart))

    def _new_system(self, chart: Chart) -> System:
        limit, watch = self.strain_limit(chart), None
        if limit < np.inf:
            watch = Watch(reading=self._dependent(chart).reading(chart), n_columns=self.n_states, limit=limit)
        return System.of(*chart.dynamics, chart.symbols[1].numel(), watch)

    def in_chart(self, point: Point, chart: Chart) -> tuple[Point, Matrix]:
        """The same point in another chart, and the Jacobian of the new x in the old."""
        point, values, derivatives = self.everything.linearize(point)
        x = values[chart.states] / chart.scale
        z = chart.guess_unknowns(values)
        moved, reached = self.everything.values(Point(chart, x, z, point.u, point.step))
        if not np.allclose(reached / self.variables.scale, values / self.variables.scale, 1e-4, 1e-4):
            raise EvaluationError(f"{listing(self.state_names(chart))} do not describe the plant here")
        return moved, derivatives[chart.states] / chart.scale[:, None]

    def _dependent(self, chart: Chart) -> Readout:
        """The holdups that follow from the states, scaled."""

        def build() -> Readout:
            w, places = ca.SX.sym("w", len(self.variables.names)), chart.dependent
            scaled = ca.Function("dependent", [w], [pick(w, places) / self.variables.scale[places]])
            return Readout([self.variables.names[i] for i in places], scaled)

        return chart.built("dependent", build)

    def _strain(self, point: Point) -> float:
        """How strongly the dependent holdups respond to the states; infinite where a chart folds."""
        return float(np.abs(self._dependent(point.chart).linearize(point)[2][:, : self.n_states]).max())

    def _is_strained(self, point: Point) -> bool:
        limit = self.strain_limit(point.chart)
        return limit < np.inf and self._strain(point) > limit

    def strain_limit(self, chart: Chart) -> float:
        """The strain at which other states are chosen; infinite if these always serve."""
        # The corners of a rough ramp are linearised at the anchor, so another chart would be another model.
        if not len(chart.dependent) or any(ramp.rough for ramp in chart.ramps):
            return np.inf
        if chart not in self._strain_limits:
            with BUILDING:
                x, z, _ = chart.symbols
                dependent, states = chart.express(self._dependent(chart).quantities), x[: self.n_states]
                folds = ca.depends_on(dependent, z) or ca.depends_on(jacobian(dependent, states), states)
                growth = _STRAIN_LIMIT if self.n_states <= _MANY_STATES else _LARGE_STRAIN_LIMIT
                limit = growth * max(1.0, self._strain(chart.anchor)) if folds else np.inf
                self._strain_limits.setdefault(chart, limit)
        return self._strain_limits[chart]

    def choose_again(self, point: Point) -> tuple[Point, Matrix]:
        """As `in_chart`, in states that are better coordinates here, if there are any."""
        with BUILDING:
            return self._choose_again(point)

    def _choose_again(self, point: Point) -> tuple[Point, Matrix]:
        strain = self._strain(point)
        for chart in self.charts:
            try:
                moved, change = self.in_chart(point, chart)
                if self._strain(moved) < strain / 2:
                    return moved, change
            except EvaluationError:
                continue
        try:
            chart = self.make_chart(self.everything.values(point)[1])
        except FlowsheetError:
            # These states still serve for a while, and the next point may be easier.
            if strain < _STRAIN_LIMIT * self._strain_limits[point.chart]:
                return point, np.eye(len(point.x))
            raise EvaluationError(why_stuck(self, point)) from None
        if len(chart.states) != len(point.x):
            raise EvaluationError(why_stuck(self, point))
        if set(chart.states) == set(point.chart.states):
            self._strain_limits[point.chart] = _STRAIN_LIMIT * strain
            self.system(point.chart).watch.limit = _STRAIN_LIMIT * strain
            return point, np.eye(len(point.x))
        self.charts.append(chart)
        return self.in_chart(point, chart)

    def responds(self, readout: Readout) -> tuple[Mask, Mask]:
        """Which quantities depend on the states, and which directly on an input.

        Those count too that only move once a fluid has boiled, dried or condensed.
        """
        on_x, on_u = np.zeros((2, len(readout)), dtype=bool)
        for point in self.nearby:
            _, values, derivatives = readout.linearize_sparsely(point)
            by_x = abs(self.without_time(derivatives)).sum(axis=1)
            by_u = np.abs(readout.input_jacobian(point)) @ np.maximum(np.abs(point.u), 1e-3)
            for ramp in point.chart.ramps:
                by_u += abs(derivatives[:, [ramp.value, ramp.slope]]).sum(axis=1)
            # Terms that cancel leave rounding, which is small beside the value and the other derivatives.
            noise = 1e-9 * (np.abs(values) + by_x + by_u)
            on_x, on_u = on_x | (by_x > noise), on_u | (by_u > noise)
        chart, any_still = self.start.chart, not (on_x | on_u).all()
        if any_still and can_change_phase(quantities := chart.express(readout.quantities)):
            varies = incidence(quantities, ca.vertcat(*chart.symbols[:2])).sum(axis=1) > 0
            if len(still := np.flatnonzero(varies & ~on_x & ~on_u)):
                on_x[still] = which_change_phase(pick(quantities, still))
        return on_x, on_u

    @built_once
    def nearby(self) -> list[Point]:
        """The start, and a point near it at which derivatives do not vanish by accident."""
        start, random = self.start, np.random.default_rng(0)
        for size in (1e-3, -1e-3, 1e-5):
            x = start.x + size * random.uniform(0.5, 1, len(start.x))
            u = start.u + size * random.uniform(0.5, 1, len(start.u)) * np.maximum(np.abs(start.u), 1e-3)
            try:
                return [start, self.everything.linearize_sparsely(Point(start.chart, x, start.z, u))[0]]
            except EvaluationError:
                continue
        return [start]


def _growth_at_start(model: CompiledModel) -> float:
    """The largest real part of an eigenvalue, per sample. Zero where it would take long to find."""
    if model.n_states > _MANY_STATES:
        return 0.0
    try:
        return model.charts[0].built("growth", lambda: eigenvalues(model.start, model.n_states).real.max())
    except EvaluationError:
        return 0.0


def why_stuck(model: CompiledModel, point: Point) -> str:
    """Why an integration could not go on, in the flowsheet's own names."""
    try:
        values = model.everything.values(point)[1]
    except EvaluationError as error:
        return str(error) + model.advice
    if cause := point.chart.blame_fluid(point.x, point.z, point.u):
        return f"the step cannot be finished{cause}"
    variables, start = model.variables, model.everything.values(model.start)[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        room = np.fmin(
            (values - variables.lower) / (start - variables.lower),
            (variables.upper - values) / (variables.upper - start),
        )
    growth = np.abs(values) / np.fmax(np.abs(start), variables.scale)
    # The rates run away with the states, and the states say more.
    order = np.lexsort((-growth, ~np.isin(np.arange(len(values)), point.chart.states)))
    away = {variables.names[i]: values[i] for i in order[::-1] if growth[i] > _RUNAWAY}
    ranked = dict.fromkeys(variables.names[i] for i in order if growth[i] > _RUNAWAY)
    causes = []
    if ranked:
        causes.append(f"{listing((f'{name} ({away[name]:.3g})' for name in ranked), 3)} ran away")
    if spent := [variables.names[i] for i in np.argsort(room) if room[i] < 1e-2]:
        causes.append(f"{listing(spent, 3)} reached a bound")
    if not causes and (growth_rate := _growth_at_start(model)) > _EXPLOSIVE:
        tenfold = np.log(10) * model.sample_time / growth_rate
        causes.append(
            f"the plant is unstable: at its start, an upset grows tenfold in a time of {tenfold:.2g}"
        )
    what = "the equations have no solution part of the way through the step"
    cause = f", as {', and '.join(causes)}" if causes else ""
    return (LEFT_REGION if len(point.chart.dependent) and not ranked else what) + cause + model.advice
