"""One cycle of the service: read, estimate, plan, write and record. `pacing` decides when it runs."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite, isnan
from typing import Any

from idaes_estim.errors import EstimationError, listing
from idaes_estim.live.binding import Loop
from idaes_estim.live.guard import UnsafeMove
from idaes_estim.live.journal import SHOWN, Journal
from idaes_estim.live.link import HEARTBEAT, LimitedMove, Link, LinkError, Quality, Snapshot
from idaes_estim.live.recorder import Cycle
from idaes_estim.live.samples import NO_CONNECTION, NORMAL, Sampler, set_aside
from idaes_estim.live.state import State
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.move import Move
from idaes_estim.runtime.runner import LATE

ESTIMATING, STANDBY, CONTROLLING, HOLDING = "estimating", "standby", "controlling", "holding"
STARTING = "starting"
_MODES = {
    STARTING: "Waiting for a good value of every input.",
    ESTIMATING: "Estimating. Nothing is moved.",
    STANDBY: "On standby: the operator's switch is off.",
    CONTROLLING: "Controlling the plant.",
    HOLDING: "Holding: no move is written.",
}
# A longer stop counts as this many periods, or a wrong clock could cost hours of work and the history.
LONGEST_STOP = 1000
_CLOCK_STEP = 2.0  # Seconds.
_NOT_FOLLOWED = "does not follow its command"  # No fault, if the command was never written.


@dataclass(frozen=True)
class Clocks:
    """Periods are counted on the monotonic clock. The wall clock only labels them, and bridges a restart."""

    wall: Callable[[], float] = time.time
    monotonic: Callable[[], float] = time.monotonic


@dataclass(frozen=True)
class Latest:
    """The last cycle, for the page. `at` is on the monotonic clock, and `stamp` on the estimator's."""

    cycle: Cycle
    move: Move | None
    at: float
    stamp: Any


def describe(mode: str) -> str:
    return _MODES[mode]


