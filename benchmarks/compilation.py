"""Compile time, step time and accuracy on the stock flowsheets. Run `python -m benchmarks.compilation`."""

import multiprocessing
import resource
from time import perf_counter, process_time

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie
from idaes_estim.model.batch import Cloud, step_cloud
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


def tube(cells: int) -> pyo.ConcreteModel:
    """Flow, dispersion and a second-order reaction. It is stiff from about a thousand cells."""
    m = pyo.ConcreteModel()
    m.t, m.cells = ContinuousSet(bounds=(0, 1)), pyo.RangeSet(0, cells - 1)
    m.c = pyo.Var(m.t, m.cells, initialize=lambda m, t, i: np.exp(-i / cells))
    m.feed, m.rate = pyo.Var(m.t, initialize=1), DerivativeVar(m.c, wrt=m.t)

    def balance(m: pyo.ConcreteModel, t: float, i: int) -> object:
        left, here, right = m.c[t, i - 1] if i else m.feed[t], m.c[t, i], m.c[t, min(i + 1, cells - 1)]
        dispersion = 2e-4 * cells**2 * (left - 2 * here + right)
        return m.rate[t, i] == 0.02 * cells * (left - here) + dispersion - 0.02 * here**2

    m.balance = pyo.Constraint(m.t, m.cells, rule=balance)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=2)
    m.feed.fix()
    m.c[0, :].fix()
    m.plant = ie.PlantModel(inputs={"feed": m.feed}, measured={"c": m.c[:, cells // 2]}, sample_time=1.0)
    return m


def large(cells: int) -> dict[str, float]:
    m, started = tube(cells), process_time()
    model = m.plant.compiled
    point, tolerance = model.step(model.start, model.start.u, 1.0), np.full(cells, 1e-5)
    row = {"compile and first step, s": process_time() - started}
    members = point.x * (1 + 0.02 * np.random.default_rng(0).normal(size=(100, cells)))
    cloud = step_cloud(model, Cloud.around(point, members), point.u, 1.0, tolerance)
    started = process_time()
    step_cloud(model, cloud, point.u, 1.0, tolerance)
    row["step of 100 members, s"] = process_time() - started
    return row | {"peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


if __name__ == "__main__":
    case("plain_tanks")  # Loads the libraries, which is no part of compiling.
    sizes = [8, 20, 40, 80]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        growing = pd.DataFrame(pool.map(growth, sizes, chunksize=1), pd.Index(sizes, name="cells"))
        lengths = [200, 2000, 5000]
        tubes = pd.DataFrame(pool.map(large, lengths, chunksize=1), pd.Index(lengths, name="states"))
    for table in (pd.DataFrame(map(case, stock.NAMES), stock.NAMES), growing, tubes):
        print(table.to_string(float_format="{:.2g}".format), end="\n\n")
