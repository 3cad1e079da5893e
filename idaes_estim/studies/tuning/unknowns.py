"""Which of an estimator's options `tune` fits, and those options at any value of the unknowns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import sibling
from idaes_estim.blocks.options import (
    EstimatorOptions,
    Name,
    identify,
    label,
    parse_bounds,
    parse_distributions,
)
from idaes_estim.distributions import Distribution, Gaussian, GaussianMixture
from idaes_estim.errors import listing, suggestion
from idaes_estim.estimators.base import Estimator
from idaes_estim.studies.tuning.likelihood import Origin, Unknowns
from idaes_estim.studies.tuning.starts import Start
from idaes_estim.uncertainty.priors_and_noise import Prior, complete, default_std
from idaes_estim.uncertainty.setting import JointDistribution

MOST_UNKNOWNS = 100
# Past this many variables, the process noise is by default scaled by one factor.
MOST_SEPARATE_LEVELS = 16
_UNKNOWN_START = 0.5  # The least standard deviation of a start with no guess, as a share of the prior's mean.


class Tunables:
    """`block` is an EKF with the starting options, all of them explicit and by name.

    `start` has the first guess of each of the `parameters`, and then of each of the `fitted_starts`.
    """

    def __init__(
        self,
        estimator: EstimatorBlockData,
        parameters: Any,
        measurement_noise: Any,
        process_noise: Any,
        starts: list[list[Start]],
    ) -> None:
        self.plant = plant = estimator.config.plant
        self.model = plant.compilation(up_to_date=True).model
        options = {name: estimator.config[name] for name in ("prior", "measurement_noise", "process_noise")}
        for name, guesses in (("measurement_noise", measurement_noise), ("process_noise", process_noise)):
            if isinstance(guesses, Mapping):
                options[name] = self._replaced(name, options[name] or {}, guesses)
        defaults = sibling(estimator, "ekf", **options).session().estimator
        if options["process_noise"] is None:
            options["process_noise"] = self._default_process_noise(defaults.process_noise.distribution)
        means, stds = (
            dict(zip(self.model.tags.outputs, part, strict=True))
            for part in defaults.outputs(defaults.start())
        )
        if parameters is None:  # One that every run has its own value of is not shared.
            own = [{start.name for start in run} for run in starts]
            parameters = [tag for tag in self.model.tags.parameters if not all(tag in run for run in own)]
        groups = self._chosen("parameters", parameters, self.model.tags.parameters)
        self.parameters = [tag for group in groups for tag in group]
        self.start = np.array([means[tag] for tag in self.parameters])
        named = defaults.setting.prior.quantities.names
        options["prior"] = options["prior"] | {
            tag: Gaussian(means[tag], stds[tag]) for tag in self.parameters if tag not in named
        }
        self.block = sibling(estimator, "ekf", **options)
        checked = EstimatorOptions(self.block.config)
        assert checked.process_noise is not None
        self.prior, self.disturbances = (
            ([label(n) for n in names], joint) for names, joint in (checked.prior, checked.process_noise)
        )
        self.sensors = self.model.tags.measured, checked.sensor_noise
        places = self.model.variables.parameters[
            [self.model.tags.parameters.index(t) for t in self.parameters]
        ]
        scales = [stds[tag] or usual for tag, usual in zip(self.parameters, self._usual(places), strict=True)]
        self.starts = [[self._with_guess(start, defaults) for start in run] for run in starts]
        self.fitted_starts = [(i, start) for i, run in enumerate(self.starts) for start in run if start.std]
        self.start = np.append(self.start, [start.value for _, start in self.fitted_starts])
        self.unknowns = Unknowns(
            self._levels("measurement_noise", measurement_noise, *self.sensors),
            self._levels("process_noise", process_noise, *self.disturbances),
            np.array(scales + [start.std for _, start in self.fitted_starts]),
        )
        if not 0 < len(self.unknowns) - 1 <= MOST_UNKNOWNS:
            raise OptionError(
                f"tune fits from 1 to {MOST_UNKNOWNS} values, not {len(self.unknowns) - 1}. List them in "
                "`parameters`, `measurement_noise` and `process_noise`; a tuple of names shares one factor."
            )

    def parameter_limits(self) -> Matrix:
        """A row of lower bounds and a row of upper ones."""
        given = parse_bounds(self.plant, "bounds", self.block.config.bounds)
        names = [*self.parameters, *(start.name for _, start in self.fitted_starts)]
        both = [(self.plant.own_bounds(name), given.get(name, (-np.inf, np.inf))) for name in names]
        return np.reshape([(max(a[0], b[0]), min(a[1], b[1])) for a, b in both], (-1, 2)).T

    def values(self, theta: Vector) -> Vector:
        """Those of the parameters and the fitted starts."""
        return self.start + theta[self.unknowns.n_levels :] * self.unknowns.stds

    def options(self, theta: Vector) -> dict[str, Any]:
        """The prior and noise at θ.

        A parameter keeps its prior's spread, since one log cannot show how much it differs between runs.
        """
        unknowns, (names, joint) = self.unknowns, self.prior
        shift = np.zeros(len(names))
        shared = [names.index(tag) for tag in self.parameters]
        shift[shared] = (self.values(theta) - self.start)[: len(shared)]
        prior = {
            _key(names, places): _like(given, given.means + shift[places], given.covs)
            for places, given in joint.groups
        }
        return {
            "prior": prior,
            "process_noise": _rescaled(
                *self.disturbances, unknowns.disturbances, theta[len(unknowns.sensors) :]
            ),
            "measurement_noise": _rescaled(*self.sensors, unknowns.sensors, theta),
        }

    def starts_at(self, theta: Vector) -> list[dict[str, float]]:
        """Each run's own values, known or fitted."""
        found = [{label(start.name): float(start.value or 0.0) for start in run} for run in self.starts]
        for (run, start), value in zip(
            self.fitted_starts, self.values(theta)[len(self.parameters) :], strict=True
        ):
            found[run][label(start.name)] = float(value)
        return found

    def prior_of(self, run: int, theta: Vector) -> dict[Any, Any]:
        """The `prior` option for one run."""
        values = self.starts_at(theta)[run].values()
        own = {
            label(s.name): Gaussian(value, s.std) for s, value in zip(self.starts[run], values, strict=True)
        }
        return self._replaced("prior", self.options(theta)["prior"], own)

    def origin(self, run: int, prior: Prior) -> Origin:
        """`prior` is that of an estimator with the run's option at θ = 0."""
        option = self.prior_of(run, np.zeros(len(self.unknowns)))
        names, own = parse_distributions(self.plant, "prior", option)[0], [s.name for s in self.starts[run]]
        moved: dict[int, Name] = {i: tag for i, tag in enumerate(self.parameters) if tag not in own}
        for i, (its_run, start) in enumerate(self.fitted_starts, len(self.parameters)):
            if its_run == run:
                moved[i] = start.name
        return Origin(prior, np.array([names.index(n) for n in moved.values()], int), np.array([*moved], int))

    def _with_guess(self, start: Start, estimator: Estimator) -> Start:
        """A start that is to be fitted with no guess may be far from the prior's."""
        if start.value is not None:
            return start
        mean, std = estimator.moments(estimator.start(), self.plant.compilation().readout([start.name]))
        return Start(start.name, float(mean[0]), float(max(std[0], _UNKNOWN_START * abs(mean[0])) or 1.0))

    def _usual(self, places: Indices) -> Vector:
        return default_std(self.model, places) if len(places) else np.empty(0)

    def _default_process_noise(self, joint: JointDistribution) -> dict[str, float]:
        model = self.model
        places = complete(model, model.start, model.readout_of(np.arange(0)))
        names = [model.variables.names[i] for i in places if i not in model.variables.parameters]
        return dict(zip(names, np.sqrt(joint.cov.diagonal()).tolist(), strict=True))

    def _replaced(self, option: str, given: Mapping[Any, Any], guesses: Mapping[Any, Any]) -> dict[Any, Any]:
        names, joint = parse_distributions(self.plant, option, given)
        replaced = [label(name) for name in parse_distributions(self.plant, option, guesses)[0]]
        return _entries([label(name) for name in names], joint, without=replaced) | dict(guesses)

    def _chosen(self, option: str, chosen: Any, known: list[str]) -> list[list[str]]:
        if chosen is None or isinstance(chosen, bool):
            return [] if chosen is False else [[name] for name in known]
        if isinstance(chosen, Mapping) and option == "parameters":
            raise OptionError(
                "parameters: list the tags to fit. Give first guesses in the estimator's `prior`."
            )
        items = chosen if isinstance(chosen, list | tuple | set | Mapping) else [chosen]
        groups = [
            [
                label(identify(self.plant, option, part))
                for part in (item if isinstance(item, tuple) else (item,))
            ]
            for item in items
        ]
        names = [name for group in groups for name in group]
        for name in names:
            if names.count(name) > 1:
                raise OptionError(f"{option}: {name} is given twice.")
            if name not in known:
                cure = {
                    "parameters": "is not in the plant's `parameters`. List it there first.",
                    "measurement_noise": "is not measured.",
                    "process_noise": f"has none to start from. Give a guess, as in {{{name!r}: 0.01}}.",
                }[option]
                raise OptionError(
                    f"{option}: {name} {cure} {suggestion(name, known) if known else ''}".strip()
                )
        return groups

    def _levels(self, option: str, chosen: Any, names: list[str], joint: JointDistribution) -> list[Indices]:
        stds = dict(zip(names, np.sqrt(joint.cov.diagonal()), strict=True))
        groups = self._chosen(option, chosen, names)
        if chosen is None or chosen is True:
            groups = [group for group in groups if stds[group[0]] > 0]
            if option == "process_noise" and len(groups) > MOST_SEPARATE_LEVELS:
                groups = [[name for group in groups for name in group]]
        if zeros := [name for group in groups for name in group if not stds[name]]:
            raise OptionError(
                f"{option}: {listing(zeros)} cannot be fitted from zero. Give a positive guess."
            )
        return [np.array([names.index(name) for name in group]) for group in groups]


