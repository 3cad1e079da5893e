"""A continuous bioreactor with Contois growth, after Gauthier, Hammouri and Othman (1992).

Biomass `x1` grows on substrate `x2`, and both are washed out at the dilution rate `u`. Nothing has a unit.
Its KKL observer is known in closed form, which makes it the benchmark for Neural LOX.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from pyomo.dae import DerivativeVar
from pyomo.environ import units

import idaes_estim as ie

from ._tags import choose
from ._time import discretise

MEASURED = ("x1",)
INPUT_RANGES = {"u": (0.05, 0.6)}
SAMPLE_TIME = 0.05
SENSOR_NOISE = 1e-4
FEED = 0.1
DILUTION = 0.3


def build(measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> pyo.ConcreteModel:
    """The reactor at its steady state for `u` = 0.3, with `m.fs.plant` and `m.fs.estimator` attached.

    Args:
        measured: Any of the biomass `x1` and the substrate `x2`. The rest are inferred.
        parameters: Constants to estimate too: the highest growth rate `mu`, the saturation constant `K`,
            the substrate used for each unit of biomass, `Y`, and the substrate in the feed, `x2_feed`.
    """
    m = build_flowsheet()
    attach_plant(m.fs, measured, parameters)
    m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, **estimator_options(m.fs.plant))
    return m


def build_flowsheet(samples: int = 10) -> pyo.ConcreteModel:
    """The flowsheet alone, at its steady state and discretised over `samples` samples."""
    m = pyo.ConcreteModel(name="Bioreactor")
    # IDAES wants a unit of time. The hour stands in for the inverse of the highest growth rate.
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, samples * SAMPLE_TIME], time_units=units.hr)
    fs.dilution = pyo.Var(fs.time, initialize=DILUTION, bounds=(0, None), units=1 / units.hr)
    fs.biomass = pyo.Var(fs.time, initialize=FEED * (1 - DILUTION), bounds=(0, None))
    fs.substrate = pyo.Var(fs.time, initialize=FEED * DILUTION, bounds=(0, None))
    fs.biomass_rate = DerivativeVar(fs.biomass, initialize=0.0, units=1 / units.hr)
    fs.substrate_rate = DerivativeVar(fs.substrate, initialize=0.0, units=1 / units.hr)
    fs.highest_growth_rate = pyo.Var(initialize=1.0, units=1 / units.hr)
    fs.saturation = pyo.Var(initialize=1.0)
    fs.substrate_use = pyo.Var(initialize=1.0)
    fs.feed_substrate = pyo.Var(initialize=FEED)

    @fs.Expression(fs.time)
    def growth(fs: Any, t: float) -> Any:
        x1, x2 = fs.biomass[t], fs.substrate[t]
        return fs.highest_growth_rate * x1 * x2 / (fs.saturation * x1 + x2)

    @fs.Constraint(fs.time)
    def biomass_balance(fs: Any, t: float) -> Any:
        return fs.biomass_rate[t] == fs.growth[t] - fs.dilution[t] * fs.biomass[t]

    @fs.Constraint(fs.time)
    def substrate_balance(fs: Any, t: float) -> Any:
        exchange = fs.dilution[t] * (fs.feed_substrate - fs.substrate[t])
        return fs.substrate_rate[t] == exchange - fs.substrate_use * fs.growth[t]

    discretise(fs, samples)
    for variable in (fs.dilution, fs.biomass[0], fs.substrate[0], *_constants(fs).values()):
        variable.fix()
    return m


def attach_plant(fs: Any, measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> None:
    """Add `fs.plant` to a flowsheet from `build_flowsheet`. The arguments are those of `build`."""
    outputs = {"x1": fs.biomass, "x2": fs.substrate}
    sensors = choose("measured", measured, outputs)
    fs.plant = ie.PlantModel(
        inputs={"u": fs.dilution},
        measured=sensors,
        inferred={tag: output for tag, output in outputs.items() if tag not in sensors},
        parameters=choose("parameters", parameters, _constants(fs)),
        sample_time=SAMPLE_TIME,
    )


def estimator_options(plant: Any) -> dict[str, Any]:
    """The prior, noise and bounds of the ready-made estimator: round figures, for any block on `plant`."""
    fs = plant.parent_block()
    prior = {"x1": ie.Gaussian(fs.biomass[0].value, 0.02), "x2": ie.Gaussian(fs.substrate[0].value, 0.02)}
    process_noise, bounds = {"x1": 1e-5, "x2": 1e-5}, {}
    for tag, constant in _constants(fs).items():
        if tag in plant.config.parameters:
            prior[tag] = ie.Gaussian(constant.value, 0.2 * constant.value)
            process_noise[tag], bounds[tag] = 1e-4 * constant.value, (0, None)
    return {
        "prior": prior,
        "process_noise": process_noise,
        "measurement_noise": dict.fromkeys(plant.config.measured, SENSOR_NOISE),
        "bounds": bounds,
    }


def _constants(fs: Any) -> dict[str, Any]:
    return {
        "mu": fs.highest_growth_rate,
        "K": fs.saturation,
        "Y": fs.substrate_use,
        "x2_feed": fs.feed_substrate,
    }


class AnalyticalObserver:
    """The KKL observer for the flowsheet's own constants: dz/dt = -rates * z + x1 + input_term(x) * u.

    Without dilution x1 + x2 is constant and x1 is logistic, so the filtered past of x1 is one integral.
    """

    def __init__(self, rates: Sequence[float] = (3.0, 6.0)) -> None:
        self.rates = np.array(rates, dtype=float)
        if self.rates.shape != (2,) or not 0 < self.rates[0] < self.rates[1] < np.inf:
            raise ie.EstimationError(f"rates: give two positive numbers, the smaller first, not {rates!r}.")
        nodes, weights = np.polynomial.legendre.leggauss(64)
        self._nodes = (nodes + 1) / 2
        self._weights = weights / 2 * self._nodes ** self.rates[:, None]
        # T is proportional to x1 + x2, so the ratio of its entries depends on the biomass's share alone.
        self._shares = np.linspace(0.02, 1.0, 20_000)
        table = self._weights @ (self._shares / (np.outer(self._nodes - 1, self._shares) + 1))
        self._ratios, self._firsts = table[0] / table[1], table[0]

    def transform(self, x: Sequence[float] | np.ndarray) -> np.ndarray:
        """T(x), to which the filter's state converges."""
        x1, x2 = x
        return (x1 + x2) * x1 * (self._weights @ (1 / (x1 * self._nodes + x2)))

    def input_term(self, x: Sequence[float] | np.ndarray) -> np.ndarray:
        """The slope of T along the direction in which dilution moves the state."""
        x1, x2 = x
        total, inverse = x1 + x2, 1 / (x1 * self._nodes + x2)
        plain = self._weights @ inverse
        by_x1 = (total + x1) * plain - total * x1 * (self._weights @ (self._nodes * inverse**2))
        by_x2 = x1 * plain - total * x1 * (self._weights @ inverse**2)
        return (FEED - x2) * by_x2 - x1 * by_x1

    def invert(self, z: np.ndarray) -> np.ndarray:
        """The state that T takes to `z`, or the nearest with a share of biomass from 0.02 to 1."""
        z = np.maximum(z, 1e-12)
        share = np.interp(z[0] / z[1], self._ratios, self._shares)
        return z[0] / np.interp(share, self._shares, self._firsts) * np.array([share, 1 - share])

    def run(self, log: pd.DataFrame, input_term: bool = True) -> pd.DataFrame:
        """`x1` and `x2` at each row of a log of `u` and `x1`, from z = 0. Rows with no sample are bridged."""
        times = log.index.to_numpy(dtype=float)
        y = log["x1"].interpolate("index", limit_direction="both").to_numpy()
        u = log["u"].ffill().to_numpy() * input_term
        z = np.zeros(2)
        states = [self.invert(z)]
        for k, dt in enumerate(np.diff(times)):
            # Exact for a drive that changes linearly over the step; its end is found by a trial step.
            decay = np.exp(-self.rates * dt)
            level = (1 - decay) / self.rates
            ramp = (1 - level / dt) / self.rates
            drive = y[k] + self.input_term(states[-1]) * u[k]
            z = decay * z + level * drive
            trial = self.invert(z + ramp * (y[k + 1] - y[k]))
            z = z + ramp * (y[k + 1] + self.input_term(trial) * u[k] - drive)
            states.append(self.invert(z))
        return pd.DataFrame(states, log.index, ["x1", "x2"])
