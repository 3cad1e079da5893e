"""A controller's decision, with the user's names and times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.nmpc import Controller, Decision
from idaes_estim.control.plan import Limit
from idaes_estim.logs.clock import Clock
from idaes_estim.model.compiled import Tags
from idaes_estim.results.control_plot import Targets
from idaes_estim.results.move import Move


def labelled_move(
    controller: Controller, decision: Decision, clock: Clock, units: Callable[[], Mapping[str, str]]
) -> Move:
    tags = controller.model.tags
    u = dict(zip(tags.inputs, decision.u.tolist(), strict=True))
    reasons = _Reasons(decision, tags, list(controller.setpoints), clock, units)
    return Move(
        clock(decision.time),
        u,
        decision.ok,
        decision.status,
        decision.solve_time,
        decision.iterations,
        reasons,
    )


@dataclass(slots=True)
class _Reasons:
    decision: Decision
    tags: Tags
    tracked: list[str]
    clock: Clock
    units: Callable[[], Mapping[str, str]]

    def cost(self) -> float:
        plan = self.decision.plan
        return plan.cost() if plan is not None and self.decision.is_new else np.nan

    def limits(self) -> pd.DataFrame:
        plan = self.decision.plan
        found = plan.limits() if plan is not None and self.decision.is_new else []
        rows = [
            row._replace(first=row.first if np.isnan(row.first) else self.clock(row.first)) for row in found
        ]
        return pd.DataFrame(rows, columns=list(Limit._fields)).set_index("name")

    def n_scenarios(self) -> int:
        return 1 if self.decision.plan is None else len(self.decision.plan.parts.tree.paths)

    def prediction(self, scenario: int) -> pd.DataFrame:
        if (plan := self.decision.plan) is None:
            return self._log([], [])
        times, inputs, _ = plan.path(scenario)
        return self._log(times, np.hstack([plan.outputs(scenario), np.vstack([inputs, inputs[-1]])]))

    def past(self) -> pd.DataFrame:
        """The states that the last few plans started from, and the inputs as they were reported after."""
        requests, commands = (
            [pair[0] for pair in self.decision.past],
            [pair[1] for pair in self.decision.past],
        )
        inputs = [request.last_input for request in requests[1:]] + commands[-1:]
        rows = [
            np.append(
                self.tags.readout.values(request.start)[1] + request.offset[: len(self.tags.outputs)], u
            )
            for request, u in zip(requests, inputs, strict=True)
        ]
        return self._log([request.time for request in requests], rows)

    def targets(self) -> dict[str, Targets]:
        """Along the past and the plan."""
        if (plan := self.decision.plan) is None:
            return {}
        goals, soft, count = plan.parts.goals, plan.parts.soft, plan.request.aims.n_active
        rows = [(request, 0) for request, _ in self.decision.past[:-1]] + [
            (plan.request, k) for k in range(count)
        ]
        starts, ends = (self._index([r.time + r.aims.ahead[k + lag] for r, k in rows]) for lag in (0, 1))
        found = {goals.quantities.names[i]: Targets([], []) for i in goals.gained}

        def add(name: str, index: pd.Index, both: Matrix, is_bound: bool) -> None:
            sides = both.T[: 1 if not is_bound and (both[:, 0] == both[:, 1]).all() else 2]
            lines = [pd.Series(side, index) for side in sides if np.isfinite(side).any()]
            if lines:
                old = found.get(name, Targets([], []))
                found[name] = (
                    old._replace(bounds=[*old.bounds, *lines]) if is_bound else old._replace(setpoints=lines)
                )

        for place, i in enumerate(goals.tracked):
            add(goals.quantities.names[i], ends, np.array([r.setpoints[:, k, place] for r, k in rows]), False)
        for i, name in enumerate(soft.names[: soft.of_flowsheet.start]):
            add(name, ends, np.array([r.stated_bounds[:, k, i] for r, k in rows]), True)
        for place, j in enumerate(goals.manipulated):
            if (name := goals.inputs[j]) in self.tracked:
                add(name, starts, np.array([r.input_setpoints[:, k, place] for r, k in rows]), False)
            add(name, starts, np.array([r.aims.input_bounds[:, k, place] for r, k in rows]), True)
        return found

    def _index(self, times: Vector | list[float]) -> pd.Index:
        return pd.Index([self.clock(time) for time in times], name="time")

    def _log(self, times: Vector | list[float], rows: Matrix | list[Vector]) -> pd.DataFrame:
        columns = self.tags.outputs + self.tags.inputs
        values = np.reshape(rows, (len(times), len(columns)))
        return pd.DataFrame(values, self._index(times), columns, copy=True)
