"""Moving a belief: in the physical variables if it goes far, only as far as the model has a value, and back
onto bounds that are not linear in the states.

A gas's temperature is a curved function of its holdups. A straight move of the holdups misses the
temperature that it aims at, by far more than the error bar that it leaves.
"""

import math
from copy import copy as shallow_copy
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dense import congruence, count_nonzero, duplicate, product, solve, zeros
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Input,
    Output,
    Structure,
    cast,
    copy,
    data,
    floats,
    interrupted,
    is_null,
    new,
    new_arena,
    raise_pending,
    release,
)
from idaes_estim.model.machine.optional import enable, optional
from idaes_estim.model.reading import READ, Reading, read
from idaes_estim.model.sparse_lu import add_scaled, dot
from idaes_estim.uncertainty.priors_and_noise import complete
from idaes_estim.uncertainty.projection import Region, is_violated, project_move
from idaes_estim.uncertainty.setting import Limits

# Scaled states curve by about the square of a move. Below this share of an error bar, that does not matter.
_NEGLIGIBLE = 0.003
_MANY_UNKNOWNS = 50  # With more, each solve that fails takes longer than a usual step.
_MOST_CUT_BACKS, _MOST_PROJECTIONS = 13, 5


class Site(Structure):
    """A point, with the values and the Jacobian there of what `reading` reads."""

    reading: Reading
    x: Floats
    z: Floats
    u: Floats
    values: Floats
    jacobian: Floats


class Route(Structure):
    """How a belief moves in one chart. The bounds are on the last of the quantities that it watches."""

    physical: Reading  # Null if the physical variables are linear in the states.
    n_bounds: int
    lower: Floats
    upper: Floats


@compiled
def visit(arena: Arena, reading: Reading, near: Site, share: float, move: Floats) -> Site:
    """The site at `near.x + share * move`, or null if the model has no value there."""
    site, n, count = new(arena, Site), reading.n_states, reading.n_values
    site.reading, site.u = reading, near.u
    site.x, site.z = duplicate(arena, n, near.x), duplicate(arena, reading.n_guesses, near.z)
    site.values, site.jacobian = floats(arena, count), zeros(arena, count * n)
    if share:
        add_scaled(n, share, move, site.x)
    found = read(reading, site.x, site.z, site.u, site.values, site.jacobian) == READ
    return site if found else cast(Site, 0)


@compiled
def copy_site(source: Site, target: Site) -> None:
    reading = source.reading
    copy(reading.n_states, source.x, target.x)
    copy(reading.n_guesses, source.z, target.z)
    copy(reading.n_values, source.values, target.values)
    copy(reading.n_values * reading.n_states, source.jacobian, target.jacobian)


@compiled
def loading_at(arena: Arena, site: Site, stds: Floats) -> Floats:
    """The change of state for a change of each coordinate that the site reads; null if they leave it open.

    If there are more of them than states, they are reconciled by their `stds`.
    """
    n, count, largest = site.reading.n_states, site.reading.n_values, 0.0
    norms, matrix, loading = floats(arena, count), zeros(arena, count * n), zeros(arena, count * count)
    for i in range(count):
        norms[i] = math.sqrt(dot(n, site.jacobian + i * n, site.jacobian + i * n)) + 1e-300
        largest = max(largest, stds[i] / norms[i])
    for i in range(count):
        weight = 1 / norms[i]
        if count > n and largest:
            weight /= max(stds[i] / norms[i], 1e-6 * largest)
        add_scaled(n, weight, site.jacobian + i * n, matrix + i * n)
        loading[i * count + i] = weight
    solve(count, n, matrix, count, loading)
    return loading if count >= n and dot(n * count, loading, loading) < math.inf else cast(np.float64, 0)


@compiled
def _step_towards(arena: Arena, site: Site, loading: Floats, target: Floats) -> Floats:
    gap = duplicate(arena, site.reading.n_values, target)
    add_scaled(site.reading.n_values, -1.0, site.values, gap)
    return product(arena, site.reading.n_states, site.reading.n_values, 1, loading, gap)


