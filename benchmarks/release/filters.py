"""The jobs of the filters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

import idaes_estim as ie
from benchmarks.release.job import Calls, Job, Row, rows_of, steps_of
from idaes_estim.flowsheets import bsm1, williams_otto
from tests import stock

WITH_LOOPS = [
    "connected_vessels",
    "flash_drum",
    "flash_level_pressure",
    "gas_blowdown",
    "gas_tank",
    "liquid_heater",
    "lumped_wall_exchanger",
    "pendulum",
    "pid_gas_tank",
]


def attached(kind: Any, plant: Any, **options: Any) -> Any:
    block = kind(plant=plant, **options)
    block.construct()
    return block


def reactor(kind: Any, **changes: Any) -> Any:
    plant = williams_otto.build().fs.plant
    return attached(kind, plant, **williams_otto.estimator_options(plant) | changes)


def reactor_log(steps: int) -> pd.DataFrame:
    # Only the side that makes the data needs this module, which the other checkout may keep elsewhere.
    from idaes_estim.studies.scenarios import random_steps

    options = reactor(ie.EKF).config
    inputs = random_steps(options.plant, williams_otto.INPUT_RANGES, steps, 25, seed=0)
    noise = {name: options[name] for name in ("process_noise", "measurement_noise")}
    return ie.simulate(options.plant, inputs=inputs, seed=0, **noise).log


def reactor_rows(steps: int) -> list[Row]:
    return rows_of(williams_otto.build().fs.plant, reactor_log(steps))


def reactor_steps(kind: Any, steps: int, turn: int, **changes: Any) -> Job:
    return Job(partial(reactor_rows, steps), lambda rows: steps_of(reactor(kind, **changes), rows), turn)


def runs_of(estimator: Any, log: pd.DataFrame, count: int) -> Calls:
    tags = list(estimator.config.plant.config.measured)
    for _ in range(count):
        yield partial(estimator.run, log), lambda found: found.mean[tags].iloc[-1].tolist()


def first_steps(rows: list[Row]) -> Calls:
    """From the ready-made prior, which reaches past the bounds on the mass fractions."""
    estimator = reactor(ie.AGSEKF)
    for _ in range(30):
        estimator.reset()
        yield lambda: [estimator.step(**row) for row in rows][-1], lambda last: [last["X_P"], last["X_E"]]


def stock_rows(name: str) -> tuple[list[Row], dict[str, float]]:
    _, plant, step = stock.load(name)
    expected = stock.reference(name)[1]
    noise = (0.02 * (expected.max() - expected.min())).to_dict()
    return rows_of(
        plant, ie.simulate(plant, inputs=step, steps=100, measurement_noise=noise, seed=0).log
    ), noise


def tube_rows(cells: int) -> tuple[list[Row], dict[str, float]]:
    plant = stock.load("pfr", cells=cells)[1]
    noise = dict.fromkeys(plant.config.measured, 0.05)
    log = ie.simulate(plant, inputs={"feed_naoh": 13.0}, steps=7, measurement_noise=noise, seed=0).log
    return rows_of(plant, log), noise


def stock_steps(name: str, **sizes: int) -> Callable[[Any], Calls]:
    def calls(data: tuple[list[Row], dict[str, float]]) -> Calls:
        rows, noise = data
        m, plant, _ = stock.load(name, **sizes)
        m.ekf = ie.EKF(plant=plant, measurement_noise=noise)
        yield from steps_of(m.ekf, rows)

    return calls


def wastewater_log() -> pd.DataFrame:
    """Fourteen days of synthetic influent, whose composition the filter is not told."""
    m = bsm1.build()
    truth = ie.simulate(m.fs.plant, inputs=bsm1.as_inputs(bsm1.synthetic_influent(14))).truth
    handles = [tag for tag in m.fs.plant.config.inputs if tag not in bsm1.CONSTANT_INFLUENT]
    return bsm1.measure(truth, bsm1.MEASURED, 0).join(truth[["Q_0", *handles]])


def wastewater_days(log: pd.DataFrame) -> Calls:
    m = bsm1.build(known_influent=False)
    yield from steps_of(m.fs.estimator, rows_of(m.fs.plant, log))


JOBS = {
    "ekf": reactor_steps(ie.EKF, 3000, 100),
    "ags-ekf": reactor_steps(ie.AGSEKF, 3000, 100),
    "run": Job(partial(reactor_log, 10_000), lambda log: runs_of(reactor(ie.EKF), log, 16), 1),
    **{name: Job(partial(stock_rows, name), stock_steps(name)) for name in WITH_LOOPS},
    "bsm1": Job(wastewater_log, wastewater_days, 48),
    "1000-states": Job(partial(tube_rows, 200), stock_steps("pfr", cells=200), 1),
    "particles": reactor_steps(ie.ParticleFilter, 40, 4, n_particles=10_000),
    "near-bound": Job(partial(reactor_rows, 25), first_steps, 2),
}
