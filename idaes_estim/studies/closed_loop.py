"""The closed loop on arrays: a process, perhaps an estimator, and a controller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import thread_time

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.control.nmpc import Controller, Schedule
from idaes_estim.control.state_transfer import Feedback, places_of
from idaes_estim.errors import EvaluationError
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.state import Record, Track
from idaes_estim.studies.sensors import Sensor
from idaes_estim.studies.simulated_plant import Process


class PlantFailure(EvaluationError):
    """The simulated plant itself could not reach that row."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return self.cause


@dataclass(frozen=True)
class Loop:
    """A row for each sample. `truth`, `samples` and `inputs` are in the order of the process's tags."""

    truth: Matrix
    samples: Matrix
    inputs: Matrix
    ok: Mask
    status: list[str]
    track: Track | None
    late: dict[int, list[Late]]  # The samples that reached the runner late, by row of arrival.
    seconds: Vector  # The processor time that the estimator took at each row.


def _arriving(
    readings: Matrix, columns: Indices, times: Vector, timing: Mapping[int, Sensor]
) -> tuple[Vector, list[Late]]:
    """What reaches an estimator of these `columns` at the last row of `readings`: on time, and late."""
    row = len(readings) - 1
    on_time, late = readings[row, columns], []
    for place, sensor in timing.items():
        taken = sensor.sampled_at(row)
        if taken != row:
            on_time[place] = np.nan
            if taken is not None:
                late.append(Late(place, float(times[taken]), float(readings[taken, columns[place]])))
    return on_time, late


def run_loop(
    process: Process,
    runner: Runner | None,
    controller: Controller,
    times: Vector,
    given: Mapping[str, Vector],
    preview: bool = False,
    watch: Callable[[int, Record | None], object] | None = None,
    sensors: Mapping[str, Sensor] | None = None,
) -> Loop:
    """With no runner the controller gets the true state. Both start afresh.

    `given` has a value for each row of some inputs that the controller does not move. It is told their
    present values, or with `preview` their future too. `watch(row, record)` is called after each row.
    The runner gets the readings of `sensors` only when they arrive, but the result holds every reading.
    """
    controller.reset()
    tags, own = process.model.tags, controller.model.tags
    absent = "is not among the simulated plant's {}. Give both plants the same tags."
    moved = places_of(own.inputs, tags.inputs, absent.format("inputs"))
    manipulated = set(controller.manipulated)
    given = {tag: values for tag, values in given.items() if tag not in manipulated}
    ramped = process.model.ramped
    for tag in given.keys() & {tags.inputs[j] for j in ramped}:
        given[tag] = np.append(given[tag][1:], given[tag][-1])  # From each row it moves to the next.
    if runner is None:
        feedback = Feedback(process.model, controller.model, with_parameters=False)
    else:
        feedback, seen = Feedback(runner.model, controller.model), runner.model.tags
        known = places_of(seen.inputs, tags.inputs, absent.format("inputs"))
        read = places_of(seen.measured, tags.measured, absent.format("measured tags"))
        timing = {
            seen.measured.index(tag): one for tag, one in (sensors or {}).items() if tag in seen.measured
        }
        runner.reset(float(times[0]))
    told = [tag for tag in given if tag in own.inputs and tag not in controller.disturbances]
    truth, samples, inputs = (
        np.empty((len(times), len(n))) for n in (tags.outputs, tags.measured, tags.inputs)
    )
    arrived: dict[int, list[Late]] = {}
    records, verdicts, u, seconds = [], [], process.point.u, np.zeros(len(times))
    for k, time in enumerate(times.tolist()):
        dt, record = time - times[k - 1] if k else 0.0, None
        try:
            if k:
                process.advance(u, dt)
            truth[k], samples[k] = process.read()
        except EvaluationError as error:
            raise PlantFailure(k, str(error)) from None
        if runner is not None:
            y, late = _arriving(samples[: k + 1], read, times, timing)
            started = thread_time()
            record = runner.step_to(time, dt, u[known], y)
            if late:
                arrived[k] = late
                record = runner.amend(late, record)
            seconds[k] = thread_time() - started
            records.append(record.for_track())
        for tag in told:
            rows = slice(None) if preview else slice(k, k + 1)
            controller.disturbances[tag] = Schedule(times[rows], given[tag][rows])
        if runner is None or record is None:
            decision = controller.step(
                feedback.situation(time, process.point, None, u, np.full(len(tags.measured), np.nan))
            )
        else:
            decision = controller.respond(feedback, runner.estimator, record, time, u[known])
        u = u.copy()
        u[moved] = decision.u
        for tag, values in given.items():
            u[tags.inputs.index(tag)] = values[k]
        inputs[k] = u
        inputs[k, ramped] = process.given[ramped]
        verdicts.append((decision.ok, decision.status))
        if watch is not None:
            watch(k, record)
    # From here on, these inputs are whatever the estimates say.
    for tag in told:
        del controller.disturbances[tag]
    track = None
    if runner is not None:
        runner.u = u[known]
        track = Track.of(records, len(read))
    return Loop(
        truth,
        samples,
        inputs,
        np.array([v[0] for v in verdicts]),
        [v[1] for v in verdicts],
        track,
        arrived,
        seconds,
    )