@compiled
def _largest(count: int, values: Floats) -> float:
    largest = 0.0
    for i in range(count):
        largest = largest if abs(values[i]) <= largest else abs(values[i])
    return largest


@compiled
def _reach(arena: Arena, site: Site, target: Floats) -> Floats:
    """Move the site by damped Newton steps to where it reads `target`. It returns the loading, or null."""
    reading, n, size, going = site.reading, site.reading.n_states, math.inf, True
    # Towards a target that the model cannot take, the search would creep along the edge for long.
    patience, stds = 1 if reading.n_guesses > _MANY_UNKNOWNS else 40, zeros(arena, reading.n_values)
    found = floats(arena, n * reading.n_values)
    for _ in range(100):
        scratch, size, going = new_arena(), math.inf, False
        loading = loading_at(scratch, site, stds)
        if not is_null(loading):
            copy(n * reading.n_values, loading, found)
            step, damping = _step_towards(scratch, site, loading, target), 1.0
            size = _largest(n, step)
            while size >= 1e-11 * (1 + _largest(n, site.x)) and damping > 1e-6 and patience >= 0:
                trial, damping = visit(scratch, reading, site, damping, step), damping / 2
                if is_null(trial):
                    patience = -1 if interrupted() else patience - 1
                    continue
                left = _step_towards(scratch, trial, loading, target)
                if dot(n, left, left) < dot(n, step, step):
                    copy_site(trial, site)
                    going = True
                    break
        release(scratch)
        if not going:
            break
    return found if size < 1e-6 and patience >= 0 else cast(np.float64, 0)


@optional
def _move_along_curve(
    arena: Arena, physical: Reading, site: Site, move: Floats, cov: Floats, change: Floats
) -> int:
    """1 if it moved the site, -1 if the site's own quantities have no value at the curve's end, or else 0."""
    n, count, is_long = physical.n_states, physical.n_values, False
    for i in range(n):
        square = move[i] * move[i]
        is_long |= square * square > _NEGLIGIBLE * _NEGLIGIBLE * cov[i * n + i]
    curve = visit(arena, physical, site, 0.0, move) if is_long else cast(Site, 0)
    if is_null(curve):
        return 0
    jacobian = duplicate(arena, count * n, curve.jacobian)
    target = product(arena, count, n, 1, jacobian, move)
    add_scaled(count, 1.0, curve.values, target)
    loading = _reach(arena, curve, target)
    if is_null(loading):
        return 0
    end = visit(arena, site.reading, curve, 0.0, move)
    if is_null(end):
        return -1
    carrier = product(arena, n, count, n, loading, jacobian)
    copy(n * n, congruence(arena, n, n, carrier, cov), cov)
    copy(0 if is_null(change) else n * n, carrier, change)
    copy_site(end, site)
    return 1


@compiled
def move_site(
    arena: Arena, route: Route, site: Site, move: Floats, cov: Floats, before: Floats, change: Floats
) -> bool:
    """Move the site in place, and carry `cov` there. A cut in the move takes `cov` back towards `before`.

    If the move is curved, `change` gets the matrix that carried `cov`, unless it is null. Where the model has
    no value along the move, the site stays, `cov` becomes `before`, and the result is false.
    """
    n = site.reading.n_states
    curved = (
        0 if is_null(route.physical) else _move_along_curve(arena, route.physical, site, move, cov, change)
    )
    if curved > 0:
        return True
    for cut in range(-curved, _MOST_CUT_BACKS + 1):
        share = 1 / (1 << cut)
        end = visit(arena, site.reading, site, share, move)
        if not is_null(end):
            for i in range(n * n if cut else 0):
                cov[i] += (1 - share) * (1 - share) * (before[i] - cov[i])
            copy_site(end, site)
            return True
        if interrupted():
            break
    copy(n * n, before, cov)
    return False


@compiled
def region_at(arena: Arena, route: Route, site: Site) -> Region:
    """The bounds, linearised wherever the site is or later moves to."""
    region, n, first = new(arena, Region), site.reading.n_states, site.reading.n_values - route.n_bounds
    region.n, region.count, region.lo, region.hi = n, route.n_bounds, route.lower, route.upper
    region.values, region.rows = site.values + first, site.jacobian + first * n
    return region


