"""Running an estimator along a log on the side, and keeping something of each row's belief."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.blocks.session import Session
from idaes_estim.estimators.base import Estimator
from idaes_estim.logs.schema import BoundLog
from idaes_estim.model.chart import Point
from idaes_estim.results.estimates import Estimates
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.state import Cover, Record


@dataclass(frozen=True)
class SideRun:
    """It has a row more than the log, whose own are `index`, for each late sample that fell between rows."""

    runner: Runner
    estimates: Estimates
    index: pd.Index
    times: Vector
    kept: list[Any]
    covers: list[Cover | None]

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
    times, kept, covers = [], [], []

    def note(record: Record) -> None:
        times.append(session.runner.time)
        kept.append(keep(*session.estimator.to_gaussian(record.belief)))
        covers.append(record.cover and replace(record.cover, rivals=[], hedged=None))

    estimates = session.run(log, progress, observer=note)
    return SideRun(session.runner, estimates, index, np.array(times), kept, covers)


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
