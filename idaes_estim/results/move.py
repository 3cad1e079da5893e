"""A controller's move at one sample, and its record over a closed loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from idaes_estim.logs.clock import Stamp
from idaes_estim.results import plotting, text
from idaes_estim.results.control_plot import Targets, draw_targets
from idaes_estim.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Reasons(Protocol):
    """What is worked out about a move only on request."""

    def units(self) -> Mapping[str, str]: ...

    def cost(self) -> float: ...

    def limits(self) -> pd.DataFrame: ...

    def prediction(self, scenario: int) -> pd.DataFrame: ...

    def n_scenarios(self) -> int: ...

    def past(self) -> pd.DataFrame: ...

    def targets(self) -> dict[str, Targets]: ...


@dataclass(frozen=True)
class Move:
    """The controller's decision at one sample, with its plan and its reasons.

    `u` has every input, to hold from `time` until the next sample.

    If `ok` is false the solve failed, `status` says why, and `u` comes from the safest plan that
    could be had, or else from `fallback`. The notes that start with "estimate:" are the estimator's doubts.
    `solve_time` is in seconds, without any building, and `iterations` counts those of all solvers.

    >>> print(move.u, move.cost, move.limits)
    """

    time: Stamp
    u: dict[str, float]
    ok: bool
    status: str
    solve_time: float
    iterations: int
    _reasons: Reasons = field(repr=False, compare=False)

    @cached_property
    def prediction(self) -> pd.DataFrame:
        """The last good plan as a log of every tag, from its start to the end of its horizon."""
        return self._reasons.prediction(0)

    @cached_property
    def scenarios(self) -> list[pd.DataFrame]:
        """The prediction in each scenario of a robust controller. The first is `prediction`."""
        return [self.prediction, *map(self._reasons.prediction, range(1, self._reasons.n_scenarios()))]

    @cached_property
    def cost(self) -> float:
        """The minimised objective, with the penalty on any broken bound. NaN if no plan was made."""
        return self._reasons.cost()

    @cached_property
    def limits(self) -> pd.DataFrame:
        """A row for each limit that binds, by name.

        `kind` is "lower", "upper", "rate", "terminal lower", "terminal upper" or "added". `price` is the
        fall in `cost` for each unit by which `bound` is relaxed, and `violation` how far it is passed. It
        binds at that many `samples`, from the time `first`.
        """
        return self._reasons.limits()

    def plot(self, path: PathLike | None = None, *, tags: Sequence[str] | None = None) -> "Figure":
        """The recent past and the plan, with set points and bounds. It is saved to `path` if one is given.

        `tags` are by default those with a set point, a bound or a price, and the inputs.
        """
        plan, past, targets = self.prediction, self._reasons.past(), self._reasons.targets()
        usual = [tag for tag in plan if tag in targets or tag in self.u]
        tags = plotting.choose_tags(tags, usual if tags is None else list(plan))
        figure, panels = plotting.panels(tags, self._reasons.units(), plan.index, path)
        for tag, panel in panels.items():
            style: dict[str, Any] = {"drawstyle": "steps-post" if tag in self.u else "default"}
            panel.plot(past[tag], color="0.2", label="past", **style)
            style["color"] = plotting.COLOURS[0]
            for other in self.scenarios[1:]:
                panel.plot(other[tag], linewidth=0.7, alpha=0.5, label="other scenarios", **style)
            panel.plot(plan[tag], linewidth=1.8, label="plan", **style)
            panel.axvline(self.time, color="0.6", linewidth=0.8)
            if tag in targets:
                draw_targets(panel, targets[tag])
        return plotting.finish(figure, path)


def describe(move: Move, name: str) -> str:
    """The text of a controller's report."""
    units = move._reasons.units()
    inputs = [[tag, f"{value:.6g}", units.get(tag) or ""] for tag, value in move.u.items()]
    parts = [
        text.paragraph(f"{name} at time {move.time}: {move.status}"),
        text.table(["input", "move", "unit"], inputs),
    ]
    if np.isnan(move.cost):
        return "\n\n".join([*parts, "No new plan was made."])
    parts.append(
        f"The plan costs {move.cost:.6g}, and took {move.iterations} iterations "
        f"and {1e3 * move.solve_time:.1f} ms."
    )
    rows = [
        [
            tag,
            row["kind"],
            "" if np.isnan(row["bound"]) else f"{row['bound']:.6g}",
            text.number(row["price"]),
            text.number(row["violation"]) if row["violation"] else "",
            ""
            if pd.isna(row["first"])
            else f"{row['first']:.6g}"
            if isinstance(row["first"], float)
            else row["first"],
            row["samples"] or "",
        ]
        for tag, row in move.limits.iterrows()
    ]
    if not rows:
        return "\n\n".join([*parts, "No limit is known to bind."])
    header = ["limit", "kind", "bound", "price", "passed by", "from time", "samples"]
    note = "A price is the fall in cost for each unit by which the limit is relaxed."
    return "\n\n".join([*parts, text.table(header, rows), note])


@dataclass(frozen=True)
class Control:
    """What the controller aimed at in a closed loop, and how each of its steps went.

    A set point that is a pair is in `zones`. A side of a bound is a Series if it changes with time.
    """

    setpoints: pd.DataFrame
    bounds: Mapping[str, tuple[Any, Any]]
    status: pd.Series
    ok: pd.Series
    zones: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def distances(self, values: pd.DataFrame) -> pd.DataFrame:
        """How far each column is from its set point, or from the nearer end of its zone, at each row."""
        nearest = self.setpoints.reindex(columns=list(values))
        for name in self.zones.keys() & set(values):
            nearest[name] = values[name].clip(*self.zones[name])
        return (values - nearest).abs()

    def targets(self, tag: str) -> Targets:
        index = self.setpoints.index
        wanted = self.zones.get(tag, [self.setpoints[tag]] if tag in self.setpoints else [])
        return Targets(
            *([pd.Series(line, index) for line in lines] for lines in (wanted, self.bounds.get(tag, ())))
        )
