"""Stepping and reading many points in one call. A point that fails is marked, and the others go on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.batch_algebra import RowReadout
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.integrators.choice import integrator
from idaes_estim.model.integrators.rodas import RowIntegrator
from idaes_estim.model.ramps import jump_vectors
from idaes_estim.model.readout import Readout

# Points are taken in lots whose dense Jacobians have about this many entries in all.
_ENTRIES_A_LOT = 4_000_000
# Past this many unknowns, one sparse factorisation after another is faster than dense ones in a batch.
_MOST_UNKNOWNS = 150
_MOST_CHART_CHANGES, _MOST_REFUSALS = 200, 5


@dataclass(frozen=True, slots=True, eq=False)
class Cloud:
    """Points in the chart of `base` that came there with its input, one in each row of the arrays.

    Where `ok` is false the point has failed, and the rest of its row means nothing.
    """

    base: Point
    x: Matrix
    z: Matrix
    step: Vector
    ok: Mask

    @classmethod
    def around(cls, point: Point, x: Matrix) -> "Cloud":
        """Points at the rows of `x`, with the guesses of `point`."""
        count = len(x)
        return cls(point, x, np.tile(point.z, (count, 1)), np.full(count, point.step), np.ones(count, bool))

    def __len__(self) -> int:
        return len(self.x)

    def point(self, row: int) -> Point:
        return Point(
            self.base.chart, self.x[row].copy(), self.z[row].copy(), self.base.u, float(self.step[row])
        )

    def take(self, rows: Indices | Mask | slice) -> "Cloud":
        return Cloud(self.base, self.x[rows], self.z[rows], self.step[rows], self.ok[rows])

    def moved_to(self, x: Matrix) -> "Cloud":
        return Cloud(self.base, x, self.z, self.step, self.ok)

    def with_rows(self, rows: Indices | Mask, other: "Cloud") -> "Cloud":
        """A copy with those rows replaced by the points of `other`."""
        cloud = Cloud(self.base, self.x.copy(), self.z.copy(), self.step.copy(), self.ok.copy())
        cloud.x[rows], cloud.z[rows], cloud.step[rows], cloud.ok[rows] = (
            other.x,
            other.z,
            other.step,
            other.ok,
        )
        return cloud


def read_cloud(readout: Readout, cloud: Cloud) -> tuple[Cloud, Matrix]:
    """The cloud with its unknowns solved, and a row of values for each point; zeros for one that failed."""
    if cloud.z.shape[1] > _MOST_UNKNOWNS:
        return _read_singly(readout, cloud)
    return _read(readout, cloud, False)[:2]


def step_cloud(model: CompiledModel, cloud: Cloud, u: Vector, dt: float, tolerance: Vector) -> Cloud:
    """Each point after `u` has been held for `dt`, all in the chart in which most of them arrive."""
    singly = model.grid is not None or cloud.z.shape[1] > _MOST_UNKNOWNS
    advance = _step_singly if singly else _step_together
    living, arrived = np.flatnonzero(cloud.ok), []
    with np.errstate(all="ignore"):
        for lot in _lots(cloud, len(living)):
            for rows, part in advance(model, cloud.take(living[lot]), u, dt, tolerance):
                if part.ok.any():
                    arrived.append((living[lot][rows], part))
    if len(arrived) == 1 and len(arrived[0][0]) == len(cloud):
        return arrived[0][1]
    counts: dict[Chart, int] = {cloud.base.chart: 0}
    for _, part in arrived:
        counts[part.base.chart] = counts.get(part.base.chart, 0) + int(part.ok.sum())
    chart = max(counts, key=counts.__getitem__)
    whole = Cloud.around(replace(chart.anchor, u=u), cloud.x.copy())
    whole.ok[:] = False
    for rows, part in arrived:
        part = cloud_in_chart(model, part, chart)
        whole.x[rows], whole.z[rows], whole.step[rows], whole.ok[rows] = part.x, part.z, part.step, part.ok
    return whole


def cloud_in_chart(model: CompiledModel, cloud: Cloud, chart: Chart) -> Cloud:
    """The same points in another chart. Those that it cannot describe are marked."""
    if chart is cloud.base.chart:
        return cloud
    cloud, values = read_cloud(model.everything, cloud)
    z = np.array([chart.guess_unknowns(row) for row in values])
    base = replace(chart.anchor, u=cloud.base.u)
    moved = Cloud(base, values[:, chart.states] / chart.scale, z, cloud.step, cloud.ok)
    moved, reached = read_cloud(model.everything, moved)
    same = np.isclose(reached / model.variables.scale, values / model.variables.scale, 1e-4, 1e-4)
    return replace(moved, ok=moved.ok & same.all(axis=1))


def _lots(cloud: Cloud, count: int) -> list[slice]:
    size = max(_ENTRIES_A_LOT // (cloud.x.shape[1] + cloud.z.shape[1]) ** 2, 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def _read(readout: Readout, cloud: Cloud, with_slopes: bool) -> tuple[Cloud, Matrix, Matrix]:
    chart, key = cloud.base.chart, (RowReadout, readout, with_slopes)
    if key not in chart.cache:
        chart.cache[key] = RowReadout(readout, chart, with_slopes)
    evaluate, z = chart.cache[key], cloud.z.copy()
    with np.errstate(all="ignore"):
        parts = [
            evaluate(cloud.x[lot], z[lot, evaluate.places], cloud.base.u) for lot in _lots(cloud, len(cloud))
        ]
    solved, ok, values, slopes = (
        parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    )
    ok &= cloud.ok
    if not ok.all():
        solved[~ok], values[~ok] = z[~ok][:, evaluate.places], 0.0
    z[:, evaluate.places] = solved
    return Cloud(cloud.base, cloud.x, z, cloud.step, ok), values, slopes


def _integrator(chart: Chart, system: str) -> RowIntegrator:
    if (RowIntegrator, system) not in chart.cache:
        longest = integrator(chart, False, system).longest_explicit
        chart.cache[RowIntegrator, system] = RowIntegrator(getattr(chart, system)[0], longest)
    return chart.cache[RowIntegrator, system]


def _step_together(
    model: CompiledModel, cloud: Cloud, u: Vector, dt: float, tolerance: Vector
) -> Iterator[tuple[Indices, Cloud]]:
    """The points that arrive in each chart, and their rows."""
    chart = cloud.base.chart
    # The ramps are the same at every point.
    before, after = jump_vectors(chart.ramps, cloud.x[0], cloud.base.u, u, dt / model.sample_time)
    if (after != before)[chart.jumps].any():
        cloud = _jump(replace(cloud, base=replace(cloud.base, u=before)), after, tolerance)
    cloud = replace(cloud, base=replace(cloud.base, u=u))
    rows, remaining = np.arange(len(cloud)), np.full(len(cloud), dt / model.sample_time)
    refusals = 0
    for _ in range(_MOST_CHART_CHANGES):
        cloud, remaining, strained = _within_chart(model, cloud, remaining, tolerance)
        if not strained.all():
            yield rows[~strained], replace(cloud, ok=cloud.ok & (remaining <= 0)).take(~strained)
        if not strained.any():
            return
        rows, cloud, remaining = rows[strained], cloud.take(strained), remaining[strained]
        try:
            chart = model.choose_again(cloud.point(refusals % len(cloud)))[0].chart
            cloud = cloud_in_chart(model, cloud, chart)
        except EvaluationError:
            # One step further on, or at another of the points, there may be a chart.
            refusals += 1
            if refusals > _MOST_REFUSALS:
                return


def _within_chart(
    model: CompiledModel, cloud: Cloud, remaining: Vector, tolerance: Vector
) -> tuple[Cloud, Vector, Mask]:
    """The points as far as their chart serves, the time left to each, and which ones need another chart."""
    base, chart, n = cloud.base, cloud.base.chart, cloud.x.shape[1]
    places = chart.dynamics[1]

    def as_cloud(work: Matrix, guesses: Matrix) -> Cloud:
        z = guesses.copy()
        z[:, places] = work[:, 2 + n :]
        return Cloud(base, work[:, 2 : 2 + n], z, work[:, 1], np.isfinite(work.sum(axis=1)))

    def strained(work: Matrix) -> Mask:
        if "dependent" not in chart.cache:
            chart.cache["dependent"] = model.readout_of(chart.dependent)
        points = as_cloud(work, np.tile(cloud.z[cloud.ok.argmax()], (len(work), 1)))
        points, _, slopes = _read(chart.cache["dependent"], points, True)
        strain = np.abs(slopes[:, :, : model.n_states] / model.variables.scale[chart.dependent, None])
        return points.ok & (strain.max(axis=(1, 2)) > model.strain_limit(chart))

    folds = model.strain_limit(chart) < np.inf
    work = np.column_stack([remaining * cloud.ok, cloud.step, cloud.x, cloud.z[:, places]])
    work = _integrator(chart, "dynamics")(work, base.u, tolerance, strained if folds else None)
    moved = as_cloud(work, cloud.z)
    moved.ok[~cloud.ok] = False
    return moved, work[:, 0], moved.ok & (strained(work) if folds else False)


def _jump(cloud: Cloud, u: Vector, tolerance: Vector) -> Cloud:
    places, (count, n) = cloud.base.chart.jump[1], cloud.x.shape
    z = cloud.z[:, places]
    work = np.hstack([np.ones((count, 2)), cloud.x, np.zeros((count, 1)), z, 0 * z])
    work = _integrator(cloud.base.chart, "jump")(work, np.append(cloud.base.u, u), np.append(tolerance, 1e-6))
    z = cloud.z.copy()
    z[:, places] = work[:, 3 + n : 3 + n + len(places)]
    return Cloud(cloud.base, work[:, 2 : 2 + n], z, cloud.step, cloud.ok & (work[:, 0] <= 0))


def _step_singly(
    model: CompiledModel, cloud: Cloud, u: Vector, dt: float, tolerance: Vector
) -> Iterator[tuple[Indices, Cloud]]:
    for row in range(len(cloud)):
        try:
            point = model.step(cloud.point(row), u, dt, float(tolerance.min()))
        except EvaluationError:
            continue
        yield np.array([row]), Cloud.around(point, point.x[None])


def _read_singly(readout: Readout, cloud: Cloud) -> tuple[Cloud, Matrix]:
    z, ok, values = cloud.z.copy(), cloud.ok.copy(), np.zeros((len(cloud), len(readout)))
    for row in np.flatnonzero(ok).tolist():
        try:
            point, values[row] = readout.values(cloud.point(row))
            z[row] = point.z
        except EvaluationError:
            ok[row] = False
    return replace(cloud, z=z, ok=ok), values
