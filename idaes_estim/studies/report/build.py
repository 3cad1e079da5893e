"""Putting together `plant.report()`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import blocks_on
from idaes_estim.blocks.options import Name, identify, label, parse_bounds, parse_distributions, uncertain
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler import counting
from idaes_estim.compiler.clock import CLOCK
from idaes_estim.errors import listing, suggestion
from idaes_estim.estimators.base import stds_of
from idaes_estim.model.eigenvalues import eigenvalues
from idaes_estim.studies.report import precision
from idaes_estim.studies.report.observability import Observability, observe
from idaes_estim.studies.report.result import FORGETS, GIVEN, MEASURED, NEVER, OBSERVABLE, Report
from idaes_estim.studies.report.trial_run import input_ranges, probe
from idaes_estim.uncertainty.priors_and_noise import Prior, ProcessNoise, complete, place_prior

# The trial run keeps a hundred square matrices of this size.
MOST_STATES = 1000
# A sensor whose noise is not given gets this share of its variable's default spread.
_DEFAULT_SENSOR_NOISE = 0.1
_MOST_DEFAULT_CANDIDATES = 50
_COLUMNS = ["verdict", "forgets_in", "std_without_sensors", "std", "unit", "note"]


def make_report(
    plant: PlantModelData,
    narrow: Any,
    candidates: Iterable[Any] | None,
    measurement_noise: Mapping[Any, Any] | None,
    ranges: Mapping[str, tuple[float, float]] | None,
) -> Report:
    if narrow is None and candidates is not None:
        raise OptionError("candidates: also give `narrow`, the tag that a new sensor should narrow.")
    target = None if narrow is None else identify(plant, "narrow", narrow)
    compilation = plant.compilation(up_to_date=True)
    model, chart = compilation.model, compilation.model.start.chart
    if len(chart.states) <= MOST_STATES:
        sensors = SensorStudy(plant, target, candidates, measurement_noise, ranges).fields()
    else:
        note = f"The sensors are not judged, because the limit for that is {MOST_STATES} states."
        sensors = {"tags": pd.DataFrame(columns=_COLUMNS), "hidden_states": {}, "rank": 0}
        sensors |= {"ranking": None, "notes": [note]}
    return Report(
        name=plant.name,
        states=model.state_names(chart)[: model.n_states],
        not_states=counting.not_states(compilation),
        assumed=list(compilation.assumed),
        jumps=[model.tags.inputs[j] for j in np.setdiff1d(np.flatnonzero(chart.jumps), model.ramped)],
        timed=compilation.timed,
        inputs=list(model.tags.inputs),
        parameters=list(model.tags.parameters),
        **counting.counts(compilation),
        sample_time=model.sample_time,
        time_unit=plant.time_unit(),
        eigenvalues=eigenvalues(model.start, model.n_states) / model.sample_time,
        narrow=None if target is None else label(target),
        **sensors,
    )


class SensorStudy:
    """Verdicts, error bars and a ranking, with the prior and noise of the plant's first estimator."""

    def __init__(
        self, plant: PlantModelData, target: Name | None, candidates: Any, sensor_noise: Any, ranges: Any
    ) -> None:
        self.plant, self.compilation, self.target = plant, plant.compilation(), target
        self.model = model = self.compilation.model
        self.ranges = input_ranges(model, self._checked_ranges(ranges))
        self.estimator = next(
            (
                block
                for block in blocks_on(plant.model(), EstimatorBlockData)
                if block.config.plant is plant and block.config.measurement_noise
            ),
            None,
        )
        self.given_noise = parse_distributions(
            plant, "measurement_noise", _dict("measurement_noise", sensor_noise)
        )
        self.candidates = [] if target is None else self._candidates(candidates)
        others = [] if target is None else [target, *self.candidates]
        self.names = list(dict.fromkeys([*model.tags.outputs, *others]))
        for name in self.given_noise[0]:
            if name not in (sensors := [*model.tags.measured, *self.candidates]):
                raise OptionError(
                    f"measurement_noise: {label(name)} is neither measured nor a candidate. "
                    f"{suggestion(label(name), map(label, sensors))}"
                )
        states = model.start.chart.states[: model.n_states]
        self.watched = self.compilation.readout(self.names) + model.readout_of(states)
        self.default_prior = self._prior({})
        self.notes: list[str] = []

    def fields(self) -> dict[str, Any]:
        model, tags = self.model, self.model.tags
        loading = self.default_prior.loading * np.sqrt(self.default_prior.distribution.cov.diagonal())
        loading = loading[:, loading.any(axis=0)]  # Time is known.
        moving = observe(model, self.watched, loading, self.ranges)
        resting = (
            observe(model, self.watched, loading, np.array([model.start.u] * 2)) if tags.inputs else moving
        )
        verdicts = np.select(
            [~model.responds(self.watched)[0], moving.determined, np.isfinite(moving.memory)],
            [GIVEN, OBSERVABLE, FORGETS],
            NEVER,
        ).tolist()
        verdicts[: len(tags.measured)] = [MEASURED] * len(tags.measured)
        without, present, ranking = self._error_bars()
        rows = [
            [
                verdicts[i],
                moving.memory[i] * model.sample_time,
                without[i],
                present[i],
                tags.units[tag],
                self._note(i, verdicts, moving, resting, present[i] > 0.9 * without[i]),
            ]
            for i, tag in enumerate(tags.outputs)
        ]
        of_states = zip(self.watched.names[len(self.names) :], verdicts[len(self.names) :], strict=True)
        return {
            "tags": pd.DataFrame(rows, pd.Index(tags.outputs, name="tag"), _COLUMNS),
            "hidden_states": {name: verdict for name, verdict in of_states if verdict in (FORGETS, NEVER)},
            "rank": moving.rank,
            "ranking": ranking,
            "notes": self.notes,
        }

    def _note(
        self, i: int, verdicts: list[str], moving: Observability, resting: Observability, weak: bool
    ) -> str:
        tags = self.model.tags
        if verdicts[i] == OBSERVABLE:
            remarks = {"only while the inputs move": not resting.determined[i], "barely, at this noise": weak}
            return "; ".join(remark for remark, applies in remarks.items() if applies)
        if verdicts[i] != NEVER:
            return ""
        partners = [
            tag
            for j, tag in enumerate(tags.outputs)
            if j != i and verdicts[j] == NEVER and abs(moving.hidden[i] @ moving.hidden[j]) > 1e-4
        ]
        return f"cannot be told from {listing(partners, 4)}" if partners else ""

    def _error_bars(self) -> tuple[Matrix, Matrix, pd.DataFrame | None]:
        model, options = self.model, {} if self.estimator is None else dict(self.estimator.config)
        spans = np.ones(precision.SAMPLES)
        visits = list(probe(model, self.watched, spans, self.ranges, hold=10, tolerance=1e-6))
        disturbances = options.get("process_noise")
        if disturbances is not None:
            parsed = parse_distributions(self.plant, "process_noise", disturbances)
            disturbances = uncertain(self.compilation, "process_noise", *parsed)
        noise = precision.noise_along(visits, ProcessNoise(model, disturbances))
        prior = (self.default_prior if self.estimator is None else self._prior(options["prior"])).cov
        sensor_cov, measured = self._sensor_cov(), np.arange(len(model.tags.measured))
        source = (
            "the default prior and process noise"
            if self.estimator is None
            else f"the options of {self.estimator.name}"
        )
        self.notes.insert(
            0,
            f"Each std is a Kalman filter's over the second half of a trial run of {len(visits) - 1} "
            f"samples, with {source}.",
        )
        if len(visits) <= precision.SAMPLES:
            self.notes.append("The trial run ended early, as the model could not be followed further.")

        def stds(sensors: np.ndarray) -> Matrix:
            return precision.settled_stds(visits, prior, noise, sensors, sensor_cov[np.ix_(sensors, sensors)])

        without, present = stds(measured[:0]), stds(measured)
        if self.target is None:
            return without, present, None
        place, rows = self.names.index(self.target), {}
        for candidate in self.candidates:
            i = self.names.index(candidate)
            std = stds(np.append(measured, i))[place]
            rows[label(candidate)] = np.sqrt(sensor_cov[i, i]), std, max(1 - std / present[place], 0.0)
        ranking = pd.DataFrame.from_dict(rows, orient="index", columns=["noise", "std", "narrowing"])
        return without, present, ranking.rename_axis("candidate").sort_values("std", kind="stable")

    def _sensor_cov(self) -> Matrix:
        """For every watched name, as if it were measured."""
        usual = [
            stds_of(self.watched.linearize(point)[2], self.default_prior.cov) for point in self.model.nearby
        ]
        stds = _DEFAULT_SENSOR_NOISE * np.max(usual, axis=0)[: len(self.names)]
        # A sensor that the states do not move tells nothing, whatever its noise.
        cov = np.diag(np.where(self.model.responds(self.watched)[0][: len(stds)], stds, 1.0) ** 2)
        own = {} if self.estimator is None else self.estimator.config.measurement_noise
        stated = set()
        for names, joint in (parse_distributions(self.plant, "measurement_noise", own), self.given_noise):
            places = [self.names.index(name) for name in names]
            cov[places], cov[:, places] = 0.0, 0.0
            cov[np.ix_(places, places)] = joint.cov
            stated |= set(names)
        if exact := [label(name) for name, v in zip(self.names, cov.diagonal(), strict=True) if not v > 0]:
            raise OptionError(f"measurement_noise: that of {listing(exact)} must be positive.")
        guessed = [
            f"{tag} {stds[i]:.2g}"
            for i, tag in enumerate(self.model.tags.measured)
            if tag not in stated and stds[i]
        ]
        if guessed:
            self.notes.append(f"Sensor noise is guessed ({listing(guessed)}). Give `measurement_noise`.")
        return cov

    def _candidates(self, given: Any) -> list[Name]:
        model, plant, readout = self.model, self.plant, self.compilation.readout
        assert self.target is not None
        if self.target in model.tags.inputs or not model.responds(readout([self.target]))[0][0]:
            raise OptionError(
                f"narrow: {label(self.target)} follows from inputs and constants, so it is known."
            )
        if given is not None:
            listed = given if isinstance(given, list | tuple | set) else [given]
            names = list(dict.fromkeys(identify(plant, "candidates", item) for item in listed))
            if known := [name for name in names if name in (*model.tags.measured, *model.tags.inputs)]:
                raise OptionError(
                    f"candidates: {listing(known)} is measured or an input already. Leave it out."
                )
        else:
            names = list(plant.config.inferred)
            if not set(names) - {self.target}:
                places = complete(model, model.start, model.tags.readout)
                addresses = {place: address for address, place in self.compilation.slice.places.items()}
                names += [addresses[i] for i in places[:_MOST_DEFAULT_CANDIDATES] if addresses[i] != CLOCK]
        if not names:
            raise OptionError("candidates: there is nothing left to measure. Name the variables to consider.")
        return names

    def _checked_ranges(self, ranges: Any) -> dict[str, tuple[float, float]]:
        inputs = self.model.tags.inputs
        for tag in _dict("input_ranges", ranges):
            if tag not in inputs:
                raise OptionError(f"input_ranges: {tag!r} is not an input. {suggestion(tag, inputs)}")
        parsed = {label(k): v for k, v in parse_bounds(self.plant, "input_ranges", ranges or {}).items()}
        if open_ended := [tag for tag, pair in parsed.items() if not np.isfinite(pair).all()]:
            raise OptionError(f"input_ranges: give both ends for {listing(open_ended)}.")
        return parsed

    def _prior(self, given: Mapping[Any, Any]) -> Prior:
        parsed = parse_distributions(self.plant, "prior", given)
        return place_prior(self.model, uncertain(self.compilation, "prior", *parsed))


def _dict(option: str, given: Any) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"{option}: give a dict by tag, not a {type(given).__name__}.")
    return given or {}
