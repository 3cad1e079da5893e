"""`compare`: several estimators on the same simulated runs, or on the same log."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix
from idaes_estim.blocks.base import OptionError, flag, mapping, tag_list, whole
from idaes_estim.blocks.binding import BoundLog, clock_for
from idaes_estim.blocks.options import parse_sensor_noise, parse_spread, uncertain
from idaes_estim.blocks.plant import PlantModelData, plant_option
from idaes_estim.distributions import Gaussian
from idaes_estim.errors import EstimationError, LogError, listing, suggestion
from idaes_estim.estimators.coordinates import place_prior
from idaes_estim.estimators.limits import output_limits
from idaes_estim.estimators.setting import Limits, Setting
from idaes_estim.logs.codes import ERROR_CODES, OVERFLOW
from idaes_estim.results.comparison import Comparison
from idaes_estim.studies import tabulation
from idaes_estim.studies.entries import Entry, Noise, by_name, entries, extended
from idaes_estim.studies.scale_out import check_executor, run_jobs
from idaes_estim.studies.scores import TRACED_TAGS, Outcome, Yardstick
from idaes_estim.studies.simulation import checked, schedule
from idaes_estim.studies.trials import Control, Data, Logged, Simulated, World, logged_trial, simulated_trial

MOST_RUNS, MOST_STEPS = 100_000, 1_000_000

_RUNS, _STEPS = 20, 100
_FEWEST_ROWS = 3
# A log is one run, so its intervals come from this many stretches of it.
_STRETCHES = 10


def compare(
    estimators: Sequence[Any] | Mapping[str, Any],
    *,
    runs: int | None = None,
    steps: int | None = None,
    inputs: Mapping[str, float] | pd.DataFrame | None = None,
    plant: PlantModelData | None = None,
    initial: Mapping[Any, float] | str | None = None,
    process_noise: Mapping[Any, Any] | None = None,
    measurement_noise: Mapping[Any, Any] | None = None,
    controller: Any = None,
    seed: int | None = None,
    log: pd.DataFrame | None = None,
    hide: Sequence[str] | str | None = None,
    tags: Sequence[str] | str | None = None,
    skip: int = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Compare estimators over simulated runs with the same noise for all, or along a `log`.

    The blocks' own running state is left alone.

    Args:
        estimators: Blocks, or names of methods such as "ukf", which take the first block's shared options.
            A dict gives them labels. Errors are stated relative to the first.
        runs: The number of simulated runs, by default 20.
        steps: Samples in each, by default 100 or all rows of `inputs`.
        inputs: As for `simulate`.
        plant: The true plant, by default that of the first estimator.
        initial: The true start: values as for `simulate`, or "prior" for a draw from the first estimator's.
        process_noise: The true noise, by default what the first estimator was given.
        measurement_noise: Likewise.
        controller: An NMPC block, which closes the loop with each estimator in turn.
        seed: For the noise, by default 0. Results do not depend on the `executor`.
        log: Real data to use instead. Errors are then taken against readings that no estimator sees:
            those of the sensors in `hide`, and of any inferred tag that has a column.
        hide: Measured tags to withhold.
        tags: Those to score, by default all that the estimators share.
        skip: Rows at the start of each run to leave out of the errors and the control cost.
        executor: A `concurrent.futures` executor or a dask.distributed Client.
        progress: Whether to show a bar on standard error; by default in terminals and notebooks.
    """
    check_executor(executor)
    skip = checked("skip", whole(0), skip)
    progress = None if progress is None else checked("progress", flag, progress)
    wanted = None if tags is None else checked("tags", tag_list, tags)
    if log is not None:
        given = {
            "runs": runs,
            "steps": steps,
            "inputs": inputs,
            "plant": plant,
            "initial": initial,
            "process_noise": process_noise,
            "measurement_noise": measurement_noise,
            "controller": controller,
            "seed": seed,
        }
        if idle := [name for name, value in given.items() if value is not None]:
            raise OptionError(
                f"{listing(idle)}: this is for simulated runs. Leave it out, or leave out the log."
            )
        hidden = [] if hide is None else checked("hide", tag_list, hide)
        return _on_log(entries(estimators), log, hidden, wanted, skip, executor, progress)
    if hide is not None:
        raise OptionError("hide: this needs a log. In simulated runs every tag's truth is known.")
    runs = checked("runs", whole(1, MOST_RUNS), _RUNS if runs is None else runs)
    seed = checked("seed", whole(0), 0 if seed is None else seed)
    if steps is not None:
        steps = checked("steps", whole(_FEWEST_ROWS - 1, MOST_STEPS), steps)
    elif not isinstance(inputs, pd.DataFrame):
        steps = _STEPS
    field = entries(estimators)
    plant = checked("plant", plant_option, _first(field).block.config.plant if plant is None else plant)
    plant.compilation(up_to_date=True)
    index, times, applied = schedule(plant, inputs, steps)
    world = _world(field, plant, initial, process_noise, measurement_noise, times, applied, seed)
    control = None if controller is None else _control(controller, plant, inputs, index)
    scored = _scored(field, world.model.tags.outputs, wanted)
    yardstick = Yardstick(scored, _limits(field), _within(skip, len(times)))
    study = Simulated([entry.entrant for entry in field.values()], world, yardstick, control)
    by_run = run_jobs(simulated_trial, study, range(runs), executor, progress)
    sensors = by_name(world.model.tags.measured, world.sensor_noise)
    disturbances = by_name(world.process_noise.quantities.names, world.process_noise.spread)
    start = (
        "a draw from the prior" if world.prior else "the values given" if initial else "its initial condition"
    )
    loop = "open" if control is None else "closed"
    setup = (
        f"{runs} simulated run{'s' * (runs > 1)} of {len(times) - 1} steps in {loop} "
        f"loop, with seed {seed} and the same noise for all. The plant starts from {start}, with "
        f"{_kind(disturbances)} process noise and {_kind(sensors)} sensor noise."
    )
    outcomes = dict(zip(field, zip(*by_run, strict=True), strict=True))
    return _result(field, outcomes, yardstick, index, setup, (sensors, disturbances), control is not None)


