"""From the user's priors, noise and bounds, keyed by tag or component, to an estimator's `Setting`."""

from collections.abc import Mapping
from math import inf, isnan
from numbers import Real
from typing import Any

import numpy as np
from pyomo.common.config import ConfigDict

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.addresses import Address, name_of
from idaes_estim.compiler.declaration import BIAS
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.distributions import Distribution, Gaussian
from idaes_estim.errors import DistributionError, TagError, listing, suggestion
from idaes_estim.runtime.stepper import RunnerOptions
from idaes_estim.uncertainty.setting import JointDistribution, Limits, Setting, Uncertain

Name = str | Address

# The prior of a sensor's bias, in standard deviations of that sensor's noise.
DEFAULT_BIAS_STD = 10.0


def label(name: Name) -> str:
    return name if isinstance(name, str) else name_of(name)


def identify(plant: PlantModelData, option: str, key: object) -> Name:
    try:
        return plant.identify(key)
    except TagError as error:
        raise OptionError(f"{option}: {error}") from None


def parse_distributions(
    plant: PlantModelData, option: str, given: Mapping[Any, Any]
) -> tuple[list[Name], JointDistribution]:
    """The quantities named, and their distributions. For noise, a bare number is a standard deviation."""
    names: list[Name] = []
    groups = []
    for key, value in given.items():
        these = [identify(plant, option, part) for part in (key if isinstance(key, tuple) else (key,))]
        where = f"{option}: {', '.join(map(label, these))}"
        distribution = _distribution(value, where, option, len(these))
        for name in these:
            if name in names:
                raise OptionError(f"{option}: {label(name)} is given twice.")
            if name in plant.config.inputs:
                raise OptionError(
                    f"{option}: {label(name)} is an input, which is taken as known. "
                    "List it in the plant's `parameters` instead if it is to be estimated."
                )
            names.append(name)
        groups.append((np.arange(len(names) - len(these), len(names)), distribution))
    return names, JointDistribution(len(names), groups)


def _distribution(value: object, where: str, option: str, size: int) -> Distribution:
    if isinstance(value, Real) and not isinstance(value, bool) and option != "prior":
        try:
            return Gaussian(np.zeros(size), np.full(size, float(value)))
        except DistributionError:
            raise OptionError(
                f"{where}: a standard deviation must be finite and not negative, not {value}."
            ) from None
    if not isinstance(value, Distribution):
        bare = "" if option == "prior" else "a standard deviation, "
        raise OptionError(
            f"{where}: give {bare}ie.Gaussian(mean=..., std=...) or an ie.GaussianMixture, not {value!r}."
        )
    if value.dim != size:
        raise OptionError(f"{where}: the distribution has {value.dim} dimensions, for {size} names.")
    return value


def parse_sensor_noise(
    plant: PlantModelData, given: Mapping[Any, Any], required: bool = True
) -> JointDistribution:
    """In the order of the measured tags. An estimator `required` noise on each of them."""
    names, joint = parse_distributions(plant, "measurement_noise", given)
    measured = list(plant.config.measured)
    for name in names:
        if name not in measured:
            raise OptionError(
                f"measurement_noise: {label(name)} is not measured. {suggestion(label(name), measured)}"
            )
    missing = [tag for tag in measured if tag not in names]
    if missing and required:
        raise OptionError(
            f"measurement_noise: nothing is given for {listing(missing)}. Give each sensor's standard "
            f"deviation, as in measurement_noise={{{missing[0]!r}: 0.1}}."
        )
    for places, distribution in joint.groups if required else ():
        stds = np.sqrt(distribution.covs.diagonal(axis1=1, axis2=2))
        if (
            not stds.all()
            or np.linalg.eigvalsh(distribution.covs / stds[:, None] / stds[:, :, None]).min() < 1e-12
        ):
            raise OptionError(
                f"measurement_noise: the variance of {listing(label(names[i]) for i in places)} must be "
                "positive. Give an exact sensor a small one."
            )
    order = np.array([measured.index(label(name)) for name in names], dtype=int)
    return JointDistribution(
        len(measured), [(order[places], distribution) for places, distribution in joint.groups]
    )


def _interval(option: str, name: Name, pair: Any) -> tuple[float, float]:
    try:
        low, high = pair
        lower, upper = -inf if low is None else float(low), inf if high is None else float(high)
    except (TypeError, ValueError):
        lower = upper = np.nan
    if isnan(lower) or isnan(upper):
        raise OptionError(
            f"{option}: {label(name)}: give (lower, upper), with None for no bound, not {pair!r}."
        )
    if lower > upper or lower == inf or upper == -inf:
        raise OptionError(
            f"{option}: {label(name)}: the lower bound {lower:g} is above the upper, {upper:g}."
        )
    return lower, upper