class Service:
    """The caller holds the state folder's lock. No fault of the plant or the disk makes `cycle` raise."""

    def __init__(
        self, loop: Loop, link: Link, say: Callable[[str], None], clocks: Clocks | None = None
    ) -> None:
        self.loop, self._link, self.clocks = loop, link, clocks or Clocks()
        self.state = State(loop)
        self._tracker = tracker = self.state.tracker
        self.journal = Journal(self.clocks.wall, say, self.state.recorder.latest_events(SHOWN))
        self._sampler = Sampler(tracker.sensors, tracker.inputs, loop.period, tracker.sample_time)
        self.latest: Latest | None = None
        self._offsets: dict[str, float] = {}
        self._published: dict[str, float] = {}
        self._troubles: dict[str, str] = {}
        try:
            self._previous = self.state.resume(self._sampler, self.journal.tell)
        except BaseException:
            self.state.recorder.close()
            raise
        self._has_cycled = False
        # The last cycles that read the plant, and that moved it since the switch was last off.
        self._last_read = self._last_moved = self._previous
        for remark in loop.remarks:
            self.journal.tell(remark)

    def cycle(self, periods: int = 1) -> Cycle:
        """Do one sample's work, `periods` after the last."""
        started, self._troubles = self.clocks.monotonic(), {}
        periods = self._periods_passed(periods)
        snapshot = self._read()
        cycle = self._new_cycle(periods, snapshot)
        estimate, doubts = self._estimate(cycle)
        move = self._control(cycle, snapshot, estimate, started)
        if snapshot is not None:
            self._publish(estimate, doubts)
        cycle.troubles, cycle.seconds = list(self._troubles.values()), self.clocks.monotonic() - started
        self.journal.track("troubles", self._troubles)
        self.journal.track("doubts", {doubt: doubt for doubt in doubts})
        self.journal.track("plan", _notes(cycle.move_status) if cycle.moves else {})
        if self.latest is None or self.latest.cycle.mode != cycle.mode:
            self.journal.tell(describe(cycle.mode))
        self.latest = Latest(cycle, move, started, None if estimate is None else estimate.time)
        if cycle.mode != STARTING:
            self._previous, self._has_cycled = cycle, True
            self._last_read = self._last_read if snapshot is None else cycle
        if cycle.moves or cycle.mode == STANDBY:
            self._last_moved = cycle
        self.state.record(cycle if cycle.mode != STARTING else None, cycle.number, self.journal)
        return cycle

    def close(self) -> None:
        """Mark the written estimates as outdated, and save the state."""
        with suppress(LinkError):
            self._link.publish(self._published, Quality.OUTDATED, beat=False)
        self.journal.tell("Stopped.")
        self.state.close(self._previous, self.journal)

    def _periods_passed(self, periods: int) -> int:
        self._has_stepped("This computer's", self.clocks.wall())
        if self._has_cycled:
            if periods > 1:
                self.journal.tell(
                    f"Overran: {periods - 1} of the periods of {self.loop.period:g} s passed unused."
                )
        elif self._previous is not None:
            periods = max(round((self.clocks.wall() - self._previous.unix_time) / self.loop.period), 1)
            if self.latest is None:
                self.journal.tell(f"Going on {periods} periods after the last cycle.")
        return min(periods, LONGEST_STOP)

    def _has_stepped(self, whose: str, now: float, slack: float = 0.0) -> bool:
        offset = now - self.clocks.monotonic()
        step, self._offsets[whose] = offset - self._offsets.get(whose, offset), offset
        if abs(step) <= _CLOCK_STEP + slack:
            return False
        self.journal.tell(f"{whose} clock stepped by {step:+.0f} s.")
        return True

    def _read(self) -> Snapshot | None:
        try:
            return self._link.read()
        except LinkError as error:
            self._lose(error)
            return None

    def _lose(self, error: LinkError) -> None:
        self._troubles[NO_CONNECTION] = f"No connection: {error}"

    def _new_cycle(self, periods: int, snapshot: Snapshot | None) -> Cycle:
        previous, tracker = self._previous, self._tracker
        if previous is None:
            number, now = 0, self.state.first_time()
        else:
            number, now = previous.number + periods, previous.time + periods * tracker.sample_time
        stepped = snapshot is not None and self._has_stepped("The server's", snapshot.now, self.loop.period)
        reach = 0 if tracker.time is None else min(number, self.loop.estimator.config.history)
        return Cycle(number, now, self.clocks.wall(), self._sampler.take(number, snapshot, stepped, reach))

    def _estimate(self, cycle: Cycle) -> tuple[Estimate | None, list[str]]:
        """The estimate, if there is one, and every doubt about it."""
        tracker, samples, estimate = self._tracker, cycle.samples, None
        doubts = [
            f"{tag}: {s.state}" for tag, s in samples.items() if s.state not in NORMAL | {NO_CONNECTION}
        ]
        unknown = [tag for tag in tracker.inputs if isnan(samples[tag].value)]
        try:
            if tracker.time is None and unknown:
                cycle.status = f"failed: {listing(unknown)} has no good value yet"
            else:
                estimate = self.state.advance(cycle)
                cycle.status = estimate.status
                cycle.estimates = {tag: (estimate[tag], estimate.std(tag)) for tag in estimate if estimate.ok}
        except Exception as error:  # The loop must outlive a fault in a user's model, or in ours.
            estimate, cycle.status = None, f"failed: {_message(error)}"
        if tracker.time is None:
            cycle.mode = STARTING
        if estimate is None or not estimate.ok:
            self._troubles["no estimate"] = f"No estimate: {cycle.status.removeprefix('failed: ')}"
        else:
            doubts += [
                f"{tag}: not finite" for tag, pair in cycle.estimates.items() if not isfinite(sum(pair))
            ]
            doubts += [note for note in estimate.status.split("; ")[1:] if not note.endswith(LATE)]
        self._sampler.note(cycle.number, samples, cycle.status)
        if NO_CONNECTION in self._troubles:
            cycle.status += f"; {NO_CONNECTION}"
            return estimate, []
        self._check_ages(cycle.number)
        if self._last_read is not None and cycle.number - self._last_read.number > self.loop.max_age:
            doubts.append("the inputs during the pause are not known")
        extra = [*doubts, *(key for key in self._troubles if key != "no estimate")]
        cycle.status = "; ".join(dict.fromkeys([*cycle.status.split("; "), *extra]))
        return estimate, doubts

    def _check_ages(self, number: int) -> None:
        ages, control = self._sampler.ages(number), self.loop.settings.control
        limit = f"within `max_age`, {self.loop.max_age * self.loop.period:g} s"
        if min(ages.values(), default=0) > self.loop.max_age:
            self._troubles["no recent sample"] = f"No sensor has given a usable sample {limit}."
        elif silent := [
            tag for tag in (control.required if control else ()) if ages[tag] > self.loop.max_age
        ]:
            self._troubles["a required sensor is silent"] = f"No usable sample of {listing(silent)} {limit}."

    def _control(
        self, cycle: Cycle, snapshot: Snapshot | None, estimate: Estimate | None, started: float
    ) -> Move | None:
        """Plan at every cycle, also on standby, so that the controller is ready and its plan can be seen."""
        controller, guard = self.loop.controller, self.loop.guard
        if cycle.mode == STARTING or controller is None or guard is None:
            cycle.mode = cycle.mode or ESTIMATING
            return None
        cycle.mode = HOLDING
        if snapshot is None or estimate is None:
            return None
        if snapshot.enable.fault:
            self._troubles["the switch is unreadable"] = f"The operator's switch: {snapshot.enable.fault}."
        elif not snapshot.enable.value:
            cycle.mode = STANDBY
        measured = {tag: cycle.samples[tag].value for tag in guard.manipulated}
        disbelieved = set_aside(estimate.status)
        if unknown := [tag for tag, value in measured.items() if isnan(value) or tag in disbelieved]:
            self._troubles["an input is unknown"] = f"The present value of {listing(unknown)} is not known."
        # A failed step still has the controller's safest move, which is followed but never taken over with.
        last = self._last_moved
        written = last.moves if last is not None and cycle.number - last.number <= self.loop.max_age else {}
        may_move = not self._troubles.keys() - {"no estimate"}
        try:
            move = controller.step(estimate)
            was_moved = self._previous is not None and self._previous.moves
            notes = [note for note in move.status.split("; ") if was_moved or _NOT_FOLLOWED not in note]
            cycle.move_status = "; ".join(notes)
            if not move.ok:
                self._troubles["no plan"] = f"No plan: {move.status.removeprefix('failed: ')}"
            if not may_move or (self._troubles and not written):
                return move
            bounds = guard.bounds(cycle.time, estimate.time)
            moves = guard.admit(move.u, bounds, measured, snapshot.setpoints, written)
        except UnsafeMove as error:
            self._troubles["no safe move"] = f"No safe move: {error}."
            return move
        except Exception as error:
            cycle.move_status = f"failed: {_message(error)}"
            self._troubles["no plan"] = f"No plan: {_message(error)}"
            return None
        if self.clocks.monotonic() - started > self.loop.max_age * self.loop.period:
            self._troubles["the move came too late"] = "The move took longer than `max_age`, and was dropped."
        elif cycle.mode != STANDBY:
            try:
                self._write(cycle, moves)
            except LinkError as error:
                self._lose(error)
        return move

    def _write(self, cycle: Cycle, moves: dict[str, LimitedMove]) -> None:
        # The operator may have let go while the plan was being made.
        enable = self._link.read_enable()
        if enable.fault:
            self._troubles["the switch is unreadable"] = f"The operator's switch: {enable.fault}."
        elif not enable.value:
            cycle.mode = STANDBY
        else:
            refused = self._link.write_moves(moves)
            cycle.moves = {tag: move.value for tag, move in moves.items() if tag not in refused}
            if refused:
                self._troubles["a move is refused"] = f"The server refuses the move of {_reasons(refused)}."
            else:
                cycle.mode = CONTROLLING

    def _publish(self, estimate: Estimate | None, doubts: list[str]) -> None:
        quality = Quality.OUTDATED
        if estimate is not None and estimate.ok:
            is_blind = self._troubles.keys() & {"no recent sample", "a required sensor is silent"}
            quality = Quality.DOUBTED if doubts or is_blind else Quality.GOOD
            self._published = {
                name: estimate[name] if name in estimate else estimate.std(name.removesuffix("_std"))
                for name in self.loop.settings.write
            }
        beat = self.loop.controller is not None and not self._troubles
        try:
            refused = self._link.publish(self._published, quality, beat)
        except LinkError as error:
            self._troubles.setdefault(NO_CONNECTION, f"No connection: {error}")
            return
        if reason := refused.pop(HEARTBEAT, None):
            self._troubles["the heartbeat is refused"] = f"The server refuses the heartbeat ({reason})."
        unwritten = {"estimates are not written": f"Not written: {_reasons(refused)}."}
        self.journal.track("writing", unwritten if refused else {})


def _notes(status: str) -> dict[str, str]:
    """The controller's own remarks, by what they say apart from their figures."""
    notes = [note for note in status.split("; ")[1:] if not note.startswith("estimate: ")]
    return {re.sub(r"(, by |: it is at ).*", "", note): f"Controller: {note}" for note in notes}


def _reasons(refused: dict[str, str]) -> str:
    return listing((f"{tag} ({reason})" for tag, reason in refused.items()), most=3)


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, EstimationError) else f"{type(error).__name__}: {error}"