def _first(field: Mapping[str, Entry]) -> Entry:
    """The first estimator that was told about the noise, if any was."""
    return next((entry for entry in field.values() if entry.knows_noise), next(iter(field.values())))


def _kind(noise: Noise) -> str:
    return "mixture" if any(len(d.weights) > 1 for d in noise.values()) else "Gaussian" if noise else "no"


def _within(skip: int, rows: int) -> int:
    if rows < _FEWEST_ROWS:
        raise LogError(f"a comparison needs at least {_FEWEST_ROWS} rows, and there are {rows}.")
    if skip >= rows:
        raise OptionError(f"skip: {skip} would leave none of the {rows} rows to score.")
    return skip


def _world(
    field: Mapping[str, Entry],
    plant: PlantModelData,
    initial: Any,
    process_noise: Any,
    measurement_noise: Any,
    times: np.ndarray,
    applied: Matrix,
    seed: int,
) -> World:
    compilation, model, first = plant.compilation(), plant.compiled, _first(field)
    for label, entry in field.items():
        entry.check_times(times)
        for role in ("inputs", "measured"):
            if absent := [
                t for t in getattr(entry.entrant.model.tags, role) if t not in getattr(model.tags, role)
            ]:
                raise OptionError(
                    f"{label} needs {listing(absent)}, which {plant.name} lacks in `{role}`. "
                    "Give a `plant` that has every estimator's inputs and sensors."
                )
    if not first.knows_noise and (measurement_noise is None or isinstance(initial, str)):
        raise OptionError(
            "no estimator has noise or a prior to take the truth from. Give `measurement_noise`."
        )

    def spread(option: str, given: Any, name: str) -> Any:
        """As given, or else the first estimator's, without the parameters that only it estimates."""
        if given is not None:
            return parse_spread(plant, option, checked(option, mapping, given))
        config = first.block.config
        own = set(config.plant.config.parameters) - set(model.tags.parameters)
        stated = (config[name] if first.knows_noise else None) or {}
        kept = {key: value for key, value in stated.items() if not (isinstance(key, str) and key in own)}
        return parse_spread(plant, option, kept)

    if measurement_noise is None:
        measurement_noise = first.block.config.measurement_noise
    sensors = parse_sensor_noise(
        plant, checked("measurement_noise", mapping, measurement_noise), required=False
    )
    noise = uncertain(compilation, "process_noise", *spread("process_noise", process_noise, "process_noise"))
    start, prior = model.start, None
    if isinstance(initial, str):
        if initial != "prior":
            raise OptionError(f"initial: give values by tag, or 'prior', not {initial!r}.")
        limits = Limits(model.readout_of(np.arange(0)), np.empty(0), np.empty(0))
        if first.entrant.model is model:
            limits = first.entrant.setting.limits
        prior = Setting(
            uncertain(compilation, "initial", *spread("initial", None, "prior")), noise, sensors, limits
        )
    elif initial is not None:
        means = {key: Gaussian(value, 0.0) for key, value in checked("initial", mapping, initial).items()}
        if means:
            start = place_prior(model, uncertain(compilation, "initial", *spread("initial", means, ""))).point
    return World(model, start, prior, noise, sensors, times, applied, seed)


