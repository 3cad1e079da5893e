"""A runner's running state as plain data, from which it goes on in another process or compilation.

Each belief is held twice. Packed as it is, it lets the same estimator on the same model go on exactly. As a
mean and a covariance or its root, by variable name, any estimator or later release can read it.
"""

from contextlib import suppress
from dataclasses import dataclass
from math import nan
from typing import Any

import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices
from idaes_estim.errors import EstimationError, EvaluationError, StorageError, listing
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.model.blockwise import side_by_side
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dead_time import InputHistory
from idaes_estim.model.machine.equations import BUILDING
from idaes_estim.runtime.dead_time import DelayedRunner
from idaes_estim.runtime.innovation_tests import NEUTRAL
from idaes_estim.runtime.late_samples import History, Stretch
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.screening import NEW_SENSOR
from idaes_estim.runtime.serialisation import Packer, PackingError, unpack
from idaes_estim.runtime.state import Doubts, InTransit, State

ROLES = ("inputs", "measured", "parameters")
# What reading data of the wrong form raises.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, PackingError)


@dataclass(frozen=True)
class Checkpoint:
    """`facts` is fit for JSON. Neither part is ever changed."""

    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]


def capture(runner: Runner, design: str) -> Checkpoint:
    """`design` names the method, and the options that shape its beliefs."""
    estimator, model = runner.estimator, runner.model
    pack, places = Packer(model.charts), _coordinates(model)

    def stored(state: State) -> dict[str, Any]:
        if estimator.avoids_covariance:
            point, root = estimator.to_factor(state.belief)
            _, values, jacobian = model.everything.linearize_sparsely(point)
            uncertainty = {"root": pack(jacobian[places] @ root)}
        else:
            point, cov = estimator.to_gaussian(state.belief)
            _, values, jacobian = model.everything.linearize(point)
            uncertainty = {"jacobian": pack(jacobian[places]), "cov": pack(cov)}
        doubts = state.doubts
        entry = {
            "time": float(state.time),
            "applied": state.applied,
            "trapped": state.trapped,
            "rows": state.rows,
            "sensors": pack(state.sensors),
            "statistics": pack(state.statistics),
            "inflations": pack([doubts.inflations.get(i) for i in range(len(state.sensors))]),
            "absences": pack([doubts.absences.get(i) for i in range(len(state.applied))]),
            "last_past_bound": doubts.last_past_bound,
            "released": [estimator.bounds.quantities.names[i] for i in doubts.released],
            "values": pack(values),
            **uncertainty,
            "u": pack(point.u),
        }
        with suppress(PackingError):
            entry["belief"] = pack(state.belief)
            entry["doubts"] = pack((doubts.rivals, doubts.next_bound_check, doubts.rest))
        if state.in_transit is not None:
            entry["in_transit"] = {
                "settled": stored(state.in_transit.settled),
                "rest": pack(state.in_transit[1:]),
            }
        return entry

    def stored_history(history: History) -> list[dict[str, Any]]:
        width = 2 + len(model.tags.inputs) + len(model.tags.measured)
        return [
            {
                "start": stored(start),
                "rows": pack(np.array([[t, dt, *u, *y] for t, dt, u, y in rows]).reshape(-1, width)),
            }
            for start, rows in history.thinned()
        ]

    facts = {role: getattr(model.tags, role) for role in ROLES} | {
        "design": design,
        "started": runner.started,
        "variables": model.variables.names,
        "coordinates": [model.variables.names[i] for i in places],
        "differentiated": _differentiated(model),
        "charts": [
            {"layout": _layout(chart), "values": pack(model.everything.values(chart.anchor)[1])}
            for chart in model.charts
        ],
        "behaviour": pack(_behaviour(estimator, runner.belief)),
        "held": runner.u.tolist(),
        "present": stored(runner.state),
        "history": stored_history(runner.history),
    }
    if isinstance(runner, DelayedRunner):
        facts["settled_history"] = stored_history(runner.settled.history)
    return Checkpoint(facts, pack.arrays())


def check_fit(checkpoint: Checkpoint, model: CompiledModel) -> None:
    """Raise unless the checkpoint is of a plant with these tags and states."""
    own = {role: getattr(model.tags, role) for role in ROLES} | {"differentiated": _differentiated(model)}
    for role, names in own.items():
        saved = checkpoint.facts[role]
        if set(saved) != set(names):
            what = {"measured": "sensors", "differentiated": "states"}.get(role, role)
            theirs, ours = sorted(set(saved) - set(names)), sorted(set(names) - set(saved))
            parts = [f"has {listing(theirs, 4)}"] * bool(theirs) + [f"lacks {listing(ours, 4)}"] * bool(ours)
            raise StorageError(f"it is of another plant: among its {what} it {' and '.join(parts)}")


