"""Moving horizon estimation, with a filter to carry the arrival cost.

The window's first state has the filter's prediction for that sample as its prior. That holds every earlier
sample and none of the window's, so no sample is counted twice.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions.roots import any_root, square_root
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.ags_ekf import AbridgedGaussianSumFilter
from idaes_estim.estimators.base import Estimator, stds_of
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.estimators.kalman import Linearised, condition, predict_covariance
from idaes_estim.horizon.estimation_problem import WindowBounds, estimation_problem
from idaes_estim.horizon.interval import Discretisation, choose_interval
from idaes_estim.horizon.noise_cost import Group, Likelihood
from idaes_estim.horizon.problem import SolverChoice
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.machine.equations import BUILDING
from idaes_estim.records import stored_as
from idaes_estim.solvers.nlp import Iterate
from idaes_estim.uncertainty.flowsheet_bounds import Bounds
from idaes_estim.uncertainty.setting import JointDistribution, Setting

# The scheme is made for one sample, and once a longer step has come, for the longest. After a step longer
# still, or one that the scheme misses by this much in a scaled state, the window starts again.
_USUAL_STEP, _LONGEST_STEP = 1.3, 4.0
_LARGEST_DEFECT = 0.02
# A component with no variance has no density. It gets this share of its mixture's variance.
_LEAST_VARIANCE = 1e-4
_DISAGREEMENT, _TOUCHING = 1.5, 3.0  # In the filter's standard deviations.


@dataclass(frozen=True)
class WindowOptions:
    horizon: int = 10
    arrival: str = "ags-ekf"
    loss: str = "squared"
    discretisation: Discretisation = field(default_factory=Discretisation)
    solver: SolverChoice = field(default_factory=SolverChoice)


@stored_as("mhe sample")
@dataclass(frozen=True, slots=True)
class Sample:
    """The filter's prediction for a sample, its readings, and the interval that led to it.

    `defect` is the noise's mean, plus what the accurate integrator finds beyond the scheme.
    """

    point: Point
    cov: Matrix
    y: Vector
    span: float
    defect: Vector
    loading: Vector


@stored_as("mhe window")
@dataclass(frozen=True, slots=True)
class Window:
    """`solution` is the last one, moved along to fit `samples`; `estimate` is the present state."""

    filtered: Linearised
    samples: tuple[Sample, ...]
    solution: Iterate | None
    estimate: Linearised
    stretched: bool = False
    failure: str = ""


class MovingHorizonEstimator(Estimator[Window]):
    keeps_bounds = uses_mixtures = True

    def __init__(self, model: CompiledModel, setting: Setting, options: WindowOptions) -> None:
        super().__init__(model, setting)
        self.options = options
        kind = AbridgedGaussianSumFilter if options.arrival == "ags-ekf" else ExtendedKalmanFilter
        self.filter = kind(model, setting)
        # Left to itself, a plain EKF may go astray, and any filter would believe what a robust loss rejects.
        self._steers_filter = kind is ExtendedKalmanFilter or options.loss != "squared"
        if self.filter.keeps_bounds:
            self.bounds = self.filter.bounds
        self.bounds_as_given = self.bounds
        sensors = setting.sensor_noise
        self.sensors = Likelihood(
            sensors.size, [(p, d.weights, d.means, d.covs) for p, d in sensors.groups], options.loss
        )
        self.noise_root, groups = _standardised(self.process_noise.distribution)
        self.process = Likelihood(self.noise_root.shape[1], groups)
        joints = sensors, self.process_noise.distribution
        self._has_modes = any(len(d.weights) > 1 for joint in joints for _, d in joint.groups)
        self._unsampled = np.full(sensors.size, np.nan)
        self._parts: dict[tuple[Chart, bool], _Parts] = {}

    def parts(self, chart: Chart, stretched: bool) -> "_Parts":
        """A problem that the user has got hold of must stay the one that is solved."""
        for (its_chart, _), parts in self._parts.items():
            if parts.problem.is_extended():
                if its_chart is not chart:
                    raise EvaluationError("the plant has left the states in which the problem is written")
                return parts
        if (chart, stretched) not in self._parts:
            with BUILDING:
                self._parts[chart, stretched] = _Parts(self, chart, _LONGEST_STEP if stretched else 1.0)
        return self._parts[chart, stretched]

    def from_gaussian(self, point: Point, cov: Matrix) -> Window:
        filtered = self.filter.from_gaussian(point, cov)
        return Window(filtered, (self._opening(filtered),), None, filtered)

    def within(self, bounds: Bounds) -> Self:
        other = super().within(bounds)
        other.filter = self.filter.within(bounds)
        return other

    def is_held_back(self, belief: Window) -> bool:
        return (
            self.filter.is_held_back(belief.filtered)
            if self.filter.keeps_bounds
            else super().is_held_back(belief)
        )

    def restated(self, belief: Window, point: Point, cov: Matrix) -> Window:
        """The window starts again, since its earlier intervals know nothing of the change."""
        filtered = self.filter.restated(belief.filtered, point, cov)
        return Window(filtered, (self._opening(filtered),), None, filtered, belief.stretched)

    def to_gaussian(self, belief: Window) -> tuple[Point, Matrix]:
        return belief.estimate.point, belief.estimate.cov

    def outputs(self, belief: Window) -> tuple[Vector, Vector]:
        estimate, count = belief.estimate, len(self.bounds.lowest)
        return self.bounds.clip(estimate.values[:count]), stds_of(estimate.jacobian[:count], estimate.cov)

    def remark(self, belief: Window) -> tuple[bool, str] | None:
        return (False, f"{belief.failure}; this is the filter's estimate") if belief.failure else None

    def predict(self, belief: Window, u: Vector, dt: float) -> Window:
        filtered, span = self.filter.predict(belief.filtered, u, dt), dt / self.model.sample_time
        start = belief.estimate.point
        stretched = belief.stretched or _USUAL_STEP < span <= _LONGEST_STEP
        if span <= _LONGEST_STEP and stretched == belief.stretched and filtered.point.chart is start.chart:
            try:
                parts = self.parts(start.chart, stretched)
                exact = self.model.step(start, u, dt, 1e-7)
                if exact.chart is start.chart and start.chart.crosses_saturation([start, exact]):
                    raise EvaluationError("no polynomial follows a fluid across its saturation line")
                values, end = parts.interval.solve(start, u, span)
                loading, drift, _ = self.process_noise.at(exact)
            except EvaluationError:
                pass
            else:
                loads = math.sqrt(span) * loading.dot(self.noise_root)[parts.pattern]
                defect = exact.x - end + span * drift
                sample = Sample(filtered.point, filtered.cov, self._unsampled, span, defect, loads)
                samples = (*belief.samples[-self.options.horizon :], sample)
                if exact.chart is start.chart and np.abs(exact.x - end).max() < _LARGEST_DEFECT:
                    guess = parts.moved_on(belief.solution, values, filtered.point)
                    return Window(filtered, samples, guess, filtered, stretched)
        return Window(filtered, (self._opening(filtered),), None, filtered, stretched)

    def correct(self, belief: Window, y: Vector) -> Window:
        filtered = self.filter.correct(belief.filtered, y)
        *earlier, last = belief.samples
        if last.y is not self._unsampled:  # A second correction at one time keeps the readings of the first.
            y = np.where(np.isnan(y), last.y, y)
        samples = (*earlier, Sample(last.point, last.cov, y, last.span, last.defect, last.loading))
        try:
            parts = self.parts(filtered.point.chart, belief.stretched)
            solve = partial(parts.solve, samples, belief.solution, filtered.point, self.bounds)
            solution = None
            if filtered.point.chart.can_change_phase and parts.is_standard():
                # The best estimate may lie on the kink itself, where Ipopt would search for long and in vain.
                with suppress(EvaluationError):
                    solution = solve(ipopt=False)
                if solution is None and self._touches_saturation(samples, filtered):
                    return Window(filtered, (self._opening(filtered),), None, filtered, belief.stretched)
            solution = solution or solve()
            if self._has_modes and len(samples) > 1:
                solution = parts.better_mode(solution, samples[-1], filtered)
            x = solution.x[parts.problem.places("state")[-1]]
            at_estimate = self.filter.linearised(filtered.point.moved_to(x), filtered.cov)
        except EvaluationError as error:
            return Window(filtered, samples, None, filtered, belief.stretched, str(error))
        if self._steers_filter:
            filtered = replace(at_estimate, extra=filtered.extra)
        # The error bar is the filter's, widened by as much as the two disagree.
        apart = x - filtered.point.x
        cov = filtered.cov + apart[:, None] * apart
        estimate = Linearised(at_estimate.point, cov, at_estimate.values, at_estimate.jacobian)
        return Window(filtered, samples, solution, estimate, belief.stretched)

    def _touches_saturation(self, samples: tuple[Sample, ...], filtered: Linearised) -> bool:
        """Whether a saturation line passes within the error bars of the window's path."""
        points = []
        for point, cov in [(filtered.point, filtered.cov), *((s.point, s.cov) for s in samples)]:
            axes = _TOUCHING * any_root(cov).T
            for move in (0 * point.x, *axes, *-axes):
                with suppress(EvaluationError):
                    points.append(self.model.tags.readout.values(point.moved_to(point.x + move))[0])
        return filtered.point.chart.crosses_saturation(points)

    def smoothed(self, belief: Window) -> tuple[Vector, Matrix, Matrix]:
        """For each sample in the window: its time before the present, and the tags' means and error bars."""
        samples, count = belief.samples, len(self.bounds.lowest)
        ages = self.model.sample_time * np.cumsum([0.0, *(sample.span for sample in samples[:0:-1])])[::-1]
        states = np.array([sample.point.x for sample in samples[:-1]] + [belief.estimate.point.x])
        if belief.solution is not None:
            problem = self.parts(samples[0].point.chart, belief.stretched).problem
            states = belief.solution.x[problem.places("state")[-len(samples) :]]
        # A Kalman filter along the window's path, on all its states at once, gives their covariances.
        n, jacobians, means = states.shape[1], [], []
        joint = samples[0].cov
        for k, (sample, x) in enumerate(zip(samples, states, strict=True)):
            if k:
                before, dt = (
                    samples[k - 1].point.moved_to(states[k - 1]),
                    sample.span * self.model.sample_time,
                )
                F = self.model.linearize_step(before, sample.point.u, dt, np.full(n, 1e-7))[1]
                cross, Q = F @ joint[-n:], sample.span * self.process_noise.at(sample.point)[2]
                joint = np.block([[joint, cross.T], [cross, predict_covariance(joint[-n:, -n:], F, Q)]])
            here = self.filter.linearised(sample.point.moved_to(x), sample.cov)
            seen = np.flatnonzero(~np.isnan(sample.y))
            H = np.pad(here.jacobian[seen], ((0, 0), (k * n, 0)))
            joint = condition(joint, H, self.sensor_cov[np.ix_(seen, seen)]).cov
            means.append(self.bounds.clip(here.values[:count]))
            jacobians.append(here.jacobian[:count])
        return ages, np.array(means), stds_of(block_diag(*jacobians), joint).reshape(len(samples), count)

    def _opening(self, filtered: Linearised) -> Sample:
        return Sample(filtered.point, filtered.cov, self._unsampled, 0.0, np.empty(0), np.empty(0))


