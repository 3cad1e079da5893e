"""Set points on quantities that do not move until a fluid changes its phase.

The vapour fraction of cold water has no slope, and neither has the temperature of wet steam at a given
pressure. Every plan that stays on such a plateau looks optimal to a solver that follows slopes.
"""

import numpy as np

from idaes_estim.arrays import Indices
from idaes_estim.control.request import Goals
from idaes_estim.control.shooting import Rollout, Shooting
from idaes_estim.model.chart import Point

_FLAT, _BISECTIONS = 1e-9, 8


def on_plateau(goals: Goals, point: Point) -> Indices:
    """The places of the tracked quantities that have no slope here."""
    if not point.chart.can_change_phase:
        return goals.tracked[:0]
    point, values, by_state = goals.quantities.linearize(point)
    slopes = np.abs(by_state).sum(axis=1)
    if (flat := slopes <= _FLAT * np.abs(values))[goals.tracked].any():
        flat &= np.abs(goals.quantities.input_jacobian(point)) @ np.abs(point.u) <= _FLAT * np.abs(values)
    return goals.tracked[flat[goals.tracked]]


def leave_plateau(search: Shooting, goals: Goals, here: Rollout) -> Rollout | None:
    """A better plan that moves those quantities, if bisection towards the inputs' bounds finds one."""
    if not len(flat := on_plateau(goals, here.points[-1])):
        return None
    plan, found = here.inputs[:, goals.manipulated], []
    for extreme in search.extremes():
        too_short, too_far, share = 0.0, 1.0, 1.0
        for _ in range(_BISECTIONS):
            trial = search.best_of([plan + share * (extreme - plan)])
            if trial is not None and np.allclose(trial.values[:, flat], here.values[:, flat], 1e-7, 1e-9):
                too_short = share
            else:
                too_far = share
                found += [trial] if trial is not None and trial.cost < here.cost else []
            if too_short == too_far:
                break
            share = (too_short + too_far) / 2
    return min(found, key=lambda rollout: rollout.cost, default=None)
