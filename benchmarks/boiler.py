"""A step in coal on IDAES's subcritical boiler, under level control. Run `python -m benchmarks.boiler`.

As published, the boiler fixes its drum level, and then has no step response. Here the feedwater follows the
level. The end of the response is compared with IDAES's steady flowsheet, solved by Ipopt at the new load.
"""

import logging
import resource
from time import process_time
from typing import Any

import numpy as np
import pyomo.environ as pyo
from idaes.core.solvers import get_solver

import idaes_estim as ie
from tests.published.cases.subcritical_boiler import flowsheets
from tests.published.harness import pip_alone

GAIN = 1e4  # In mol/s for each metre.
COAL_STEP, SAMPLE_TIME, STEPS, FILTERED = 1.025, 30, 60, 12
NOISE = {"steam": 20, "level": 0.002}


def control_level(boiler: Any, times: list[float]) -> None:
    feed, level = boiler.aECON.tube_inlet.flow_mol, boiler.aDrum.level
    usual_feed, setpoint = feed[0].value, level[0].value
    boiler.level_control = pyo.Constraint(
        boiler.time,
        rule=lambda _, t: (
            feed[t] == usual_feed + GAIN * (setpoint - level[t]) if t in times else pyo.Constraint.Skip
        ),
    )
    for t in times:
        level[t].unfix()


def tags(boiler: Any) -> dict[str, Any]:
    return {"steam": boiler.aDrum.steam_outlet.flow_mol, "level": boiler.aDrum.level}


def steady_answer(steady: Any, coal: float) -> dict[str, float]:
    boiler = steady.fs_main.fs_blr
    control_level(boiler, [0])
    boiler.aBoiler.flowrate_coal_raw.fix(coal)
    with pip_alone():
        pyo.assert_optimal_termination(get_solver().solve(steady))
    return {tag: variable[0].value for tag, variable in tags(boiler).items()}


def step_response(steady: Any, m: Any) -> None:
    boiler = m.fs_main.fs_blr
    control_level(boiler, list(boiler.time)[1:])
    coal = boiler.aBoiler.flowrate_coal_raw
    started = process_time()
    m.plant = ie.PlantModel(inputs={"coal": coal}, measured=tags(boiler), sample_time=SAMPLE_TIME)
    print(f"{m.plant.n_states} states, compiled in {process_time() - started:.0f} s", flush=True)

    load, started = COAL_STEP * coal[0].value, process_time()
    run = ie.simulate(m.plant, inputs={"coal": load}, steps=STEPS, measurement_noise=NOISE, seed=0)
    print(f"{STEPS} samples simulated in {process_time() - started:.0f} s")
    print(run.truth.iloc[[0, 1, 2, 4, 8, 16, STEPS // 2, -1]], flush=True)
    print("The steady flowsheet gives", steady_answer(steady, load), flush=True)

    m.ekf, seconds, errors = ie.EKF(plant=m.plant, measurement_noise=NOISE), [], []
    for k in range(1, FILTERED + 1):
        started = process_time()
        estimate = m.ekf.step(u_prev={"coal": load}, y=run.log[list(NOISE)].iloc[k].to_dict())
        seconds.append(process_time() - started)
        errors += [abs(estimate[tag] - run.truth[tag].iloc[k]) / estimate.std(tag) for tag in NOISE]
        print(f"EKF step {k}: {estimate.status}, {seconds[-1]:.2f} s", flush=True)
    print(f"The median step takes {np.median(seconds):.2f} s. The largest error is {max(errors):.1f} std.")
    print(f"The process peaks at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB.")


def main() -> None:
    logging.disable(logging.WARNING)
    with pip_alone():
        steady, m = flowsheets()
    step_response(steady, m)


if __name__ == "__main__":
    main()
