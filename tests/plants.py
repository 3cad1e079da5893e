"""Small plain pyomo.dae plants, and independent answers for them."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.linalg import expm

import idaes_estim as ie


def ode(start, rates, *, inputs=None, outputs=None, constants=None, bounds=(None, None), **plant):
    """A model with `m.plant`. `rates` and `outputs` are functions of a dict of the variables by name.

    `measured` and `parameters` list names; every other state and output is inferred.
    """
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 4))
    inputs, outputs, constants = inputs or {}, outputs or {}, constants or {}
    for name, value in start.items():
        m.add_component(name, pyo.Var(m.t, initialize=value, bounds=bounds))
        m.add_component(f"d{name}", DerivativeVar(m.component(name), wrt=m.t, initialize=0.0))
    for name, value in inputs.items():
        m.add_component(name, pyo.Var(m.t, initialize=value))
    for name, value in constants.items():
        m.add_component(name, pyo.Param(initialize=value, mutable=True))

    def at(m, t):
        return {n: m.component(n)[t] for n in [*start, *inputs]} | {n: m.component(n) for n in constants}

    m.balance = pyo.Constraint(
        list(start), m.t, rule=lambda m, n, t: m.component(f"d{n}")[t] == rates(at(m, t))[n]
    )
    for name, output in outputs.items():
        m.add_component(name, pyo.Expression(m.t, rule=lambda m, t, *, output=output: output(at(m, t))))
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=m.t, nfe=4)
    for name in start:
        m.component(name)[0].fix()
    for name in inputs:
        m.component(name).fix()
    measured, parameters = plant.pop("measured", []), plant.pop("parameters", [])
    m.plant = ie.PlantModel(
        inputs={n: m.component(n) for n in inputs},
        measured={n: m.component(n) for n in measured},
        inferred={n: m.component(n) for n in [*start, *outputs] if n not in measured},
        parameters={n: m.component(n) for n in parameters},
        **{"sample_time": 1.0} | plant,
    )
    return m


class Linear:
    """dx/dt = A x + B u and y = C x, with the Kalman filter written out."""

    A = np.array([[-0.3, 0.8, 0.0], [-0.8, -0.2, 0.1], [0.5, 0.0, -2.5]])
    B = np.array([0.0, 1.0, 0.5])
    C = np.array([[1.0, 0.0, 0.0], [0.0, 0.5, 1.0]])
    STATES, SENSORS = ("a", "b", "c"), ("y1", "y2")
    SAMPLE_TIME = 0.5
    MEAN, STD = np.array([1.0, -0.5, 0.2]), np.array([0.5, 1.0, 0.3])
    PROCESS, SENSOR = np.array([0.02, 0.05, 0.01]), np.array([0.05, 0.1])

    @classmethod
    def build(cls):
        def row(matrix, i):
            return lambda v: sum(matrix[i, j] * v[name] for j, name in enumerate(cls.STATES))

        return ode(
            dict(zip(cls.STATES, cls.MEAN, strict=True)),
            lambda v: {name: row(cls.A, i)(v) + cls.B[i] * v["u"] for i, name in enumerate(cls.STATES)},
            inputs={"u": 0.0},
            outputs={name: row(cls.C, i) for i, name in enumerate(cls.SENSORS)},
            measured=cls.SENSORS,
            sample_time=cls.SAMPLE_TIME,
        )

    @classmethod
    def options(cls):
        return {
            "prior": {n: ie.Gaussian(m, s) for n, m, s in zip(cls.STATES, cls.MEAN, cls.STD, strict=True)},
            "process_noise": dict(zip(cls.STATES, cls.PROCESS, strict=True)),
            "measurement_noise": dict(zip(cls.SENSORS, cls.SENSOR, strict=True)),
        }

    @classmethod
    def discretise(cls, dt):
        """The transition, the input's column, and the process noise's covariance."""
        both = expm(np.block([[cls.A, cls.B[:, None]], [np.zeros((1, 4))]]) * dt)
        return both[:3, :3], both[:3, 3], np.diag(cls.PROCESS**2) * dt / cls.SAMPLE_TIME

    @classmethod
    def log(cls, seed=0, rows=60, uneven=True):
        """A changing input, gaps in the sensors and uneven steps."""
        random = np.random.default_rng(seed)
        steps = (
            random.choice([0.2, 0.5, 0.5, 1.3], rows - 1) if uneven else np.full(rows - 1, cls.SAMPLE_TIME)
        )
        u, x, samples = random.normal(0, 2, rows), random.normal(cls.MEAN, cls.STD), []
        for k in range(rows):
            if k:
                F, G, Q = cls.discretise(steps[k - 1])
                x = F @ x + G * u[k - 1] + random.normal(0, np.sqrt(Q.diagonal()))
            samples.append(np.where(random.random(2) < 0.25, np.nan, random.normal(cls.C @ x, cls.SENSOR)))
        index = pd.Index(np.append(0, np.cumsum(steps)), name="time")
        return pd.DataFrame(samples, index, list(cls.SENSORS)).assign(u=u)

    @classmethod
    def kalman(cls, log):
        """The states' means and covariances at each row."""
        x, P, means, covs = cls.MEAN, np.diag(cls.STD**2), [], []
        for k in range(len(log)):
            if k:
                F, G, Q = cls.discretise(log.index[k] - log.index[k - 1])
                x, P = F @ x + G * log["u"].iloc[k - 1], F @ P @ F.T + Q
            for c, y, std in zip(cls.C, log[list(cls.SENSORS)].iloc[k], cls.SENSOR, strict=True):
                if not np.isnan(y):
                    gain = P @ c / (c @ P @ c + std**2)
                    x, P = x + gain * (y - c @ x), P - np.outer(gain, c @ P)
            means.append(x)
            covs.append(P)
        return np.array(means), np.array(covs)

    @classmethod
    def distance_from_kalman(cls, estimates, log):
        """The largest difference in a mean or an error bar, in standard deviations."""
        means, covs = cls.kalman(log)
        stds, states = np.sqrt(covs.diagonal(axis1=1, axis2=2)), list(cls.STATES)
        gaps = estimates.mean[states].to_numpy() - means, estimates.std[states].to_numpy() - stds
        return np.max(np.abs(gaps) / stds)