def _key(names: list[str], places: Iterable[int]) -> Any:
    chosen = tuple(names[i] for i in places)
    return chosen[0] if len(chosen) == 1 else chosen


def _like(original: Distribution, means: Matrix, covs: Matrix) -> Distribution:
    if isinstance(original, Gaussian):
        return Gaussian(means[0], cov=covs[0])
    return GaussianMixture(original.weights, means, covs=covs)


def _entries(names: list[str], joint: JointDistribution, without: list[str]) -> dict[Any, Any]:
    """The joint distribution as an option, with some names left out of their distributions."""
    entries = {}
    for places, given in joint.groups:
        if kept := [i for i, place in enumerate(places) if names[place] not in without]:
            entries[_key(names, places[kept])] = _like(
                given, given.means[:, kept], given.covs[:, kept][:, :, kept]
            )
    return entries


def _rescaled(
    names: list[str], joint: JointDistribution, groups: list[Indices], logs: Vector
) -> dict[Any, Any]:
    """Each distribution keeps its mean, its shape and its correlations."""
    factors = np.ones(len(names))
    for group, log in zip(groups, logs, strict=False):
        factors[group] = np.exp(log)
    entries: dict[Any, Any] = {}
    for places, given in joint.groups:
        factor = factors[places]
        scaled = _like(
            given, given.mean + factor * (given.means - given.mean), given.covs * np.outer(factor, factor)
        )
        plain = isinstance(given, Gaussian) and given.dim == 1 and not given.mean[0]
        entries[_key(names, places)] = float(scaled.std[0]) if plain else scaled
    return entries