def _control(block: Any, plant: PlantModelData, inputs: Any, index: pd.Index) -> Control:
    from idaes_estim.blocks.nmpc import NMPCData
    from idaes_estim.control.nmpc import Controller

    if not isinstance(block, NMPCData):
        raise OptionError(f"controller: give an ie.NMPC block, not a {type(block).__name__}.")
    block.construct()
    controller = block.controller(up_to_date=True, clock=clock_for(plant, index[0]))
    try:
        Controller(controller.model, controller.setting).take_over(controller)
    except EstimationError:
        raise OptionError(extended(block)) from None
    goals, tags = controller.setting.goals, plant.compiled.tags
    if absent := [tag for tag in goals.inputs if tag not in tags.inputs]:
        raise OptionError(f"controller: {listing(absent)} is not among the inputs of {plant.name}.")
    counts = (goals.weights != 0) | (goals.gains != 0) | np.isfinite(goals.lower) | np.isfinite(goals.upper)
    rows = np.flatnonzero(counts).tolist()
    aims = goals.quantities.select(rows)
    if controller.model is not plant.compiled:
        aims = plant.compilation().readout([plant.identify(name) for name in aims.names])
    given = BoundLog(plant, inputs).columns if isinstance(inputs, pd.DataFrame) else inputs or {}
    return Control(controller.model, controller.setting, [t for t in tags.inputs if t in given], aims, rows)


def _scored(field: Mapping[str, Entry], known: Sequence[str], wanted: list[str] | None) -> list[str]:
    shared = [
        tag for tag in known if all(tag in entry.entrant.model.tags.outputs for entry in field.values())
    ]
    for tag in wanted or ():
        if tag not in shared:
            raise OptionError(
                f"tags: {tag!r} is not one that all estimators report and whose truth is known. "
                f"{suggestion(tag, shared)}"
            )
    if not shared:
        raise OptionError(
            "the estimators share no tag whose truth is known. Give their plants the same tags."
        )
    return list(dict.fromkeys(wanted or shared))


def _limits(field: Mapping[str, Entry]) -> dict[str, tuple[float, float]]:
    """Every estimator is held to the bounds that any of them has."""
    limits: dict[str, tuple[float, float]] = {}
    for entry in field.values():
        model = entry.entrant.model
        bounds = output_limits(model, entry.entrant.setting.limits)
        for tag, low, high in zip(model.tags.outputs, *bounds, strict=True):
            known = limits.get(tag, (-math.inf, math.inf))
            limits[tag] = max(known[0], low), min(known[1], high)
    return limits


