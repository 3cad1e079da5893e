"""The running estimator and its checkpoint, which the service and the feed both keep."""

import warnings
from collections.abc import Callable, Mapping
from math import isclose, isnan
from pathlib import Path
from typing import Any

import pandas as pd

from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.live.samples import Sample
from idaes_estim.logs.clock import Clock
from idaes_estim.results.estimate import Estimate


class Tracker:
    """`time` is the estimator's in the flowsheet's unit, or None before it has started."""

    def __init__(self, estimator: EstimatorBlockData, checkpoint: Path | None) -> None:
        self.estimator, self.checkpoint = estimator, checkpoint
        plant = estimator.config.plant.config
        self.inputs, self.sensors, self.sample_time = (
            list(plant.inputs),
            list(plant.measured),
            plant.sample_time,
        )

    @property
    def time(self) -> float | None:
        runner = self.estimator.session().runner
        return float(runner.time) if runner.started else None

    def stamp(self, time: float) -> Any:
        """A time as the estimator's results show it: a number or a date."""
        return self.estimator.session().clock(time)

    def time_of(self, stamp: Any) -> Any:
        """The reverse, for one time or an index of them."""
        return self.estimator.session().clock.time_of(stamp, "a row's time")

    def resume(self, say: Callable[[str], None]) -> bool:
        """Load the checkpoint, if there is one."""
        if self.checkpoint is None:
            return False
        if not self.checkpoint.exists():
            say(f"There is no {self.checkpoint} yet: starting from the prior.")
            return False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            self.estimator.load(self.checkpoint)
        for warning in caught:
            say(f"warning: {warning.message}")
        say(f"Resuming from {self.checkpoint} at time {self.stamp(self.time or 0.0)}.")
        return True

    def save(self) -> None:
        if self.checkpoint is not None:
            self.estimator.save(self.checkpoint)

    def set_date(self, time: float, date: pd.Timestamp | None) -> None:
        """Have the clock show that date at `time`, to within a sample. With None it shows numbers."""
        session = self.estimator.session()
        if date is None:
            session.clock = Clock()
            return
        tick, shown = session.plant.schema().clock(date).tick, session.clock(time)
        is_alike = isinstance(shown, pd.Timestamp) and (shown.tz is None) == (date.tz is None)
        if not is_alike or abs(shown - date) > self.sample_time * tick:
            session.clock = Clock(date - time * tick, tick)

    def begin(self, time: float, date: pd.Timestamp | None, samples: Mapping[str, Sample]) -> Estimate:
        """Correct the prior, as the first row of a log does."""
        self.set_date(time, None)
        first = next(self.estimator.follow([(time, {tag: sample.value for tag, sample in samples.items()})]))
        self.set_date(time, date)
        return self.estimator.session().estimate(first.record)

    def advance(self, time: float, samples: Mapping[str, Sample]) -> Estimate:
        """Step to `time`. The inputs that are read now are those that have acted since the last step."""
        before = self.time or 0.0
        is_usual = isclose(time - before, self.sample_time, rel_tol=1e-6)
        reached = before + self.sample_time if is_usual else time
        read = {tag: samples[tag] for tag in self.sensors if not isnan(samples[tag].value)}
        late = {tag: (self.stamp(reached - one.age), one.value) for tag, one in read.items() if one.age}
        return self.estimator.step(
            u_prev={tag: samples[tag].value for tag in self.inputs},
            y={tag: sample.value for tag, sample in read.items() if not sample.age},
            dt=None if is_usual else time - before,
            late=late or None,
        )
