"""Following rows one at a time, in whatever order they arrive."""

from collections.abc import Iterable, Iterator, Mapping
from math import isnan, nan
from typing import Any

import numpy as np

from idaes_estim.blocks.session import Session
from idaes_estim.errors import LogError, listing
from idaes_estim.logs.columns import split_unit
from idaes_estim.logs.schema import AGE, checked_age, no_column, to_vector
from idaes_estim.logs.units import Conversion
from idaes_estim.results.estimate import Estimate
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.state import Record

LATE_INPUT = "late input, set aside"
# So many past times running that contradict the earlier rows are no corrections, but a clock set back.
_MOST_DISPUTED = 10


def follow(
    session: Session,
    rows: Iterable[tuple[Any, Mapping[str, float]]],
    units: Mapping[str, str],
    ages: Mapping[str, float],
) -> Iterator[Estimate]:
    """The present estimate after each row that brings something new."""
    follower = _Follower(session, units, ages)
    for time, values in rows:
        record = follower.take(time, values)
        if record is not None:
            yield session.estimate(record)
    if (record := follower.finish()) is not None:
        yield session.estimate(record)


class _Follower:
    def __init__(self, session: Session, units: Mapping[str, str], ages: Mapping[str, float]) -> None:
        self._units, self._usual_ages = units, session.usual_ages(ages)
        self._session, self._runner = session, session.runner
        self._schema = session.plant.schema()
        self._names = [*session.inputs, *session.sensors, *(tag + AGE for tag in session.sensors)]
        self._places = {name: i for i, name in enumerate(self._names)}
        self._columns: dict[str, tuple[str, Conversion] | None] = {}
        self._sized: set[str] = set()
        # After a restart, a feed often begins with rows that were dealt with before it.
        self._catching_up = self._runner.started
        self._latest: Record | None = None
        self._disputed_times: set[float] = set()
        self._withheld: list[Late] = []
        self._given = self._runner.u  # The inputs that came with the present row.

    def take(self, stamp: Any, values: Mapping[str, float]) -> Record | None:
        session, runner = self._session, self._runner
        if not self._columns and (not runner.started or isinstance(session.clock.origin, float)):
            clock = self._schema.clock(stamp, self._units.get("time"))
            if runner.started:
                session.clock.time_of(stamp, "a row's time")
            session.clock = clock
        u, y, ages = self._split(values)
        ages = np.where(np.isnan(ages), self._usual_ages, ages)
        if not runner.started:
            runner.reset(session.clock.time_of(stamp, "a row's time"))
        time = session.clock.time_of(stamp, "a row's time")
        slack, late = runner.history.slack(time), []
        for tag, i in session.sensors.items():
            if not isnan(y[i]) and checked_age(ages[i], tag, stamp) > 0:
                late.append(Late(i, time - float(ages[i]), float(y[i])))
                y[i] = nan
        if runner.started and time <= runner.time + slack:
            late += [Late(i, time, value) for i, value in enumerate(y.tolist()) if not isnan(value)]
            is_present = time >= runner.time - slack
            if not is_present and self._is_withheld(stamp, time, late, u):
                return None
            return self._look_back(self._release() + late if is_present else late, u, is_present)
        if runner.started and np.isnan(runner.u).any():
            unset = [tag for tag, i in session.inputs.items() if np.isnan(runner.u[i])]
            raise LogError(
                f"the input {listing(unset)} has no value before time {stamp}. Send it with the first row, "
                "or name its column, as in --column 'column=" + unset[0] + "'."
            )
        if runner.started and len(values) > 1 and "time" not in self._sized:
            self._schema.check_size("time", "time", self._units.get("time"), np.array([time - runner.time]))
            self._sized.add("time")
        late, self._catching_up = self._release() + late, False
        record = runner.step_to(time, time - runner.time, runner.model.input_between(self._given, u), y)
        runner.u, self._given = np.where(np.isnan(u), runner.u, u), u
        self._latest = runner.amend(late, record) if late else record
        return self._latest

    def finish(self) -> Record | None:
        """Apply the corrections that were still waiting when the rows ended."""
        late = self._release()
        return self._look_back(late, np.full(len(self._session.inputs), nan), False) if late else None

    def _is_withheld(self, stamp: Any, time: float, late: list[Late], u: np.ndarray) -> bool:
        """Whether a past row waits for a present one, since it may come from a clock that was set back."""
        history = self._runner.history
        known = [(history.reading(s.sensor, s.time), s.value) for s in late if history.reaches(s.time)]
        has_inputs = not np.isnan(u).all()
        if any(old != new and not isnan(old) for old, new in known):
            self._disputed_times.add(time)
        elif any(old == new for old, new in known):
            self._disputed_times.clear()
            return False
        elif has_inputs and not self._catching_up:
            self._disputed_times.add(time)
        else:
            return False
        if len(self._disputed_times) >= _MOST_DISPUTED:
            raise LogError(
                f"the rows' time has gone back to {stamp}, and the estimator is at "
                f"{self._session.clock(self._runner.time)}. If the logger's clock has started again, start "
                "from the prior, with a new checkpoint."
            )
        # A lone correction counts at once.
        if self._catching_up or len(self._disputed_times) == 1:
            return False
        self._withheld += late
        return True

    def _release(self) -> list[Late]:
        withheld, self._withheld = self._withheld, []
        self._disputed_times.clear()
        return withheld

    def _look_back(self, late: list[Late], u: np.ndarray, is_present: bool) -> Record | None:
        runner, history = self._runner, self._runner.history
        if self._catching_up:
            late = [s for s in late if history.reaches(s.time) and isnan(history.reading(s.sensor, s.time))]
        else:
            late = [
                s for s in late if not history.reaches(s.time) or history.reading(s.sensor, s.time) != s.value
            ]
        changed = [tag for tag, i in self._session.inputs.items() if not isnan(u[i]) and u[i] != runner.u[i]]
        if is_present:
            runner.u, self._given = (np.where(np.isnan(u), old, u) for old in (runner.u, self._given))
        elif self._catching_up:
            changed = []
        if not late and not changed:
            return None
        failed = self._latest is not None and not self._latest.ok
        record = runner.amend(late, self._latest if failed else None)
        if not is_present:
            record.status += "".join(f"; {tag}: {LATE_INPUT}" for tag in changed)
        return record

    def _split(self, values: Mapping[str, float]) -> list[np.ndarray]:
        """The row's inputs, readings and ages, in the tags' units."""
        session = self._session
        if not values.keys() <= self._columns.keys():
            self._meet(list(values))
        known = {column: found for column in values if (found := self._columns[column])}
        by_name = {name: values[column] for column, (name, _) in known.items()}
        row = to_vector("a row", by_name, self._places, np.full(len(self._names), nan))
        for column, (name, conversion) in known.items():
            if name in self._schema.sizes and name not in self._sized:
                stated = self._units.get(column, split_unit(column)[1])
                if self._schema.check_size(name, column, stated, row[[self._places[name]]]):
                    self._sized.add(name)
            row[self._places[name]] = conversion.to_tag(row[self._places[name]])
        return np.split(row, [len(session.inputs), len(session.inputs) + len(session.sensors)])

    def _meet(self, columns: list[str]) -> None:
        session, schema, is_first = self._session, self._schema, not self._columns
        every = list(dict.fromkeys([*self._columns, *columns]))
        found = schema.columns(every)
        # A row of a long log holds one tag, so only a wide one can show that a column is missing.
        missing = [tag for tag in (*session.inputs, *session.sensors) if tag not in found]
        if is_first and len(columns) > 1 and missing:
            error = no_column(missing, columns, sensors=list(session.sensors))
            raise LogError(f"{error} One whose first cell is text does not count.")
        self._columns = dict.fromkeys(every)
        for name, column in found.items():
            stated = self._units.get(column, split_unit(column)[1])
            if name not in self._places:
                continue
            if name in schema.tags:
                conversion = schema.conversion(name, column, stated)
            else:
                conversion = Conversion(factor=schema.age_factor(session.clock, column, stated))
            self._columns[column] = name, conversion