def resume(runner: Runner, checkpoint: Checkpoint, design: str) -> str:
    """Go on from `checkpoint`. Returns why only a mean and covariance were taken over, or else nothing.

    Tags and variables are matched by name, and those that the checkpoint lacks start from the prior.
    The runner is changed only once all has been read.
    """
    facts, tags = checkpoint.facts, runner.model.tags
    if not facts["started"]:
        runner.reset(float(facts["present"]["time"]))
        return ""
    reader = _Reader(runner, checkpoint)
    reason = reader.try_exact(design)
    present = reader.state(facts["present"])
    if not np.isfinite(runner.estimator.outputs(present.belief)).all():
        raise ValueError("the stored estimate is not finite")
    held = np.array(reader.by_tag("inputs", facts["held"]), dtype=float)
    # Past rows cannot be done again without an input that they never had.
    replayable = set(tags.inputs) <= set(facts["inputs"])
    history, settled_history = (
        [reader.stretch(entry) for entry in entries if replayable]
        for entries in (facts["history"], facts.get("settled_history", ()))
    )
    runner.restore(present, history)
    if isinstance(runner, DelayedRunner):
        runner.settled.restore(runner.settled.state, settled_history)
    runner.u = held
    return reason


class _Reader:
    def __init__(self, runner: Runner, checkpoint: Checkpoint) -> None:
        self._estimator, self._model, self._bounds = runner.estimator, runner.model, runner.bounds
        self._facts, self._arrays = checkpoint.facts, checkpoint.arrays
        self._charts: list[Chart] | None = None  # Known only where beliefs can be taken as they are.
        self._places = {
            role: _find(getattr(self._model.tags, role), self._facts[role]).tolist() for role in ROLES
        }

    def try_exact(self, design: str) -> str:
        facts, model = self._facts, self._model
        if facts["design"] != design:
            return f"it was saved by {facts['design']}, and this is {design}"
        changed = "the flowsheet's equations or values have changed since"
        same_tags = all(facts[role] == getattr(model.tags, role) for role in ROLES)
        if not same_tags or facts["variables"] != model.variables.names:
            return changed
        found = [self._chart(entry) for entry in facts["charts"]]
        charts = [chart for chart in found if chart is not None]
        if len(charts) < len(found):
            return changed
        try:
            for entry in facts["history"]:
                unpack(entry["start"]["belief"], self._arrays, charts)
            behaviour = _behaviour(self._estimator, unpack(facts["present"]["belief"], self._arrays, charts))
        except (*MALFORMED, EvaluationError):
            return f"this release of {design} keeps its state in another form"
        saved = unpack(facts["behaviour"], self._arrays)
        if saved.shape != behaviour.shape or not np.allclose(saved, behaviour, 1e-9, 1e-12):
            return changed
        self._charts = charts
        return ""

    def by_tag(self, role: str, values: list[Any], default: Any = nan) -> list[Any]:
        return [values[i] if i >= 0 else default for i in self._places[role]]

    def state(self, entry: dict[str, Any]) -> State:
        names = (
            self._estimator.bounds.quantities.names
            if self._estimator.keeps_bounds and entry["released"]
            else []
        )
        released = tuple(i for i, name in enumerate(names) if name in entry["released"])
        if self._charts is None:
            belief = self._from_moments(entry, self._bounds.without(released))
        else:
            belief = unpack(entry["belief"], self._arrays, self._charts)
        sensors, statistics, inflations, absences = (
            self.by_tag(role, unpack(entry[key], self._arrays), default)
            for role, key, default in (
                ("measured", "sensors", NEW_SENSOR),
                ("measured", "statistics", NEUTRAL),
                ("measured", "inflations", None),
                ("inputs", "absences", None),
            )
        )
        doubts = Doubts(
            inflations=_by_place(inflations),
            absences=_by_place(absences),
            released=released,
            last_past_bound=int(entry["last_past_bound"]),
        )
        if self._charts is not None:
            rivals, next_bound_check, rest = unpack(entry["doubts"], self._arrays, self._charts)
            doubts = doubts._replace(rivals=rivals, next_bound_check=next_bound_check, rest=rest)
        applied, trapped = self.by_tag("inputs", entry["applied"]), bool(entry["trapped"])
        time, rows, in_transit = float(entry["time"]), int(entry["rows"]), self._in_transit(entry)
        return State(belief, time, applied, sensors, statistics, trapped, rows, doubts, in_transit)

    def _in_transit(self, entry: dict[str, Any]) -> InTransit | None:
        if "in_transit" not in entry or self._model.dead_time is None:
            return None
        *histories, pending = unpack(entry["in_transit"]["rest"], self._arrays)
        places = np.array(self._places["inputs"], dtype=int)
        given, otherwise = (
            InputHistory(times, np.where(places >= 0, values[:, places], self._model.start.u))
            for times, values in histories
        )
        pending = tuple((time, self.by_tag("measured", readings)) for time, readings in pending)
        return InTransit(self.state(entry["in_transit"]["settled"]), given, otherwise, pending)

    def stretch(self, entry: dict[str, Any]) -> Stretch:
        split = 2 + len(self._facts["inputs"])
        rows = [
            (row[0], row[1], self.by_tag("inputs", row[2:split]), self.by_tag("measured", row[split:]))
            for row in unpack(entry["rows"], self._arrays).tolist()
        ]
        return Stretch(self.state(entry["start"]), rows)

    def _chart(self, entry: dict[str, Any]) -> Chart | None:
        """The model's chart with that layout, made again if it was chosen during the run; or else None."""
        model = self._model
        known = next((chart for chart in model.charts if _layout(chart) == entry["layout"]), None)
        if known is None and entry is not self._facts["charts"][0]:
            with suppress(EstimationError), BUILDING:
                made = model.make_chart(unpack(entry["values"], self._arrays))
                if _layout(made) == entry["layout"]:
                    model.charts.append(made)
                    return made
        return known

    def _from_moments(self, entry: dict[str, Any], estimator: Estimator) -> AnyBelief:
        model, prior = self._model, self._estimator.prior
        values, u = (unpack(entry[key], self._arrays) for key in ("values", "u"))
        start, chart = prior.point, prior.point.chart
        source = _find(model.variables.names, self._facts["variables"])
        guesses = np.where(source >= 0, values[source], model.everything.values(start)[1])
        rows = _find(model.state_names(chart), self._facts["coordinates"])
        kept = rows >= 0
        x = np.where(kept, guesses[chart.states] / chart.scale, start.x)
        u = np.array(self.by_tag("inputs", u.tolist()))
        point = Point(chart, x, chart.guess_unknowns(guesses), np.where(np.isnan(u), start.u, u))
        per_state = sparse.diags_array(kept / chart.scale)
        if "root" in entry:
            root = per_state @ unpack(entry["root"], self._arrays)[rows]
            if not estimator.is_factored and root.shape[1] < len(x):
                # A dense filter would take an ensemble's chance correlations for real, and the directions
                # that it lacks for known. The variances stay.
                stds = sparse.diags_array(np.sqrt((root**2).sum(axis=1)))
                root = side_by_side([root, stds]) / np.sqrt(2)
            unknown = [] if kept.all() else [sparse.diags_array(1.0 * ~kept) @ prior.root]
            return estimator.from_factor(point, side_by_side([root, *unknown]))
        change, cov = (
            per_state @ unpack(entry["jacobian"], self._arrays)[rows],
            unpack(entry["cov"], self._arrays),
        )
        cov = change @ cov @ change.T + np.where(np.outer(~kept, ~kept), prior.cov, 0.0)
        return estimator.from_gaussian(point, cov)


