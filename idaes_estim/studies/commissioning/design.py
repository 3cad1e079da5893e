"""Choosing what to upset on a plant, and by how much.

Sizes are set by their effect, in units of each sensor's usual innovation. Ten percent is a small error in a
rate constant and a huge one in an activation energy, but twenty innovations are a plain upset on any plant.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.errors import EvaluationError, suggestion
from idaes_estim.studies.commissioning.trial import Trial
from idaes_estim.studies.commissioning.upsets import (
    NORMAL,
    SENSOR_FAULTS,
    Event,
    Request,
    Scenario,
    Upset,
)

# In innovations. For a step or a wrong constant it is the open-loop effect within `_RESPONSE_SAMPLES`.
_EFFECT = {"step": 20.0, "wrong constant": 20.0, "jump": 10.0, "spike": 10.0}
_RESPONSE_SAMPLES = 10
# The most that is changed, as a share of the value, or of an input's range.
_LARGEST_SHARE = {"step": 0.25, "wrong constant": 0.1}
_TRACE = 0.2
_DELAY = 5
_PROBE = 1e-4
_ALIKE = 0.999  # The cosine above which two responses are the same upset under two names.
# These show nothing in a plant at rest, so they come with a step of half the usual size.
_LOADED_AT_ONCE = ("stuck sensor", "dead sensor", "stuck valve")
# No estimator can see a step without readings. What these try is whether the loop keeps what it has learnt.
_LOADED_BEFORE = ("missing sensor", "late sensor", "restart")


@dataclass(frozen=True)
class _Source:
    """An input or a constant that can be upset."""

    value: float
    bounds: tuple[float, float]
    extent: float  # What shares are taken of. Infinite if it has no natural size.
    response: Vector  # Of the watched tags over time, in innovations, to a change of one.

    @property
    def gain(self) -> float:
        return float(np.abs(self.response).max(initial=0.0))

    def strength(self, kind: str) -> float:
        """The effect that a plausible change can have, up to that which is wanted."""
        if self.extent == np.inf:
            # Any effect can be had, but with no assurance that the change is plausible.
            return _EFFECT[kind] / 2
        return min(self.gain * self.extent * _LARGEST_SHARE[kind], _EFFECT[kind])


class Designer:
    """`innovations` has the usual one of each watched tag, and `valves` each valve's range, best first."""

    def __init__(
        self,
        normal: Trial,
        innovations: Mapping[str, float],
        sensors: Sequence[str],
        valves: Mapping[str, tuple[float, float]],
        name_of: Callable[[object], str],
        severity: float,
        per_kind: int,
    ) -> None:
        self._conditions, self._plant = normal.conditions, normal.conditions.plant
        self._innovations, self._sensors, self._valves = innovations, list(sensors), valves
        self._name_of, self._severity, self._per_kind = name_of, severity, per_kind
        self._tags, self._steps = self._plant.model.tags, len(self._conditions.times) - 1
        self._onset = max(round(0.3 * self._steps), 1)
        # If even the normal run gave out, its start is the only point to trust.
        self._at_onset = normal.rows[0 if normal.stopped else self._onset]
        self.left_out: list[str] = []  # The kinds that this loop has no tag for.

    def scenarios(self, requests: Sequence[Request]) -> list[Scenario]:
        found: dict[str, Scenario] = {}
        for request in requests:
            runs = list(self._runs(request))
            if not runs and not request.optional:
                raise _nothing_to_try(request.upsets[0])
            if not runs:
                self.left_out.append(request.upsets[0].kind)
            for events in runs:
                own = " and ".join(map(str, events[:1] if request.is_kind else events))
                name = own if request.name is None else request.name
                if request.name is not None and (len(runs) > 1 or request.optional):
                    name = f"{name}: {own}"
                stem, count = name, 1
                while name == NORMAL or (name in found and found[name].events != events):
                    count += 1
                    name = f"{stem} ({count})"
                found[name] = Scenario(name, events, request.is_kind and len(events) > 1)
        return list(found.values())

    def _runs(self, request: Request) -> Iterator[tuple[Event, ...]]:
        choices = [self._events(upset) for upset in request.upsets]
        if len(choices) > 1:
            for upset, events in zip(request.upsets, choices, strict=True):
                if not events:
                    raise _nothing_to_try(upset)
            yield tuple(sorted((events[0] for events in choices), key=lambda event: event.rows.start))
            return
        for event in choices[0]:
            yield (event, *self._load_for(event)) if request.is_kind else (event,)

    def _load_for(self, event: Event) -> list[Event]:
        if event.kind not in (*_LOADED_AT_ONCE, *_LOADED_BEFORE):
            return []
        start = self._onset if event.kind in _LOADED_AT_ONCE else self._onset // 3
        steps = self._events(Upset("step", start=start))[:1]
        return [replace(step, size=_rounded(step.size / 2)) for step in steps]

    def _events(self, upset: Upset) -> list[Event]:
        """One for each tag and size that the upset leaves open."""
        tags = self._targets(upset.kind)[: self._per_kind] if upset.tag is None else [self._checked(upset)]
        events = [
            Event(upset.kind, tag, size, self._rows(upset, tag))
            for tag in tags
            for size in ([upset.size] if upset.size is not None else self._sizes(upset.kind, tag))
        ]
        if upset.tag is not None and not events:
            raise OptionError(f"scenarios: no size can be chosen for a {upset.kind} in {tags[0]}. Give one.")
        return events

    def _checked(self, upset: Upset) -> str:
        tag, kind = self._name_of(upset.tag), upset.kind
        if kind in SENSOR_FAULTS:
            allowed, problem = self._sensors, "is not a sensor that the estimator reads"
        elif kind == "jump":
            allowed, problem = self._states, "is not a tag that depends on the plant's state"
        elif kind == "stuck valve":
            allowed, problem = self._tags.inputs, "is not an input"
        else:
            allowed, problem = [*self._tags.inputs, *self._plant.constants], "is not a fixed value"
        if tag not in allowed:
            raise OptionError(f"scenarios: {kind}: {tag} {problem}. {suggestion(tag, allowed)}")
        return tag

    def _rows(self, upset: Upset, tag: str) -> range:
        usual_start = 0 if upset.kind == "wrong constant" else self._onset
        start = usual_start if upset.start is None else upset.start
        duration = max(self._steps // 5, 1)
        if upset.kind in ("step", "wrong constant"):
            duration = self._steps + 1
        elif upset.kind in ("jump", "spike", "restart"):
            duration = 1
        if upset.kind in SENSOR_FAULTS and tag in self._conditions.sensors:
            # A fault between a slow sensor's samples would never be seen.
            start += -start % self._conditions.sensors[tag].every
        if start > self._steps or (upset.kind == "restart" and not start):
            raise OptionError(
                f"scenarios: a {upset.kind} at row {start} is outside the run's {self._steps} steps. "
                "Change its `start`, or give more `steps`."
            )
        return range(start, min(start + (upset.duration or duration), self._steps + 1))

    @cached_property
    def _states(self) -> list[str]:
        model = self._plant.original.model
        moving = zip(model.tags.outputs, model.responds(model.tags.readout)[0], strict=True)
        return [tag for tag, moves in moving if moves and tag not in model.tags.parameters]

    def _targets(self, kind: str) -> list[str]:
        if kind in SENSOR_FAULTS:
            return self._sensors
        if kind == "jump":
            return [tag for tag in self._innovations if tag in self._states]
        if kind in ("stuck valve", "restart"):
            return list(self._valves) if kind == "stuck valve" else [""]
        constants, sources = self._plant.constants, self._sources
        ranked = sorted(sources, key=lambda name: -sources[name].strength(kind))
        loads = [name for name in ranked if name not in constants or constants[name].is_load]
        properties = [name for name in ranked if name not in loads]
        if kind == "step":
            return self._distinct(loads + properties)
        declared = [name for name in properties if name in self._tags.parameters]
        feeds = [name for name in loads if name in constants and constants[name].value]
        # One that is estimated should be found, and one that is not should show in the error bars.
        return self._distinct(
            [*declared[:1], *(n for n in properties if n not in declared), *declared, *feeds]
        )

    def _distinct(self, names: list[str]) -> list[str]:
        directions: dict[str, Vector] = {}
        for name in names:
            direction = self._sources[name].response / np.linalg.norm(self._sources[name].response)
            if all(abs(direction @ other) < _ALIKE for other in directions.values()):
                directions[name] = direction
        return list(directions)

    def _sizes(self, kind: str, tag: str) -> list[float]:
        if kind not in _EFFECT:
            return [_DELAY if kind == "late sensor" else 0.0]
        if kind in ("jump", "spike"):
            if tag not in self._innovations:
                return []
            size = _rounded(self._severity * _EFFECT[kind] * self._innovations[tag])
            return [size] if kind == "spike" else [size, -size]
        if (source := self._sources.get(tag)) is None:
            return []
        size = self._severity * min(_EFFECT[kind] / source.gain, _LARGEST_SHARE[kind] * source.extent)
        lower, upper = source.bounds
        room = {1: 0.9 * (upper - source.value), -1: 0.9 * (source.value - lower)}
        sizes = [sign * _rounded(min(size, left)) for sign, left in room.items() if left > 0.1 * size]
        return sizes if kind == "step" else sizes[:1]

    @cached_property
    def _sources(self) -> dict[str, _Source]:
        """Those that the watched tags respond to."""
        candidates = {}
        for tag, value in zip(self._tags.inputs, self._at_onset.applied.tolist(), strict=True):
            lower, upper = self._valves.get(tag, self._tags.bounds[tag])
            # A flowsheet's bounds are often far wider than any real range.
            extent = min(upper - lower, abs(value) or np.inf)
            candidates[tag] = value, self._tags.bounds[tag], extent
        for name, constant in self._plant.constants.items():
            value, (lower, upper) = constant.value, constant.bounds
            if "_frac" in name and 0 <= value <= 1:  # As IDAES names mole, mass and phase fractions.
                lower, upper = max(lower, 0.0), min(upper, 1.0)
            # A zero is often an amount that cannot be negative, though no bound says so.
            bounds = 0.0 if value == 0 and lower == -np.inf else lower, upper
            candidates[name] = value, bounds, abs(value) or self._trace_of(name)
        undisturbed, found = self._response("", 0.0), {}
        for name, (value, bounds, extent) in candidates.items():
            probe = _PROBE * (extent if 0 < extent < np.inf else 1.0)
            probe = probe if value + probe <= bounds[1] else -probe
            disturbed = self._response(name, probe)
            rows = min(len(undisturbed), len(disturbed))
            change = np.zeros((_RESPONSE_SAMPLES, len(self._innovations)))
            change[:rows] = disturbed[:rows] - undisturbed[:rows]
            # Anything smaller could be the integrator's error.
            change[:rows][np.abs(change[:rows]) < 1e-9 * np.abs(undisturbed[:rows])] = 0.0
            if change.any() and extent:
                found[name] = _Source(value, bounds, extent, change.ravel() / probe)
        return found

    def _trace_of(self, name: str) -> float:
        """A size for a zero, such as an impurity in a feed, from the other members of its component."""
        family = name.rpartition("[")[0]
        sizes = [
            abs(constant.value)
            for other, constant in self._plant.constants.items()
            if family and other.rpartition("[")[0] == family
        ]
        return _TRACE * max(sizes, default=0.0) or np.inf

    def _response(self, name: str, change: float) -> Matrix:
        """The watched tags in open loop, in innovations, for as long as the plant can be simulated."""
        model, point = self._plant.model, self._at_onset.point
        u = self._at_onset.applied + change * np.array([tag == name for tag in self._tags.inputs])
        if name in self._plant.constants:
            point = self._plant.shifted(point, {name: change})
        places, rows = [self._tags.outputs.index(tag) for tag in self._innovations], []
        try:
            for _ in range(_RESPONSE_SAMPLES):
                point, values = model.tags.readout.values(model.step(point, u, model.sample_time))
                rows.append(values[places])
        except EvaluationError:
            pass
        return np.reshape(rows, (len(rows), len(places))) / np.array(list(self._innovations.values()))


def _nothing_to_try(upset: Upset) -> OptionError:
    return OptionError(f"scenarios: this loop has nothing that a {upset.kind} could be tried on.")


def _rounded(size: float) -> float:
    """To two digits, so that a scenario's name gives its size exactly."""
    return float(f"{size:.2g}")
