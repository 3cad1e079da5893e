"""Times us and the peers in turns, on the same data. Needs the extra `bench`, and Linux or macOS."""

import argparse
import shutil
import subprocess
import sys
from functools import partial
from time import perf_counter
from timeit import timeit
from typing import Any

import numpy as np
import pandas as pd

import idaes_estim as ie
from benchmarks.speed import ours, peers, plants
from benchmarks.speed.plants import WINDOW, Plant
from benchmarks.speed.turns import in_turns, megabytes
from idaes_estim.studies.scenarios import random_steps


def show(title: str, table: pd.DataFrame, baseline: str | None = None) -> None:
    if baseline is not None:
        table.insert(1, f"speed / {baseline}", table["median, ms"][baseline] / table["median, ms"])
    print(f"\n{title}\n{table.to_string(float_format='{:.3g}'.format)}", flush=True)


def estimators(plant: Plant, contenders: dict[str, Any], **limits: Any) -> pd.DataFrame:
    """Accuracy is the root mean square error of the measured tags, in their sensors' standard deviations."""
    truth, stds = (
        plant.run.truth[plant.model.tags.measured].to_numpy()[1:],
        np.sqrt(plant.filter.sensor_cov.diagonal()),
    )
    table, results = in_turns(
        {name: partial(make, plant) for name, make in contenders.items()}, plant.samples, **limits
    )
    errors = {
        name: ((found - truth[: len(found)]) / stds)[len(found) // 5 :] for name, found in results.items()
    }
    return table.assign(error=pd.Series({name: np.sqrt(np.mean(error**2)) for name, error in errors.items()}))


def filters(plant: Plant) -> None:
    contenders = {"EKF": ours.estimator, "filterpy": peers.filterpy_ekf, "do-mpc": peers.do_mpc_ekf}
    show(f"{plant.name}: EKF step", estimators(plant, contenders), "do-mpc")


def whole_runs(plant: Plant) -> None:
    """Per row of `run`, with the tables built. The first two runs, which build and compile, are apart."""
    inputs = random_steps(plant.block, plant.ranges, 10_000, 25, seed=0)
    log = ie.simulate(plant.block, inputs=inputs, seed=0, **plant.noise).log
    block, peer = plant.attach(ie.EKF, **plant.options), peers.do_mpc_ekf(plant)
    seconds, theirs = [], []
    for samples in np.array_split(range(plant.samples), 12):
        seconds.append(timeit(partial(block.run, log), "gc.enable()", number=1))
        theirs += [timeit(partial(peer, k), "gc.enable()", number=1) for k in samples]
    each = np.median(seconds[2:])
    row = {
        "per row, ms": 1e3 * each / len(log),
        "speed / do-mpc step": np.median(theirs) * len(log) / each,
        "build, s": sum(seconds[:2]) - 2 * each,
    }
    show(f"{plant.name}: EKF run", pd.DataFrame({"EKF": row}).T)


def bounded_filters(plant: Plant) -> None:
    """The bound on X_G lies below the truth most of the time, so that it is active."""
    outliers = ie.GaussianMixture([0.92, 0.08], [0, 0], [0.002, 0.02])
    hard = {
        "measurement_noise": dict.fromkeys(plant.model.tags.measured, outliers),
        "prior": plant.options["prior"] | {"X_G": ie.Gaussian(0.07, 0.05)},
        "bounds": {"X_G": (None, 0.08)},
    }
    contenders = {
        "EKF": ours.estimator,
        "AGS-EKF": partial(ours.estimator, kind=ie.AGSEKF),
        "AGS-EKF, mixtures and bound": partial(ours.estimator, kind=ie.AGSEKF, **hard),
        "GSF, mixtures and bound": partial(ours.estimator, kind=ie.GSF, **hard),
    }
    table = estimators(plant, contenders)
    show(
        f"{plant.name}: our filters",
        table.assign(**{"time / EKF": table["median, ms"] / table["median, ms"]["EKF"]}),
    )
    means = plant.attach(ie.AGSEKF, **plant.options | hard).run(plant.run.log).mean
    print(f"The bound is active in {(means['X_G'] > 0.08 - 1e-9).mean():.0%} of the steps.")


def horizons(plant: Plant) -> None:
    mhe = partial(ours.estimator, kind=ie.MHE, horizon=WINDOW)
    contenders = {"MHE": mhe, "MHE, real-time": partial(mhe, real_time=True), "do-mpc": peers.do_mpc_mhe}
    show(f"{plant.name}: MHE step", estimators(plant, contenders), "do-mpc")
    contenders = {
        "NMPC": ours.controller,
        "NMPC, real-time": partial(ours.controller, real_time=True),
        "do-mpc": peers.do_mpc_nmpc,
    }
    if shutil.which("ipopt"):
        contenders["pyomo.contrib.mpc"] = peers.pyomo_mpc
    table, moves = in_turns(
        {name: partial(make, plant) for name, make in contenders.items()}, len(plant.situations)
    )
    widths = np.ptp([plant.ranges[tag] for tag in plant.model.tags.inputs], axis=1)
    apart = {name: np.abs((found - moves["do-mpc"]) / widths).max() for name, found in moves.items()}
    show(
        f"{plant.name}: NMPC step", table.assign(**{"move - do-mpc's, of range": pd.Series(apart)}), "do-mpc"
    )


def closed_loop(plant: Plant) -> None:
    """The cost of real-time iterations in both MHE and NMPC, and the memory over a long run."""
    noise, control = plant.noise, plant.control
    costs = []
    for real_time in (False, True):
        mhe, nmpc = (
            plant.attach(ie.MHE, real_time=real_time, **plant.options),
            plant.attach(ie.NMPC, real_time=real_time, **control),
        )
        truth = ie.simulate(plant.block, steps=300, seed=2, estimator=mhe, controller=nmpc, **noise).truth
        misses = (truth[list(control["setpoints"])] - pd.Series(control["setpoints"])) ** 2 * pd.Series(
            control["weights"]
        )
        moves = truth[list(control["move_weights"])].diff() ** 2 * pd.Series(control["move_weights"])
        costs.append(misses.sum().sum() + moves.sum().sum())
    print(
        f"\n{plant.name}: closed-loop cost {costs[0]:.5g} converged, "
        f"{costs[1]:.5g} real-time ({costs[1] / costs[0] - 1:+.3%})"
    )
    mhe, nmpc = plant.attach(ie.MHE, **plant.options), plant.attach(ie.NMPC, **control)
    steps, peaks = ours.estimator_rows(plant), []
    for k in range(5001):
        nmpc.step(mhe.step(**steps[k % len(steps)]))
        if k % 1000 == 0:
            peaks.append(f"{megabytes():.0f}")
    print(f"Peak memory of MHE and NMPC after each 1000 steps, MB: {', '.join(peaks)}")


def curve() -> None:
    rows = {}
    for cells in (2, 6, 20, 60, 200):
        started = perf_counter()
        plant = plants.tube(cells)
        plant.block.refresh()
        compiling = perf_counter() - started
        contenders = {"EKF": ours.estimator, "filterpy": peers.filterpy_ekf}
        contenders |= {"do-mpc": peers.do_mpc_ekf} if cells <= 20 else {}
        rows[plant.name] = {
            "flowsheet and compile, s": compiling,
            **estimators(plant, contenders, patience=60)["median, ms"],
        }
    show("Plug-flow reactor: median EKF step, ms", pd.DataFrame(rows).T)


def start_up() -> None:
    command, seconds = [sys.executable, "-c", "from idaes_estim.cli.main import main; main()", "--help"], []
    for _ in range(5):
        started = perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(perf_counter() - started)
    print(f"\nidaes-estim --help: {np.median(seconds):.2f} s")


def williams_otto_filters() -> None:
    plant = plants.reactor()
    filters(plant)
    whole_runs(plant)
    bounded_filters(plant)


PARTS = {
    "filters": williams_otto_filters,
    "horizons": lambda: horizons(plants.reactor()),
    "loop": lambda: closed_loop(plants.reactor()),
    "cstr": lambda: (filters(plant := plants.cstr()), horizons(plant)),
    "bsm1": lambda: filters(plants.wastewater()),
    "curve": curve,
    "start-up": start_up,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
