"""Set points, bounds and the like that are given to NMPC's `step`, which stay in force over its options."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from idaes_estim.control.nmpc import Controller, Schedule
from idaes_estim.control.setting import Schedules
from idaes_estim.errors import LogError
from idaes_estim.logs.clock import Clock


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
        return Schedule(times, self.schedule.values, self.schedule.zone)


def _values(schedule: Schedule | None) -> list[float] | None:
    return None if schedule is None else [*schedule.values.tolist(), *(schedule.zone or ())]


class Changes:
    def __init__(self) -> None:
        self._made: dict[tuple[str, str], _Change] = {}

    def stored(self, store_clock: Callable[[Clock], Any]) -> list[dict[str, Any]]:
        """In a form fit for JSON."""
        return [
            {
                "key": key,
                "times": change.schedule.times.tolist(),
                "values": change.schedule.values.tolist(),
                "zone": change.schedule.zone,
                "clock": store_clock(change.clock),
                "replaced": change.replaced,
            }
            for key, change in self._made.items()
        ]

    @classmethod
    def from_stored(cls, stored: list[dict[str, Any]], read_clock: Callable[[Any], Clock]) -> "Changes":
        changes = cls()
        for item in stored:
            zone = item["zone"] and tuple(item["zone"])
            schedule = Schedule(np.array(item["times"]), np.array(item["values"]), zone)
            changes._made[tuple(item["key"])] = _Change(schedule, read_clock(item["clock"]), item["replaced"])
        return changes

    def make(self, controller: Controller, schedules: Schedules, clock: Clock) -> None:
        for option, given in schedules.items():
            for name, schedule in given.items():
                replaced = _values(controller.setting.schedules[option].get(name))
                self._made[option, name] = _Change(schedule, clock, replaced)
                controller.change(option, name, schedule)

    def apply(self, controller: Controller, clock: Clock) -> None:
        """Lay them over the controller's setting. An option that has been edited since has the last word."""
        controller.restore_schedules()
        edited = {
            _whole(option, name)
            for (option, name), change in self._made.items()
            if change.replaced != _values(controller.setting.schedules[option].get(name))
        }
        for (option, name), change in list(self._made.items()):
            if _whole(option, name) in edited:
                del self._made[option, name]
            else:
                controller.change(option, name, change.on(clock))


def _whole(option: str, name: str) -> tuple[str, str]:
    """What the user gives in one piece: both sides of a bound, and the list of manipulated inputs."""
    return "bounds" if option in ("lower", "upper") else option, "" if option == "manipulated" else name
