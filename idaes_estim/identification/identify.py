"""`identify_switched`: a log and options in, an `Identification` out."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.errors import EstimationError, LogError, TagError, listing, suggestion
from idaes_estim.identification.detection import METHODS, Method
from idaes_estim.identification.fitting import Fit, Settings, fit_model
from idaes_estim.identification.resampling import Sampling, bind, signals_of
from idaes_estim.identification.result import Identification
from idaes_estim.identification.selection import CRITERIA
from idaes_estim.identification.soft_sensor import labels_for
from idaes_estim.identification.structure import Structure
from idaes_estim.logs import tidy_log

MOST_MODES, MOST_COEFFICIENTS, MOST_DELAY, MOST_ENTRIES = 10, 100, 1000, 50_000_000
FITS = ("one-step", "simulation")


def identify_switched(
    log: pd.DataFrame,
    *,
    output: str,
    inputs: str | Sequence[str] | None = None,
    na: int = 2,
    nb: int | Sequence[int] | Mapping[str, int] = 2,
    delay: int | Sequence[int] | Mapping[str, int] = 1,
    modes: int | Iterable[int] | None = None,
    fit: str = "one-step",
    method: str = "auto",
    criterion: str = "held-out",
    hard: bool = False,
    naive_bayes: bool = False,
    nc: int | None = None,
    nd: int | None = None,
    innovations: int = 3,
    offset: bool = True,
    labels: Any = None,
    max_gap: float | timedelta | None = None,
    starts: int = 6,
    seed: int = 0,
    progress: Callable[[], None] | None = None,
) -> Identification:
    """Find the regimes in a log, when each was active, and a linear model for each.

    Args:
        log: A DataFrame indexed by time. Values and rows may be missing.
        output: The column to forecast.
        inputs: The columns that drive it. By default, all others.
        na: The number of past outputs in each model. By default 2.
        nb: The number of values of each input: one number, or one for each input. By default 2.
        delay: The age of the newest of them, in samples, likewise. By default 1; 0 is the output's own row.
        modes: The number of modes, or the numbers to choose from. By default, 1 to 6.
        fit: "one-step", the default, fits forecasts from measured outputs. "simulation" fits the free run, as
            a controller needs. By default it has 1 to 3 softly gated modes and a disturbance with `nc=2`.
        method: "mixture", "markov", "regions" or "gmm". The default, "auto", chooses.
        criterion: What chooses: "held-out" forecasts (the default), "aic" or "bic".
        hard: Round the posteriors to 0 or 1 in every iteration. By default False.
        naive_bayes: Relabel the clusters of "gmm" with a naive Bayes classifier. By default False.
        nc: The noise's autoregressive order. With `nc` or `nd`, models are Box-Jenkins instead of ARX.
        nd: The noise's moving-average order. With `nc=0` and no `nd`, models are output-error.
        innovations: The number of samples in each update of a Box-Jenkins fit. By default 3.
        offset: Whether each model has a constant. By default True.
        labels: Each row's mode from 0, or the column that holds it, if the modes are known.
        max_gap: A longer time between rows is a gap. In seconds, for dates.
        starts: The number of random starts of each fit. By default 6.
        seed: Of the random starts. By default 0.
        progress: Called after each candidate.

    Example::

        found = ie.identify_switched(log, output="y", inputs=["u"], na=2, nb=2)
        print(found.parameters)
    """
    log = tidy_log(log)
    label_column = _column(log, labels) if isinstance(labels, str) else None
    output, names = _signal_names(log, output, inputs, label_column)
    if fit not in FITS:
        raise EstimationError(f"There is no fit {fit!r}. {suggestion(fit, FITS)}")
    if fit == "simulation":
        _check_free_run(names, method, criterion, hard=hard, naive_bayes=naive_bayes, nd=nd, labels=labels)
        nc, modes = 2 if nc is None else nc, range(1, 4) if modes is None else modes
    structure = Structure(
        output,
        names,
        _whole("na", na, 0, MOST_COEFFICIENTS),
        _for_each_input("nb", nb, names, 1, MOST_COEFFICIENTS),
        _for_each_input("delay", delay, names, 0, MOST_DELAY),
        bool(offset),
        nc is not None or nd is not None,
        _whole("nc", nc or 0, 0, 20),
        _whole("nd", nd or 0, 0, 20),
    )
    _check_size(structure, len(log))
    if labels is not None and (modes is not None or hard or naive_bayes):
        raise EstimationError("`labels` settles the modes, so leave out modes, hard and naive_bayes.")
    settings = Settings(
        _methods(
            "markov" if labels is not None and method == "auto" else method, criterion, hard, naive_bayes
        ),
        _counts(modes),
        criterion,
        _whole("starts", starts, 1, 1000),
        _whole("innovations", innovations, 1, 100),
        _whole("seed", seed, 0, 2**63),
        fit,
    )
    sampling = Sampling.of(log.index, _gap_length(max_gap))
    if sampling.max_gap < sampling.sample_time:
        raise EstimationError(f"max_gap is less than the usual time between rows, {sampling.sample_time:g}.")
    places = sampling.places(log.index, structure.memory)
    signals, known = signals_of(log, structure, places), None
    if labels is not None:
        known = np.full(len(signals), -1)
        known[places] = labels_for(
            log[label_column] if label_column else labels, log.index, "labels", MOST_MODES
        )
        if known.max() < 0:
            raise LogError("`labels` has no values. Give the mode of at least some rows.")

    found = fit_model(structure, signals, settings, known, progress or (lambda: None))
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    notes = list(found.notes)
    if not sampling.even:
        notes.append("The rows are unevenly spaced in time. Each was taken as one sample.")
    bound = bind(log, [output, *names])
    columns = {"time": "time"} | bound.columns
    return Identification(
        found.model,
        "given labels"
        if found.chosen is None
        else found.chosen.method.name
        if found.chosen.modes > 1
        else "single",
        pd.DataFrame(signals[places], log.index, [output, *names]),
        pd.DataFrame(found.probabilities[places], log.index),
        _selection_table(found),
        found.unexcited,
        notes,
        sampling,
        {name: bound.units[column] for name, column in columns.items() if column in bound.units},
    )


def _column(log: pd.DataFrame, name: str) -> str:
    """The user has just typed the name, so it is the name that is wrong, and not the log."""
    bound = bind(log, [name], optional=1)
    if name not in bound.columns:
        bound.refuse_text([name])
        raise LogError(f"the log has no column {name!r}. {suggestion(name, log.columns)}")
    return bound.columns[name]


def _signal_names(
    log: pd.DataFrame, output: Any, inputs: Any, label_column: str | None
) -> tuple[str, tuple[str, ...]]:
    """As the user spells them."""
    output = str(output)
    taken = (_column(log, output), label_column)
    if inputs is None:
        return output, tuple(name for name in log.columns if name not in taken)
    names = [str(name) for name in (inputs if pd.api.types.is_list_like(inputs) else [inputs])]
    for i, name in enumerate(names):
        if name == output:
            raise TagError(f"{name!r} is the output, so it cannot be an input. `na` sets its own lags.")
        if name in names[:i]:
            raise TagError(f"{name!r} is listed twice among the inputs. Keep one.")
        _column(log, name)
    return output, tuple(names)


def _check_free_run(inputs: Sequence[str], method: str, criterion: str, **others: Any) -> None:
    if not inputs:
        raise EstimationError("A free run is driven by inputs, so fit='simulation' needs at least one.")
    given = [
        name for name, value in others.items() if not (value is None or (np.isscalar(value) and not value))
    ]
    given += ["method"] * (method not in ("auto", "regions")) + ["criterion"] * (criterion != "held-out")
    if given:
        raise EstimationError(
            f"fit='simulation' finds softly gated regions, and chooses them by a held-out free run. "
            f"Leave out {listing(given)}."
        )


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or value % 1
        or not least <= float(value) <= most
    ):
        raise EstimationError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(float(value))


def _for_each_input(name: str, given: Any, inputs: Sequence[str], least: int, most: int) -> tuple[int, ...]:
    if isinstance(given, Mapping):
        for tag in given:
            if tag not in inputs:
                raise TagError(f"{name}: {tag!r} is not an input. {suggestion(tag, inputs)}")
        if absent := [tag for tag in inputs if tag not in given]:
            raise TagError(f"{name} has no entry for {absent[0]!r}. Give one for each input.")
        given = [given[tag] for tag in inputs]
    values = list(given) if pd.api.types.is_list_like(given) else [given] * len(inputs)
    if len(values) != len(inputs):
        raise EstimationError(
            f"{name} has {len(values)} entries for {len(inputs)} inputs. Give one, or one each."
        )
    return tuple(_whole(name, value, least, most) for value in values)


def _check_size(structure: Structure, rows: int) -> None:
    size = structure.n_coefficients
    if not structure.n_lagged:
        raise EstimationError(
            "With na=0 and no inputs there is nothing to forecast from. Give one or the other."
        )
    if size > MOST_COEFFICIENTS:
        raise EstimationError(
            f"These orders give {size} coefficients in each mode, and the limit is {MOST_COEFFICIENTS}. "
            "Choose fewer inputs or lower orders."
        )
    if rows * size > MOST_ENTRIES:
        raise LogError(
            f"With {size} coefficients the limit is {MOST_ENTRIES // size:,} rows, and the log has {rows:,}. "
            "Give a part of it, or resample it."
        )


def _methods(method: Any, criterion: Any, hard: bool, naive_bayes: bool) -> list[Method]:
    for name, value, choices in (("method", method, ("auto", *METHODS)), ("criterion", criterion, CRITERIA)):
        if value not in choices:
            raise EstimationError(f"There is no {name} {value!r}. {suggestion(value, choices)}")
    if naive_bayes and method != "gmm":
        raise EstimationError("naive_bayes refines clusters, so it needs the method 'gmm'.")
    # The likelihood of "gmm" covers the lags too, so its AIC and BIC cannot be set against the others'.
    comparable = [name for name in METHODS if name != "gmm" or criterion == "held-out"]
    return [Method(name, hard, naive_bayes) for name in (comparable if method == "auto" else [method])]


def _counts(modes: Any) -> list[int]:
    given = range(1, 7) if modes is None else modes if pd.api.types.is_list_like(modes) else [modes]
    counts = sorted({_whole("modes", count, 1, MOST_MODES) for count in given})
    if not counts:
        raise EstimationError("modes is empty. Give a number, or leave it out.")
    return counts


def _gap_length(max_gap: Any) -> float | None:
    length = max_gap.total_seconds() if isinstance(max_gap, timedelta) else max_gap
    if length is not None and not (isinstance(length, Real) and float(length) > 0):
        raise EstimationError(f"max_gap must be a positive number or a Timedelta, not {max_gap!r}.")
    return None if length is None else float(length)


def _selection_table(fit: Fit) -> pd.DataFrame:
    """Losses are turned into the output's own unit. AIC and BIC stay those of the scaled signals."""
    std = float(fit.model.scaling.std[0])
    columns = ["method", "modes", "held_out_loss", "held_out_rmse", "aic", "bic", "chosen", "remark"]
    entries = [
        (
            candidate.method.name if candidate.modes > 1 else "single",
            candidate.modes,
            candidate.loss + math.log(std),
            math.sqrt(candidate.squares.mean()) * std,
            candidate.aic,
            candidate.bic,
            candidate is fit.chosen,
            candidate.flaw,
        )
        for candidate in fit.tried
    ]
    return pd.DataFrame(entries, columns=columns)
