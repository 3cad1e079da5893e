"""An identified model run online."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.errors import EstimationError, LogError, TagError, listing
from idaes_estim.identification.forecast import Forecast
from idaes_estim.identification.forecaster import OK, Forecaster, Outlook, summarise
from idaes_estim.identification.model import SwitchedModel
from idaes_estim.identification.resampling import Sampling, signals_of
from idaes_estim.logs import tidy_log
from idaes_estim.logs.codes import are_codes
from idaes_estim.logs.frame import stated_units
from idaes_estim.logs.schema import Schema, to_vector
from idaes_estim.logs.units import seconds_in

Identified = TypeVar("Identified")

ONE_STEP, FREE_RUN = "one step ahead", "free run"
# An error code is not believed this many standard deviations from its tag's mean in training.
_FAR = 20


@dataclass(frozen=True)
class Reading:
    """One sample's forecast, made without its output, and the mode, judged with it if it was given.

    Unless `ok`, the numbers are NaN, `mode` is None, and `status` says why.
    """

    tag: str
    mean: float
    spread: float
    lower: float
    upper: float
    mode: int | None
    probabilities: tuple[float, ...]
    status: str

    @property
    def ok(self) -> bool:
        return self.status == OK

    def __getitem__(self, tag: str) -> float:
        self._check(tag)
        return self.mean

    def std(self, tag: str | None = None) -> float:
        self._check(tag or self.tag)
        return self.spread

    def _check(self, tag: str) -> None:
        if tag != self.tag:
            raise TagError(f"This soft sensor forecasts {self.tag!r}, not {tag!r}.")


class SoftSensor(Generic[Identified]):
    """Made by `Identification.soft_sensor`. It has the estimators' `step` and `run`."""

    def __init__(
        self,
        model: SwitchedModel,
        sampling: Sampling,
        units: Mapping[str, str],
        level: float,
        forgetting: float | None,
        identified_with: Callable[[SwitchedModel], Identified],
    ) -> None:
        if not (isinstance(level, float) and 0 < level < 1):
            raise EstimationError(f"level is a share between 0 and 1, such as 0.95, not {level!r}.")
        self._model, self._sampling, self._units = model, sampling, units
        self._level, self._forgetting, self._identified_with = level, forgetting, identified_with
        self._structure, self._scaling = model.structure, model.scaling
        self.reset()

    def reset(self) -> None:
        """Forget every sample, and all that was learnt from them."""
        self._forecaster = Forecaster(self._model, self._forgetting)
        # Row i holds the scaled inputs of i samples before the latest.
        self._inputs = np.full((self._structure.memory + 1, len(self._structure.inputs)), np.nan)

    @property
    def identified(self) -> Identified:
        """The identification with the parameters as they are now, to read or to save."""
        return self._identified_with(self._forecaster.model)

    def forecast(
        self, *, u_prev: Mapping[str, float] | None = None, u: Mapping[str, float] | None = None
    ) -> Reading:
        """The next sample's forecast, without moving on. The arguments are those of `step`."""
        outlook = self._outlook(self._inputs_with(u_prev, u))
        return self._reading(outlook, outlook.weights)

    def step(
        self,
        *,
        u_prev: Mapping[str, float] | None = None,
        y: Mapping[str, float] | None = None,
        u: Mapping[str, float] | None = None,
    ) -> Reading:
        """Advance one sample. `u_prev` holds the inputs applied since the last, and `y` any measured output.

        `u` holds this sample's own inputs. Those with no delay need it. It stands in for the next `u_prev`.
        """
        inputs = self._inputs_with(u_prev, u)
        measured = self._screened(_values("y", y, [self._structure.output]), slice(1))[0]
        outlook = self._outlook(inputs)
        weights = self._forecaster.absorb(
            outlook, (measured - self._scaling.centre[0]) / self._scaling.std[0]
        )
        self._inputs = inputs
        return self._reading(outlook, weights)

    def run(self, log: pd.DataFrame) -> Forecast:
        """Start afresh and step along a log, from whose last row `step` goes on.

        The forecasts never see their own row's output, but the modes do: they are the current modes.
        """
        return self.along(log, ONE_STEP, current_modes=True)

    def along(
        self,
        log: pd.DataFrame,
        kind: str,
        *,
        current_modes: bool = False,
        modes: Any = None,
        start: Any = None,
    ) -> Forecast:
        """What `run`, `predict` and `simulate` share."""
        log, structure = tidy_log(log), self._structure
        index, own, stated = log.index, self._units.get("time"), stated_units(log).get("time")
        if own and stated and index.dtype.kind == "f":
            index = index / Schema(1.0, seconds_in(own)).clock(0.0, stated).tick
        places = self._sampling.places(index, structure.memory)
        signals = self._screened(signals_of(log, structure, places, self._units), slice(None))
        known = np.full(len(signals), -1)
        if modes is not None:
            known[places] = labels_for(modes, log.index, "mode", self._model.n_modes)
        measured = pd.Series(signals[places, 0], log.index, name=structure.output)
        if kind == FREE_RUN and (start is not None or measured.isna().all()):
            lead = _lead_in(signals[0], structure.memory, start)
            signals, places = np.vstack([lead, signals]), places + len(lead)
            known = np.append(np.full(len(lead), known[0]), known)
        self.reset()
        scaled = self._scaling.apply(signals)
        statuses, (weights, means, variances, current) = self._forecaster.sweep(
            scaled, known, kind == FREE_RUN
        )
        latest = scaled[: -len(self._inputs) - 1 : -1, 1:]
        self._inputs[: len(latest)] = latest
        mean, std, lower, upper = self._summary(weights[places], means[places], variances[places])
        series = [pd.Series(values, log.index, name=structure.output) for values in (mean, std, lower, upper)]
        probabilities = pd.DataFrame((current if current_modes else weights)[places], log.index)
        status = pd.Series(statuses[places], log.index, name="status", dtype=str)
        return Forecast(kind, self._level, *series, measured, probabilities, status, self._units)  # type: ignore[call-arg]

    def _screened(self, values: Matrix, tags: slice) -> Matrix:
        """With NaN for error codes. The last axis holds those `tags` of the output and the inputs."""
        centre, reach = self._scaling.centre[tags], _FAR * self._scaling.std[tags]
        if not (coded := are_codes(values, centre - reach, centre + reach)).any():
            return values
        names = np.array([self._structure.output, *self._structure.inputs])[tags]
        affected = listing(names[np.atleast_2d(coded).any(axis=0)])
        warnings.warn(f"{affected}: error codes such as {values[coded][0]:g} count as missing.", stacklevel=3)
        return np.where(coded, np.nan, values)

    def _inputs_with(self, u_prev: Mapping[str, float] | None, u: Mapping[str, float] | None) -> Matrix:
        structure, scaling = self._structure, self._scaling
        inputs = np.roll(self._inputs, 1, axis=0)
        for name, given, row in (("u", u, 0), ("u_prev", u_prev, 1)):
            values = self._screened(_values(name, given, structure.inputs), slice(1, None))
            values = (values - scaling.centre[1:]) / scaling.std[1:]
            inputs[row : row + 1] = np.where(np.isnan(values) & (row > 0), inputs[row : row + 1], values)
        for tag, delay in zip(structure.inputs, structure.delay, strict=True):
            if not delay and tag not in (u or {}):
                raise LogError(f"{tag!r} acts without delay, so give its value at this sample in `u`.")
        return inputs

    def _outlook(self, inputs: Matrix) -> Outlook:
        return self._forecaster.outlook(inputs[self._structure.input_terms])

    def _summary(self, weights: Matrix, means: Matrix, variances: Matrix) -> Matrix:
        scaling = self._scaling
        return summarise(weights, scaling.output(means), variances * scaling.std[0] ** 2, self._level)

    def _reading(self, outlook: Outlook, weights: Vector) -> Reading:
        tag, nan = self._structure.output, float("nan")
        if outlook.status != OK:
            return Reading(tag, nan, nan, nan, nan, None, (nan,) * len(weights), outlook.status)
        summary = self._summary(outlook.weights[None], outlook.means[None], outlook.variances[None])
        mean, std, lower, upper = summary[:, 0].tolist()
        return Reading(tag, mean, std, lower, upper, int(weights.argmax()), tuple(weights.tolist()), OK)


