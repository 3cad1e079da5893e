"""BSM1 in dry weather under NMPC, fed by the AGS-EKF soft sensor, against the default PI loops.

    python benchmarks/bsm1_control.py FOLDER

FOLDER holds influent_dry.csv. Else the influent is synthetic. Each plant starts at its steady state, with no
run-in, and the second half of the run is scored. NMPC is told the present flow, and neither the influent's
composition nor its future. Its sensors have the benchmark's noise but no lag; the PI loops' have both.
The exit status is 1 unless NMPC is better in effluent quality and ammonia, at no higher operating cost.
"""

import argparse
import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.flowsheets import bsm1

TARGETS = ["EQI", "S_NH_e_days_above", "OCI"]
SHOWN = [*TARGETS, "S_NH_e", "S_NH_e_95th", "N_tot_e", "N_tot_e_days_above", "AE", "PE", "ME", "SP"]


def under_pi(influent: pd.DataFrame, seed: int) -> pd.DataFrame:
    inputs = bsm1.with_loop_noise(bsm1.as_inputs(influent, bsm1.MINUTE), seed)
    return ie.simulate(bsm1.build(pi_loops=True).fs.plant, inputs=inputs).truth.iloc[::15]


def under_nmpc(influent: pd.DataFrame, seed: int, **options: Any) -> pd.DataFrame:
    actual, soft_sensor = bsm1.build(), bsm1.build(known_influent=False)
    planning = bsm1.build_controller(known_influent=False, **options)
    seconds = timed_steps(planning.fs.nmpc.controller(up_to_date=True))
    run = ie.simulate(
        actual.fs.plant,
        inputs=bsm1.as_inputs(influent),
        measurement_noise={tag: sensor.std for tag in bsm1.MEASURED if (sensor := bsm1.usual_sensor(tag))},
        estimator=soft_sensor.fs.estimator,
        controller=planning.fs.nmpc,
        seed=seed,
    )
    assert run.control is not None and run.estimates is not None
    print(
        f"NMPC: {len(seconds)} steps, {(~run.control.ok).sum()} failed; "
        f"AGS-EKF: {(~run.estimates.ok).sum()} failed\n"
        f"First step, with building: {seconds[0]:.1f} s. Later steps: median {np.median(seconds[1:]):.2f} s, "
        f"mean {np.mean(seconds[1:]):.2f} s, longest {max(seconds[1:]):.1f} s",
        flush=True,
    )
    return run.truth


def timed_steps(controller: Any) -> list[float]:
    """A list that gains the processor time of each of the controller's steps."""
    seconds, respond = [], controller.respond

    def timed(*arguments: Any) -> Any:
        began = time.process_time()
        decision = respond(*arguments)
        seconds.append(time.process_time() - began)
        return decision

    controller.respond = timed
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    if options.folder is None:
        influent = bsm1.synthetic_influent(options.days)
    else:
        influent = bsm1.read_influent(options.folder / "influent_dry.csv").loc[: options.days]
    runs = {"NMPC": under_nmpc(influent, options.seed), "PI loops": under_pi(influent, options.seed)}
    table = pd.DataFrame({name: bsm1.evaluate(run, options.days / 2)[SHOWN] for name, run in runs.items()})
    table["change, %"] = 100 * (table["NMPC"] / table["PI loops"] - 1)
    print("dry weather" if options.folder else "synthetic influent")
    print(table.to_string(float_format="{:.3f}".format))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
    change = table["change, %"]
    return int(not (change["EQI"] < 0 and change["S_NH_e_days_above"] < 0 and change["OCI"] <= 0))


if __name__ == "__main__":
    sys.exit(main())
