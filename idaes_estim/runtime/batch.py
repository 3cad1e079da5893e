"""Usual rows in compiled code, one at a time or many in a loop: the filter's step and the runner's checks.

The loop stops before the first row that calls for a closer look, and leaves that row to the runner. Its
checks are the very functions that the runner calls, so both give the same result to the last bit.
"""

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.estimators.ekf import ExtendedKalmanFilter, Packing
from idaes_estim.estimators.kalman import Linearised
from idaes_estim.estimators.kalman_step import DONE, WHOLE_STEP, Filter, belief_size, take_step, unpack_belief
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Floats,
    Input,
    Output,
    Structure,
    copy,
    data,
    floats,
    interrupted,
    is_null,
    new_arena,
    raise_pending,
    release,
)
from idaes_estim.runtime.innovation_tests import InnovationTests, Statistics, is_alarming, statistics_after
from idaes_estim.runtime.screening import SURPRISE, Screen, SensorState, is_ordinary, liveliness_after
from idaes_estim.runtime.state import State

_is_ordinary, _liveliness_after = compiled(is_ordinary), compiled(liveliness_after)
_statistics_after, _is_alarming = compiled(statistics_after), compiled(is_alarming)

# For each sensor: the five numbers of its `SensorState`, whether it is in doubt, and its `Statistics`.
_SENSOR = 11


class Checks(Structure):
    limits: Floats  # `Screen.limits`.
    scales: Floats  # `InnovationTests.scales`, or null if there are no such tests.


@compiled
def _is_usual(
    checks: Checks, m: int, y: Floats, innovations: Floats, held_back: bool, sensors: Floats
) -> bool:
    """As `Runner._accepts`, where no bound is due to be looked at. The stds follow the `innovations`."""
    for i in range(m):
        s, limits = sensors + i * _SENSOR, checks.limits + 3 * i
        innovation, std = innovations[i], innovations[m + i]
        if y[i] != y[i]:
            continue
        if s[5] or not _is_ordinary(y[i], s[0], innovation, std, limits[0], limits[1]):
            return False
        if held_back and abs(innovation) > SURPRISE * std:
            return False
        s[2], s[3] = _liveliness_after(y[i] - s[0], innovation, s[1], s[2], s[3], limits[2])
        s[0], s[1], s[4] = y[i], innovation, s[4] + 1
        if not is_null(checks.scales):
            noise, tail = checks.scales[2 * i], checks.scales[2 * i + 1]
            statistics = _statistics_after(
                (s[6], s[7], s[8], s[9], s[10]), innovation, std * tail, s[2], noise
            )
            if _is_alarming(statistics):
                return False
            s[6], s[7], s[8], s[9], s[10] = statistics
    return True


@entry_point
def take_row(
    filter: Filter,
    checks: Checks,
    packed: Output,
    step: float,
    before: Input,
    u: Input,
    span: float,
    y: Input,
) -> tuple[int, float, bool, bool]:
    """A whole `step_belief`, and whether the row was usual. `packed` ends with the sensors."""
    m, n_inputs, size = filter.n_sensors, filter.watched.n_inputs, belief_size(filter)
    innovations = size + 2 * filter.n_outputs
    if len(packed) != innovations + (3 + _SENSOR) * m or not len(before) == len(u) == n_inputs or len(y) != m:
        raise ValueError("the belief's arrays do not fit its chart")
    arena, numbers = new_arena(), data(packed)
    belief = unpack_belief(arena, filter, numbers, data(before), step)
    status = take_step(filter, belief, WHOLE_STEP, data(u), span, numbers, data(y), numbers + size)
    held_back, sensors = belief.held_back, numbers + (innovations + 3 * m)
    usual = status == DONE and _is_usual(checks, m, data(y), numbers + innovations, held_back, sensors)
    step = belief.step
    release(arena)
    raise_pending()
    return status, step, held_back, usual


