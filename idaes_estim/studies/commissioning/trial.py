"""One scenario, run from the first row to the last, or until the plant or the loop gives out."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Vector
from idaes_estim.control.state_transfer import places_of
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.move import Move
from idaes_estim.studies.commissioning.loop import LoopUnderTest
from idaes_estim.studies.commissioning.true_plant import TruePlant
from idaes_estim.studies.commissioning.upsets import SENSOR_FAULTS, Scenario
from idaes_estim.studies.sensors import Sensor
from idaes_estim.studies.simulated_plant import Process
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain

# A state this many times its scale means that the plant has run away.
_RUNAWAY = 1e6


@dataclass(frozen=True)
class Conditions:
    """What all scenarios of a campaign share. Each gets the same noise."""

    plant: TruePlant
    start: Point
    index: pd.Index
    times: Vector
    inputs: Mapping[str, Vector]  # For each row, those that were given and that no controller moves.
    process_noise: Uncertain
    sensor_noise: JointDistribution
    sensors: Mapping[str, Sensor]
    seed: int


@dataclass(frozen=True)
class Row:
    """`truth` has the true plant's outputs, and `readings` its sensors' values as sampled at this row."""

    point: Point
    truth: Vector
    readings: Vector
    estimate: Estimate | None
    move: Move | None
    commanded: Vector
    applied: Vector


class _PlantStopped(Exception):
    pass


class Trial:
    """After `run`, `rows` holds the rows that were reached, and `stopped` says why there are no more."""

    def __init__(self, conditions: Conditions, scenario: Scenario, loop: LoopUnderTest) -> None:
        self.conditions, self.scenario, self._loop = conditions, scenario, loop
        self.rows: list[Row] = []
        self.stopped = ""
        self._plant, self._tags = conditions.plant, conditions.plant.model.tags
        self._process = Process(
            self._plant.model,
            conditions.start,
            conditions.times[0],
            conditions.process_noise,
            conditions.sensor_noise,
            conditions.seed,
        )
        self._offsets: dict[str, float] = {}  # What has been added to constants so far.
        self._held: dict[tuple[str, str], float] = {}  # Where each sensor and valve was when last free.
        self._in_transit: dict[int, list[tuple[str, int]]] = defaultdict(list)  # By row of arrival.
        absent = "is not among the simulated plant's {}. Give both plants the same tags."
        for block in (loop.estimator, loop.controller):
            if block is not None:
                places_of(list(block.config.plant.config.inputs), self._tags.inputs, absent.format("inputs"))

    def run(self) -> "Trial":
        self._loop.reset()
        try:
            for k in range(len(self.conditions.times)):
                self.rows.append(self._row(k))
        except _PlantStopped as error:
            self.stopped = f"the plant {error}"
        except Exception as error:
            # At the start of the undisturbed run, the fault lies in the options and not in an upset.
            if not self.scenario.events and not self.rows:
                raise
            kind = "" if isinstance(error, EstimationError) else f"{type(error).__name__}: "
            self.stopped = f"the loop raised an error: {kind}{error}"
        return self

    def _row(self, k: int) -> Row:
        truth, exact = self._advance_plant(k)
        readings = self._readings(k, exact)
        if k and self.scenario.acting(k, "restart"):
            self._loop.restart()
        before = self.rows[-1].commanded if k else self.conditions.start.u
        commanded = before.copy()
        for tag, values in self.conditions.inputs.items():
            j = self._tags.inputs.index(tag)
            # A ramped input is sent towards its value at the next row.
            commanded[j] = values[min(k + (j in self._plant.model.ramped), len(values) - 1)]
        estimate = self._estimate(k, before, readings)
        move = self._move(estimate, before, commanded)
        for tag, value in move.u.items() if move is not None else ():
            if tag not in self.conditions.inputs:
                commanded[self._tags.inputs.index(tag)] = value
        return Row(
            self._process.point, truth, readings, estimate, move, commanded, self._applied(k, commanded)
        )

    def _advance_plant(self, k: int) -> tuple[Vector, Vector]:
        process, times = self._process, self.conditions.times
        try:
            if k:
                process.advance(self.rows[-1].applied, times[k] - times[k - 1])
            offsets = self._offsets_at(k, self._plant.constants)
            changes = {
                name: offsets.get(name, 0) - self._offsets.get(name, 0) for name in offsets | self._offsets
            }
            process.point, self._offsets = self._plant.shifted(process.point, changes), offsets
            for event in self.scenario.acting(k, "jump"):
                process.jump(self._plant.compilation.readout([event.tag]), event.size)
            values = process.read()
        except EvaluationError as error:
            raise _PlantStopped(f"could not be simulated further: {error}") from None
        if np.abs(process.point.x).max() > _RUNAWAY * (1 + np.abs(self.conditions.start.x).max()):
            raise _PlantStopped("ran away")
        return values

    def _offsets_at(self, k: int, names: Container[str]) -> dict[str, float]:
        offsets: dict[str, float] = {}
        for event in self.scenario.acting(k, "step", "wrong constant"):
            if event.tag in names:
                offsets[event.tag] = offsets.get(event.tag, 0.0) + event.size
        return offsets

    def _applied(self, k: int, commanded: Vector) -> Vector:
        """The inputs as the plant really gets them."""
        applied, offsets = commanded.copy(), self._offsets_at(k, self._tags.inputs)
        stuck = {event.tag for event in self.scenario.acting(k, "stuck valve")}
        for j, tag in enumerate(self._tags.inputs):
            if tag not in stuck:
                self._held["valve", tag] = commanded[j]
            applied[j] = self._held.get(("valve", tag), self.conditions.start.u[j])
            if tag in offsets:
                applied[j] = np.clip(applied[j] + offsets[tag], *self._tags.bounds[tag])
        return applied

    def _readings(self, k: int, healthy: Vector) -> Vector:
        """What each sensor samples at this row. Each result is also sent on its way."""
        readings, faults = healthy.copy(), self.scenario.acting(k, *SENSOR_FAULTS)
        for i, tag in enumerate(self._tags.measured):
            sensor = self.conditions.sensors.get(tag, Sensor())
            if k % sensor.every:
                readings[i] = np.nan
                continue
            delay = sensor.delay
            for fault in (fault for fault in faults if fault.tag == tag):
                if fault.kind == "spike":
                    readings[i] += fault.size
                elif fault.kind == "stuck sensor":
                    readings[i] = self._held.get(("sensor", tag), readings[i])
                elif fault.kind == "dead sensor":
                    readings[i] = fault.size
                elif fault.kind == "missing sensor":
                    readings[i] = np.nan
                else:
                    delay += int(fault.size)
            if not np.isnan(readings[i]):
                self._held["sensor", tag] = readings[i]
                self._in_transit[k + delay].append((tag, k))
        return readings

    def _estimate(self, k: int, u_prev: Vector, readings: Vector) -> Estimate | None:
        estimator, conditions = self._loop.estimator, self.conditions
        if estimator is None:
            return None
        own = estimator.config.plant.config
        u = {tag: u_prev[self._tags.inputs.index(tag)] for tag in own.inputs}
        y, late = dict.fromkeys(own.measured, np.nan), defaultdict[str, list[Any]](list)
        for tag, taken in self._in_transit.pop(k, ()):
            place = self._tags.measured.index(tag)
            if tag in y and taken == k:
                y[tag] = readings[place]
            elif tag in y and (then := self.rows[taken].estimate) is not None:
                late[tag].append((then.time, self.rows[taken].readings[place]))
        if k == 0:
            dated = conditions.index.dtype.kind in "Mm"
            return self._loop.first_estimate(conditions.index[0] if dated else conditions.times[0], u | y)
        dt, usual = conditions.times[k] - conditions.times[k - 1], own.sample_time
        return estimator.step(
            u_prev=u, y=y, dt=usual if np.isclose(dt, usual, 1e-9, 0) else dt, late=late or None
        )

    def _move(self, estimate: Estimate | None, before: Vector, now: Vector) -> Move | None:
        controller = self._loop.controller
        if controller is None:
            return None
        places = {tag: self._tags.inputs.index(tag) for tag in controller.config.plant.config.inputs}
        planned = [controller.config.plant.identify(key) for key in controller.config.disturbances]
        told = {
            tag: now[j] for tag, j in places.items() if tag in self.conditions.inputs and tag not in planned
        }
        if estimate is not None:
            return controller.step(estimate, disturbances=told or None)
        state = self._true_state(controller.config.plant.compiled) | {
            tag: before[j] for tag, j in places.items()
        }
        return controller.step(state, disturbances=told or None)

    def _true_state(self, model: CompiledModel) -> dict[str, float]:
        """By the names of the controller's states if the true plant has them, and otherwise by tag."""
        true, wanted = self._plant.model, model.state_names(model.start.chart)[: model.n_states]
        readout = true.everything
        if not set(wanted) <= set(readout.names):
            readout = true.tags.readout
            wanted = [tag for tag in model.tags.outputs if tag not in model.tags.parameters]
        values = dict(zip(readout.names, readout.values(self._process.point)[1].tolist(), strict=True))
        return {name: values[name] for name in wanted if name in values}
