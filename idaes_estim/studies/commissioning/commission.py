"""`commission`: run the user's own loop through a campaign of upsets and faults."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import mapping, positive, whole
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.input_limits import check_inputs
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.blocks.nmpc_options import ControlOptions
from idaes_estim.blocks.options import (
    Name,
    identify,
    label,
    parse_bounds,
    parse_distributions,
    parse_sensor_noise,
    uncertain,
)
from idaes_estim.blocks.plant import PlantModelData, plant_option
from idaes_estim.control.state_transfer import places_of
from idaes_estim.errors import EvaluationError
from idaes_estim.logs.schema import BoundLog
from idaes_estim.results.simulation import Simulation
from idaes_estim.studies.commissioning.design import Designer
from idaes_estim.studies.commissioning.loop import LoopUnderTest
from idaes_estim.studies.commissioning.result import Commissioning
from idaes_estim.studies.commissioning.scores import PASSED, SMALL_SHARE, Judge, watched_limits
from idaes_estim.studies.commissioning.tables import as_simulation
from idaes_estim.studies.commissioning.trial import Conditions, Trial
from idaes_estim.studies.commissioning.true_plant import TruePlant
from idaes_estim.studies.commissioning.upsets import NORMAL, Event, Scenario, Upset, parse_scenarios
from idaes_estim.studies.scenarios import random_steps, usual_ranges
from idaes_estim.studies.sensors import Sensor, parse_sensors
from idaes_estim.studies.simulation import checked_controller, checked_estimator, schedule
from idaes_estim.uncertainty.setting import JointDistribution

USUAL_STEPS, FEWEST_STEPS, MOST_STEPS = 100, 10, 100_000
_INPUT_LEVELS = 10

Entry = str | Upset | list[str | Upset] | tuple[str | Upset, ...]


def commission(
    plant: PlantModelData,
    *,
    estimator: EstimatorBlockData | None = None,
    controller: NMPCData | None = None,
    scenarios: Entry | list[Entry] | Mapping[str, Entry] | None = None,
    severity: float = 1.0,
    per_kind: int = 3,
    steps: int | None = None,
    inputs: Mapping[str, float] | pd.DataFrame | None = None,
    sensors: Mapping[Any, Sensor] | None = None,
    measurement_noise: Mapping[Any, Any] | None = None,
    process_noise: Mapping[Any, Any] | None = None,
    limits: Mapping[Any, tuple[float | None, float | None]] | None = None,
    seed: int = 0,
    progress: Callable[[str], object] | None = None,
) -> Commissioning:
    """Run a loop on the simulated `plant` under upsets, sensor faults, a stuck valve and a restart.

    Every run starts from the flowsheet's initial condition, with copies of the blocks and the same noise.

    Args:
        plant: The `PlantModel` to simulate, which need not be the blocks' own.
        estimator: Without one, the controller gets the true state.
        controller: Without one, the estimator is tried alone.
        scenarios: A list, or a dict by name. Each entry is "all" (the default), a kind such as "spike",
            an `ie.Upset`, or a list of those that happen in one run. The normal run is always made.
        severity: Multiplies every size that is chosen for you. By default 1.
        per_kind: The most tags that one kind of upset is tried on. By default 3.
        steps: Samples in each run. By default 100, or ten results of the slowest sensor, or all of a log.
        inputs: As for `simulate`. With no controller, the default is random steps of up to 5%.
        sensors: An `ie.Sensor` for each tag that is sampled seldom or comes late in normal running.
        measurement_noise: Of the true sensors. By default what the estimator is told.
        process_noise: Of the true plant. By default there is none.
        limits: (lower, upper) by tag or component, to watch beside the controller's and the flowsheet's.
        seed: For the noise and the default inputs. By default 0.
        progress: Called with each scenario's name before it is run.

    Example::

        report = ie.commission(m.fs.plant, estimator=m.fs.estimator, controller=m.fs.nmpc)
        report.to_html("commissioning.html")
    """
    plant = checked("plant", plant_option, plant)
    if estimator is None and controller is None:
        raise OptionError("give the `estimator`, the `controller`, or both.")
    estimator = None if estimator is None else checked_estimator(estimator)
    options = None if controller is None else ControlOptions(checked_controller(controller).config)
    requests = parse_scenarios(scenarios)
    severity, per_kind = checked("severity", positive, severity), checked("per_kind", whole(1), per_kind)
    seed, timing = checked("seed", whole(0), seed), parse_sensors(plant, sensors)
    watched = _limits(plant, options, checked("limits", mapping, limits or {}))
    aims = [] if options is None else list(options.setpoints)
    for name in (*aims, *watched):  # The controller may be on another flowsheet.
        identify(plant, f"{plant.name} lacks a name that the controller uses", label(name))
    for block in (estimator, controller):
        if block is not None:
            block.config.plant.compilation(up_to_date=True)

    upsets = [upset for request in requests for upset in request.upsets if upset.tag is not None]
    named = [(upset.kind, identify(plant, "scenarios", upset.tag)) for upset in upsets]
    true = TruePlant(plant, [name for kind, name in named if kind in ("step", "wrong constant")])
    index, times, given = _schedule(plant, options, inputs, steps, timing, seed)
    disturbances = parse_distributions(
        plant, "process_noise", checked("process_noise", mapping, process_noise or {})
    )
    conditions = Conditions(
        true,
        true.model.start,
        index,
        times,
        given,
        uncertain(true.compilation, "process_noise", *disturbances),
        _sensor_noise(plant, estimator, measurement_noise),
        timing,
        seed,
    )
    loop = LoopUnderTest(estimator, controller)

    def attempt(scenario: Scenario) -> tuple[Trial, Simulation]:
        trial = Trial(conditions, scenario, loop).run()
        if not (trial.rows or scenario.events):
            raise EvaluationError(f"{plant.name}: at the start, {trial.stopped}.")
        return trial, as_simulation(trial, loop.estimator, loop.controller)

    announce = progress or (lambda name: None)
    announce(NORMAL)
    normal, normal_run = attempt(Scenario(NORMAL))
    judge = Judge(normal, normal_run, watched_limits(true, watched, times), aims)
    innovations = _usual_innovations(normal_run, [*aims, *watched])
    designer = Designer(
        normal,
        innovations,
        [] if estimator is None else list(innovations),
        _valves(plant, options, given),
        lambda tag: label(identify(plant, "scenarios", tag)),
        severity,
        per_kind,
    )
    campaign = {scenario.name: scenario for scenario in [normal.scenario, *designer.scenarios(requests)]}
    runs, rows, by_tag = {}, {}, {}

    @cache
    def run_with(events: tuple[Event, ...]) -> Simulation:
        return attempt(Scenario("", events))[1] if events else normal_run

    for name, scenario in campaign.items():
        if scenario.events:
            announce(name)
        trial, runs[name] = attempt(scenario) if scenario.events else (normal, normal_run)
        without = run_with(scenario.events[1:] if scenario.is_loaded else ())
        rows[name], by_tag[name] = judge.score(trial, runs[name], without if scenario.events else None)
        others = tuple(event for event in scenario.events if event.kind != "restart")
        if (
            others != scenario.events
            and not trial.stopped
            and _differ(runs[name], run_with(others), innovations)
        ):
            found = [rows[name]["findings"], "changed by the restart"]
            rows[name]["findings"] = ", ".join(word for word in found if word != PASSED)
    setup = [_setup(conditions, estimator, controller), *true.notes]
    if designer.left_out:
        setup.append(f"Left out, since this loop has nothing to try them on: {', '.join(designer.left_out)}.")
    return Commissioning(
        pd.DataFrame.from_dict(rows, orient="index").rename_axis("scenario"),
        pd.concat(by_tag, names=["scenario", "tag"]),
        runs,
        campaign,
        " ".join(setup),
        plant.units(),
    )


def _limits(
    plant: PlantModelData, options: ControlOptions | None, given: Mapping[Any, Any]
) -> dict[Name, tuple[float, float]]:
    """The controller's soft bounds, narrowed by those `given`."""
    limits = {} if options is None else {n: b for n, b in options.bounds.items() if n not in options.inputs}
    for name, (lower, upper) in parse_bounds(plant, "limits", given).items():
        low, high = limits.get(name, (lower, upper))
        limits[name] = max(lower, low), min(upper, high)
    return limits