@entry_point
def _take_rows(
    filter: Filter,
    checks: Checks,
    packed: Output,
    step: float,
    rows: Input,
    bound_check: int,
    reports: Output,
) -> tuple[int, float]:
    """Returns the number of rows taken, and the integrator's next step.

    `packed` is the belief, and then the sensors. `rows` is the input before, and then each span, y and u.
    """
    arena, m, n_inputs, size = new_arena(), filter.n_sensors, filter.watched.n_inputs, belief_size(filter)
    width, length = 1 + m + n_inputs, 2 * filter.n_outputs + 3 * m
    count, done, kept = min(len(rows) // width, len(reports) // length), 0, floats(arena, len(packed))
    sensors = data(packed) + (len(packed) - _SENSOR * m)
    belief = unpack_belief(arena, filter, data(packed), data(rows), step)
    while done < count and len(packed) >= size + _SENSOR * m and not interrupted():
        row, report = data(rows) + (n_inputs + done * width), data(reports) + done * length
        copy(len(packed), data(packed), kept)
        status = take_step(filter, belief, WHOLE_STEP, row + (1 + m), row[0], row, row + 1, report)
        due, innovations = belief.held_back and done >= bound_check, report + 2 * filter.n_outputs
        if status != DONE or due or not _is_usual(checks, m, row + 1, innovations, belief.held_back, sensors):
            copy(len(packed), kept, data(packed))
            break
        done, step = done + 1, belief.step
    release(arena)
    raise_pending()
    return done, step


def packed_with_sensors(
    packing: Packing, belief: Linearised, sensors: list[SensorState], statistics: list[Statistics]
) -> Vector:
    numbers = [(*state[:5], bool(state[5]), *own) for state, own in zip(sensors, statistics, strict=True)]
    return np.append(packing.pack(belief), numbers)


def sensors_in(packed: Vector, earlier: list[SensorState]) -> tuple[list[SensorState], list[Statistics]]:
    """Usual rows leave any doubt as it was."""
    numbers = packed[len(packed) - _SENSOR * len(earlier) :].reshape(-1, _SENSOR).tolist()
    sensors = [(s[0], s[1], s[2], s[3], int(s[4]), old[5]) for s, old in zip(numbers, earlier, strict=True)]
    return sensors, [(s[6], s[7], s[8], s[9], s[10]) for s in numbers]


class Batch:
    def __init__(
        self, estimator: ExtendedKalmanFilter, screen: Screen, tests: InnovationTests | None
    ) -> None:
        self.estimator = estimator
        self.checks = Checks(limits=screen.limits, scales=None if tests is None else tests.scales)

    def __call__(
        self, state: State, steps: Vector, inputs: Matrix, samples: Matrix
    ) -> tuple[State, list[Matrix]]:
        """The state after the leading rows that are usual, but for its time, and `Packing.report` of each."""
        point, n_outputs, m = state.belief.point, len(self.estimator.model.tags.outputs), samples.shape[1]
        packing = self.estimator.packing(point.chart)
        packed = packed_with_sensors(packing, state.belief, state.sensors, state.statistics)
        rows = np.append(
            point.u, np.column_stack([steps / self.estimator.model.sample_time, samples, inputs])
        )
        reports = np.empty((len(steps), 2 * n_outputs + 3 * m))
        bound_check = state.doubts.next_bound_check - state.rows
        done, step = _take_rows(
            packing.filter, self.checks, packed, point.step, rows, bound_check, reports.ravel()
        )
        if done:
            sensors, statistics = sensors_in(packed, state.sensors)
            state = state._replace(
                belief=packing.unpack(packed, inputs[done - 1].copy(), step),
                applied=inputs[done - 1].tolist(),
                sensors=sensors,
                statistics=statistics,
                trapped=False,
                rows=state.rows + done,
            )
        ends = np.cumsum([0, n_outputs, n_outputs, m, m]).tolist()
        return state, [reports[:done, part] for part in map(slice, ends, ends[1:])]