class _Parts:
    """The window's problem in one chart, and how its numbers are filled in."""

    def __init__(self, owner: MovingHorizonEstimator, chart: Chart, span: float) -> None:
        model, options, noise = owner.model, owner.options, owner.process_noise
        self._sensors, self._length = owner.sensors, options.horizon
        self.interval = choose_interval(model, chart, options.discretisation, span)
        self.pattern = (noise.at(chart.anchor)[0] @ owner.noise_root != 0) | (not noise.is_constant(chart))
        self._bounds = owner.bounds_as_given
        self._window_bounds = WindowBounds(chart, self._bounds)
        self.problem = estimation_problem(
            chart,
            self.interval.scheme,
            options.solver,
            options.horizon,
            model.tags,
            owner.sensors,
            owner.process,
            self.pattern,
            self._window_bounds,
        )
        self._places = self.interval.places_in(self.problem, self._length)

    def moved_on(self, solution: Iterate | None, newest: Vector, present: Point) -> Iterate | None:
        problem = self.problem
        if solution is None or not problem.fits(solution):
            return None
        guess = problem.shifted(solution)
        guess.x[self._places[-1]], guess.x[problem.places("noise")[-1]] = newest, 0.0
        problem.guess_unknowns(guess, -1, present.z)
        return guess

    def is_standard(self) -> bool:
        """Whether the user has left the problem and its solver alone."""
        choice = self.problem.choice
        return choice.solver is None and not choice.options and not self.problem.is_extended()

    def solve(
        self,
        samples: tuple[Sample, ...],
        guess: Iterate | None,
        present: Point,
        bounds: Bounds,
        ipopt: bool = True,
    ) -> Iterate:
        problem, first = self.problem, samples[0]
        if bounds is not self._bounds:
            self._window_bounds.apply(problem, bounds)
            self._bounds = bounds
        problem.take_up_changes()
        idle = self._length + 1 - len(samples)
        padded = samples
        if idle:
            # While the window grows, its first intervals have no length and its first samples no readings.
            nothing = 0 * first.point.x, np.zeros(np.count_nonzero(self.pattern))
            opening = Sample(first.point, first.cov, first.y, 0.0, *nothing)
            padded = (*[replace(opening, y=np.nan * first.y)] * idle, opening, *samples[1:])
        later = padded[1:]
        span = [sample.span for sample in later]
        problem.set(
            arrival_mean=first.point.x,
            arrival_root=any_root(first.cov),
            span=span,
            defect=[sample.defect for sample in later],
            loading=[sample.loading for sample in later],
            given_input=[sample.point.u for sample in padded],
            observation=self._sensors.numbers_for_rows(np.array([sample.y for sample in padded])),
        )
        if guess is not None and problem.fits(guess):
            outcome = problem.solve(guess, warm=True, ipopt=ipopt)
            if not outcome.failure:
                return outcome.iterate
            if problem.choice.time_limit is not None:
                raise EvaluationError(outcome.failure)
        guess = self._along_filter([sample.point for sample in padded[:-1]] + [present], span, not ipopt)
        outcome = problem.solve(guess, warm=False, ipopt=ipopt)
        if outcome.failure:
            raise EvaluationError(outcome.failure)
        return outcome.iterate

    def better_mode(self, solution: Iterate, newest: Sample, filtered: Linearised) -> Iterate:
        """Mixtures make local minima. If the filter, which weighs them all, disagrees, start from it too."""
        problem = self.problem
        state, noise = problem.places("state")[-1], problem.places("noise")[-1]
        apart, stds = filtered.point.x - solution.x[state], np.sqrt(filtered.cov.diagonal()) + 1e-12
        if not (np.abs(apart) > _DISAGREEMENT * stds).any():
            return solution
        loading, x = np.zeros(self.pattern.shape), solution.x.copy()
        loading[self.pattern] = newest.loading
        x[noise] += np.linalg.lstsq(loading / stds[:, None], apart / stds)[0]
        x[state] = filtered.point.x
        other = problem.solve(replace(solution, x=x), warm=True)
        if other.failure or problem.program.cost(other.iterate.x) >= problem.program.cost(solution.x):
            problem.keep(solution)
            return solution
        return other.iterate

    def _along_filter(self, points: list[Point], spans: list[float], quick: bool) -> Iterate:
        guess = self.problem.program.stored()
        for name in ("noise", "surprise"):
            guess.x[self.problem.places(name)] = 0.0
        for places, start, end, span in zip(self._places, points, points[1:], spans, strict=False):
            guess.x[places] = self.interval.solve(start, end.u, span, quick)[0]
        guess.x[self.problem.places("state")[-1]] = points[-1].x
        for k, point in enumerate(points):
            self.problem.guess_unknowns(guess, k, point.z)
        return guess


def _standardised(joint: JointDistribution) -> tuple[Matrix, list[Group]]:
    """A root of the noise's covariance, and the distribution of the unit noise that it multiplies."""
    columns, groups, count = [np.zeros((joint.size, 0))], [], 0
    for places, distribution in joint.groups:
        root = square_root(distribution.cov)
        root = root[:, np.abs(root / (distribution.std[:, None] + 1e-300)).max(axis=0) > 1e-7]
        if size := root.shape[1]:
            columns.append(np.zeros((joint.size, size)))
            columns[-1][places] = root
            scale = np.where(distribution.std > 0, distribution.std, 1.0)
            inverse = np.linalg.pinv(root / scale[:, None]) / scale
            covs = inverse @ distribution.covs @ inverse.T
            covs += np.maximum(_LEAST_VARIANCE - np.linalg.eigvalsh(covs)[:, :1, None], 0) * np.eye(size)
            means = (distribution.means - distribution.mean) @ inverse.T
            groups.append((count + np.arange(size), distribution.weights, means, covs))
            count += size
    return np.hstack(columns), groups
