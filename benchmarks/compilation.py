"""Compile time, step time and accuracy on the stock flowsheets. Run `python -m benchmarks.compilation`."""

import multiprocessing
import resource
from time import perf_counter

import numpy as np
import pandas as pd

import idaes_estim as ie
from tests import stock


def case(name: str) -> dict[str, float]:
    _, plant, step = stock.load(name)
    expected, started = stock.reference(name)[1], perf_counter()
    row = {"states": plant.n_states, "compile, s": perf_counter() - started}
    ranges = expected.max() - expected.min()
    noise = (0.02 * ranges).to_dict()
    run = ie.simulate(plant, inputs=step, steps=60, measurement_noise=noise, seed=0)
    errors = run.truth[expected.columns].to_numpy()[: len(expected)] - expected.to_numpy()
    row["error, of range"] = (np.abs(errors) / ranges.to_numpy()).max()
    inputs, samples = (
        run.log[list(plant.config[role])].to_dict("records") for role in ("inputs", "measured")
    )
    for kind in (ie.EKF, ie.AGSEKF):
        block, seconds = kind(plant=plant, measurement_noise=noise), []
        block.construct()
        for u, y in zip(inputs, samples[1:], strict=False):
            started = perf_counter()
            block.step(u_prev=u, y=y)
            seconds.append(perf_counter() - started)
        row[f"{block.METHOD}, ms"] = 1e3 * np.median(seconds)
    return row


def growth(cells: int) -> dict[str, float]:
    plant = stock.load("pfr", cells=cells)[1]
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, perf_counter()
    row = {"states": plant.n_states, "compile, s": perf_counter() - started}
    return row | {"added MB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024}


if __name__ == "__main__":
    case("plain_tanks")  # Loads the libraries, which is no part of compiling.
    sizes = [8, 20, 40, 80]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        growing = pd.DataFrame(pool.map(growth, sizes, chunksize=1), pd.Index(sizes, name="cells"))
    for table in (pd.DataFrame(map(case, stock.NAMES), stock.NAMES), growing):
        print(table.to_string(float_format="{:.2g}".format), end="\n\n")