def _on_log(
    field: Mapping[str, Entry],
    log: pd.DataFrame,
    hidden: list[str],
    wanted: list[str] | None,
    skip: int,
    executor: Any,
    progress: bool | None,
) -> Comparison:
    first, entrants = _first(field), [entry.entrant for entry in field.values()]
    bound, tags = BoundLog(first.block.config.plant, log), first.entrant.model.tags
    sensors = list(dict.fromkeys(tag for entrant in entrants for tag in entrant.model.tags.measured))
    for tag in hidden:
        if tag not in tags.outputs:
            raise OptionError(f"hide: {tag!r} is not a measured tag. {suggestion(tag, tags.measured)}")
    bound.require(hidden)
    skip = _within(skip, len(bound.times))
    unseen = [tag for tag in tags.outputs if tag in bound.columns and (tag in hidden or tag not in sensors)]
    readings = pd.DataFrame(_reference(bound, unseen, first), columns=unseen)
    if not (unseen := [tag for tag in unseen if readings[tag].iloc[skip:].notna().any()]):
        raise OptionError(
            "there are no unseen readings to score the estimators on. "
            f"Hide a sensor that has some, from {listing(tags.measured)}."
        )
    scored = _scored(field, unseen, wanted)
    noise = first.entrant.setting.sensor_noise
    bias, variance = (
        pd.Series(part if first.knows_noise else 0.0, tags.measured)
        .reindex(scored, fill_value=0.0)
        .to_numpy()
        for part in (noise.mean, noise.cov.diagonal())
    )
    stretches = min(_STRETCHES, len(readings) - skip)
    yardstick = Yardstick(scored, _limits(field), skip, stretches, bias, variance)
    data = [_data(entry, log, hidden) for entry in field.values()]
    study = Logged(entrants, data, readings[scored].to_numpy(), yardstick)
    results = run_jobs(logged_trial, study, range(len(field)), executor, progress)
    setup = (
        f"A log of {len(readings)} rows. Errors are taken against the readings of {listing(scored)}, which "
        f"no estimator saw, and so include their noise. Intervals come from {stretches} stretches of the log."
    )
    outcomes = {label: [outcome] for label, outcome in zip(field, results, strict=True)}
    return _result(field, outcomes, yardstick, bound.frame.index, setup, (None, None), False)


def _reference(bound: BoundLog, tags: list[str], first: Entry) -> Matrix:
    """Each reading at the row nearest to when it was sampled, without error codes and those out of range."""
    values = bound.values(tags)
    for some in bound.take_late(tags, bound.times, values, np.zeros(len(tags))).values():
        for sample in some:
            if sample.time >= bound.times[0]:
                values[np.abs(bound.times - sample.time).argmin(), sample.sensor] = sample.value
    for tag, column in zip(tags, values.T, strict=True):
        low, high = first.entrant.options.valid_range.get(tag, (-OVERFLOW, OVERFLOW))
        column[(column < low) | (column > high) | (np.abs(column) >= OVERFLOW)] = np.nan
        coded = np.isin(column, list(ERROR_CODES))
        others = column[~coded & ~np.isnan(column)]
        column[
            coded & ((column < others.min(initial=math.inf)) | (column > others.max(initial=-math.inf)))
        ] = np.nan
    return values


def _data(entry: Entry, log: pd.DataFrame, hidden: list[str]) -> Data:
    bound, tags = BoundLog(entry.block.config.plant, log), entry.entrant.model.tags
    bound.require([*tags.inputs, *tags.measured])
    entry.check_times(bound.times)
    samples = bound.values(tags.measured)
    samples[:, [tag in hidden for tag in tags.measured]] = np.nan
    late = bound.take_late(tags.measured, bound.times, samples, np.zeros(len(tags.measured)))
    return Data(bound.times, bound.held_inputs(tags.inputs), samples, late)


def _result(
    field: Mapping[str, Entry],
    outcomes: Mapping[str, Sequence[Outcome]],
    yardstick: Yardstick,
    index: pd.Index,
    setup: str,
    truths: tuple[Noise | None, Noise | None],
    closed_loop: bool,
) -> Comparison:
    errors, runs = (
        tabulation.error_table(outcomes, yardstick.tags),
        tabulation.run_table(outcomes, closed_loop),
    )
    summary = tabulation.summary_table(outcomes, errors, runs)
    told = pd.DataFrame([entry.told(*truths) for entry in field.values()], summary.index)
    traces = {
        label: tuple(pd.DataFrame(part, index, yardstick.tags[:TRACED_TAGS]) for part in some[0].trace)
        for label, some in outcomes.items()
        if some[0].trace is not None
    }
    return Comparison(
        summary=summary.join(told),
        errors=errors,
        runs=runs,
        baseline=summary.attrs["baseline"],
        setup=setup + (f" The first {yardstick.skip} rows are not scored." if yardstick.skip else ""),
        units=_first(field).block.config.plant.units(),
        traces=traces,
        mode="log" if truths[0] is None else "closed loop" if closed_loop else "open loop",
    )
