"""The plants and the data that every contender gets."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.flowsheets import bsm1, williams_otto
from idaes_estim.studies.scenarios import random_steps, usual_ranges
from tests import stock

HORIZON, WINDOW = 20, 10


@dataclass
class Plant:
    """Peers get the compiled right-hand side, so that all solve the same equations, equally well scaled."""

    name: str
    block: Any
    options: dict[str, Any]
    ranges: dict[str, tuple[float, float]]
    samples: int
    control: dict[str, Any] = field(default_factory=dict)

    @property
    def noise(self) -> dict[str, Any]:
        """The simulated plant has the noise that its estimators are told of."""
        return {name: self.options.get(name) for name in ("process_noise", "measurement_noise")}

    @cached_property
    def run(self) -> Any:
        inputs = random_steps(self.block, self.ranges, self.samples, 25, seed=0)
        return ie.simulate(self.block, inputs=inputs, seed=0, **self.noise)

    @cached_property
    def filter(self) -> Any:
        """Our EKF's numeric side, from which peers take the prior and the noise."""
        return self.attach(ie.EKF, **self.options).session().estimator

    @property
    def model(self) -> Any:
        return self.block.compiled

    def attach(self, kind: Any, **options: Any) -> Any:
        block = kind(plant=self.block, **options)
        block.construct()
        return block

    def equations(self, tags: list[str]) -> tuple[ca.Function, ca.Function]:
        """(x, u) -> dx/dt with time in samples, and (x, u) -> those tags."""
        chart, readout = self.model.start.chart, self.model.tags.readout
        dae, y = (
            chart.dynamics[0],
            chart.express(readout.select([readout.names.index(t) for t in tags]).quantities),
        )
        return ca.Function("f", [dae.x, dae.u], [dae.f]), ca.Function("h", [dae.x, dae.u], [y])

    def rows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The input before each sample, and the readings."""
        tags, log = self.model.tags, self.run.log
        return list(zip(log[tags.inputs].to_numpy()[:-1], log[tags.measured].to_numpy()[1:], strict=True))

    @cached_property
    def situations(self) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """From a disturbed closed loop: each estimate, its state, and the input until then."""
        nmpc = self.attach(ie.NMPC, **self.control)
        estimator = self.attach(ie.EKF, **self.options)
        log = ie.simulate(
            self.block, steps=100, seed=1, estimator=estimator, controller=nmpc, **self.noise
        ).log
        estimator.reset()
        tags = self.model.tags
        steps = zip(
            log[tags.inputs].to_dict("records"), log[tags.measured].to_dict("records")[1:], strict=False
        )
        estimates = [estimator.step(u_prev=u, y=y) for u, y in steps]
        return [(estimate, estimate.belief.point.x, estimate.u) for estimate in estimates]


def _control(
    setpoints: dict[str, float], weights: list[float], moves: dict[str, float], ranges: Any
) -> dict[str, Any]:
    # The peers have no correction for offset, so ours is off and the problems are the same.
    return {
        "horizon": HORIZON,
        "setpoints": setpoints,
        "weights": dict(zip(setpoints, weights, strict=True)),
        "move_weights": moves,
        "bounds": ranges,
        "offset_free": False,
    }


def reactor() -> Plant:
    plant, ranges = williams_otto.build().fs.plant, williams_otto.INPUT_RANGES
    control = _control({"X_P": 0.105, "X_E": 0.27}, [1e4, 1e4], {"F_B": 0.1, "T_R": 0.01}, ranges)
    return Plant("Williams-Otto", plant, williams_otto.estimator_options(plant), ranges, 600, control)


def cstr() -> Plant:
    plant = stock.load("cstr_fixed_volume")[1]
    ranges = {"feed_flow": (0.7e-3, 1.4e-3), "feed_naoh": (55.0, 70.0), "duty": (0.0, 2e4)}
    options = {
        "process_noise": {"temperature": 0.02, "naoh": 0.05, "ethanol": 0.05},
        "measurement_noise": {"temperature": 0.1, "naoh": 0.2, "ethanol": 0.2, "outflow": 1e-5},
    }
    moves = {"feed_flow": 1e7, "feed_naoh": 0.05, "duty": 1e-8}
    control = _control({"temperature": 305.5, "naoh": 13.0, "outflow": 1e-3}, [1, 0.1, 1e6], moves, ranges)
    return Plant("Stock CSTR", plant, options, ranges, 600, control)


def wastewater() -> Plant:
    plant = bsm1.build().fs.plant
    return Plant("BSM1", plant, bsm1.estimator_options(plant), {"Q_0": usual_ranges(plant)["Q_0"]}, 24)


def tube(cells: int) -> Plant:
    """A stock plug-flow reactor, with five states in each cell."""
    plant = stock.load("pfr", cells=cells)[1]
    options = {"measurement_noise": pd.Series(0.05, list(plant.config.measured)).to_dict()}
    return Plant(f"{5 * cells} states", plant, options, {"feed_naoh": (11.0, 14.0)}, 60 if cells < 50 else 6)
