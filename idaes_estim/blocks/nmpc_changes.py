"""Set points and disturbances given to NMPC's `step`, which stay in force over its options."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from idaes_estim.control.nmpc import Controller, Schedule
from idaes_estim.errors import LogError
from idaes_estim.logs.schema import Clock


@dataclass(frozen=True)
class _Change:
    schedule: Schedule
    clock: Clock
    replaced: list[float] | None  # The option's own values at the time.

    def on(self, clock: Clock) -> Schedule:
        """Between numbers and dates there is no conversion, and the times stay as they are."""
        times = self.schedule.times
        if clock != self.clock:
            with suppress(LogError):
                times = np.array([clock.time_of(self.clock(time), "") for time in times.tolist()])
        return Schedule(times, self.schedule.values)


def _values(schedule: Schedule | None) -> list[float] | None:
    return None if schedule is None else schedule.values.tolist()


class Changes:
    def __init__(self) -> None:
        self._made: dict[tuple[str, str], _Change] = {}

    def make(
        self,
        controller: Controller,
        setpoints: dict[str, Schedule],
        disturbances: dict[str, Schedule],
        clock: Clock,
    ) -> None:
        for option, given in (("setpoints", setpoints), ("disturbances", disturbances)):
            for name, schedule in given.items():
                replaced = _values(getattr(controller.setting, option).get(name))
                self._made[option, name] = _Change(schedule, clock, replaced)
                getattr(controller, option)[name] = schedule

    def apply(self, controller: Controller, clock: Clock) -> None:
        """Lay them over the controller's setting. An option that has been edited since has the last word."""
        setting, goals = controller.setting, controller.goals
        controller.setpoints, controller.disturbances = dict(setting.setpoints), dict(setting.disturbances)
        manipulated = {goals.inputs[j] for j in goals.manipulated}
        for (option, name), change in list(self._made.items()):
            edited = change.replaced != _values(getattr(setting, option).get(name))
            if edited or (option == "disturbances" and name in manipulated):
                del self._made[option, name]
            else:
                getattr(controller, option)[name] = change.on(clock)
