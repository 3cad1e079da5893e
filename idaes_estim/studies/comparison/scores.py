"""Scoring one run of an estimator against the truth, or against readings that it was not shown."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.runtime.state import Track

# A run has diverged if, over its last quarter, a tag's error is this many of its own standard deviations.
DIVERGED = 10.0
TRACED_TAGS = 12

_Z_95 = 1.959964
# Errors and error bars below this share of a tag's size are the integrator's, and not the estimator's.
_RESOLUTION = 1e-6


@dataclass(frozen=True)
class Outcome:
    """Sums over the scored rows, with a row for each stretch of the run and a column for each tag."""

    counts: Matrix
    squares: Matrix
    resolution: Matrix  # What `squares` would be for errors too small to count.
    uncertain: Matrix  # The number of samples that count towards the next two.
    normalised: Matrix
    covered: Matrix
    rows: int
    failed: int
    diverged: bool
    outside: int = 0
    set_aside: int = 0
    remark: str = ""
    seconds: float = math.nan
    cost: float = math.nan
    broken: float = math.nan
    failed_moves: int = 0
    trace: tuple[Matrix, Matrix] | None = None  # The estimates and the truth of the first few tags.
    loop: Matrix | None = None  # In the first closed loop, the true plant's outputs and then its inputs.


@dataclass(frozen=True)
class Scorer:
    """The same for all estimators. `bias` and `variance` are those of the reference's own noise.

    `limits` holds the bounds of any tag, scored or not.
    """

    tags: list[str]
    limits: dict[str, tuple[float, float]]
    skip: int
    stretches: int = 1
    bias: Vector | float = 0.0
    variance: Vector | float = 0.0

    def judge(self, track: Track, names: list[str], truth: Matrix, keep_trace: bool) -> Outcome:
        """`names` are the track's columns. A failed step is scored on the estimate that it reported."""
        places = [names.index(tag) for tag in self.tags]
        mean, std = track.mean[:, places], np.sqrt(track.std[:, places] ** 2 + self.variance)
        known, floor = ~np.isnan(truth), self._floor(truth)
        errors = np.where(known, np.abs(mean + self.bias - truth), 0.0)
        uncertain = known & (np.maximum(std, errors) > floor)
        scores = errors / np.maximum(std, floor) * uncertain
        tail = slice(-max(len(truth) // 4, 1), None)
        with np.errstate(over="ignore"):
            squares, normalised = errors**2, scores**2
        ratios = np.sqrt(normalised[tail].sum(axis=0) / np.maximum(known[tail].sum(axis=0), 1))
        stuck, lost = not track.ok[tail].any(), bool(ratios.max() > DIVERGED)
        remark = "" if track.ok.all() else track.status[int(track.ok.argmin())]
        if lost and not stuck:
            remark = f"{self.tags[ratios.argmax()]} ends {ratios.max():.0f} of its standard deviations off"
        lower, upper = np.array([self.limits.get(name, (-math.inf, math.inf)) for name in names]).T
        slack = 1e-9 * np.median(np.abs(track.mean) + track.std, axis=0)
        return Outcome(
            counts=self._sums(known),
            squares=self._sums(squares),
            resolution=self._sums(known * floor**2),
            uncertain=self._sums(uncertain),
            normalised=self._sums(normalised),
            covered=self._sums(uncertain & (scores <= _Z_95)),
            rows=len(truth),
            failed=int((~track.ok).sum()),
            diverged=stuck or lost,
            outside=int(((track.mean < lower - slack) | (track.mean > upper + slack)).any(axis=1).sum()),
            set_aside=sum(status.count("set aside") for status in track.status),
            remark=remark,
            trace=(mean[:, :TRACED_TAGS], truth[:, :TRACED_TAGS]) if keep_trace else None,
        )

    def lost(self, truth: Matrix, cause: str) -> Outcome:
        """A run that did not reach its end has an infinite error, and all its steps count as failed."""
        counts = self._sums(~np.isnan(truth))
        endless, none = np.where(counts > 0, math.inf, 0.0), 0 * counts
        return Outcome(
            counts, endless, none, counts, endless, none, len(truth), len(truth), True, remark=cause
        )

    def _floor(self, truth: Matrix) -> Vector:
        size = np.nanmax(np.abs(truth), axis=0)
        return _RESOLUTION * np.where(size > 0, size, _RESOLUTION)

    def _sums(self, values: np.ndarray) -> Matrix:
        parts = np.array_split(values[self.skip :], self.stretches)
        return np.array([part.sum(axis=0, dtype=float) for part in parts])


Outcomes = Mapping[str, Sequence[Outcome]]


def jackknife(statistic: Callable[..., Matrix], *parts: Matrix) -> tuple[Vector, Vector, Vector]:
    """A statistic of the parts' sums over their rows, and its 95% interval; NaN where there is none."""
    count = len(parts[0])
    with np.errstate(all="ignore"):
        value = statistic(*(part.sum(axis=0, keepdims=True) for part in parts))[0]
        without_one = statistic(*(part.sum(axis=0) - part for part in parts))
        reach = stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without_one.var(axis=0))
        # Where nothing varies there is no doubt, also at an error of zero, whose logarithm is infinite.
        reach = np.where((without_one == value).all(axis=0) & (count > 1), 0.0, reach)
    return value, value - reach, value + reach


def _stacked(runs: Sequence[Outcome], name: str) -> Matrix:
    return np.vstack([getattr(run, name) for run in runs])


def _relative(squares: Matrix, reference: Matrix) -> Matrix:
    return (np.log(squares) - np.log(reference)).mean(axis=1)


def error_table(outcomes: Outcomes, tags: list[str]) -> pd.DataFrame:
    tables = {}
    for label, runs in outcomes.items():
        logs = jackknife(lambda a, n: np.log(a / n) / 2, _stacked(runs, "squares"), _stacked(runs, "counts"))
        table = pd.DataFrame(np.exp(logs).T, pd.Index(tags, name="tag"), ["rmse", "rmse_low", "rmse_high"])
        counted = pd.Series(_stacked(runs, "uncertain").sum(axis=0), table.index)
        table["nees"] = _stacked(runs, "normalised").sum(axis=0) / counted
        table["coverage"] = _stacked(runs, "covered").sum(axis=0) / counted
        tables[label] = table
    return pd.concat(tables, names=["estimator"])


def run_table(outcomes: Outcomes, closed_loop: bool) -> pd.DataFrame:
    rows = {}
    for label, runs in outcomes.items():
        for number, run in enumerate(runs):
            rows[label, number] = row = {
                "diverged": run.diverged,
                "failed_steps": run.failed,
                "bound_violations": run.outside / run.rows,
                "set_aside": run.set_aside,
                "seconds_per_step": run.seconds,
            }
            if closed_loop:
                row |= {
                    "control_cost": run.cost,
                    "limits_broken": run.broken,
                    "failed_moves": run.failed_moves,
                }
            row["remark"] = run.remark  # type: ignore[assignment]
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["estimator", "run"]))


