"""`tune`: noise levels and parameters from a log, by maximum likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.filters import EKF
from idaes_estim.blocks.methods import blocks_on, sibling
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.blocks.side_run import SideRun, side_run
from idaes_estim.errors import EstimationError, EvaluationError, LogError, listing
from idaes_estim.logs.faults import noise_std, outliers, resolution
from idaes_estim.logs.schema import BoundLog
from idaes_estim.results.diagnosis import OK, SET_ASIDE, TOO_FEW, Diagnosis
from idaes_estim.runtime.screening import WILD
from idaes_estim.studies.tuning.confidence import tabulate, undetermined_parameters
from idaes_estim.studies.tuning.fisher_scoring import Fit, Search
from idaes_estim.studies.tuning.likelihood import Likelihood, Origin, Series
from idaes_estim.studies.tuning.result import Tuning
from idaes_estim.studies.tuning.starts import StartOption, parse_starts
from idaes_estim.studies.tuning.unknowns import Tunables

MOST_ROWS = 200_000
FEWEST_SAMPLES = 10
# Fitting and screening take turns until no more than this share of the samples changes sides.
_MOST_ROUNDS, _SETTLED_SHARE = 4, 1e-3
# In stds. A reading unlike its neighbours is kept only if the model expected it.
_EXPECTED = 4.0
_WIDEST = 25.0  # The logarithm of the largest factor on a noise level, up or down.


def tune(
    estimator: EstimatorBlockData | PlantModelData,
    log: pd.DataFrame | Sequence[pd.DataFrame],
    *,
    starts: Sequence[StartOption] | StartOption = None,
    parameters: Any = None,
    measurement_noise: Any = None,
    process_noise: Any = None,
    progress: Callable[[], object] | None = None,
) -> Tuning:
    """Fit noise levels and model parameters to a log. The estimator and the flowsheet are left as they are.

    Args:
        estimator: A block whose options are the first guess, or a plant.
        log: One log, or a list of runs that share the noise levels and parameters.
        starts: For each run, a dict of its own first values. A number is known. None or an `ie.Gaussian`,
            which is then the first guess, is fitted. All else starts from the prior, as by default.
        parameters: The plant's parameters to fit, by default all. `[]` fits none.
        measurement_noise: The sensors whose noise to fit, by default all; or a dict of first guesses.
        process_noise: Likewise. In either list, a tuple of names is scaled by one factor.
        progress: Called after each iteration.

    Example::

        tuning = ie.tune(m.fs.guess, ie.read_log("plant.csv"))
        tuning.save("tuned.json")
    """
    logs = list(log) if isinstance(log, list | tuple) and log else [log]
    estimator = _estimator_for(estimator, logs)
    own = parse_starts(estimator.config.plant, starts, len(logs))
    tunables = Tunables(estimator, parameters, measurement_noise, process_noise, own)
    unknowns = tunables.unknowns
    runs = _first_runs(tunables, logs)
    origins = [tunables.origin(i, run.estimator.prior) for i, run in enumerate(runs)]
    series = [_series(*pair, trust_model=False) for pair in zip(runs, origins, strict=True)]
    lower, upper = _limits(tunables, np.vstack([part.samples for part in series]))
    ekf, theta = tunables.block.session().estimator, np.clip(0.0, lower, upper)
    for _ in range(_MOST_ROUNDS):
        search = Search(Likelihood(ekf, series, unknowns), lower, upper, np.zeros(len(theta), bool), progress)
        fit = _maximise(search, theta)
        theta, used = fit.theta, series
        runs = _runs(tunables, logs, theta)
        series = [_series(*pair, trust_model=True) for pair in zip(runs, origins, strict=True)]
        changed = sum(
            (np.isnan(a.samples) != np.isnan(b.samples)).sum() for a, b in zip(used, series, strict=True)
        )
        if changed <= _SETTLED_SHARE * len(fit.innovations.z):
            break
    search = replace(search, likelihood=Likelihood(ekf, series, unknowns))
    fit = search.maximise(theta, refine=True)
    confounded = search.confounded(fit.theta)
    if (held := undetermined_parameters(tunables, search, fit, confounded)).any():
        # Left free, they would wander wherever the noise leads them.
        search = replace(search, held=np.append(np.zeros(unknowns.n_levels, bool), held))
        fit = search.maximise(search.maximise(fit.theta, refine=False).theta, refine=True)

    shared = {name: estimator.config[name] for name in EstimatorBlockData.CONFIG if name != "plant"}
    table = tabulate(tunables, search, fit, confounded)
    final = _cautious(tunables, fit.theta, table)
    diagnoses = [run.estimates.diagnose() for run in _runs(tunables, logs, final, inflation=False)]
    return Tuning(
        options=shared | tunables.options(final),
        table=table,
        log_likelihood=-fit.innovations.cost,
        start_log_likelihood=_start_likelihood(search),
        n_samples=len(fit.innovations.z),
        n_set_aside=sum(int(run.estimates.samples.count().sum()) for run in runs) - len(fit.innovations.z),
        converged=fit.converged,
        diagnoses=diagnoses,
        notes=_notes(search, fit, table, diagnoses),
        starts=tunables.starts_at(fit.theta),
    )


def _estimator_for(given: Any, logs: list[Any]) -> EstimatorBlockData:
    if isinstance(given, EstimatorBlockData) and given.config.measurement_noise:
        return given
    if not isinstance(given, PlantModelData):
        raise OptionError(
            f"tune takes an estimator with sensor noise, such as m.fs.estimator, or a plant, not a "
            f"{type(given).__name__.removeprefix('_Scalar')}."
        )
    for block in blocks_on(given.model(), EstimatorBlockData):
        if block.config.plant is given and block.config.measurement_noise:
            return block
    noise = dict(zip(given.config.measured, _roughness(given, logs), strict=True))
    block = EKF(name="tune", plant=given, measurement_noise={tag: std or 1.0 for tag, std in noise.items()})
    block.construct()
    return block


def _roughness(plant: PlantModelData, logs: list[Any]) -> list[float]:
    readings = np.vstack([BoundLog(plant.schema(), log).values(list(plant.config.measured)) for log in logs])
    if len(readings) > MOST_ROWS:
        raise LogError(
            f"tune takes up to {MOST_ROWS:,} rows, not {len(readings):,}. A few thousand are plenty."
        )
    return [noise_std(column) for column in readings.T]


def _first_runs(tunables: Tunables, logs: list[Any]) -> list[SideRun]:
    """Screened with at least the noise that the readings show, since the first guess may be far too small."""
    tags, noise = tunables.sensors
    stds = np.maximum(np.sqrt(noise.cov.diagonal()), _roughness(tunables.plant, logs))
    cautious = dict(zip(tags, stds.tolist(), strict=True))
    runs = _runs(tunables, logs, np.zeros(len(tunables.unknowns)), measurement_noise=cautious)
    for run in runs:
        failed = run.estimates.status[~run.estimates.ok]
        if len(failed) > len(run.times) / 2:
            raise EvaluationError(
                f"tune: most steps fail, the first at time {failed.index[0]} ({failed.iloc[0]}). "
                "Check the inputs' values and units."
            )
    return runs


def _runs(tunables: Tunables, logs: list[Any], theta: Vector, **changes: Any) -> list[SideRun]:
    """The filter with the options at θ, along each log from its own start."""
    runs = []
    for i, log in enumerate(logs):
        options = tunables.options(theta) | {"prior": tunables.prior_of(i, theta)} | changes
        try:
            session = sibling(tunables.block, "ekf", **options).new_session()
        except EstimationError as error:
            if not tunables.starts[i]:
                raise
            raise OptionError(f"starts: log {i + 1}: {str(error).partition('prior: ')[2] or error}") from None
        runs.append(side_run(session, log, lambda point, _: point.u))
    return runs


def _series(run: SideRun, origin: Origin, trust_model: bool) -> Series:
    """The samples that passed the screen. Before the first fit, the model is no judge of what is wild."""
    estimates, samples = run.estimates, run.believed
    surprise = (estimates.innovations / estimates.innovation_std).abs().to_numpy()
    for i, tag in enumerate(estimates.samples):
        if not trust_model:
            wild = estimates.status.str.contains(f"; {tag}: {WILD}", regex=False).to_numpy()
            samples[wild, i] = estimates.samples[tag].to_numpy()[wild]
        tracking = run.runner.options
        if tracking.screening and tag not in tracking.trusted and tag not in run.mixtures:
            expected = trust_model & (surprise[:, i] < _EXPECTED)
            samples[outliers(samples[:, i]) & ~expected, i] = np.nan
    return Series(run.times, np.array(run.kept), samples, origin)


def _limits(tunables: Tunables, samples: Matrix) -> tuple[Vector, Vector]:
    """The bounds on θ."""
    unknowns, counts = tunables.unknowns, np.isfinite(samples).sum(axis=0)
    needed = max(FEWEST_SAMPLES, 3 * (len(unknowns) - 1))
    if counts.sum() < needed:
        raise LogError(
            f"tune: the log has {counts.sum()} usable samples, and {len(unknowns) - 1} unknowns take "
            f"at least {needed}. Give a longer log, or fit fewer values."
        )
    lower, upper = np.full(len(unknowns), -_WIDEST), np.full(len(unknowns), _WIDEST)
    tags, noise = tunables.sensors
    for i, group in enumerate(unknowns.sensors):
        if counts[group].sum() < FEWEST_SAMPLES:
            lower[i] = upper[i] = 0.0
            continue
        if still := [tags[j] for j in group if len(np.unique(samples[np.isfinite(samples[:, j]), j])) == 1]:
            raise LogError(
                f"tune: {listing(still)} never changes in the log, so its noise cannot be fitted. List "
                "only the other sensors in `measurement_noise`."
            )
        # A coarse sensor rests on one reading, which would pass for having no noise at all.
        floor = max(resolution(samples[:, j]) / np.sqrt(12 * noise.cov[j, j]) for j in group)
        lower[i] = np.log(floor) if floor else lower[i]
    lower[unknowns.prior_scale] = 0.0
    lower[unknowns.n_levels :], upper[unknowns.n_levels :] = (
        tunables.parameter_limits() - tunables.start
    ) / unknowns.stds
    return lower, upper


def _maximise(search: Search, theta: Vector) -> Fit:
    try:
        return search.maximise(theta, refine=False)
    except EvaluationError as error:
        raise EvaluationError(
            f"tune: the filter cannot follow the log from the first guess, as {error}. Check the log's "
            "units, or start from more process noise and better parameters."
        ) from None


def _cautious(tunables: Tunables, theta: Vector, table: pd.DataFrame) -> Vector:
    """θ, with no process noise cut further than the data demand. A filter with none stops listening."""
    theta, unknowns = theta.copy(), tunables.unknowns
    for i, group in enumerate(unknowns.disturbances, len(unknowns.sensors)):
        row = table.loc["process_noise", tunables.disturbances[0][group[0]]]
        if not row["determined"]:
            theta[i] = max(theta[i], min(0.0, np.log(row["high"] / row["start"])))
    return theta


def _start_likelihood(search: Search) -> float:
    try:
        return -search.likelihood(np.zeros(len(search.held)), with_jacobian=False).cost
    except EvaluationError:
        return -np.inf


def _notes(search: Search, fit: Fit, table: pd.DataFrame, diagnoses: list[Diagnosis]) -> list[str]:
    notes = []
    if not fit.converged:
        notes.append(
            "The search stopped short of a maximum. Tune again from these options, or fit fewer values."
        )
    if any(kind == "process_noise" for kind, _ in table.index[~table["determined"]]):
        notes.append(
            "Where the log cannot tell a process noise from zero, the options keep some, up to its upper "
            "limit. With none, the filter would stop following the sensors."
        )
    if search.held.any():
        notes.append(
            "A parameter that is not determined is held by its prior, and stays uncertain in the options. "
            "Move the inputs more, add a sensor, or fit fewer parameters."
        )
    if (prior_scale := np.exp(fit.theta[search.likelihood.unknowns.prior_scale])) > 2:
        notes.append(
            f"The log starts far from the prior, which the fit widened {prior_scale:.0f} times. "
            "Correct `prior`."
        )
    faults = {
        f"{tag} ({verdict})": None
        for diagnosis in diagnoses
        for tag, verdict in diagnosis.verdicts.items()
        if verdict not in (OK, TOO_FEW, SET_ASIDE)
    }
    if faults:
        notes.append(
            f"The tuned filter still does not fit {listing(faults)}, so the model or the form of the noise "
            "is not right, and the intervals may be too narrow. If a feed or a constant may drift, list it "
            "in the plant's `parameters` and give it process noise. `diagnose` tells more."
        )
    if failed := sum(len(diagnosis.failed) for diagnosis in diagnoses):
        notes.append(f"Steps that failed, and whose samples were set aside: {failed}.")
    return notes
