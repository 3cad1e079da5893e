"""An estimator at work on one compilation of a plant: tags in, labelled results out."""

from collections.abc import Callable, Mapping
from math import nan
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.binding import BoundLog, Clock
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.addresses import locate
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.errors import EstimationError, LogError, TagError, listing, suggestion
from idaes_estim.estimators.base import Estimator, spread_of
from idaes_estim.estimators.tracker import Record, Track, Tracker
from idaes_estim.model.readout import Readout
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.estimates import Estimates


def to_vector(what: str, given: Mapping[str, Any], places: Mapping[str, int], default: Vector) -> Vector:
    """Values by tag, in the order of `places`. An absent tag, None or NaN leaves the default."""
    vector = default.copy()
    try:
        items = given.items()
    except AttributeError:
        raise LogError(f"{what}: give a dict by tag, not a {type(given).__name__}.") from None
    for tag, value in items:
        try:
            place = places[tag]
            if value is not None and value is not pd.NA and value == value:
                vector[place] = value
        except KeyError:
            raise TagError(f"{what}: {tag!r} is not one of its tags. {suggestion(tag, places)}") from None
        except (TypeError, ValueError):
            raise LogError(f"{what}: {tag} is {value!r}, which is not a number.") from None
    return vector


class Session:
    def __init__(
        self, plant: PlantModelData, compilation: Compilation, estimator: Estimator, method: str
    ) -> None:
        self.plant, self.compilation, self.estimator, self.method = plant, compilation, estimator, method
        tags = estimator.model.tags
        self.places, self.inputs, self.sensors = (
            {tag: i for i, tag in enumerate(names)} for names in (tags.outputs, tags.inputs, tags.measured)
        )
        self.tracker, self.clock = Tracker(estimator, float(compilation.reading.first)), Clock()
        self._unsampled = np.full(len(self.sensors), nan)
        self._readouts: dict[Any, Readout] = {}

    def step(self, u_prev: Mapping[str, Any], y: Mapping[str, Any], dt: float) -> Estimate:
        u = to_vector("u_prev", u_prev, self.inputs, self.tracker.u)
        samples = to_vector("y", y, self.sensors, self._unsampled)
        if (total := u.dot(u)) != total:
            unset = [tag for tag, i in self.inputs.items() if np.isnan(u[i])]
            raise LogError(f"u_prev: the input {listing(unset)} has no value yet. Give it at the first step.")
        return self.estimate(self.tracker.step(u, samples, dt))

    def estimate(self, record: Record) -> Estimate:
        tracker = self.tracker
        time = self.clock(tracker.time)
        return Estimate(
            self, record.belief, time, tracker.u, record.mean, record.std, record.ok, record.status
        )

    def run(self, log: pd.DataFrame, tick: Callable[[], Any] | None) -> Estimates:
        bound = BoundLog(self.plant, log)
        bound.require([*self.inputs, *self.sensors])
        inputs, samples = bound.held_inputs(list(self.inputs)), bound.values(list(self.sensors))
        self.clock = bound.clock
        return self.estimates(
            bound.frame.index, self.tracker.run(bound.times, inputs, samples, tick), inputs, samples
        )

    def estimates(self, index: pd.Index, track: Track, inputs: Matrix, samples: Matrix) -> Estimates:
        tags = [*self.places, *self.inputs]
        return Estimates(
            mean=pd.DataFrame(np.hstack([track.mean, inputs]), index, tags, copy=False),
            std=pd.DataFrame(np.hstack([track.std, np.zeros(inputs.shape)]), index, tags, copy=False),
            status=pd.Series(track.status, index, name="status"),
            ok=pd.Series(track.ok, index, name="ok"),
            samples=pd.DataFrame(samples, index, list(self.sensors)),
            innovations=pd.DataFrame(track.innovation, index, list(self.sensors)),
            innovation_std=pd.DataFrame(track.innovation_std, index, list(self.sensors)),
            inputs=list(self.inputs),
            units=self.plant.units(),
            method=self.method,
        )

    def carry_over(self, old: "Session") -> None:
        """Go on from where `old` is, on an earlier compilation. Variables are matched by name."""
        if np.isnan(old.tracker.u).any() and old.tracker.time == old.compilation.reading.first:
            return
        point, cov = old.estimator.to_gaussian(old.tracker.belief)
        _, values, slopes = old.estimator.model.everything.linearize(point)
        model, names = self.estimator.model, old.estimator.model.variables.names
        start, prior = self.estimator.prior.point, self.estimator.prior.cov
        known = {name: i for i, name in reversed(list(enumerate(names)))}
        source = np.array([known.get(name, -1) for name in model.state_names(start.chart)])
        kept, scale = source >= 0, start.chart.scale
        change = np.where(kept[:, None], slopes[source] / scale[:, None], 0.0)
        cov = change @ cov @ change.T + np.where(np.outer(~kept, ~kept), prior, 0.0)
        moved = start.moved_to(np.where(kept, values[source] / scale, start.x))
        moved.u = np.array(
            [point.u[old.inputs[tag]] if tag in old.inputs else start.u[i] for tag, i in self.inputs.items()]
        )
        self.tracker.belief = self.estimator.from_gaussian(moved, cov)
        self.tracker.u = np.array(
            [old.tracker.u[old.inputs[tag]] if tag in old.inputs else nan for tag in self.inputs]
        )
        self.tracker.time, self.clock = old.tracker.time, old.clock

    def moments(self, belief: Any, name: Any) -> tuple[float, float]:
        """The mean and standard deviation of any component."""
        key = name if isinstance(name, str) else self.plant.identify(name)
        if key not in self._readouts:
            self._readouts[key] = self.compilation.readout([self.plant.identify(name)])
        point, cov = self.estimator.to_gaussian(belief)
        _, values, slopes = self._readouts[key].linearize(point)
        return float(values[0]), float(spread_of(slopes, cov)[0])

    def write(self, belief: Any, t: float | None) -> None:
        reading, sliced = self.compilation.reading, self.compilation.slice
        t = reading.first if t is None else t
        if t not in reading.time:
            raise EstimationError(
                f"to_flowsheet: {t} is not one of the flowsheet's time points, {listing(reading.time)}."
            )
        values = self.estimator.model.everything.values(self.estimator.to_gaussian(belief)[0])[1]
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
