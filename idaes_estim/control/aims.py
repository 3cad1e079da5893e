"""From the operator's schedules to the numbers for each interval of the horizon."""

from collections.abc import Mapping
from math import ceil

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.request import Aims, Goals, Scales
from idaes_estim.control.scales import weights_in_force
from idaes_estim.control.setting import OPEN, ControlSetting, Schedule, Schedules, constants
from idaes_estim.model.timed_bounds import TimedBounds

# A time within this share of a sample counts as that sample's.
ROUNDING = 1e-6


def spans_to_end(samples_left: float, length: int) -> Vector:
    """`length` intervals that end with the batch. They are whole samples, and the first is one.

    Once the batch has ended there is one interval, for the inputs' bounds to be read over.
    """
    count, spans = max(ceil(samples_left - ROUNDING), 1), np.zeros(length)
    if count <= length:
        spans[:count] = 1.0
    elif length > 1:
        usual, longer = divmod(count - 1, length - 1)
        spans[0], spans[1:] = 1.0, usual + (np.arange(1, length) >= length - longer)
    else:
        spans[0] = count
    if ROUNDING < samples_left < count - ROUNDING:
        spans[min(count, length) - 1] -= count - samples_left
    return spans


def timed_bounds(schedules: Schedules, names: list[str]) -> TimedBounds:
    """The operator's bounds on these quantities or inputs."""
    sides: list[Mapping[str, Schedule]] = [schedules["lower"], schedules["upper"]]
    changes = [side[name].times for side in sides for name in side if len(side[name].times) > 1]
    times = np.unique(np.concatenate(changes)) if changes else np.zeros(1)
    table = np.array([-OPEN, OPEN])[:, None, None] + np.zeros((len(times), len(names)))
    for bounds, side in zip(table, sides, strict=True):
        for i, name in enumerate(names):
            if name in side:
                bounds[:, i] = side[name].at(times)
    return TimedBounds(times, *np.where(np.abs(table) < OPEN, table, np.copysign(np.inf, table)))


def aims_at(
    time: float,
    dt: float,
    setting: ControlSetting,
    schedules: Schedules,
    scales: Scales,
    lead: float,
    magnifies: bool,
) -> Aims:
    """For a plan from `time`, whose inputs are given `lead` before the plant feels them.

    With `magnifies`, weights that have been lowered are raised together, to suit the solver's tolerances.
    """
    goals, length, end = setting.goals, setting.horizon, end_time(schedules)
    spans = np.ones(length) if end is None else spans_to_end((end - time) / dt, length)
    active = int(np.count_nonzero(spans))
    ahead, rows = dt * np.append(0.0, np.cumsum(spans[:active])), np.minimum(np.arange(length), active - 1)
    movable = goals.manipulated
    free = constants(schedules["manipulated"], goals.inputs, 0.0)[movable] > 0
    weights, input_weights, move_weights, objective = weights_in_force(goals, schedules, scales)
    magnification = max(scales.objective / objective, 1.0) if magnifies else 1.0
    weighed = magnification * spans[:, None]

    gains = weighed * goals.gains[goals.gained]
    gains[active - 1] += magnification * goals.final_gains[goals.gained]
    # After a longer interval an input may have moved for longer.
    gaps = np.maximum(np.append(1.0, spans[:-1]), 1.0)[:, None]
    move_weights, rates = move_weights[movable] / gaps, goals.rate_limits[movable] * gaps
    # Past the end the inputs do nothing. A weight on their moves keeps them where they were.
    move_weights[active:], rates[active:] = objective / scales.inputs[movable] ** 2, np.inf

    on_quantities, on_inputs = (timed_bounds(schedules, n) for n in (goals.quantities.names, goals.inputs))
    bounds = np.array([-np.inf, np.inf])[:, None, None].repeat(length, 1)
    bounds = bounds.repeat(len(goals.quantities) + len(goals.terminal), 2)
    bounds[:, :active, : len(goals.quantities)] = on_quantities.at_ends(time + ahead, until_sample(lead, dt))
    bounds[:, active - 1, len(goals.quantities) :] = goals.terminal_bounds[:, goals.terminal]
    # In a conflict the flowsheet's bounds count.
    own = setting.limits.input_bounds
    input_bounds = np.clip(on_inputs.while_held(time - lead + ahead), *own.while_held(time - lead + ahead))
    return Aims(
        spans=spans,
        ahead=ahead,
        free=free,
        weights=weighed * weights[goals.tracked],
        gains=gains,
        input_weights=weighed * input_weights[movable] * free,
        move_weights=magnification * move_weights * free,
        rate_limits=np.where(free, rates, np.inf),
        input_bounds=_plannable(input_bounds[:, rows][:, :, movable], goals, setting.moves, active),
        bounds=bounds,
        emphasis=max(objective / scales.objective, 1.0),
        magnification=magnification,
        varies=end is not None or on_quantities.varies or on_inputs.varies or own.varies,
    )


def until_sample(lead: float, dt: float) -> float:
    """From a time of a plan that starts `lead` from now, to the plant's next sample.

    A bound that tightens there is kept from that time on, or the plant would be seen on its way to it.
    """
    return max(ceil(lead / dt - ROUNDING) * dt - lead, 0.0)


def end_time(schedules: Schedules) -> float | None:
    return next((float(schedule.times[0]) for schedule in schedules["end_time"].values()), None)


def _plannable(bounds: Matrix, goals: Goals, moves: int, active: int) -> Matrix:
    lower, upper = bounds
    whole = goals.integer[goals.manipulated]
    lower[:, whole], upper[:, whole] = np.ceil(lower[:, whole] - 1e-9), np.floor(upper[:, whole] + 1e-9)
    # Inputs past the control horizon repeat the last move, which therefore takes their bounds.
    lower[moves - 1 :], upper[moves - 1 :] = lower[moves - 1 :].max(axis=0), upper[moves - 1 :].min(axis=0)
    lower[active:], upper[active:] = -np.inf, np.inf
    return np.array([np.minimum(lower, upper), upper])


def within_reach(aims: Aims, last: Vector, moves: int) -> tuple[Matrix, Matrix]:
    """The inputs' bounds and rate limits. A bound that is out of reach is approached at the rate limit."""
    bounds, rates = aims.input_bounds, aims.rate_limits
    if not aims.varies and all(
        low <= u <= high for u, (low, high) in zip(last.tolist(), aims.reach, strict=True)
    ):
        return bounds, rates
    reach, low, high, late = bounds[:, :moves].copy(), last, last, np.zeros(len(last), dtype=bool)
    for k in range(moves):
        low, high = low - rates[k], high + rates[k]
        late |= (bounds[1, k] < low) | (bounds[0, k] > high)
        low, high = reach[:, k] = bounds[:, k].clip(low, high)
    if not late.any():
        return bounds, rates
    for k in range(moves - 1, 0, -1):
        reach[:, k - 1] = np.clip(reach[:, k] + [-rates[k], rates[k]], *reach[:, k - 1])
    # Where one course alone is left it is pinned, since a bound and a rate limit that meet leave no interior.
    forced = late & (reach[1] - reach[0] <= 1e-12 * np.abs(reach[0])) & np.isfinite(reach[0])
    bounds, rates = bounds.copy(), rates.copy()
    bounds[:, :moves] = np.where(forced, reach[0], bounds[:, :moves])
    bounds[:, moves:] = np.where(forced[-1], reach[0, -1], bounds[:, moves:])
    rates[:moves][forced & np.vstack([np.ones_like(late), forced[:-1]])] = np.inf
    return bounds, rates
