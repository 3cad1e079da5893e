"""A log's columns and times in a network's terms, where there is no plant to bind them to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import LogError, listing
from idaes_estim.logs import match_columns, tidy_log

# A step may be off a whole number of samples by this part of one, and the usual step by this share.
JITTER, _DRIFT = 0.25, 0.03


@dataclass(frozen=True)
class Terms:
    """`seconds` are those in one unit of time, if that is known. `units` has one for "time" too."""

    sample_time: float
    seconds: float | None = None
    units: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)


def check_step(dt: float, sample_time: float) -> None:
    if abs(dt / sample_time - max(round(dt / sample_time), 1)) > JITTER:
        raise LogError(
            f"dt: the network was trained for a sample time of {sample_time:g}, and cannot step by {dt:g}. "
            "Step by a whole number of samples, or train a network for that sample time."
        )


def check_spacing(steps: Vector, sample_time: float) -> None:
    """Refuse a log whose usual step, in samples, is not one."""
    if len(steps) < 3:
        return
    usual = float(np.quantile(steps, 0.5, method="lower"))
    single = steps[np.abs(steps - 1) < 2 * JITTER]
    # Jitter averages out, and a different sample time does not.
    allowed = _DRIFT + 3 * single.std() / len(single) ** 0.5 if len(single) else 0.0
    if len(single) < len(steps) / 3 or abs(single.mean() - 1) > allowed:
        raise LogError(
            f"the log's rows are {usual * sample_time:.4g} apart, but the network was trained for a sample "
            f"time of {sample_time:g}. Resample the log, or train a network for that sample time."
        )


def conversion(stated: str | None, own: str | None) -> tuple[float, float]:
    """The factor and offset from a log's unit to the network's."""
    if stated and own and stated != own:
        from idaes_estim.compiler.units import between

        if found := between(stated, own):
            return found.factor, found.offset
    return 1.0, 0.0


class Columns:
    """A tidy log that has a column for each of the `tags`."""

    def __init__(self, log: pd.DataFrame, terms: Terms, tags: Sequence[str], what: str = "the log") -> None:
        self._frame, self._terms, self._what = tidy_log(log), terms, what
        self.index, self.stated, columns = (
            self._frame.index,
            log.attrs.get("units", {}),
            list(self._frame.columns),
        )
        self.found = match_columns(columns, tags, terms.aliases)
        if missing := [tag for tag in tags if tag not in self.found]:
            raise LogError(
                f"{what} has no column for {listing(missing)}; its columns are {listing(columns, 20)}. "
                f"Name the right one, as in read_log(..., columns={{'column': {missing[0]!r}}}) or "
                f"--column 'column={missing[0]}'."
            )

    def values(self, tags: Sequence[str]) -> Matrix:
        values = np.empty((len(self.index), len(tags)))
        for i, tag in enumerate(tags):
            factor, offset = conversion(self.stated.get(self.found[tag]), self._terms.units.get(tag))
            values[:, i] = factor * self._frame[self.found[tag]].to_numpy() + offset
        return values

    def held(self, tags: Sequence[str]) -> Matrix:
        """An input keeps its last value until the log gives another."""
        values = self.values(tags)
        if unset := [tag for tag, first in zip(tags, values[0], strict=True) if np.isnan(first)]:
            raise LogError(
                f"the input {listing(unset)} has no value at the start of {self._what} (time "
                f"{self.index[0]}). Fill it in, or start at a row that has one."
            )
        return pd.DataFrame(values).ffill().to_numpy()

    def times(self) -> tuple[Vector, Any]:
        """In the network's unit, and what one such unit is on the log's clock."""
        if self.index.dtype.kind not in "Mm":
            factor = conversion(self.stated.get("time"), self._terms.units.get("time"))[0]
            return self.index.to_numpy(dtype=float) * factor, 1 / factor
        if self._terms.seconds is None:
            raise LogError(
                f"the times of {self._what} are dates or durations, but the network was trained on plain "
                "numbers with no unit. Give times as numbers, in the unit of training."
            )
        tick = pd.Timedelta(seconds=self._terms.seconds)
        return ((self.index - self.index[0]) / tick).to_numpy(dtype=float), tick


class NetworkLog(Columns):
    """A log to run a network on. `steps` are the samples between its rows."""

    def __init__(
        self, log: pd.DataFrame, terms: Terms, inputs: Sequence[str], measured: Sequence[str]
    ) -> None:
        super().__init__(log, terms, [*inputs, *measured])
        others = [column for column in self._frame if column not in self.found.values()]
        ages = match_columns(others, [f"{tag}_age" for tag in measured]).values()
        if late := [column for column in ages if self._frame[column].fillna(0).any()]:
            raise LogError(
                f"{listing(late)} marks late samples, which a network cannot apply by itself. Move them to "
                "the rows at which they were taken, or run the network in an ie.NeuralLOX block."
            )
        times, self.tick = self.times()
        self.steps = np.diff(times) / terms.sample_time
        check_spacing(self.steps, terms.sample_time)
