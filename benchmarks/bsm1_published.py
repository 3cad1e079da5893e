"""BSM1 beside its published dry-weather results, open loop and under the default PI loops.

    python benchmarks/bsm1_published.py FOLDER

FOLDER holds influent_dry.csv, influent_rain.csv and influent_storm.csv. The exit status is 1 if the effluent
quality index is off by more than 0.2%, or the effluent ammonia by more than 1%.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

import idaes_estim as ie
from idaes_estim.flowsheets import bsm1

# Alex et al. (2008), Simulink: open loop, and under PI control.
PUBLISHED = {
    "IQI": (52081.3952, 52081.3952),
    "EQI": (6690.1066, 6123.0182),
    "S_NH_e": (4.7589, 2.5392),
    "S_NO_e": (8.8238, 12.4199),
    "N_tot_e": (15.5686, 16.9245),
    "TSS_e": (12.9917, 13.0038),
    "COD_e": (48.2958, 48.2201),
    "BOD5_e": (2.7746, 2.7568),
    "AE": (3341.3867, 3698.3438),
    "PE": (388.17, 241.0305),
    "ME": (240.0, 240.0),
    "SP": (2435.6901, 2440.6057),
    "OCI": (16148.0073, 16382.4027),
    "S_NH_e_95th": (8.8818, 7.3902),
    "S_NH_e_days_above": (4.375, 1.1979),
    "N_tot_e_days_above": (0.57292, 1.2813),
}
TOLERANCES = pd.Series({"EQI": 0.2, "S_NH_e": 1.0})


def score(influent: pd.DataFrame, minutes: int, pi_loops: bool, seed: int) -> pd.Series:
    inputs = bsm1.as_inputs(influent, minutes * bsm1.MINUTE)
    if pi_loops:
        inputs = bsm1.with_loop_noise(inputs, seed)
    truth = ie.simulate(bsm1.build(pi_loops=pi_loops).fs.plant, inputs=inputs).truth
    # The benchmark scores samples that are 15 minutes apart.
    return bsm1.evaluate(truth.iloc[:: 15 // minutes])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weather", choices=["dry", "rain", "storm"], default="dry")
    parser.add_argument("--control", nargs="+", choices=["open", "pi"], default=["open", "pi"])
    parser.add_argument(
        "--minutes", type=int, choices=[1, 3, 5, 15], default=1, help="between open-loop rows"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the noise of the PI loops' sensors")
    options = parser.parse_args()

    run_in, tested = (
        bsm1.read_influent(options.folder / f"influent_{w}.csv") for w in ("dry", options.weather)
    )
    influent, passed = bsm1.in_sequence(run_in, tested), True
    for control in options.control:
        pi_loops = control == "pi"
        figures = score(influent, 1 if pi_loops else options.minutes, pi_loops, options.seed)
        table = figures[list(PUBLISHED)].to_frame("computed")
        if options.weather == "dry":
            table["published"] = [values[pi_loops] for values in PUBLISHED.values()]
            table["off, %"] = 100 * (table["computed"] / table["published"] - 1)
            passed &= bool((table["off, %"][TOLERANCES.index].abs() <= TOLERANCES).all())
        title = f"{options.weather}, {'PI loops' if pi_loops else 'open loop'}"
        print(f"{title}\n{table.to_string(float_format='{:.3f}'.format)}\n", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
