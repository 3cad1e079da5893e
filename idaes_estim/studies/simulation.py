"""`simulate`: run a flowsheet forward, alone, with an estimator, or in closed loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import mapping, whole
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.input_limits import check_inputs
from idaes_estim.blocks.known_state import point_at
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.blocks.nmpc_options import ControlOptions
from idaes_estim.blocks.options import parse_distributions, parse_sensor_noise, uncertain
from idaes_estim.blocks.plant import PlantModelData, plant_option
from idaes_estim.control.setting import OPEN, Schedule
from idaes_estim.errors import EvaluationError, LogError, listing
from idaes_estim.logs.clock import Clock
from idaes_estim.logs.frame import with_attrs
from idaes_estim.logs.schema import AGE, BoundLog, to_vector
from idaes_estim.results.estimates import Estimates
from idaes_estim.results.move import Control
from idaes_estim.results.simulation import Simulation
from idaes_estim.studies.closed_loop import Loop, PlantFailure, run_loop
from idaes_estim.studies.sensors import Sensor, as_logged, parse_sensors
from idaes_estim.studies.simulated_plant import Process

MOST_STEPS = 10_000_000


def simulate(
    plant: PlantModelData,
    *,
    inputs: Mapping[str, float] | pd.DataFrame | None = None,
    steps: int | None = None,
    initial: Mapping[Any, float] | None = None,
    process_noise: Mapping[Any, Any] | None = None,
    measurement_noise: Mapping[Any, Any] | None = None,
    seed: int | None = None,
    estimator: EstimatorBlockData | None = None,
    controller: NMPCData | None = None,
    preview: bool = False,
    sensors: Mapping[Any, Sensor] | None = None,
) -> Simulation:
    """Simulate the plant from the flowsheet's initial condition, and return `steps + 1` rows.

    Args:
        plant: The `PlantModel` to simulate.
        inputs: Constants by tag, or a log whose rows give the times and the inputs applied from each on.
            An input left out keeps the value that it has in the flowsheet at the first time point.
        steps: The number of samples. With a log, by default all of its rows.
        initial: Values to start from instead, on any variables, placed as the mean of a prior is.
        process_noise: As for an estimator. By default there is none.
        measurement_noise: As for an estimator. A sensor left out is exact.
        seed: Makes the noise repeatable. By default it differs from run to run.
        estimator: A block to run along, from its prior. Its results are in `.estimates`.
        controller: Closes the loop, through the estimator or else on the true state. It overrides `inputs`
            where it manipulates them. Both blocks may be on another plant with the same tags.
        preview: Whether the controller is told the future of the other `inputs`, or by default only
            their present.
        sensors: An `ie.Sensor` for each tag that is sampled seldom or comes late. The log holds a result at
            the row where it arrives, and a late one's age in the column `<tag>_age`, which `run` reads.

    Example::

        run = ie.simulate(m.fs.plant, steps=100, measurement_noise={"T": 0.1}, seed=0)
    """
    plant = checked("plant", plant_option, plant)
    compilation = plant.compilation(up_to_date=True)
    model, tags = compilation.model, compilation.model.tags
    index, times, applied = schedule(plant, inputs, steps)
    timing, clock = parse_sensors(plant, sensors), clock_of(plant, inputs)
    moved = [] if controller is None else ControlOptions(checked_controller(controller).config).manipulated
    check_inputs(plant, index, applied, moved)
    start = (
        point_at(plant, "initial", checked("initial", mapping, initial), model.start.u)
        if initial
        else model.start
    )
    if start is None:
        raise OptionError("initial: give finite numbers.")
    disturbances = parse_distributions(
        plant, "process_noise", checked("process_noise", mapping, process_noise or {})
    )
    process = Process(
        model,
        start,
        times[0],
        uncertain(compilation, "process_noise", *disturbances),
        parse_sensor_noise(
            plant, checked("measurement_noise", mapping, measurement_noise or {}), required=False
        ),
        None if seed is None else checked("seed", whole(0), seed),
    )
    estimator = None if estimator is None else checked_estimator(estimator)
    control, estimates = None, None
    try:
        if controller is None:
            truth, samples = _open_loop(process, times, applied)
        else:
            given = (
                BoundLog(plant.schema(), inputs).columns if isinstance(inputs, pd.DataFrame) else inputs or {}
            )
            known = {tag: applied[:, j] for j, tag in enumerate(tags.inputs) if tag in given}
            loop, control, estimates = _closed_loop(
                plant, process, estimator, controller, index, times, clock, known, preview, timing
            )
            truth, samples, applied = loop.truth, loop.samples, loop.inputs
    except PlantFailure as failure:
        raise EvaluationError(
            f"{plant.name} could not be simulated up to time {index[failure.row]}: {failure}."
        ) from None
    samples, ages = as_logged(samples, tags.measured, timing, times)
    log = pd.DataFrame(np.hstack([applied, samples]), index, tags.inputs + tags.measured)
    for tag, age in ages.items():
        log[tag + AGE] = age / plant.schema().age_factor(clock, tag + AGE, None)
    if isinstance(inputs, pd.DataFrame) and (unit := BoundLog(plant.schema(), inputs).units.get("time")):
        log = with_attrs(log, {"units": {"time": unit}})
    if estimator is not None and controller is None:
        estimates = estimator.run(log)
    truth_table = pd.DataFrame(np.hstack([truth, applied]), index, tags.outputs + tags.inputs)
    units = plant.units() | log.attrs.get("units", {})
    return Simulation(log, truth_table, tags.inputs, units, estimates, control)


def clock_of(plant: PlantModelData, inputs: Any) -> Clock:
    """The clock on which the rows of `schedule` are labelled."""
    return BoundLog(plant.schema(), inputs).clock if isinstance(inputs, pd.DataFrame) else Clock()


def checked_estimator(block: Any) -> EstimatorBlockData:
    if not isinstance(block, EstimatorBlockData):
        raise OptionError(f"estimator: give a block such as ie.EKF, not a {type(block).__name__}.")
    return block


def checked_controller(block: Any) -> NMPCData:
    if not isinstance(block, NMPCData):
        raise OptionError(f"controller: give an ie.NMPC block, not a {type(block).__name__}.")
    return block


def _open_loop(process: Process, times: Vector, applied: Matrix) -> tuple[Matrix, Matrix]:
    tags = process.model.tags
    truth, samples = np.empty((len(times), len(tags.outputs))), np.empty((len(times), len(tags.measured)))
    for k in range(len(times)):
        try:
            if k:
                process.advance(
                    process.model.input_between(applied[k - 1], applied[k]), times[k] - times[k - 1]
                )
            truth[k], samples[k] = process.read()
        except EvaluationError as error:
            raise PlantFailure(k, str(error)) from None
    return truth, samples


def _closed_loop(
    plant: PlantModelData,
    process: Process,
    estimator: EstimatorBlockData | None,
    block: NMPCData,
    index: pd.Index,
    times: Vector,
    clock: Clock,
    given: dict[str, Vector],
    preview: bool,
    sensors: dict[str, Sensor],
) -> tuple[Loop, Control, Estimates | None]:
    tags = process.model.tags
    block.reset()
    controller = block.controller(up_to_date=True, clock=clock)
    session = None if estimator is None else estimator.session(up_to_date=True)
    runner = None if session is None else session.runner
    loop = run_loop(process, runner, controller, times, given, preview, sensors=sensors)
    estimates = None
    if session is not None and loop.track is not None:
        session.clock = clock
        inputs = loop.inputs[:, [tags.inputs.index(tag) for tag in session.inputs]]
        samples, ages = as_logged(loop.samples, tags.measured, sensors, times)
        samples[:, [tag in ages for tag in tags.measured]] = np.nan  # As in `run`, late ones are not listed.
        samples = samples[:, [tags.measured.index(tag) for tag in session.sensors]]
        estimates = session.estimates(index, loop.track, inputs, samples, times, loop.late)
    return loop, control_record(block, index, times, loop.status, loop.ok), estimates


def control_record(block: NMPCData, index: pd.Index, times: Vector, status: list[str], ok: Mask) -> Control:
    """What the block aimed at over these rows, and how its steps went."""
    schedules = block.controller().setting.schedules
    wanted = schedules["setpoints"]

    def side(schedule: Schedule) -> Any:
        values = schedule.at(times) if len(schedule.values) > 1 else schedule.values
        values = np.where(np.abs(values) < OPEN, values, np.copysign(np.inf, values))
        return pd.Series(values, index) if len(schedule.values) > 1 else float(values[0])

    return Control(
        pd.DataFrame({name: one.at(times) for name, one in wanted.items() if one.zone is None}, index),
        {name: (side(lower), side(schedules["upper"][name])) for name, lower in schedules["lower"].items()},
        pd.Series(status, index, name="status"),
        pd.Series(ok, index, name="ok"),
        {name: one.zone for name, one in wanted.items() if one.zone is not None},
    )


def schedule(plant: PlantModelData, inputs: Any, steps: int | None) -> tuple[pd.Index, Vector, Matrix]:
    """The rows' labels, their times in the flowsheet's unit, and the input applied from each on."""
    model, names = plant.compiled, plant.compiled.tags.inputs
    count = None if steps is None else checked("steps", whole(0, MOST_STEPS), steps) + 1
    if isinstance(inputs, pd.DataFrame):
        log = BoundLog(plant.schema(), inputs)
        given = [tag for tag in names if tag in log.columns]
        if names and not given:
            log.require(names)
        applied = np.tile(model.start.u, (len(log.times), 1))
        applied[:, [names.index(tag) for tag in given]] = log.held_inputs(given)
        index, times = log.frame.index[:count], log.times[:count]
        if count is not None and count > len(times):
            later = times[-1] + model.sample_time * np.arange(1, count - len(times) + 1)
            index, times = (
                index.append(pd.Index([log.clock(t) for t in later], name="time")),
                np.append(times, later),
            )
        applied = applied[np.minimum(np.arange(len(times)), len(applied) - 1)]
    elif count is None:
        raise OptionError("give `steps`, the number of samples to simulate, or a log as `inputs`.")
    else:
        times = plant.time_set().first() + model.sample_time * np.arange(count)
        index = pd.Index(times, name="time")
        constants = to_vector(
            "inputs", {} if inputs is None else inputs, {t: i for i, t in enumerate(names)}, model.start.u
        )
        applied = np.tile(constants, (count, 1))
    applied[0, model.ramped] = model.start.u[model.ramped]  # A ramp begins where the flowsheet is.
    if np.isinf(applied).any():
        raise LogError(f"inputs: {listing(np.array(names)[np.isinf(applied).any(axis=0)])} is infinite.")
    return index, times, applied