def batch_reactor():
    """After Haseltine and Rawlings. Returns the model, and its noise and prior spread."""

    def rates(v):
        first, second = 0.5 * v["A"] - 0.05 * v["B"] * v["C"], 0.2 * v["B"] ** 2 - 0.01 * v["C"]
        return {"A": -first, "B": first - 2 * second, "C": first + second}

    pressure = {"P": lambda v: 32.84 * (v["A"] + v["B"] + v["C"])}
    m = ode(
        {"A": 0.5, "B": 0.05, "C": 0.0},
        rates,
        outputs=pressure,
        measured=["P"],
        bounds=(0, None),
        sample_time=0.25,
    )
    return m, {"process_noise": dict.fromkeys("ABC", 0.001), "measurement_noise": {"P": 0.25}}, 0.5


def gas_reactor():
    """2A -> B, with the total pressure measured. Returns the same as `batch_reactor`."""
    m = ode(
        {"A": 3.0, "B": 1.0},
        lambda v: {"A": -0.32 * v["A"] ** 2, "B": 0.16 * v["A"] ** 2},
        outputs={"P": lambda v: v["A"] + v["B"]},
        measured=["P"],
        bounds=(0, None),
        sample_time=0.1,
    )
    return m, {"process_noise": dict.fromkeys("AB", 0.001), "measurement_noise": {"P": 0.1}}, 6.0


def random_walk(**plant):
    """dx/dt = u, with x measured."""
    return ode({"x": 0.0}, lambda v: {"x": v["u"]}, inputs={"u": 0.0}, measured=["x"], **plant)
