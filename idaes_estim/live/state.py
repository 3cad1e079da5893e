"""The state folder. Every cycle goes into the history, which a restart replays from the checkpoint on."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from idaes_estim.errors import EstimationError
from idaes_estim.live.binding import Loop
from idaes_estim.live.journal import Journal
from idaes_estim.live.locks import remove_leftovers, sole_writer
from idaes_estim.live.recorder import Cycle, Recorder
from idaes_estim.live.samples import Sampler
from idaes_estim.live.tracker import Tracker
from idaes_estim.logs import history
from idaes_estim.results.estimate import Estimate

HISTORY, ESTIMATOR, CONTROLLER = "history.sqlite", "estimator.npz", "controller.npz"
# The estimator is saved once a replay would be this long, in cycles or in seconds of work.
_MOST_REPLAYED, _LONGEST_REPLAY = 100, 1.0
_RECALLED = 200  # Cycles from which a restart learns each sensor's rhythm again.


@contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    """Make the state folder, and refuse it to any other service."""
    with sole_writer(folder / ESTIMATOR, shown=folder):
        remove_leftovers(folder / CONTROLLER)
        yield


class State:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._folder = loop, loop.settings.state
        self.tracker = Tracker(loop.estimator, self._folder / ESTIMATOR)
        plant = loop.estimator.config.plant
        roles = dict.fromkeys(plant.tags, history.ESTIMATED) | {"time": history.TIME}
        roles |= dict.fromkeys(self.tracker.sensors, history.SENSOR)
        roles |= {
            tag: history.RAMPED if tag in plant.config.ramped else history.INPUT
            for tag in self.tracker.inputs
        }
        units = plant.units()
        keep = math.ceil(loop.settings.keep_days * 86_400 / loop.period)
        self.recorder = Recorder(
            self._folder / HISTORY,
            {tag: (role, units.get(tag, "")) for tag, role in roles.items()},
            max(keep, _RECALLED),
        )
        self._unsaved, self._replay_seconds = _MOST_REPLAYED, 0.0
        self._dates = None if loop.controller is None else _dates_in(loop.controller.config.value())

    def resume(self, sampler: Sampler, say: Callable[[str], None]) -> Cycle | None:
        """Bring the estimator, the controller and `sampler` to the last cycle, and return that."""
        tracker, controller, last = self.tracker, self._loop.controller, None
        resumed, slack = tracker.resume(say), 1e-3 * tracker.sample_time
        count = self.recorder.count_after((tracker.time or 0.0) + slack) if resumed else 0
        for last in self.recorder.latest_cycles(max(count, _RECALLED)):
            sampler.recall(last.number, last.samples, last.status)
            if tracker.time is not None and last.time > tracker.time + slack:
                # A step that raised then is left out now.
                with suppress(Exception):
                    tracker.advance(last.time, last.samples)
        if tracker.time is not None and (last is None or last.time < tracker.time - slack):
            # The history is new, or could not be written at the end.
            number = round((tracker.time - last.time) / tracker.sample_time) + last.number if last else 0
            last = Cycle(number, tracker.time, (self._folder / ESTIMATOR).stat().st_mtime, {})
        if controller is not None and resumed and (self._folder / CONTROLLER).exists():
            try:
                controller.load(self._folder / CONTROLLER)
            except EstimationError as error:
                controller.reset()
                say(f"{error} The controller starts afresh, from the inputs as they are.")
        return last

    def first_time(self) -> float:
        return float(self._loop.estimator.config.plant.time_set().first())

    def advance(self, cycle: Cycle) -> Estimate:
        """If the controller has schedules by date, the estimator's clock is kept on the calendar."""
        date, started = None, time.perf_counter()
        if self._dates is not None:
            date = pd.Timestamp(datetime.fromtimestamp(cycle.unix_time, self._dates.tz))
        if self.tracker.time is None:
            return self.tracker.begin(cycle.time, date, cycle.samples)
        self.tracker.set_date(cycle.time, date)
        estimate = self.tracker.advance(cycle.time, cycle.samples)
        self._replay_seconds += time.perf_counter() - started
        return estimate

    def record(self, cycle: Cycle | None, number: int, journal: Journal) -> None:
        """A full disk is told, and does not stop the loop. Without a `cycle`, only the events are kept."""
        failures = {}
        try:
            self.recorder.add(number, cycle, journal.unrecorded)
            journal.unrecorded.clear()
        except EstimationError as error:
            failures["the history is not written"] = str(error)
        if cycle is not None:
            self._unsaved += 1
            try:
                if self._loop.controller is not None and cycle.move_status:
                    self._loop.controller.save(self._folder / CONTROLLER)
                if failures or self._unsaved >= _MOST_REPLAYED or self._replay_seconds >= _LONGEST_REPLAY:
                    self._save(cycle)
                    self._unsaved, self._replay_seconds = 0, 0.0
            except EstimationError as error:
                failures["the state is not saved"] = str(error)
        journal.track("disk", failures)

    def _save(self, last: Cycle) -> None:
        """The file is dated with its cycle, for a restart that finds no record of that in the history."""
        self.tracker.save()
        with suppress(OSError):
            os.utime(self._folder / ESTIMATOR, (last.unix_time, last.unix_time))

    def close(self, last: Cycle | None, journal: Journal) -> None:
        try:
            self.record(None, last.number if last else 0, journal)
            if last is not None and self.tracker.time is not None:
                self._save(last)
        finally:
            self.recorder.close()


def _dates_in(option: Any) -> pd.DatetimeIndex | None:
    """The index of the first schedule by date among a block's options."""
    if isinstance(option, pd.Series):
        return option.index if isinstance(option.index, pd.DatetimeIndex) else None
    parts = option.values() if isinstance(option, Mapping) else option if isinstance(option, tuple) else ()
    return next((found for part in parts if (found := _dates_in(part)) is not None), None)