def runner_options(config: ConfigDict) -> RunnerOptions:
    """How an estimator block treats its data."""
    plant = config.plant
    logged = [*plant.config.measured, *plant.config.inputs]
    for option in ("screening", "trusted", "valid_range", "history"):
        if config[option] is None:  # Pyomo lets None past an option's own check.
            raise OptionError(f"{option} cannot be None. Leave it out to get the default.")

    def tag_of(option: str, key: object) -> str:
        tag = label(identify(plant, option, key))
        if tag not in logged:
            raise OptionError(f"{option}: {tag} is neither measured nor an input. {suggestion(tag, logged)}")
        return tag

    ranges = {tag_of("valid_range", key): pair for key, pair in config.valid_range.items()}
    return RunnerOptions(
        config.screening,
        {tag: _interval("valid_range", tag, pair) for tag, pair in ranges.items()},
        [tag_of("trusted", key) for key in config.trusted],
        config.history,
        config.inflation,
    )


def parse_bounds(
    plant: PlantModelData, option: str, given: Mapping[Any, Any]
) -> dict[Name, tuple[float, float]]:
    bounds: dict[Name, tuple[float, float]] = {}
    for key, pair in given.items():
        name = identify(plant, option, key)
        lower, upper = _interval(option, name, pair)
        own = plant.own_bounds(name)
        if lower > own[1] or upper < own[0]:
            raise OptionError(
                f"{option}: {label(name)}: {tuple(pair)} lies outside the flowsheet's own bounds, "
                f"({own[0]:g}, {own[1]:g}). Check the unit, or widen the variable's bounds."
            )
        bounds[name] = lower, upper
    return bounds


def check_prior(
    plant: PlantModelData,
    names: list[Name],
    prior: JointDistribution,
    bounds: Mapping[Name, tuple[float, float]],
) -> None:
    for name, mean in zip(names, prior.mean, strict=True):
        (low, high), own = bounds.get(name, (-inf, inf)), plant.own_bounds(name)
        low, high = max(low, own[0]), min(high, own[1])
        if not low - 1e-12 * (1 + abs(low)) <= mean <= high + 1e-12 * (1 + abs(high)):
            raise OptionError(
                f"prior: the mean of {label(name)}, {mean:g}, is outside its bounds ({low:g}, {high:g}). "
                "Move the mean inside, or widen the bounds."
            )


def uncertain(
    compilation: Compilation, option: str, names: list[Name], joint: JointDistribution
) -> Uncertain:
    quantities = compilation.readout(names)
    inert = [
        name
        for name, moves in zip(quantities.names, compilation.model.responds(quantities)[0], strict=True)
        if not moves
    ]
    if inert:
        raise OptionError(
            f"{option}: {listing(inert)} does not depend on the states, but on inputs and constants alone. "
            f"Leave it out of `{option}`, or list the constant behind it in the plant's `parameters`."
        )
    return Uncertain(quantities, joint)


def limits(compilation: Compilation, bounds: Mapping[Name, tuple[float, float]]) -> Limits:
    lower, upper = np.reshape(list(bounds.values()), (-1, 2)).T
    return Limits(compilation.readout(list(bounds)), lower, upper)


class EstimatorOptions:
    """The options that estimators share, checked as far as they can be before the flowsheet is compiled."""

    def __init__(self, config: ConfigDict) -> None:
        plant = config.plant
        self.prior = parse_distributions(plant, "prior", config.prior)
        self.process_noise = None
        if config.process_noise is not None:
            self.process_noise = parse_distributions(plant, "process_noise", config.process_noise)
        self.sensor_noise = parse_sensor_noise(plant, config.measurement_noise)
        self.bounds = parse_bounds(plant, "bounds", config.bounds)
        check_prior(plant, *self.prior, self.bounds)
        self.tracking = runner_options(config)
        for tag, std in zip(plant.config.measured, np.sqrt(self.sensor_noise.cov.diagonal()), strict=True):
            names, joint = self.prior
            if tag in plant.config.biases and tag + BIAS not in names:
                default = JointDistribution.independent([0.0], [DEFAULT_BIAS_STD * std])
                self.prior = [*names, tag + BIAS], joint + default

    def setting(self, compilation: Compilation) -> Setting:
        noise = self.process_noise
        return Setting(
            uncertain(compilation, "prior", *self.prior),
            None if noise is None else uncertain(compilation, "process_noise", *noise),
            self.sensor_noise,
            limits(compilation, self.bounds),
        )
