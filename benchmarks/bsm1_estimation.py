"""A soft sensor on all 145 states of BSM1, which is not told the influent's composition.

    python benchmarks/bsm1_estimation.py FOLDER

FOLDER holds influent_dry.csv, influent_rain.csv and influent_storm.csv. Else the influent is synthetic.
The plant runs through 14 dry days, then the file under test, in which the benchmark's sensors read it.
AGS-EKF, the EKF and an open-loop simulation all start from the steady state, and see the same metered flow.
The exit status is 1 if AGS-EKF fails a step or gives a negative concentration.
"""

import argparse
import resource
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd

import idaes_estim as ie
from idaes_estim.flowsheets import bsm1

SHOWN = [
    "S_NH_2", "S_NH_3", "S_NH_e", "S_NO_3", "S_NO_e", "N_tot_e", "TSS_e", "S_S_2", "X_S_5", "X_BH_5",
    "X_BA_5", "X_I_5", "S_NH_0", "S_S_0", "X_S_0",
]  # fmt: skip
FILTERS = ["EKF", "AGS-EKF"]
ROWS_A_SAMPLE = 15
SETTLING_DAYS = 1.0


def operate(plant: Any, run_in: pd.DataFrame, influent: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, ...]:
    """The truth and the log, every 15 minutes. The plant runs by the minute, for the sensors' lags."""
    inputs = bsm1.in_sequence(bsm1.as_inputs(run_in), bsm1.as_inputs(influent, bsm1.MINUTE))
    truth = ie.simulate(plant, inputs=inputs).truth.iloc[len(run_in) - 1 :]
    truth.index -= truth.index[0]
    readings = bsm1.measure(truth, [*bsm1.MEASURED, "Q_0"], seed)
    # A row's input is what is applied until the next, so the flow is the mean of the readings in between.
    readings["Q_0"] = readings["Q_0"][::-1].rolling(ROWS_A_SAMPLE, min_periods=1).mean()[::-1]
    handles = [tag for tag in plant.config.inputs if tag not in bsm1.CONSTANT_INFLUENT]
    return truth.iloc[::ROWS_A_SAMPLE], readings.join(truth[handles]).iloc[::ROWS_A_SAMPLE]


def compare(fs: Any, truth: pd.DataFrame, log: pd.DataFrame, filters: list[str]) -> bool:
    """Print the comparison, and return whether AGS-EKF kept its promises."""
    prefixes = tuple(f"{j}_" for j in (*bsm1.COMPONENTS, "TSS"))
    concentrations = [tag for tag in fs.plant.tags if tag.startswith(prefixes)]
    hidden = [tag for tag in concentrations if tag not in bsm1.MEASURED]
    scored = truth.index >= SETTLING_DAYS
    tags, kept = [*hidden, "N_tot_e"], True
    results = {"open loop": (ie.simulate(fs.plant, inputs=log).truth[tags].to_numpy(), None)}
    for name in filters:
        block = fs.ekf if name == "EKF" else fs.estimator
        began = time.process_time()
        estimates = block.run(log)
        seconds, failed = time.process_time() - began, int((~estimates.ok).sum())
        negative = estimates.mean[concentrations] < 0
        print(
            f"{name}: {seconds:.0f} s, {failed} failed steps, {negative.any(axis=1).sum()} rows "
            f"with a negative concentration (least {estimates.mean[concentrations].min().min():.3g})"
        )
        results[name] = estimates.mean[tags].to_numpy(), estimates.std[tags].to_numpy()
        kept &= name == "EKF" or not (failed or negative.any(axis=None))
    table = {"true mean": truth[tags][scored].mean()}
    for name, (mean, std) in results.items():
        error = truth[tags] - mean
        table[f"{name} RMSE"] = (error[scored] ** 2).mean() ** 0.5
        if std is not None:
            table[f"{name} in 2 std, %"] = 100 * (error.abs() <= 2 * std)[scored].mean()
    figures = pd.DataFrame(table)
    print(figures.loc[SHOWN].to_string(float_format="{:.4g}".format))
    # Where the open loop is exact, as for S_I in dry weather, a ratio means nothing.
    varying = figures.loc[hidden].query("`open loop RMSE` > 1e-6")
    for name in filters:
        ratio, coverage = varying[f"{name} RMSE"] / varying["open loop RMSE"], varying[f"{name} in 2 std, %"]
        print(
            f"{name}, {len(varying)} unmeasured concentrations: better than the open loop in "
            f"{(ratio < 1).sum()}, median ratio {ratio.median():.2f}; mean coverage {coverage.mean():.0f}%, "
            f"least {coverage.min():.0f}% ({coverage.idxmin()})"
        )
    return kept


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--weather", nargs="+", default=["dry", "rain", "storm"])
    parser.add_argument("--filters", nargs="+", choices=FILTERS, default=FILTERS)
    parser.add_argument("--days", type=int, default=14, help="of the run-in, and of the test")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    began = time.process_time()
    soft_sensor = bsm1.build(known_influent=False)
    fs = soft_sensor.fs
    print(f"{fs.plant.n_states} states, built and compiled in {time.process_time() - began:.1f} s")
    fs.ekf = ie.EKF(plant=fs.plant, **bsm1.estimator_options(fs.plant))
    actual, passed = bsm1.build(), True

    def influent(weather: str) -> pd.DataFrame:
        if options.folder is None:
            return bsm1.synthetic_influent(options.days)
        return bsm1.read_influent(options.folder / f"influent_{weather}.csv").loc[: options.days]

    for weather in options.weather if options.folder else ["synthetic"]:
        print(f"\n{weather}", flush=True)
        truth, log = operate(actual.fs.plant, influent("dry"), influent(weather), options.seed)
        passed &= compare(fs, truth, log, options.filters)
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
