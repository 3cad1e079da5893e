"""Training material simulated from a flowsheet."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from idaes_estim.arrays import Matrix
from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import mapping
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import blocks_on
from idaes_estim.blocks.options import check_prior, parse_distributions, parse_sensor_noise, uncertain
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import EvaluationError, TrainingError, listing, suggestion
from idaes_estim.lox.observer import Names
from idaes_estim.lox.records import moves
from idaes_estim.lox.training.data import NOISE_DRAWS, Material, check_size, follows_inputs
from idaes_estim.lox.training.experiments import Experiments
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.studies.report.observability import observe
from idaes_estim.studies.report.trial_run import input_ranges as usual_ranges
from idaes_estim.uncertainty.priors_and_noise import Prior, complete, place_prior
from idaes_estim.uncertainty.setting import JointDistribution

# Sensor noise where nothing states it, as a share of the sensor's spread in training.
DEFAULT_NOISE = 0.01
# With no prior to go by, some runs start this many default spreads out.
_FURTHEST_START = 3.0
_SAMPLES_PER_RESPONSE, _FEWEST, _MOST = 2500, 40_000, 250_000


def simulated(
    plant: PlantModelData,
    options: Mapping[str, Any],
    allow_unobservable: bool,
    random: np.random.Generator,
    say: Callable[[str], None],
) -> Material:
    """`options` are `input_ranges`, `measurement_noise`, `process_noise`, `prior` and `samples`."""
    given = {
        name: checked(name, mapping, value)
        for name, value in options.items()
        if name != "samples" and value is not None
    }
    told = _told(plant)
    compilation = plant.compilation(up_to_date=True)
    if compilation.model.variables.timed:
        raise OptionError(
            f"{listing(compilation.timed)} changes with time, which a network does not see. Make it an input."
        )
    if compilation.model.dead_time is not None:
        raise OptionError("a network knows nothing of dead time. Train it on a plant without `delays`.")
    if plant.config.ramped:
        raise OptionError(
            "a network takes inputs as held between samples. Train it on a plant without `ramped`."
        )
    model, tags = compilation.model, compilation.model.tags
    check_size(Names(tags.inputs, tags.measured, tags.outputs), options["samples"] or 0)
    ranges = _ranges(model, given.get("input_ranges", {}))
    noise = _sensor_noise(plant, given.get("measurement_noise") or told.get("measurement_noise", {}))
    drifting = parse_distributions(
        plant, "process_noise", given.get("process_noise", told.get("process_noise") or {})
    )
    prior = _prior(plant, given.get("prior", {}), told.get("prior", {}))

    readout = tags.readout + model.readout_of(complete(model, model.start, tags.readout))
    experiments = Experiments(
        model,
        readout,
        prior,
        uncertain(compilation, "process_noise", *drifting),
        ranges,
        1.0 if given.get("prior") else _FURTHEST_START,
        random,
    )
    response = experiments.response_time()
    notes = _check_observable(model, prior, ranges, response, allow_unobservable)
    samples = options["samples"] or int(np.clip(_SAMPLES_PER_RESPONSE * response, _FEWEST, _MOST))
    say(f"Simulating {samples:,} samples under random inputs, and {min(samples // 4, 20_000):,} unforced.")
    nominal = ranges.mean(axis=0)
    try:
        forced = experiments.forced(samples, response, say)
        unforced = experiments.unforced(min(samples // 4, 20_000), nominal, response)
    except EvaluationError as error:
        raise TrainingError(f"{plant.name}: {error}. Narrow `input_ranges` or `prior`.") from None

    if experiments.cut_short > 0.2:
        notes.append(
            f"{experiments.cut_short:.0%} of the runs ended early, the last as {experiments.last_failure}."
        )
    if held := [tag for tag, moving in zip(tags.outputs, moves(forced.x), strict=False) if not moving]:
        notes.append(f"{listing(held)}: constant in training, so reported as that value with no error bar.")
    disturbed = drifting[1].cov.any()
    if not disturbed:
        notes.append(
            "It was trained with no `process_noise`, so its error bars hold only for a plant that follows "
            "the flowsheet exactly."
        )
    if noise is None:
        draws = (
            random.standard_normal((NOISE_DRAWS, len(tags.measured))) * DEFAULT_NOISE * forced.y.std(axis=0)
        )
        notes.append(
            f"No `measurement_noise` was given, so it is {DEFAULT_NOISE:.0%} of each sensor's spread."
        )
    else:
        draws = noise.sample(random, NOISE_DRAWS)
    bounds = np.array([tags.bounds.get(name, (-np.inf, np.inf)) for name in readout.names], dtype=float).T
    return Material(
        Names(tags.inputs, tags.measured, readout.names),
        tags.outputs,
        plant.schema(),
        forced,
        unforced,
        nominal,
        draws,
        np.zeros(len(tags.measured)),
        np.zeros(len(readout)),
        model.responds(readout)[1] | follows_inputs(forced),
        bounds,
        "some" if disturbed else "none",
        tags.parameters,
        notes,
    )


def _ranges(model: CompiledModel, given: Mapping[Any, Any]) -> Matrix:
    inputs, pairs = model.tags.inputs, {}
    for tag, pair in given.items():
        if tag not in inputs:
            raise OptionError(f"input_ranges: {tag!r} is not an input. {suggestion(tag, inputs)}")
        try:
            low, high = map(float, pair)
        except (TypeError, ValueError):
            low = high = np.nan
        if not -np.inf < low <= high < np.inf:
            raise OptionError(
                f"input_ranges: {tag}: give two finite numbers, (lowest, highest), not {pair!r}."
            )
        if low == high:
            raise TrainingError(
                f"input_ranges: the input {tag} never moves, so its effect cannot be learned. Give it a "
                "range, or leave it out of the plant's `inputs` if it is a constant."
            )
        lower, upper = model.tags.bounds[tag]
        if low < lower or high > upper:
            raise OptionError(
                f"input_ranges: {tag}: {pair!r} passes the flowsheet's own bounds, ({lower:g}, {upper:g}). "
                "Check the unit, or narrow the range."
            )
        pairs[tag] = low, high
    if missing := [tag for tag in inputs if tag not in pairs]:
        raise OptionError(
            f"input_ranges: nothing is given for {listing(missing)}. Give the lowest and highest value that "
            f"each input will take, as in input_ranges={{{missing[0]!r}: (low, high)}} or --range "
            f"{missing[0]}=LOW:HIGH."
        )
    return usual_ranges(model, pairs)


def _told(plant: PlantModelData) -> Mapping[str, Any]:
    """The options of the first estimator on the plant that was given any noise."""
    configs = (block.config for block in blocks_on(plant.model(), EstimatorBlockData))
    return next((dict(c.items()) for c in configs if c.plant is plant and c.measurement_noise), {})


def _prior(plant: PlantModelData, given: Mapping[Any, Any], told: Mapping[Any, Any]) -> Prior:
    """Of an estimator's prior only the parameters count. Its guess of the states is for one run's start."""
    named = parse_distributions(plant, "prior", given)[0]
    open_parameters = set(plant.compiled.tags.parameters).difference(named)
    borrowed = {key: value for key, value in told.items() if isinstance(key, str) and key in open_parameters}
    named, joint = parse_distributions(plant, "prior", {**given, **borrowed})
    check_prior(plant, named, joint, {})
    return place_prior(plant.compiled, uncertain(plant.compilation(), "prior", named, joint))


def _sensor_noise(plant: PlantModelData, given: Mapping[Any, Any]) -> JointDistribution | None:
    if not given:
        return None
    noise = parse_sensor_noise(plant, given, required=False)
    named = parse_distributions(plant, "measurement_noise", given)[0]
    if missing := [tag for tag in plant.config.measured if tag not in named]:
        raise OptionError(
            f"measurement_noise: nothing is given for {listing(missing)}. Give each sensor's, or 0."
        )
    return noise


def _check_observable(
    model: CompiledModel, prior: Prior, ranges: Matrix, response: float, allow: bool
) -> list[str]:
    """Refuse tags that the sensors cannot determine, but for those that merely follow what they can."""
    tags, states = model.tags, model.start.chart.states
    loading = prior.loading * np.sqrt(prior.distribution.cov.diagonal())
    loading = loading[:, loading.any(axis=0)]
    if not loading.size:
        return []
    found = observe(model, tags.readout + model.readout_of(states), loading, ranges)
    count = len(tags.outputs)
    unseen = ~found.determined[count:]
    point = model.nearby[-1]
    jacobian = np.abs(tags.readout.linearize(point)[2][:, unseen])
    try:
        tolerance = np.full(len(point.x), 1e-6)
        coupling = np.abs(
            model.linearize_step(point, ranges.mean(axis=0), response * model.sample_time, tolerance)[1]
        )
        driven = jacobian @ coupling[unseen][:, ~unseen].sum(axis=1) > 1e-6 * jacobian.sum(axis=1)
    except EvaluationError:
        driven = np.ones(count, dtype=bool)
    # With more states unseen than changes hidden, the sensors feel those states, but only in combination.
    separate = unseen.sum() <= found.hidden.shape[1]
    downstream = np.isfinite(found.memory[:count]) & driven & separate
    hidden = [i for i in np.flatnonzero(~found.determined[:count]) if tags.outputs[i] not in tags.parameters]
    if not allow and (lost := [tags.outputs[i] for i in hidden if not downstream[i]]):
        raise TrainingError(
            f"the sensors ({listing(tags.measured)}) cannot tell {listing(lost)} from other states or "
            "values: different starts give the same readings. Add a sensor (the plant's report() ranks "
            f"them), leave {listing(lost)} out of `inferred`, or pass allow_unobservable=True to estimate "
            "from the inputs alone."
        )
    note = (
        f"No sensor determines {listing(tags.outputs[i] for i in hidden)}. The estimate rests on the model "
        "and on the plant forgetting its start, and a disturbance there would go unnoticed."
    )
    return [note] if hidden else []
