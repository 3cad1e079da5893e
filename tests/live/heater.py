"""A heated tank with a thermometer and a laboratory, as a case file."""

import idaes_estim as ie
from tests.plants import ode

BOUNDS, RATE, SETPOINT = (0.1, 60.3), 2.1, 45.0


def build(**control):
    m = ode(
        {"T": 30.0, "wall": 40.0, "C": 3.0},
        lambda v: {
            "T": (v["wall"] - v["T"] + v["feed"] - v["T"]) / 100,
            "wall": (v["heat"] - v["wall"] + v["T"]) / 50,
            "C": (v["T"] / 10 - v["C"]) / 200,
        },
        inputs={"heat": 10.0, "feed": 20.0},
        measured=["T", "C"],
        units={"T": "degC", "wall": "degC", "feed": "degC", "heat": "kW"},
        time_unit="s",
        sample_time=10.0,
    )
    m.estimator = ie.EKF(
        plant=m.plant,
        prior={"T": ie.Gaussian(30, 1), "wall": ie.Gaussian(40, 2), "C": ie.Gaussian(3, 0.2)},
        process_noise={"T": 0.02, "wall": 0.05, "C": 0.005},
        measurement_noise={"T": 0.1, "C": 0.02},
    )
    options = {"setpoints": {"T": SETPOINT}, "bounds": {"heat": BOUNDS}, "rate_limits": {"heat": RATE}}
    m.nmpc = ie.NMPC(
        plant=m.plant, manipulated=["heat"], horizon=6, move_weights={"heat": 0.1}, **options | control
    )
    return m
