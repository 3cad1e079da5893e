"""Running an estimator along a log on the side, and keeping something of each row's belief."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.blocks.session import Session
from idaes_estim.estimators.base import Estimator
from idaes_estim.logs.schema import BoundLog
from idaes_estim.model.chart import Point
from idaes_estim.results.estimates import Estimates
from idaes_estim.runtime.dead_time import DelayedRunner
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.state import Cover, Record, Track


@dataclass(frozen=True)
class SideRun:
    """It has a row more than the log, whose own are `index`, for each late sample that fell between rows.

    With dead time its rows are those that the plant felt, and `as_logged` has the log's, with their places.
    """

    runner: Runner
    estimates: Estimates
    index: pd.Index
    times: Vector
    kept: list[Any]
    covers: list[Cover | None]
    as_logged: tuple[Estimates, Indices] | None = None

    @property
    def estimator(self) -> Estimator:
        return self.runner.estimator

    @property
    def believed(self) -> Matrix:
        """The samples that the estimator used, and NaN for the rest."""
        return self.estimates.samples.where(self.estimates.innovations.notna()).to_numpy(copy=True)

    @property
    def mixtures(self) -> list[str]:
        """The sensors whose noise is a mixture."""
        groups, tags = self.estimator.setting.sensor_noise.groups, self.estimator.model.tags.measured
        return [tags[i] for places, noise in groups if len(noise.weights) > 1 for i in places]


def side_run(
    session: Session,
    log: pd.DataFrame,
    keep: Callable[[Point, Matrix], Any],
    progress: Callable[[], object] | None = None,
) -> SideRun:
    """Give it a `new_session`, so that the block's running state is left as it is."""
    log, index = on_time(session.plant, log)
    runner, delays = session.runner, session.estimator.model.dead_time
    times: list[float] = []
    kept, covers = [], []

    def note(record: Record, time: float | None = None) -> None:
        times.append(runner.time if time is None else time)
        kept.append(keep(*session.estimator.to_gaussian(record.belief)))
        covers.append(record.cover and replace(record.cover, rivals=[], hedged=None))

    if delays is None or not isinstance(runner, DelayedRunner):
        estimates = session.run(log, progress, observer=note)
        return SideRun(runner, estimates, index, np.array(times), kept, covers)

    settled, logged_times = runner.settled, []
    records: list[tuple[Record, Vector]] = []
    samples: list[list[float]] = []

    def note_settled(record: Record, readings: list[float]) -> None:
        again = bisect_left(times, settled.time)
        del times[again:], kept[again:], covers[again:], records[again:], samples[again:]
        note(record, settled.time)
        records.append((record.for_track(), settled.u))
        samples.append(readings)

    runner.on_settled = note_settled
    logged = session.run(log, progress, observer=lambda _: logged_times.append(runner.time))
    runner.settle()
    felt_times, inputs = np.array(times), np.array([u for _, u in (*records[1:], records[-1])])
    felt_index = pd.Index([session.clock(time) for time in times], name=index.name)
    track = Track.of([record for record, _ in records], len(session.sensors))
    felt = session.estimates(felt_index, track, inputs, np.array(samples), felt_times)
    places = felt_times.searchsorted(np.array(logged_times) - delays.slack(times[-1]))
    # The innovations without inflation would take another run, which only the log's own rows can give.
    felt = replace(felt, as_stated=logged.as_stated)
    return SideRun(runner, felt, index, felt_times, kept, covers, (logged, places))


def on_time(plant: PlantModelData, log: pd.DataFrame) -> tuple[pd.DataFrame, pd.Index]:
    """The log with each late sample at the time when it was taken, and the log's own times."""
    bound, sensors, inputs = (
        BoundLog(plant.schema(), log),
        list(plant.config.measured),
        list(plant.config.inputs),
    )
    samples, index, slack = bound.values(sensors), bound.frame.index, 1e-6 * plant.config.sample_time
    arriving = bound.take_late(sensors, bound.times, samples, np.zeros(len(sensors)))
    late = [sample for some in arriving.values() for sample in some]
    if not late:
        return log, index
    bound.require([*inputs, *sensors])
    moved = {}
    for sensor, time, value in late:
        k = int(np.searchsorted(bound.times, time - slack))
        if (on_a_row := bound.times[k] - time <= slack) or k:
            moved[index[k] if on_a_row else bound.clock(time), sensors[sensor]] = value
    frame = pd.DataFrame(np.hstack([samples, bound.values(inputs)]), index, sensors + inputs)
    if moved:
        frame = pd.Series(moved).unstack().combine_first(frame).sort_index().rename_axis(index.name)
    frame.attrs = {"units": {name: unit for name, unit in bound.units.items() if name == "time"}}
    return frame, index