def summary_table(outcomes: Outcomes, errors: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Errors are relative to the first estimator's, or to those of the first that has finite ones."""
    squares = {
        label: _stacked(some, "squares") + _stacked(some, "resolution") for label, some in outcomes.items()
    }
    baseline = next(
        (label for label, part in squares.items() if np.isfinite(part).all()), next(iter(squares))
    )
    # A tag that the baseline knows exactly, as one that the inputs fix, would swamp the other tags' ratios.
    doubtful = squares[baseline].sum(axis=0) > 2 * _stacked(outcomes[baseline], "resolution").sum(axis=0)
    if doubtful.any():
        squares = {label: part[:, doubtful] for label, part in squares.items()}
    rows = {}
    for label in outcomes:
        own, relative = runs.loc[label], np.exp(jackknife(_relative, squares[label], squares[baseline]))
        rows[label] = row = dict(zip(("mse_ratio", "mse_ratio_low", "mse_ratio_high"), relative, strict=True))
        row |= errors.loc[label, ["nees", "coverage"]].mean().to_dict()
        row |= {name: own[name].sum() for name in ("diverged", "failed_steps", "set_aside")}
        row["bound_violations"] = own["bound_violations"].mean()
        # The median, since a worker's first run also loads libraries.
        row["seconds_per_step"] = own["seconds_per_step"].dropna().median()
        if "control_cost" in own:
            costs = own["control_cost"]
            extra = costs - runs.loc[baseline, "control_cost"]
            for name, values in (("control_cost", costs), ("extra_cost", extra)):
                found = jackknife(np.divide, values.to_numpy(), np.ones(len(own)))
                row |= zip((name, f"{name}_low", f"{name}_high"), found, strict=True)
            row |= {"limits_broken": own["limits_broken"].mean(), "failed_moves": own["failed_moves"].sum()}
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="estimator"))
    table.attrs["baseline"] = baseline
    return table