def _by_place(items: list[Any]) -> dict[int, Any]:
    return {i: item for i, item in enumerate(items) if item is not None}


def _find(names: list[str], among: list[str]) -> Indices:
    """The first place of each name, or -1."""
    known = {name: i for i, name in reversed(list(enumerate(among)))}
    return np.array([known.get(name, -1) for name in names], dtype=int)


def _coordinates(model: CompiledModel) -> Indices:
    """The variables that another compilation might choose as its states."""
    chosen = [places for chart in model.charts for places in (chart.states, chart.dependent)]
    return np.unique(np.concatenate([*chosen, *model.variables.physical]).astype(int))


def _differentiated(model: CompiledModel) -> list[str]:
    chart = model.charts[0]
    places = {*chart.states.tolist(), *chart.dependent.tolist()} - set(model.variables.parameters.tolist())
    return sorted({model.variables.names[i] for i in places if i < len(model.variables.names)})


def _layout(chart: Chart) -> list[list[float]]:
    return [part.tolist() for part in (chart.states, chart.scale, chart.unknown_places, chart.unknown_scale)]


def _behaviour(estimator: Estimator, belief: AnyBelief) -> np.ndarray:
    """Numbers that change with the model's equations: the sensors' values, and where a step leads."""
    model, point = estimator.model, estimator.point(belief)
    try:
        sensors = model.tags.readout.values(point)[1][: len(model.tags.measured)]
        return np.append(sensors, model.step(point, point.u, model.sample_time).x)
    except EvaluationError:
        return np.empty(0)