@optional
def project_again(arena: Arena, route: Route, site: Site, cov: Floats) -> None:
    """A move that met the linearised bounds may still miss those that are curved."""
    region, n = region_at(arena, route, site), site.reading.n_states
    for _ in range(_MOST_PROJECTIONS):
        if not is_violated(region, region.values):
            return
        move = zeros(arena, n)
        project_move(arena, region, move, cov, floats(arena, n))
        share, end = 1.0 if count_nonzero(n, move) else 0.0, cast(Site, 0)
        # A bound may be the very edge of where the model has a value.
        while is_null(end) and share > 0.1 and not interrupted():
            end, share = visit(arena, site.reading, site, share, move), share / 2
        if is_null(end):
            return
        copy_site(end, site)


@entry_point
def _move(route: Route, reading: Reading, given: Input, result: Output) -> bool:
    """The arrays are packed as `Mover` does it."""
    arena, n = new_arena(), reading.n_states
    site, move, cov = new(arena, Site), data(given), data(result)
    site.reading, site.u, site.x = reading, move + (n + n * n), cov + 2 * n * n
    site.z = site.x + n
    site.values = site.z + reading.n_guesses
    site.jacobian = site.values + reading.n_values
    moved = move_site(arena, route, site, move, cov, move + n, cov + n * n)
    if moved and route.n_bounds:
        project_again(arena, route, site, cov)
    release(arena)
    raise_pending()
    return moved


class Moved(NamedTuple):
    """`values` and `jacobian` are those of the watched quantities. `change` carried the covariance."""

    point: Point
    cov: Matrix
    values: Vector
    jacobian: Matrix
    change: Matrix


class Mover:
    """It moves beliefs that watch the model's tags, and after them the quantities of `limits`, if any."""

    def __init__(self, model: CompiledModel, limits: Limits | None = None) -> None:
        self._model, self._limits, self.watched = model, limits, model.tags.readout
        if limits is not None and len(limits.lower):
            self.watched += limits.quantities
        self._routes: dict[Chart, Route] = {}

    def within(self, limits: Limits) -> "Mover":
        """With other values for the same bounds."""
        other = shallow_copy(self)
        other._limits, other._routes = limits, {}
        return other

    def __call__(self, point: Point, move: Vector, cov: Matrix, before: Matrix) -> Moved:
        """The belief after the move. A cut in it takes `cov` back towards `before`."""
        reading, n = self.watched.reading(point.chart), len(point.chart.states)
        count, site = reading.n_values, 2 * n * n
        given = np.concatenate([move, before, point.u], axis=None, dtype=float)
        result = np.concatenate([cov, np.eye(n), point.x, point.z, np.zeros(count * (1 + n))], axis=None)
        values = site + n + reading.n_guesses
        if len(given) != n + n * n + reading.n_inputs or len(result) != values + count * (1 + n):
            raise ValueError("the point's arrays do not fit its chart")
        if not _move(self.route(point.chart), reading, given, result):
            raise EvaluationError("the model cannot be evaluated where the estimate would move")
        x, z = result[site : site + n].copy(), result[site + n : values].copy()
        return Moved(
            Point(point.chart, x, z, point.u, point.step),
            result[: n * n].reshape(n, n).copy(),
            result[values : values + count].copy(),
            result[values + count :].reshape(count, n).copy(),
            result[n * n : site].reshape(n, n),
        )

    def route(self, chart: Chart) -> Route:
        if chart not in self._routes:
            physical, limits = chart.built("physical", lambda: self._physical(chart)), self._limits
            lower, upper = (np.empty(0), np.empty(0)) if limits is None else (limits.lower, limits.upper)
            if physical is not None:
                enable(_move_along_curve)
            if len(lower):
                enable(project_again)
            self._routes[chart] = Route(physical=physical, n_bounds=len(lower), lower=lower, upper=upper)
        return self._routes[chart]

    def _physical(self, chart: Chart) -> Reading | None:
        model = self._model
        physical = model.readout_of(complete(model, chart.anchor, model.readout_of(np.arange(0))))
        return None if physical.is_linear(chart) else physical.reading(chart)
