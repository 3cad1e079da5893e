"""A solved plan, and the limits that shape it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.control.formulation import Formulation
from idaes_estim.control.request import Multipliers, Request, Solution
from idaes_estim.model.chart import Point

_SIDES = ("lower", "upper")
# A limit binds if relaxing it by its scale would gain this much of the scaled cost.
_BINDING = 1e-7


class Limit(NamedTuple):
    """`price` is the fall in cost for each unit by which it is relaxed, at all samples together."""

    name: str
    kind: str
    bound: float
    price: float
    violation: float
    first: float  # The time from which it binds.
    samples: int


@dataclass(frozen=True)
class Plan:
    """`violations` are those that matter, in the user's units, by column of the soft bounds."""

    parts: Formulation
    request: Request
    solution: Solution
    violations: dict[int, float]

    @property
    def times(self) -> Vector:
        return self.request.time + self.request.aims.ahead

    @property
    def _cost_unit(self) -> float:
        return self.parts.scales.objective / self.request.aims.magnification

    def path(self, scenario: int) -> tuple[Vector, Matrix, Matrix]:
        """The times, the inputs held from each but the last, and the states."""
        nodes = self.parts.tree.paths[scenario, : len(self.request.aims.ahead)]
        return self.times, self.solution.inputs[nodes[:-1]], self.solution.states[nodes]

    def inputs_by_sample(self) -> Matrix:
        """Of the first scenario."""
        return self.solution.inputs[self.parts.tree.paths[0, self.request.aims.interval_of_sample]]

    def outputs(self, scenario: int) -> Matrix:
        """Every output tag along the path."""
        (_, inputs, states), point, rows = self.path(scenario), self.request.start, []
        for x, u in zip(states, [point.u, *inputs], strict=True):
            point, values = self.parts.model.tags.readout.values(Point(point.chart, x, point.z, u))
            rows.append(values + self.request.offset[: len(values)])
        return np.array(rows)

    def cost(self) -> float:
        return self.solution.cost() * self._cost_unit

    def limits(self) -> list[Limit]:
        """Those that bind or are broken. A plan that is no optimum has no prices."""
        multipliers = self.solution.multipliers()
        if multipliers is None:
            soft, nan = self.parts.soft, np.nan
            return [
                Limit(soft.names[i], "bound", nan, nan, size, nan, 0) for i, size in self.violations.items()
            ]
        objective = self._cost_unit
        added = [
            Limit(name, "added", np.nan, force * objective, 0.0, np.nan, 0)
            for name, force in multipliers.added.items()
        ]
        return self._soft_limits(multipliers) + self._input_limits(multipliers) + added

    def _soft_limits(self, multipliers: Multipliers) -> list[Limit]:
        soft, rows, found = self.parts.soft, self.parts.tree.depths[1:] - 1, []
        for i, side in np.argwhere((multipliers.soft * soft.scale > _BINDING).any(axis=1).T).tolist():
            forces, kind = multipliers.soft[side, :, i], "terminal " * bool(soft.terminal[i]) + _SIDES[side]
            # Only where a bound is passed does its multiplier reach the penalty.
            passed = forces.max() * soft.scale[i] > 0.999 * self.request.penalties[i]
            bounds, violation = self.request.stated_bounds[side, :, i], self.violations.get(i, 0.0) * passed
            found.append(self._limit(soft.names[i], kind, forces, soft.scale[i], rows, bounds, violation, 1))
        return found

    def _input_limits(self, multipliers: Multipliers) -> list[Limit]:
        goals, tree, aims, found = self.parts.goals, self.parts.tree, self.request.aims, []
        rows = tree.depths[: tree.n_decisions]
        for j in np.flatnonzero(aims.free & ~goals.integer[goals.manipulated]).tolist():
            place = goals.manipulated[j]
            name, unit = goals.inputs[place], self.parts.scales.inputs[place]
            forces, rates = multipliers.inputs[:, j], multipliers.rates[:, j].copy()
            if self.request.committed is not None:
                forces = forces * (rows >= self.request.committed[j])
            # An input that is on its way to a bound is held there by its rate limit.
            outside = np.abs(
                np.clip(plan := self.solution.inputs[:, place], *aims.input_bounds[:, rows, j]) - plan
            )
            late = outside > 1e-7 * unit
            for side, sign in enumerate((-1, 1)):
                bounds, on_side = aims.input_bounds[side, :, j], np.maximum(sign * forces, 0) * ~late
                if (passed := late & (sign * (plan - bounds[rows]) > 0)).any():
                    limit = self._limit(
                        name, _SIDES[side], 1.0 * passed, 1.0, rows, bounds, outside[passed].max(), 0
                    )
                    found.append(limit._replace(price=np.nan))
                elif on_side.max() * unit > _BINDING:
                    found.append(self._limit(name, _SIDES[side], on_side, unit, rows, bounds, 0.0, 0))
            if rates.max() * unit > _BINDING:
                rate = goals.rate_limits[place]
                rates *= np.nan_to_num(aims.rate_limits[rows, j] / rate, posinf=0.0)
                found.append(self._limit(name, "rate", rates, unit, rows, np.full(tree.length, rate), 0.0, 0))
        return found

    def _limit(
        self,
        name: str,
        kind: str,
        forces: Vector,
        scale: float,
        rows: Indices,
        bounds: Vector,
        violation: float,
        lag: int,
    ) -> Limit:
        """`rows` are the forces' intervals. The limit holds `lag` samples after their starts."""
        binding = np.unique(rows[forces * scale > _BINDING])
        price, first = float(forces.sum()) * self._cost_unit, binding[0]
        time = self.times[min(first + lag, len(self.times) - 1)]
        return Limit(name, kind, float(bounds[first]), price, float(violation), float(time), len(binding))
