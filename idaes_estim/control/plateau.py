"""Plans that only look optimal, because something has no slope there.

An input that enters as u**2 has none at zero. The vapour fraction of cold water has none, and neither has the
temperature of wet steam at a given pressure. No solver that follows slopes can tell such a plateau from an
optimum, so plans at some distance are tried.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.control.request import Goals, Request, Scales
from idaes_estim.control.shooting import Rollout, Shooting
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.kernel import jacobian, pick
from idaes_estim.model.machine.equations import MachineFunction

_FLAT, _BISECTIONS, _FITTING_ITERATIONS = 1e-9, 8, 15
_MISSED = 0.1  # A distance from a set point, in scales.
_COST = attrgetter("cost")
# An input whose scaled slopes add up to less than this has none, and is tried at these distances.
_FLAT_INPUT, _PROBES = 1e-7, (0.03, -0.03, 0.3, -0.3, 1.0, -1.0)


class Plateaus:
    """Looks at each plan that collocation has found."""

    def __init__(self, chart: Chart, goals: Goals, scales: Scales) -> None:
        self._goals, self._unit = goals, scales.inputs[goals.manipulated]
        self._tracked_scales = scales.quantities[goals.tracked]
        self._input_effects = _input_effects(chart, goals, scales)

    def better_plan(
        self, shooting: Callable[[], Shooting], request: Request, inputs: Matrix, states: Matrix
    ) -> Rollout | None:
        """One at some distance, if an input or a tracked quantity has no slope under this one."""
        if (flat := self._flat_inputs(request, inputs[0])) is not None:
            return self._probe(shooting(), inputs[:, self._goals.manipulated], flat)
        if request.start.chart.can_change_phase:
            with suppress(EvaluationError):
                end = Point(request.start.chart, states[-1], request.start.z, inputs[-1])
                if len(on_plateau(self._goals, end)):
                    here = (search := shooting()).best_of([inputs[:, self._goals.manipulated]])
                    return here and leave_plateau(search, self._goals, here)
                if self._is_held_by_saturation(request, end):
                    here = (search := shooting()).best_of([inputs[:, self._goals.manipulated]])
                    return here and _leave_dome(search, self._goals, here)
        return None

    def _is_held_by_saturation(self, request: Request, end: Point) -> bool:
        """Whether the plan ends wet, and not even half way to a set point.

        The temperature of wet steam has a slope through the pressure, which something else may be holding.
        """
        end, later = self._goals.quantities.values(end)
        if not (end.chart.phases(end) == 1).any():
            return False
        now = self._goals.quantities.values(request.start)[1]
        tracked = np.array([now, later])[:, self._goals.tracked]
        before, after = np.abs(tracked - np.clip(tracked, *request.setpoints[:, -1]))
        return bool((after > np.maximum(before / 2, _MISSED * self._tracked_scales)).any())

    def _flat_inputs(self, request: Request, u: Vector) -> Mask | None:
        effects = self._input_effects(np.concatenate([request.start.x, request.start.z]), u)
        if not min(effects.tolist()) < _FLAT_INPUT:
            return None
        flat = (effects < _FLAT_INPUT) & request.aims.free
        return flat if flat.any() else None

    def _probe(self, search: Shooting, plan: Matrix, flat: Mask) -> Rollout | None:
        here = search.best_of([plan])
        if here is None or (here.cost < 1e-9 and not len(self._goals.gained)):
            return None
        best = search.best_of(plan + distance * self._unit * flat for distance in _PROBES)
        return best if best is not None and best.cost < here.cost - 1e-6 * abs(here.cost) else None


def on_plateau(goals: Goals, point: Point) -> Indices:
    """The places of the tracked quantities that have no slope here."""
    if not point.chart.can_change_phase:
        return goals.tracked[:0]
    point, values, by_state = goals.quantities.linearize(point)
    sensitivity = np.abs(by_state).sum(axis=1)
    if (flat := sensitivity <= _FLAT * np.abs(values))[goals.tracked].any():
        flat &= np.abs(goals.quantities.input_jacobian(point)) @ np.abs(point.u) <= _FLAT * np.abs(values)
    return goals.tracked[flat[goals.tracked]]


def leave_plateau(search: Shooting, goals: Goals, here: Rollout) -> Rollout | None:
    """A better plan that moves those quantities, if bisection towards the inputs' bounds finds one."""
    if not len(flat := on_plateau(goals, here.points[-1])):
        return None

    def has_moved(trial: Rollout) -> bool:
        return not np.allclose(trial.values[:, flat], here.values[:, flat], 1e-7, 1e-9)

    found = [trial for trials in _departures(search, goals, here, has_moved) for trial in trials]
    return min((trial for trial in found if trial.cost < here.cost), key=_COST, default=None)


def _leave_dome(search: Shooting, goals: Goals, here: Rollout) -> Rollout | None:
    """A better plan that ends in another phase. It pays only once the other inputs have been fitted to it."""

    def has_left(trial: Rollout) -> bool:
        before, after = here.points[-1], trial.points[-1]
        return not np.array_equal(before.chart.phases(before), after.chart.phases(after))

    nearest = [trials[-1] for trials in _departures(search, goals, here, has_left) if trials]
    fitted = [search.improve(trial, _FITTING_ITERATIONS)[0] for trial in nearest]
    return min((plan for plan in fitted if plan.cost < here.cost and has_left(plan)), key=_COST, default=None)


def _departures(
    search: Shooting, goals: Goals, here: Rollout, differs: Callable[[Rollout], bool]
) -> Iterator[list[Rollout]]:
    """On the way to each bound of each input, the plans that differ from this one, ever nearer to it."""
    plan = here.inputs[:, goals.manipulated]
    for extreme in search.extremes():
        too_short, too_far, share, found = 0.0, 1.0, 1.0, []
        for _ in range(_BISECTIONS):
            trial = search.best_of([plan + share * (extreme - plan)])
            if trial is not None and not differs(trial):
                too_short = share
            else:
                too_far = share
                found += [] if trial is None else [trial]
            if too_short == too_far:
                break
            share = (too_short + too_far) / 2
        yield found


def _input_effects(chart: Chart, goals: Goals, scales: Scales) -> MachineFunction:
    """For each manipulated input, the sum of its scaled slopes in the equations and the goals."""
    x, z, u = chart.symbols
    f, g = chart.equations(x, z, u, ca.SX.zeros(u.numel()))
    counted = np.isin(np.arange(len(goals.quantities)), np.append(goals.tracked, goals.gained))
    y = chart.express(goals.quantities.quantities) * ca.DM(counted / scales.quantities)
    sensitivity = ca.sum1(ca.fabs(jacobian(ca.vertcat(f, g, y), u))).T * ca.DM(scales.inputs)
    # An input that moves the states by its change has an effect that these slopes do not show.
    return MachineFunction.of(
        ca.vertcat(x, z), u, ca.densify(pick(sensitivity + ca.DM(1.0 * chart.jumps), goals.manipulated))
    )
