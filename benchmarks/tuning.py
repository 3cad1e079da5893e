"""How well `tune` does: on measured TCLab runs that it has not seen, and on simulated logs with known noise.

python benchmarks/tuning.py tclab FOLDER [fixed] [defaults] [ready-made]
python benchmarks/tuning.py recovery [LOGS]
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import idaes_estim as ie
from idaes_estim.flowsheets import tclab, williams_otto
from idaes_estim.studies.scenarios import random_steps

SENSORS = ["T1", "T2"]
TRAINING = "nd_sin_5_50_run_1"
UNSEEN = [
    "nd_sin_5_50_run_2",
    "nd_sin_2_50_run_1",
    "nd_sin_50_50_run_1",
    "nd_step_50_run_1",
    "nd_step_50_run_2",
]
HORIZON = 30


def predictions(estimator: Any, log: pd.DataFrame) -> dict[str, float]:
    """Errors one sample ahead, and with only one reading in every `HORIZON` shown to the filter."""
    hidden = np.arange(len(log)) % HORIZON > 0
    sparse = estimator.run(log.assign(**{tag: log[tag].mask(hidden) for tag in SENSORS}))
    misses = (sparse.mean[SENSORS] - log[SENSORS])[hidden].to_numpy()
    noise = np.array([estimator.config.measurement_noise[tag] for tag in SENSORS])
    stds = np.hypot(sparse.std[SENSORS][hidden].to_numpy(), noise)
    return {
        "next sample": np.sqrt(np.nanmean(estimator.run(log).innovations.iloc[1:] ** 2)),
        "hidden": np.sqrt(np.mean(misses**2)),
        "covered": np.mean(np.abs(misses) < 2 * stds),
        "log score": np.mean(stats.norm.logpdf(misses, scale=stds)),
    }


def on_tclab(folder: Path, wanted: list[str]) -> None:
    m, training = tclab.build(), ie.read_log(folder / f"{TRAINING}.csv")
    m.fs.defaults = ie.AGSEKF(plant=m.fs.plant, measurement_noise=m.fs.estimator.config.measurement_noise)
    published = {tag: ie.Gaussian(m.fs.estimator.config.prior[tag].mean, 0) for tag in tclab.PARAMETERS}
    m.fs.fixed = ie.AGSEKF(
        plant=m.fs.plant, prior=published, measurement_noise=m.fs.estimator.config.measurement_noise
    )
    blocks, starts = {}, {"fixed": m.fs.fixed, "defaults": m.fs.defaults, "ready-made": m.fs.estimator}
    for name in wanted or starts:
        block, started = starts[name], time.process_time()
        tuning = ie.tune(block, training)
        print(f"{name}, tuned on {TRAINING} in {time.process_time() - started:.0f} s of CPU:\n{tuning}\n")
        tuned = ie.AGSEKF(plant=m.fs.plant, **tuning.options)
        m.fs.add_component(f"tuned_{len(blocks)}", tuned)
        blocks |= {name: block, f"{name}, tuned": tuned}
    logs = {run: ie.read_log(folder / f"{run}.csv") for run in UNSEEN}
    rows = {
        (run, name): predictions(block, log) for run, log in logs.items() for name, block in blocks.items()
    }
    print(pd.DataFrame(rows).T.round(3).to_string())


def on_known_noise(count: int) -> None:
    """Williams-Otto, from noise levels three times off and a rate constant 30% off."""
    true, m = williams_otto.build(), williams_otto.build(parameters=["a1"])
    sensors, process = {"X_B": 0.002, "X_E": 0.003, "X_P": 0.001}, {"X_B": 0.002, "X_E": 0.002, "X_P": 0.001}
    a1 = true.fs.reactions.factor[1].value
    truth = pd.Series(
        {("measurement_noise", tag): std for tag, std in sensors.items()}
        | {("process_noise", tag): std for tag, std in process.items()}
        | {("parameters", "a1"): a1}
    )
    m.fs.guess = ie.EKF(
        plant=m.fs.plant,
        prior={"a1": ie.Gaussian(1.3 * a1, 0.3 * a1)},
        measurement_noise={tag: 3 * std for tag, std in sensors.items()},
        process_noise={tag: std / 3 for tag, std in process.items()},
    )
    errors, covered, started = [], [], time.process_time()
    for seed in range(count):
        inputs = random_steps(true.fs.plant, williams_otto.INPUT_RANGES, 1000, 40, seed)
        log = ie.simulate(
            true.fs.plant, inputs=inputs, measurement_noise=sensors, process_noise=process, seed=seed
        ).log
        table = ie.tune(m.fs.guess, log).table.loc[truth.index]
        errors.append((table["value"] / truth - 1).abs())
        covered.append((table["low"] <= truth) & (truth <= table["high"]))
    summary = {
        "median error": np.median(errors, 0),
        "worst": np.max(errors, 0),
        "covered": np.sum(covered, 0),
    }
    print(pd.DataFrame(summary, truth.index).round(3).to_string())
    print(f"{count} logs, {(time.process_time() - started) / count:.1f} s of CPU each")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["tclab", folder, *wanted]:
            on_tclab(Path(folder), wanted)
        case ["recovery", *count]:
            on_known_noise(int(count[0]) if count else 20)
        case _:
            sys.exit(__doc__)
