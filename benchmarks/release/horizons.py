"""The jobs of MHE and NMPC."""

from functools import partial
from typing import Any

import numpy as np

import idaes_estim as ie
from benchmarks.release.job import Calls, Job, Row, rows_of, steps_of
from idaes_estim.flowsheets import williams_otto
from tests.fault_plants import POLYMERISATION, controlled_column


def reactor(edge: float | None = None) -> Any:
    """NMPC's upper bound on T_R binds in most steps of the closed loop. MHE keeps X_P above `edge`."""
    m = williams_otto.build()
    low, high = williams_otto.INPUT_RANGES["T_R"]
    options = williams_otto.estimator_options(m.fs.plant)
    m.fs.plain = ie.EKF(plant=m.fs.plant, **options)
    # Older checkouts never inflate the noise.
    options |= {"inflation": False} if "inflation" in m.fs.plain.config else {}
    m.fs.ekf = ie.EKF(plant=m.fs.plant, **options)
    if edge is not None:
        m.fs.mhe = ie.MHE(plant=m.fs.plant, **options | {"bounds": options["bounds"] | {"X_P": (edge, 1)}})
    m.fs.nmpc = ie.NMPC(
        plant=m.fs.plant,
        setpoints={"X_P": 0.105, "X_E": 0.27},
        weights={"X_P": 1e4, "X_E": 1e4},
        move_weights={"F_B": 0.1, "T_R": 0.01},
        bounds=williams_otto.INPUT_RANGES | {"T_R": (low, (low + high) / 2)},
        offset_free=False,
    )
    return m


def reactor_rows() -> list[Row]:
    fs = reactor().fs
    noise = {name: fs.ekf.config[name] for name in ("process_noise", "measurement_noise")}
    run = ie.simulate(fs.plant, steps=400, seed=1, estimator=fs.ekf, controller=fs.nmpc, **noise)
    return rows_of(fs.plant, run.log)


def moves(nmpc: Any, estimates: Any) -> Calls:
    for estimate in estimates:
        yield partial(nmpc.step, estimate), lambda move: [u if move.ok else np.nan for u in move.u.values()]


def reactor_nmpc(rows: list[Row]) -> Calls:
    fs = reactor().fs
    return moves(fs.nmpc, (fs.ekf.step(**row) for row in rows))


def bounded_rows() -> tuple[list[Row], float]:
    """With an edge that a quarter of the filter's estimates pass."""
    fs, rows = reactor().fs, reactor_rows()
    return rows, float(np.quantile([fs.ekf.step(**row)["X_P"] for row in rows], 0.25))


def reactor_mhe(data: tuple[list[Row], float]) -> Calls:
    rows, edge = data
    return steps_of(reactor(edge).fs.mhe, rows)


def polymerisation() -> tuple[Any, Any]:
    plant = POLYMERISATION
    m = plant.flowsheet()
    bounds = {"m_W": (0, None), "m_A": (0, None), "m_P": (26, None), "fed": (0, 3e4), "feed": (0, 3e4)}
    bounds |= {"T_R": (361.15, 365.15), "T_ad": (None, 382.15), "T_S": (298, 400), "T_M": (298, 400)}
    bounds |= {"T_EK": (288, 400), "T_AWT": (288, 400), "Tin_M": (333.15, 373.15), "Tin_EK": (333.15, 373.15)}
    calm = {"feed": 2e-7, "Tin_M": 0.004, "Tin_EK": 0.002}
    m.nmpc = ie.NMPC(plant=m.plant, maximize="m_P", move_weights=calm, bounds=bounds, settle=False)
    return plant, m


def on_true_states(build: Any, steps: int) -> Job:
    def states() -> list[Row]:
        """Each state of a closed loop, with the inputs until then."""
        plant, m = build()
        x, u, rows = plant.states, plant.inputs, []
        for _ in range(steps):
            rows.append(x | u)
            u = m.nmpc.step(x | u).u
            x = plant.advance(x, u)
        return rows

    return Job(states, lambda rows: moves(build()[1].nmpc, rows))


JOBS = {
    "nmpc": Job(reactor_rows, reactor_nmpc),
    "mhe": Job(bounded_rows, reactor_mhe),
    "polymerisation": on_true_states(polymerisation, 61),
    "column": on_true_states(partial(controlled_column, {"x1": 0.02, "x41": 0.995}), 41),
}
