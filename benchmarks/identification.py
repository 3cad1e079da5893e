"""The figures of docs/figures.md.

Run as `python benchmarks/identification.py [PART ...]`. The parts on measured data need IDAES_ESTIM_DATA.
"""

import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.studies import switched_examples as examples

SYSTEMS = {
    "three regions": (examples.three_regions, 1),
    "three regimes, dwell 50": (examples.three_regimes, 2),
}
FITS: dict[str, dict] = {"one ARX": {"modes": 1}, "defaults": {}, '`fit="simulation"`': {"fit": "simulation"}}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def modes() -> None:
    heading("System", "Seeds with 3 modes", "Right labels in %, median (worst)")
    for name, (example, order) in SYSTEMS.items():
        counts, right = [], []
        for seed in range(10):
            log, truth = example(seed=seed)
            found = ie.identify_switched(log, output="y", na=order, nb=order)
            counts.append(found.n_modes)
            right.append(100 * examples.label_agreement(found.labels, truth))
        row(name, f"{counts.count(3)} of 10", f"{np.median(right):.1f} ({min(right):.1f})")


def methods() -> None:
    variants: dict[str, dict] = {name: {"method": name} for name in ("mixture", "markov", "regions", "gmm")}
    variants |= {f"gmm, {flag}": {"method": "gmm", flag: True} for flag in ("hard", "naive_bayes")}
    heading("System", *variants)
    at_random = {"three regimes, dwell 1": (partial(examples.three_regimes, dwell=1), 2)}
    for name, (example, order) in (SYSTEMS | at_random).items():
        right = np.zeros((5, len(variants)))
        for seed, column in np.ndindex(right.shape):
            (log, truth), options = example(seed=seed), list(variants.values())[column]
            with suppress(ie.LogError):  # A fit that empties a mode is refused, and scores zero.
                found = ie.identify_switched(log, output="y", na=order, nb=order, modes=3, **options)
                right[seed, column] = 100 * examples.label_agreement(found.labels, truth)
        row(name, *np.median(right, axis=0).round(1))


def gels() -> None:
    heading("Rows", "Noise", "Error in %, median (worst)", "Seeds left to Gauss-Newton")
    truth = examples.BOX_JENKINS[0]
    for rows, noise in ((3000, 0.2), (3000, 1.0), (750, 1.0), (12000, 1.0)):
        logs = (examples.box_jenkins(rows, noise=noise, seed=seed)[0] for seed in range(20))
        fits = [ie.identify_switched(log, output="y", modes=1, nc=1, nd=1, offset=False) for log in logs]
        errors = [100 * np.linalg.norm(fit.parameters.loc[0] - truth) / np.linalg.norm(truth) for fit in fits]
        row(rows, noise, f"{np.median(errors):.1f} ({max(errors):.1f})", sum(bool(fit.notes) for fit in fits))


def measured(name: str) -> pd.DataFrame:
    if "IDAES_ESTIM_DATA" not in os.environ:
        sys.exit(f"Set IDAES_ESTIM_DATA to the folder that holds {name}.")
    return ie.read_log(Path(os.environ["IDAES_ESTIM_DATA"]) / name, interval=1)


def silicon() -> None:
    log = measured("blast-furnace-silicon/dataset_rows_1_3509.csv")
    training, y = log.iloc[:2800], log["SI"]
    fit = partial(ie.identify_switched, training, output="SI", inputs=log.columns[:10], na=3, nb=1, delay=0)
    default = fit()
    models = {"AR(3), no inputs": fit(inputs=[], modes=1), "one ARX": fit(modes=1)}
    models |= {
        f"{method}, {k} modes": fit(method=method, modes=k) for method in ("gmm", "markov") for k in (2, 3)
    }
    models[f"defaults: {default.method}, {default.n_modes} modes"] = default
    forecasts = {"training mean": training["SI"].mean(), "previous assay": y.shift(1), "`last`": log["last"]}
    heading("Predictor", "RMSE", "Hits in %")
    for name, forecast in (
        forecasts | {name: model.predict(log).mean for name, model in models.items()}
    ).items():
        errors = (y - forecast).to_numpy()[2800:]
        row(name, f"{np.sqrt(np.mean(errors**2)):.4f}", f"{100 * np.mean(np.abs(errors) <= 0.1):.1f}")


def tanks() -> None:
    log = measured("cascaded-tanks/estimation.csv")
    heading("Model", "One-step RMSE in V", "Free-run RMSE in V")
    for name, options in FITS.items():
        model = ie.identify_switched(log.iloc[:768], output="yEst", **options)
        one_step, free_run = model.predict(log).tail(256), model.simulate(log.tail(258))
        name += f": {model.method}, {model.n_modes} modes" if model.n_modes > 1 else ""
        row(name, f"{one_step.rmse:.4f}", f"{free_run.rmse:.3f}")


def tanks_by_quarter() -> None:
    log = measured("cascaded-tanks/estimation.csv")
    heading("Model", "First", "Second", "Third", "Fourth", "All, fitted to all")
    for name, options in FITS.items():
        cells = []
        for first in range(0, 1024, 256):
            rest = log.drop(log.index[first : first + 256])
            model = ie.identify_switched(rest, output="yEst", **options)
            cells.append(model.simulate(log.iloc[max(first - 2, 0) : first + 256]))
        cells.append(ie.identify_switched(log, output="yEst", **options).simulate(log))
        row(name, *(f"{run.rmse:.2f} ({run.coverage:.0%})" for run in cells))


def speed() -> None:
    heading("System", "Rows", "Modes found", "Processor time in s", "Elapsed in s")
    for name, (example, order) in SYSTEMS.items():
        for rows in (10_000, 100_000):
            log, begun, used = example(rows)[0], time.perf_counter(), time.process_time()
            found = ie.identify_switched(log, output="y", na=order, nb=order)
            row(
                name,
                rows,
                found.n_modes,
                f"{time.process_time() - used:.1f}",
                f"{time.perf_counter() - begun:.1f}",
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (modes, methods, gels, speed, silicon, tanks, tanks_by_quarter)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
