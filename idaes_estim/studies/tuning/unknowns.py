"""Which of an estimator's options `tune` fits, and those options at any value of the unknowns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import sibling
from idaes_estim.blocks.options import EstimatorOptions, identify, label, parse_bounds, parse_distributions
from idaes_estim.distributions import Distribution, Gaussian, GaussianMixture
from idaes_estim.errors import listing, suggestion
from idaes_estim.studies.tuning.likelihood import Unknowns
from idaes_estim.uncertainty.priors_and_noise import complete, default_std
from idaes_estim.uncertainty.setting import JointDistribution

MOST_UNKNOWNS = 100
# Past this many variables, the process noise is by default scaled by one factor.
MOST_SEPARATE_LEVELS = 16


class Tunables:
    """`block` is an EKF with the starting options, all of them explicit and by name."""

    def __init__(
        self, estimator: EstimatorBlockData, parameters: Any, measurement_noise: Any, process_noise: Any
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
        self.unknowns = Unknowns(
            self._levels("measurement_noise", measurement_noise, *self.sensors),
            self._levels("process_noise", process_noise, *self.disturbances),
            np.array([self.prior[0].index(tag) for tag in self.parameters], dtype=int),
            np.array(
                [stds[tag] or usual for tag, usual in zip(self.parameters, self._usual(places), strict=True)]
            ),
        )
        if not 0 < len(self.unknowns) - 1 <= MOST_UNKNOWNS:
            raise OptionError(
                f"tune fits from 1 to {MOST_UNKNOWNS} values, not {len(self.unknowns) - 1}. List them in "
                "`parameters`, `measurement_noise` and `process_noise`; a tuple of names shares one factor."
            )

    def parameter_limits(self) -> Matrix:
        """A row of lower bounds and a row of upper ones."""
        given = parse_bounds(self.plant, "bounds", self.block.config.bounds)
        both = [(self.plant.own_bounds(tag), given.get(tag, (-np.inf, np.inf))) for tag in self.parameters]
        return np.reshape([(max(a[0], b[0]), min(a[1], b[1])) for a, b in both], (-1, 2)).T

    def values(self, theta: Vector) -> Vector:
        """Those of the parameters."""
        return self.start + theta[self.unknowns.n_levels :] * self.unknowns.stds

    def options(self, theta: Vector) -> dict[str, Any]:
        """The prior and noise at θ.

        A parameter keeps its prior's spread, since one log cannot show how much it differs between runs.
        """
        unknowns, (names, joint) = self.unknowns, self.prior
        shift = np.zeros(len(names))
        shift[unknowns.parameters] = self.values(theta) - self.start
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
    """The spread as an option, with some names left out of their distributions."""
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
