"""A log as evenly spaced samples of an identified model's signals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.errors import LogError
from idaes_estim.identification.structure import Structure
from idaes_estim.logs.schema import BoundLog, Schema

# Samples missing from a gap are filled in up to this many beyond the model's memory.
_LONGEST_FILL = 25


def steps_of(index: pd.Index) -> Vector:
    """In seconds, for dates and durations."""
    steps = index[1:] - index[:-1]
    return np.asarray(steps.total_seconds() if isinstance(steps, pd.TimedeltaIndex) else steps, dtype=float)


@dataclass(frozen=True)
class Sampling:
    """Each row is one sample, unless it comes more than `max_gap` after the last."""

    sample_time: float
    max_gap: float
    even: bool
    in_seconds: bool

    @classmethod
    def of(cls, index: pd.Index, max_gap: float | None = None) -> "Sampling":
        steps = steps_of(index) if len(index) > 1 else np.ones(1)
        usual = float(np.quantile(steps, 0.5, method="lower"))
        even = bool(np.mean(np.abs(steps / usual - np.maximum(np.round(steps / usual), 1)) < 0.15) > 0.85)
        return cls(usual, max_gap or usual * (1.5 if even else 10), even, index.dtype.kind in "Mm")

    @property
    def step(self) -> float | pd.Timedelta:
        """The sample time, in a form that adds to the log's times."""
        return pd.Timedelta(seconds=self.sample_time) if self.in_seconds else self.sample_time

    def places(self, index: pd.Index, memory: int) -> Indices:
        """Each row's sample number."""
        own = Sampling.of(index)
        if own.in_seconds != self.in_seconds:
            return own.places(index, memory)
        if self.even and len(index) > 5 and abs(own.sample_time / self.sample_time - 1) > 0.15:
            raise LogError(
                f"The log's rows are {own.sample_time:g} apart, but the model's sample time is "
                f"{self.sample_time:g}. Resample the log, or identify a model at its rate."
            )
        steps = steps_of(index)
        spans = np.round(steps / self.sample_time) if self.even else np.inf
        spans = np.where(steps > self.max_gap, np.clip(spans, 2, memory + _LONGEST_FILL), 1)
        return np.append(0, np.cumsum(spans)).astype(np.intp)


def bind(
    log: pd.DataFrame, names: Sequence[str], units: Mapping[str, str] | None = None, optional: int = 0
) -> BoundLog:
    """A tidy log that has a column for each of `names`, the first `optional` aside."""
    # Rows are placed by `Sampling`, so the schema's own clock only has to accept any times.
    dated = log.index.dtype.kind in "Mm"
    bound = BoundLog(Schema(1.0, 1.0 if dated else None, dict(units or {}), tags=names), log)
    bound.require(names[optional:])
    return bound


def signals_of(
    log: pd.DataFrame, structure: Structure, places: Indices, units: Mapping[str, str] | None = None
) -> Matrix:
    """The output and the inputs in `units`, with NaN for all that is missing. The output may be absent."""
    names = [structure.output, *structure.inputs]
    signals = np.full((places[-1] + 1, len(names)), np.nan)
    signals[places] = bind(log, names, units, optional=1).values(names)
    signals[~np.isfinite(signals)] = np.nan
    return signals
