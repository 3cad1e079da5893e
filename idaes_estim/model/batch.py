"""Stepping and reading many points in one call. A point that fails is marked, and the others go on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.integrators.jump import jump_rows
from idaes_estim.model.integrators.stepping import integrate_rows
from idaes_estim.model.integrators.system import ARRIVED, GOING, STALLED, STRAINED
from idaes_estim.model.ramps import jump_vectors
from idaes_estim.model.reading import read_rows
from idaes_estim.model.readout import Readout
from idaes_estim.records import stored_as

_MOST_CHART_CHANGES, _MOST_REFUSALS = 200, 5


@stored_as("cloud")
@dataclass(frozen=True, slots=True, eq=False)
class Cloud:
    """Many states of the plant, to step or read in one call, for an estimator of your own.

    Each row of the arrays is a point, with the same choice of states and the same input as `base`.

    Where `ok` is false the point has failed, and the rest of its row means nothing.

    Example::

        cloud = ie.Cloud.around(point, rows).stepped(self.model, u, dt)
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

    def stepped(
        self, model: CompiledModel, u: Vector, dt: float, tolerance: Vector | float = 1e-6
    ) -> "Cloud":
        """Each point after `u` has been held for `dt`, with that error allowed in each entry of x."""
        return step_cloud(model, self, u, dt, np.full(self.x.shape[1], tolerance))

    def read(self, quantities: Readout) -> tuple["Cloud", Matrix]:
        """The cloud with its failures marked, and a row of values for each point."""
        return read_cloud(quantities, self)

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
    x, u = np.ascontiguousarray(cloud.x, float), np.ascontiguousarray(cloud.base.u, float)
    z, ok, values = np.array(cloud.z, float, order="C"), cloud.ok.copy(), np.empty((len(x), len(readout)))
    read_rows(readout.reading(cloud.base.chart, ""), x, z, u, values, ok)
    return Cloud(cloud.base, cloud.x, z, cloud.step, ok), values


def step_cloud(model: CompiledModel, cloud: Cloud, u: Vector, dt: float, tolerance: Vector) -> Cloud:
    """Each point after `u` has been held for `dt`, all in the chart in which most of them arrive."""
    u, tolerance = np.ascontiguousarray(u, float), np.ascontiguousarray(tolerance, float)
    advance = _step_together if model.grid is None and len(cloud) else _step_singly
    with np.errstate(all="ignore"):
        arrived = [(rows, part) for rows, part in advance(model, cloud, u, dt, tolerance) if part.ok.any()]
        if advance is _step_together and cloud.base.chart.can_change_phase:
            # A single step has further ways across a saturation line.
            stuck = cloud.ok.copy()
            for rows, part in arrived:
                stuck[rows[part.ok]] = False
            arrived = [(rows[part.ok], part.take(part.ok)) for rows, part in arrived]
            arrived += _step_singly(model, replace(cloud, ok=stuck), u, dt, tolerance)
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


def _step_together(
    model: CompiledModel, cloud: Cloud, u: Vector, dt: float, tolerance: Vector
) -> Iterator[tuple[Indices, Cloud]]:
    """The points that arrive in each chart, and their rows."""
    chart = cloud.base.chart
    # The ramps are the same at every point that has not failed.
    alive = cloud.x[cloud.ok.argmax()]
    before, after = jump_vectors(chart.ramps, alive, cloud.base.u, u, dt / model.sample_time)
    if (after != before)[chart.jumps].any():
        x, z, ok = jump_rows(chart, cloud.x, cloud.z, cloud.ok, before, after, tolerance)
        cloud = Cloud(cloud.base, x, z, cloud.step, ok)
    cloud = replace(cloud, base=replace(cloud.base, u=u))
    rows, remaining = np.arange(len(cloud)), np.full(len(cloud), dt / model.sample_time)
    refusals = 0
    for _ in range(_MOST_CHART_CHANGES):
        cloud, remaining, strained = _within_chart(model, cloud, remaining, tolerance)
        if not strained.any():
            yield rows, cloud
            return
        yield rows[~strained], cloud.take(~strained)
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
    x, z, steps, spans = (
        np.array(part, float, order="C") for part in (cloud.x, cloud.z, cloud.step, remaining)
    )
    statuses = np.where(cloud.ok, GOING, STALLED)
    integrate_rows(model.system(cloud.base.chart), x, z, cloud.base.u, spans, steps, tolerance, statuses)
    strained = statuses == STRAINED
    ok = strained | (statuses == ARRIVED)
    if not ok.all():
        x[~ok], z[~ok] = cloud.x[~ok], cloud.z[~ok]
    return Cloud(cloud.base, x, z, steps, ok), spans, strained


def _step_singly(
    model: CompiledModel, cloud: Cloud, u: Vector, dt: float, tolerance: Vector
) -> Iterator[tuple[Indices, Cloud]]:
    for row in np.flatnonzero(cloud.ok).tolist():
        try:
            point = model.step(cloud.point(row), u, dt, float(tolerance.min()))
        except EvaluationError:
            continue
        yield np.array([row]), Cloud.around(point, point.x[None])
