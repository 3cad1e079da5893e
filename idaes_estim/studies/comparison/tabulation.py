"""From the outcomes of all runs to a comparison's tables, with intervals by the jackknife."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.studies.comparison.scores import Outcome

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
