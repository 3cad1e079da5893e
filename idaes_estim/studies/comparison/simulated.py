"""Comparing estimators over simulated runs, in open or closed loop, with the same noise for all."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import mapping, whole
from idaes_estim.blocks.horizon_options import refuse_additions
from idaes_estim.blocks.input_limits import check_inputs
from idaes_estim.blocks.known_state import point_at
from idaes_estim.blocks.options import parse_distributions, parse_sensor_noise, uncertain
from idaes_estim.blocks.plant import PlantModelData, plant_option
from idaes_estim.errors import listing
from idaes_estim.logs.schema import BoundLog
from idaes_estim.model.chart import Point
from idaes_estim.studies.comparison.candidates import Entry, by_name, kind_of
from idaes_estim.studies.comparison.ranking import FEWEST_ROWS, Lineup
from idaes_estim.studies.comparison.result import Comparison
from idaes_estim.studies.comparison.runs import Control, Simulated, World, simulated_trial
from idaes_estim.studies.simulation import checked_controller, control_record, schedule
from idaes_estim.uncertainty.setting import JointDistribution, Limits, Setting, Uncertain

MOST_RUNS, MOST_STEPS = 100_000, 1_000_000
USUAL_STEPS = 100


def compare_on_runs(
    lineup: Lineup,
    runs: int = 20,
    steps: int | None = None,
    inputs: Any = None,
    plant: Any = None,
    initial: Any = None,
    process_noise: Any = None,
    measurement_noise: Any = None,
    controller: Any = None,
    seed: int = 0,
) -> Comparison:
    """The options are those of `compare`."""
    runs, seed = checked("runs", whole(1, MOST_RUNS), runs), checked("seed", whole(0), seed)
    if steps is not None:
        steps = checked("steps", whole(FEWEST_ROWS - 1, MOST_STEPS), steps)
    elif not isinstance(inputs, pd.DataFrame):
        steps = USUAL_STEPS
    first = lineup.first
    plant = checked("plant", plant_option, first.plant if plant is None else plant)
    model = plant.compilation(up_to_date=True).model
    index, times, applied = schedule(plant, inputs, steps)
    lineup.check_rows(len(times))
    lineup.check_units(plant)
    for label, entry in lineup.field.items():
        entry.block.check_times(times)
        _check_tags(label, entry, plant)
    if not first.block.KNOWS_NOISE and (measurement_noise is None or isinstance(initial, str)):
        raise OptionError(
            "no estimator has noise or a prior to take the truth from. Give `measurement_noise`."
        )
    control = None if controller is None else _control(controller, plant, inputs, index)
    check_inputs(plant, index, applied, () if control is None else control.setting.goals.inputs)

    if measurement_noise is None:
        measurement_noise = _as_told(first, "measurement_noise", plant)
    if process_noise is None:
        process_noise = _as_told(first, "process_noise", plant)
    sensors = parse_sensor_noise(
        plant, checked("measurement_noise", mapping, measurement_noise), required=False
    )
    disturbances = _uncertain(plant, "process_noise", process_noise)
    start, origin = _start(plant, initial, first, disturbances, sensors)
    world = World(model, start, disturbances, sensors, times, applied, seed)

    scorer = lineup.scorer(model.tags.outputs)
    by_run = lineup.run(simulated_trial, Simulated(lineup.specs, world, scorer, control), runs)
    outcomes = dict(zip(lineup.field, zip(*by_run, strict=True), strict=True))
    on_sensors = by_name(model.tags.measured, sensors)
    on_process = by_name(disturbances.quantities.names, disturbances.distribution)
    mode = "open loop" if control is None else "closed loop"
    setup = (
        f"{runs} simulated run{'s' * (runs > 1)} of {len(times) - 1} steps in {mode}, with seed {seed} and "
        f"the same noise for all. The plant starts from {origin}, with {kind_of(on_process) or 'no'} process "
        f"noise and {kind_of(on_sensors) or 'no'} sensor noise."
    )
    result = lineup.result(outcomes, scorer.tags, index, mode, setup, on_sensors, on_process)
    if controller is None:
        return result
    columns = model.tags.outputs + model.tags.inputs
    loops = {
        label: pd.DataFrame(some[0].loop, index, columns)
        for label, some in outcomes.items()
        if some[0].loop is not None
    }
    aimed = control_record(controller, index, times, [""] * len(index), np.ones(len(index), dtype=bool))
    targets = {tag: aimed.targets(tag) for tag in columns if any(aimed.targets(tag))}
    return replace(result, loops=loops, targets=targets, inputs=model.tags.inputs)


def _check_tags(label: str, entry: Entry, plant: PlantModelData) -> None:
    for role in ("inputs", "measured"):
        if absent := [tag for tag in entry.plant.config[role] if tag not in plant.config[role]]:
            raise OptionError(
                f"{label} needs {listing(absent)}, which {plant.name} lacks in `{role}`. "
                "Give a `plant` that has every estimator's inputs and sensors."
            )


def _as_told(entry: Entry, option: str, plant: PlantModelData) -> dict[Any, Any]:
    """The estimator's option, without the parameters that it estimates and the true `plant` lacks."""
    own = set(entry.spec.model.tags.parameters) - set(plant.compiled.tags.parameters)
    stated = entry.block.config[option] or {}
    return {key: value for key, value in stated.items() if not (isinstance(key, str) and key in own)}


