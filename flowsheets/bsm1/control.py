"""The benchmark's two default PI loops, with the lags of their sensors and actuators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from idaes.core import UnitModelBlockData, declare_process_block_class
from pyomo.common.config import ConfigValue
from pyomo.dae import DerivativeVar
from pyomo.environ import units

from .properties import CONCENTRATION, FLOW
from .sensors import MINUTE, Sensor
from .smooth import clipped


class Tuning(NamedTuple):
    """Times are in days. The actuator is `actuator_order` lags of `actuator_time` each."""

    sensor: Sensor
    setpoint: float
    gain: float
    integral_time: float
    tracking_time: float
    bias: float
    most: float
    actuator_order: int
    actuator_time: float


OXYGEN = Tuning(Sensor("A", 10), 2.0, 25.0, 0.002, 0.001, 144.0, 360.0, 2, 4 * MINUTE / 3.89)
NITRATE = Tuning(Sensor("B0", 20), 1.0, 10_000.0, 0.025, 0.015, 18_500.0, 92_230.0, 1, 0.001)


@declare_process_block_class("PILoop")
class PILoopData(UnitModelBlockData):
    """Sensor, PI controller with anti-windup, and actuator: from a concentration, `measured`, to `output`.

    Fix `setpoint` and `noise`, which is added to the sensor's signal.
    """

    CONFIG = UnitModelBlockData.CONFIG()
    CONFIG.declare("tuning", ConfigValue(description="A Tuning."))
    CONFIG.declare("output_units", ConfigValue(description="The unit of what the loop moves."))

    def build(self) -> None:
        super().build()
        time, tuning, unit = self.flowsheet().time, self.config.tuning, self.config.output_units
        constants = {"gain": unit / CONCENTRATION, "integral_time": units.day, "tracking_time": units.day}
        for name, own_unit in (constants | {"bias": unit, "most": unit}).items():
            self.add_component(
                name, pyo.Param(initialize=getattr(tuning, name), units=own_unit, mutable=True)
            )
        self.measured = pyo.Var(time, initialize=tuning.setpoint, units=CONCENTRATION)
        self.setpoint = pyo.Var(time, initialize=tuning.setpoint, bounds=(0, None), units=CONCENTRATION)
        self.noise = pyo.Var(time, initialize=0.0, units=CONCENTRATION)
        self.integral = pyo.Var(time, initialize=0.0, units=unit)
        self.integral_rate = DerivativeVar(self.integral, initialize=0.0, units=unit / units.day)
        order, lag = tuning.sensor.response[:2]
        self._add_lags("sensor", order, lag, lambda t: self.measured[t], tuning.setpoint, CONCENTRATION)

        @self.Expression(time)
        def error(b: Any, t: float) -> Any:
            top = tuning.sensor.top * CONCENTRATION
            return b.setpoint[t] - clipped(b.sensor[t, order] + b.noise[t], top, 1e-5 * top)

        @self.Expression(time)
        def demand(b: Any, t: float) -> Any:
            return b.bias + b.gain * b.error[t] + b.integral[t]

        @self.Expression(time)
        def command(b: Any, t: float) -> Any:
            return clipped(b.demand[t], b.most, 1e-5 * b.most)

        @self.Constraint(time)
        def integration(b: Any, t: float) -> Any:
            unwinding = (b.command[t] - b.demand[t]) / b.tracking_time
            return b.integral_rate[t] == b.gain * b.error[t] / b.integral_time + unwinding

        self._add_lags(
            "actuator",
            tuning.actuator_order,
            tuning.actuator_time,
            lambda t: self.command[t],
            tuning.bias,
            unit,
        )
        self.output = pyo.Expression(time, rule=lambda b, t: b.actuator[t, tuning.actuator_order])

    def _add_lags(
        self, name: str, order: int, lag: float, source: Callable[[float], Any], guess: float, unit: Any
    ) -> None:
        time, stages = self.flowsheet().time, range(1, order + 1)
        signal = pyo.Var(time, stages, initialize=guess, units=unit)
        self.add_component(name, signal)
        rate = DerivativeVar(signal, wrt=time, initialize=0.0, units=unit / units.day)
        self.add_component(f"{name}_rate", rate)

        def follows(b: Any, t: float, stage: int) -> Any:
            ahead = source(t) if stage == 1 else signal[t, stage - 1]
            return rate[t, stage] == (ahead - signal[t, stage]) / (lag * units.day)

        self.add_component(f"{name}_lag", pyo.Constraint(time, stages, rule=follows))


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class PILoop(PILoopData): ...


def add_pi_loops(fs: Any, last_anoxic: Any, last: Any) -> None:
    """Hold oxygen in the tank `last` by its aeration, and nitrate in `last_anoxic` by the recycle."""
    fs.oxygen_loop = PILoop(tuning=OXYGEN, output_units=units.day**-1)
    fs.nitrate_loop = PILoop(tuning=NITRATE, output_units=FLOW)

    @fs.Constraint(fs.time)
    def oxygen_sensor(fs: Any, t: float) -> Any:
        return fs.oxygen_loop.measured[t] == last.conc_mass_comp[t, "S_O"]

    @fs.Constraint(fs.time)
    def blower(fs: Any, t: float) -> Any:
        return last.KLa[t] == fs.oxygen_loop.output[t]

    @fs.Constraint(fs.time)
    def nitrate_sensor(fs: Any, t: float) -> Any:
        return fs.nitrate_loop.measured[t] == last_anoxic.conc_mass_comp[t, "S_NO"]

    @fs.Constraint(fs.time)
    def recycle_pump(fs: Any, t: float) -> Any:
        return fs.recycle_splitter.recycle_state[t].flow_vol == fs.nitrate_loop.output[t]


def with_loop_noise(inputs: pd.DataFrame, seed: int | None = None) -> pd.DataFrame:
    """`inputs` with noise for the loops' two sensors: a new value in each row, which should last a minute."""
    random = np.random.default_rng(seed)
    return inputs.assign(
        S_O_noise=random.normal(0, OXYGEN.sensor.std, len(inputs)),
        S_NO_noise=random.normal(0, NITRATE.sensor.std, len(inputs)),
    )
