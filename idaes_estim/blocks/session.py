"""An estimator at work on one compilation of a plant: tags in, labelled results out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import hypot, isnan, nan
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.addresses import locate
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.errors import EstimationError, LogError, listing
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.logs.clock import Clock
from idaes_estim.logs.schema import BoundLog, to_vector
from idaes_estim.model.readout import Readout
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.estimates import Estimates
from idaes_estim.runtime.dead_time import runner_for
from idaes_estim.runtime.inflation import BIASED, NOISY
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.state import Cover, Record, State, Track
from idaes_estim.runtime.stepper import RunnerOptions


class Session:
    def __init__(
        self,
        plant: PlantModelData,
        compilation: Compilation,
        estimator: Estimator,
        method: str,
        options: RunnerOptions | None = None,
        design: str = "",
    ) -> None:
        """`design` marks checkpoints: it is the method, with the options that shape its beliefs."""
        self.design, self.seconds = design or method, plant.seconds_per_time_unit()
        self.plant, self.compilation, self.estimator, self.method = plant, compilation, estimator, method
        tags = estimator.model.tags
        self.places, self.inputs, self.sensors = (
            {tag: i for i, tag in enumerate(names)} for names in (tags.outputs, tags.inputs, tags.measured)
        )
        self.runner, self.clock = runner_for(estimator, float(compilation.reading.first), options), Clock()
        self._unsampled, self._not_given = np.full(len(self.sensors), nan), np.full(len(self.inputs), nan)
        self._readouts: dict[Any, Readout] = {}

    def step(self, u_prev: Mapping[str, Any], y: Mapping[str, Any], dt: float, late: Any = None) -> Estimate:
        u, runner = to_vector("u_prev", u_prev, self.inputs, self._not_given), self.runner
        samples = to_vector("y", y, self.sensors, self._unsampled)
        if isnan(hypot(*u.tolist())) and (unset := np.flatnonzero(np.isnan(u) & np.isnan(runner.u))).size:
            names = listing(list(self.inputs)[i] for i in unset)
            raise LogError(f"u_prev: the input {names} has no value yet. Give it at the first step.")
        if late is None:
            return self.estimate(runner.step_to(runner.time + dt, dt, u, samples))
        return self.estimate(runner.step(u, samples, dt, self._late_samples(late, runner.time + dt)))

    def _late_samples(self, given: Any, now: float) -> list[Late]:
        if not hasattr(given, "items"):
            raise LogError(
                f"late: give a dict of (time sampled, value) by tag, not a {type(given).__name__}."
            )
        found = []
        for tag, entry in given.items():
            several = isinstance(entry, list | tuple) and all(isinstance(e, list | tuple) for e in entry)
            for pair in entry if several else [entry]:
                if not isinstance(pair, list | tuple) or len(pair) != 2:
                    raise LogError(
                        f"late: {tag}: give (time sampled, value), or a list of them, not {entry!r}."
                    )
                value = to_vector("late", {tag: pair[1]}, self.sensors, self._unsampled)[self.sensors[tag]]
                time = self.clock.time_of(pair[0], f"late: the time of {tag}")
                if time > now + self.runner.history.slack(now):
                    raise LogError(
                        f"late: {tag} was sampled at {pair[0]}, which is after this step's time, "
                        f"{self.clock(now)}. Give (time sampled, value), on the clock of `estimate.time`."
                    )
                if not isnan(value):
                    found.append(Late(self.sensors[tag], time, float(value)))
        return found

    def estimate(self, record: Record) -> Estimate:
        runner = self.runner
        time = self.clock(runner.time)
        return Estimate(self, record, time, runner.u)

    def run(
        self,
        log: pd.DataFrame,
        tick: Callable[[], object] | None,
        resume: bool = False,
        ages: Mapping[str, float] | None = None,
        observer: Callable[[Record], object] | None = None,
    ) -> Estimates:
        bound, runner = BoundLog(self.plant.schema(), log), self.runner
        bound.require([*self.inputs, *self.sensors])
        resume = resume and runner.started
        clock, times = bound.clock, bound.times
        if resume:
            own = self.clock.time_of(bound.frame.index, "the log's first time")
            if isinstance(clock.tick, pd.Timedelta):
                clock, times = self.clock, own
        samples = bound.values(list(self.sensors))
        arriving = bound.take_late(list(self.sensors), times, samples, self.usual_ages(ages or {}))
        seen = int(np.searchsorted(times, runner.time + runner.history.slack(runner.time))) if resume else 0
        if seen == len(times):
            raise LogError(
                f"the log ends at {bound.frame.index[-1]}, and the estimator is already at "
                f"{clock(runner.time)}. Give newer rows, or start from the prior instead of resuming."
            )
        inputs = bound.held_inputs(list(self.inputs), slice(seen, None), runner.u if resume else None)
        late = {k - seen: some for k, some in arriving.items() if k >= seen}
        if seen:
            earlier = [sample for k, some in arriving.items() if k < seen for sample in some]
            if added := self._added_since(times[:seen], samples[:seen], earlier):
                late[0] = added + late.get(0, [])
        self.clock, samples = clock, samples[seen:]
        given = bound.values(list(self.inputs))[seen:]
        start = runner.state._replace(applied=runner.u.tolist()) if resume else None
        track = runner.run(times[seen:], given, samples, tick, late, resume, observer)
        estimates = self.estimates(
            bound.frame.index[seen:], track, inputs, samples, times[seen:], late, start
        )
        estimates.units["time"] = bound.units.get("time", estimates.units["time"])
        return estimates

    def usual_ages(self, given: Mapping[str, float]) -> Vector:
        ages = to_vector("ages", given, self.sensors, np.zeros(len(self.sensors)))
        if wrong := [tag for tag, i in self.sensors.items() if not 0 <= ages[i] < np.inf]:
            raise LogError(f"ages: {wrong[0]} is {given[wrong[0]]}. Give a time from zero up.")
        return ages

    def _added_since(self, times: Vector, samples: Matrix, late: list[Late]) -> list[Late]:
        """The samples in rows already dealt with that were not there then, as a lab's results are not."""
        history = self.runner.history
        first = int(np.searchsorted(times, history.stretches[0].start.time - history.slack(times[-1])))
        rows, sensors = np.nonzero(~np.isnan(samples[first:]))
        logged = map(
            Late, sensors.tolist(), times[first:][rows].tolist(), samples[first:][rows, sensors].tolist()
        )
        return [
            sample
            for sample in (*logged, *late)
            if history.reaches(sample.time) and isnan(history.reading(sample.sensor, sample.time))
        ]

    def estimates(
        self,
        index: pd.Index,
        track: Track,
        inputs: Matrix,
        samples: Matrix,
        times: Vector,
        late: Mapping[int, Sequence[Late]] | None = None,
        start: State | None = None,
    ) -> Estimates:
        """`track` is that of a run with these data, from the prior or else from `start`."""

        def as_stated() -> Estimates:
            runner = runner_for(self.estimator, times[0], replace(self.runner.options, inflation=False))
            if start is not None:
                runner.restore(start._replace(doubts=start.doubts._replace(inflations={})), [])
            again = runner.run(times, inputs, samples, late=late, resume=start is not None)
            return self.estimates(index, again, inputs, samples, times)

        was_inflated = any(BIASED in status or NOISY in status for status in set(track.status))
        tags, inputs, input_std = [*self.places, *self.inputs], inputs.copy(), np.zeros(inputs.shape)
        for place, (held, std) in track.unknown_inputs.items():
            inputs[place], input_std[place] = held, std
        return Estimates(
            mean=pd.DataFrame(np.hstack([track.mean, inputs]), index, tags, copy=False),
            std=pd.DataFrame(np.hstack([track.std, input_std]), index, tags, copy=False),
            status=pd.Series(track.status, index, name="status"),
            ok=pd.Series(track.ok, index, name="ok"),
            samples=pd.DataFrame(samples, index, list(self.sensors), copy=True),
            innovations=pd.DataFrame(track.innovation, index, list(self.sensors)),
            innovation_std=pd.DataFrame(track.innovation_std, index, list(self.sensors)),
            inputs=list(self.inputs),
            units=self.plant.units(),
            method=self.method,
            screened=self.runner.options.screening,
            as_stated=as_stated if was_inflated else None,
        )

    def moments(self, record: Record, name: object) -> tuple[float, float]:
        """The mean and standard deviation of any component."""
        key = name if isinstance(name, str) else self.plant.identify(name)
        if key not in self._readouts:
            self._readouts[key] = self.compilation.readout([self.plant.identify(name)])
        mean, std = (record.cover or Cover()).moments(self.estimator, record.belief, self._readouts[key])
        return float(mean[0]), float(std[0])

    def write(self, belief: AnyBelief, t: float | None) -> None:
        reading, sliced = self.compilation.reading, self.compilation.slice
        t = reading.first if t is None else t
        if t not in reading.time:
            raise EstimationError(
                f"to_flowsheet: {t} is not one of the flowsheet's time points, {listing(reading.time)}."
            )
        values = self.estimator.model.everything.values(self.estimator.point(belief))[1]
        for address, place in sliced.places.items():
            try:
                element = locate(reading.model, address, t)
            except KeyError:
                continue
            value = float(sliced.in_flowsheet_unit(address, values[place]))
            if element.is_variable_type():
                element.set_value(value, skip_validation=True)
            else:
                element.set_value(value)