def _uncertain(plant: PlantModelData, option: str, given: Any) -> Uncertain:
    return uncertain(
        plant.compilation(), option, *parse_distributions(plant, option, checked(option, mapping, given))
    )


def _start(
    plant: PlantModelData, initial: Any, first: Entry, disturbances: Uncertain, sensors: JointDistribution
) -> tuple[Point | Setting, str]:
    """The true start, or a setting whose prior it is drawn from; and the same in words."""
    model = plant.compiled
    if isinstance(initial, str):
        if initial != "prior":
            raise OptionError(f"initial: give values by tag, or 'prior', not {initial!r}.")
        limits = Limits(model.readout_of(np.arange(0)), np.empty(0), np.empty(0))
        if first.spec.model is model:
            limits = first.spec.setting.limits
        prior = _uncertain(plant, "initial", _as_told(first, "prior", plant))
        return Setting(prior, disturbances, sensors, limits), "a draw from the prior"
    if initial is None:
        return model.start, "its initial condition"
    start = point_at(plant, "initial", checked("initial", mapping, initial), model.start.u)
    if start is None:
        raise OptionError("initial: give finite numbers.")
    return start, "the values given"


def _control(block: Any, plant: PlantModelData, inputs: Any, index: pd.Index) -> Control:
    checked_controller(block).construct()
    controller = block.controller(up_to_date=True, clock=plant.schema().clock(index[0]))
    refuse_additions(block, controller.planner(controller.model.start.chart).control.problem)
    goals, tags = controller.setting.goals, plant.compiled.tags
    if absent := [tag for tag in goals.inputs if tag not in tags.inputs]:
        raise OptionError(f"controller: {listing(absent)} is not among the inputs of {plant.name}.")
    bounded = [i for i, name in enumerate(goals.quantities.names) if name in controller.schedules["lower"]]
    rows = sorted({*goals.tracked.tolist(), *goals.gained.tolist(), *goals.terminal.tolist(), *bounded})
    aims = goals.quantities.select(rows)
    if controller.model is not plant.compiled:
        aims = plant.compilation().readout([plant.identify(name) for name in aims.names])
    given = BoundLog(plant.schema(), inputs).columns if isinstance(inputs, pd.DataFrame) else inputs or {}
    return Control(controller.model, controller.setting, [t for t in tags.inputs if t in given], aims, rows)