def _values(argument: str, given: Mapping[str, float] | None, tags: Sequence[str]) -> Vector:
    """In the order of `tags`, with NaN for what is absent or infinite."""
    places = {tag: i for i, tag in enumerate(tags)}
    values = to_vector(argument, {} if given is None else given, places, np.full(len(tags), np.nan))
    return np.where(np.isinf(values), np.nan, values)


def _lead_in(first: Vector, memory: int, start: Any) -> Matrix:
    """Rows that hold the first inputs: at the output `start`, or else until the model has settled."""
    if start is not None and not (isinstance(start, Real) and np.isfinite(float(start))):
        raise EstimationError(f"start is the output's value before the first row, not {start!r}.")
    return np.tile(
        np.append(np.nan if start is None else float(start), first[1:]),
        (2000 if start is None else memory, 1),
    )


def labels_for(given: Any, index: pd.Index, argument: str, modes: int) -> Indices:
    """One mode, or one for each row, with -1 where it is missing. A Series on the log's times is aligned."""
    try:
        if isinstance(given, pd.Series) and (index.isin(given.index).all() or given.index.isin(index).all()):
            given = given.reindex(index)
        values = pd.Series(given if np.ndim(given) == 0 else np.asarray(given), index).astype("Float64")
    except (ValueError, TypeError):
        raise LogError(
            f"{argument} must be a number, or one for each of the log's {len(index)} rows."
        ) from None
    if len(wrong := values[values.notna() & ~values.isin(range(modes))].dropna()):
        raise LogError(f"{argument} holds {wrong.iloc[0]:g}, but modes are numbered from 0 to {modes - 1}.")
    return values.fillna(-1).to_numpy(dtype=np.intp)