def _schedule(
    plant: PlantModelData,
    options: ControlOptions | None,
    inputs: Any,
    steps: int | None,
    sensors: Mapping[str, Sensor],
    seed: int,
) -> tuple[pd.Index, Vector, dict[str, Vector]]:
    """The rows' labels and times, and the course of each input that is given and not manipulated."""
    if steps is None and isinstance(inputs, pd.DataFrame):
        steps = len(BoundLog(plant.schema(), inputs).times) - 1
    elif steps is None:
        steps = max([USUAL_STEPS, *(10 * sensor.every + 5 * sensor.delay for sensor in sensors.values())])
    count = checked("steps", whole(FEWEST_STEPS, MOST_STEPS), steps)
    if inputs is None and options is None and plant.config.inputs:
        inputs = random_steps(plant, usual_ranges(plant), count, count // _INPUT_LEVELS, seed)
    index, times, applied = schedule(plant, inputs, count)
    moved = [] if options is None else options.manipulated
    check_inputs(plant, index, applied, moved)
    named = BoundLog(plant.schema(), inputs).columns if isinstance(inputs, pd.DataFrame) else inputs or {}
    tags = plant.compiled.tags.inputs
    return (
        index,
        times,
        {tag: applied[:, j] for j, tag in enumerate(tags) if tag in named and tag not in moved},
    )


def _sensor_noise(
    plant: PlantModelData, estimator: EstimatorBlockData | None, given: Any
) -> JointDistribution:
    """The estimator's, but for the sensors that are `given` their own."""
    noise = parse_sensor_noise(plant, checked("measurement_noise", mapping, given or {}), required=False)
    if estimator is None:
        return noise
    absent = "is not among the simulated plant's measured tags. Give both plants the same tags."
    places = places_of(list(estimator.config.plant.config.measured), list(plant.config.measured), absent)
    taken = {place for own, _ in noise.groups for place in own.tolist()}
    stated = estimator.checked_options(estimator.config).sensor_noise.groups
    if any(0 < len(taken.intersection(places[own].tolist())) < len(own) for own, _ in stated):
        raise OptionError(
            "measurement_noise: give it for all of a group of sensors whose noise is correlated."
        )
    rest = [(places[own], one) for own, one in stated if taken.isdisjoint(places[own].tolist())]
    return JointDistribution(noise.size, noise.groups + rest)


def _usual_innovations(run: Simulation, important: list[Name]) -> dict[str, float]:
    """For each tag that the loop sees, with the `important` ones first."""
    if run.estimates is None:
        outputs = run.truth.drop(columns=run.inputs).abs().max()
        usual = SMALL_SHARE * outputs.where(outputs > 0, 1.0)
    else:
        stds = run.estimates.innovation_std.where(run.estimates.innovations.notna())
        usual = stds.iloc[len(stds) // 10 :].median().fillna(run.estimates.innovation_std.median()).dropna()
    return {tag: float(usual[tag]) for tag in sorted(usual.index, key=lambda tag: tag not in important)}


def _valves(
    plant: PlantModelData, options: ControlOptions | None, given: Mapping[str, Vector]
) -> dict[str, tuple[float, float]]:
    """The inputs that move, each with its range."""
    own = plant.compiled.tags.bounds
    if options is None:
        return {tag: own[tag] for tag, values in given.items() if np.ptp(values)}
    ranges = {tag: options.bounds.get(tag, own[tag]) for tag in options.manipulated}
    return {tag: (max(low, own[tag][0]), min(high, own[tag][1])) for tag, (low, high) in ranges.items()}


def _differ(run: Simulation, other: Simulation, innovations: Mapping[str, float]) -> bool:
    """Whether the plant or its estimates differ by more than a solver's tolerance could explain."""
    tags, margin = list(innovations), 0.1 * pd.Series(innovations)
    if len(run.truth) != len(other.truth):
        return True
    changed = ((run.truth[tags] - other.truth[tags]).abs() > margin).any(axis=None)
    if run.estimates is not None and other.estimates is not None:
        outputs = [tag for tag in run.estimates.mean if tag not in run.inputs]
        mean, std = other.estimates.mean[outputs], other.estimates.std[outputs]
        changed |= ((run.estimates.mean[outputs] - mean).abs() > 0.1 * std + 1e-6 * mean.abs()).any(axis=None)
    return bool(changed)


def _setup(conditions: Conditions, estimator: EstimatorBlockData | None, controller: NMPCData | None) -> str:
    parts = [] if estimator is None else [f"{estimator.name} ({estimator.METHOD})"]
    if controller is not None:
        parts.append(f"{controller.name} (NMPC{', given the true state' * (estimator is None)})")
    return (
        f"{' and '.join(parts)} on {conditions.plant.plant.name}, in runs of {len(conditions.times) - 1} "
        f"samples with seed {conditions.seed}."
    )
