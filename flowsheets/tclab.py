"""The Temperature Control Lab: a board with two heaters, each with a sensor glued to it.

The four-state model and its constants are after Jeffrey Kantor's course notes (CBE 32338).
Boards and rooms differ, so the ready-made estimator also tracks the constants in `PARAMETERS`.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock, UnitModelBlockData, declare_process_block_class
from pyomo.dae import DerivativeVar
from pyomo.environ import units

import idaes_estim as ie

from ._tags import choose, divide
from ._time import discretise

MEASURED = ("T1", "T2")
PARAMETERS = ("T_amb", "b1", "b2", "U_a", "U_h", "U_s", "T2_offset")
INPUT_RANGES = {"Q1": (0.0, 100.0), "Q2": (0.0, 100.0)}
# The column names in the logs that APMonitor's scripts write.
ALIASES = {
    "Q1": ["Heater 1", "Heater 1 (%)"],
    "Q2": ["Heater 2", "Heater 2 (%)"],
    "T1": ["Temperature 1", "Temperature 1 (degC)"],
    "T2": ["Temperature 2", "Temperature 2 (degC)"],
}
ZERO_CELSIUS = 273.15
ROOM_TEMPERATURE = ZERO_CELSIUS + 22.0


@declare_process_block_class("HeaterWithSensor")
class HeaterWithSensorData(UnitModelBlockData):
    """A heater, and a sensor that lags it. The flowsheet sets `heat_to_sensor` and `heat_lost`."""

    def build(self) -> None:
        super().build()
        time = self.flowsheet().time
        self.power = pyo.Var(time, initialize=0.0, bounds=(0, 100), units=units.percent)
        self.gain = pyo.Var(initialize=0.04, units=units.W / units.percent)
        self.heat_capacity = pyo.Var(initialize=6.38, units=units.J / units.K)
        self.sensor_heat_capacity = pyo.Var(initialize=0.98, units=units.J / units.K)
        self.sensor_offset = pyo.Var(initialize=0.0, units=units.K, doc="How far too high the sensor reads")
        self.temperature = pyo.Var(time, initialize=ROOM_TEMPERATURE, units=units.K)
        self.reading = pyo.Var(time, initialize=ROOM_TEMPERATURE, units=units.K)
        self.temperature_rate = DerivativeVar(self.temperature, initialize=0.0, units=units.K / units.s)
        self.reading_rate = DerivativeVar(self.reading, initialize=0.0, units=units.K / units.s)
        self.heat_to_sensor = pyo.Var(time, initialize=0.0, units=units.W)
        self.heat_lost = pyo.Var(time, initialize=0.0, units=units.W)

        @self.Expression(time)
        def sensor_temperature(b: Any, t: float) -> Any:
            return b.reading[t] - b.sensor_offset

        @self.Constraint(time)
        def heater_balance(b: Any, t: float) -> Any:
            net_heat = b.gain * b.power[t] - b.heat_lost[t] - b.heat_to_sensor[t]
            return b.heat_capacity * b.temperature_rate[t] == net_heat

        @self.Constraint(time)
        def sensor_balance(b: Any, t: float) -> Any:
            return b.sensor_heat_capacity * b.reading_rate[t] == b.heat_to_sensor[t]


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class HeaterWithSensor(HeaterWithSensorData): ...


def build(measured: Iterable[str] = MEASURED, parameters: Iterable[str] = PARAMETERS) -> pyo.ConcreteModel:
    """The board at rest in a room at 22 °C, with `m.fs.plant` and `m.fs.estimator` attached.

    The inputs are `Q1` and `Q2` (% of full power), sampled every second.

    Args:
        measured: Any of the sensor readings `T1` and `T2` and the heater temperatures `TH1` and
            `TH2` (°C). The rest are inferred.
        parameters: Constants to estimate too, by default all: the room's temperature `T_amb` (°C),
            the heater gains `b1` and `b2` (W/%), the conductances (W/K) from a heater to the air,
            `U_a`, to the other heater, `U_h`, and to its sensor, `U_s`, and `T2_offset` (K), by which
            the second sensor reads higher than the first.
    """
    m = build_flowsheet()
    attach_plant(m.fs, measured, parameters)
    m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, **estimator_options(m.fs.plant))
    return m


def build_flowsheet(samples: int = 10) -> pyo.ConcreteModel:
    """The flowsheet alone, at rest and discretised over `samples` samples of 1 s."""
    m = pyo.ConcreteModel(name="Temperature Control Lab")
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, samples], time_units=units.s)
    fs.sides = pyo.Set(initialize=[1, 2])
    fs.heater = HeaterWithSensor(fs.sides)
    fs.ambient_temperature = pyo.Var(initialize=ROOM_TEMPERATURE, units=units.K)
    fs.conductance = pyo.Var(
        ["air", "heater", "sensor"],
        initialize={"air": 0.043, "heater": 0.022, "sensor": 0.036},
        units=units.W / units.K,
        doc="From a heater to the air, to the other heater and to its sensor",
    )

    @fs.Constraint(fs.time, fs.sides)
    def heat_loss(fs: Any, t: float, side: int) -> Any:
        heater, other = fs.heater[side], fs.heater[3 - side]
        to_air = fs.conductance["air"] * (heater.temperature[t] - fs.ambient_temperature)
        to_other = fs.conductance["heater"] * (heater.temperature[t] - other.temperature[t])
        return heater.heat_lost[t] == to_air + to_other

    @fs.Constraint(fs.time, fs.sides)
    def sensor_contact(fs: Any, t: float, side: int) -> Any:
        heater = fs.heater[side]
        difference = heater.temperature[t] - heater.sensor_temperature[t]
        return heater.heat_to_sensor[t] == fs.conductance["sensor"] * difference

    discretise(fs, samples)
    fs.ambient_temperature.fix()
    fs.conductance.fix()
    for heater, gain in zip(fs.heater.values(), (0.04, 0.02), strict=True):
        heater.gain.fix(gain)
        for constant in (heater.power, heater.heat_capacity, heater.sensor_heat_capacity):
            constant.fix()
        heater.sensor_offset.fix()
        heater.temperature[fs.time.first()].fix()
        heater.reading[fs.time.first()].fix()
    return m


def attach_plant(fs: Any, measured: Iterable[str] = MEASURED, parameters: Iterable[str] = PARAMETERS) -> None:
    """Add `fs.plant` to a flowsheet from `build_flowsheet`. The arguments are those of `build`."""
    outputs = {f"T{side}": heater.reading for side, heater in fs.heater.items()}
    outputs |= {f"TH{side}": heater.temperature for side, heater in fs.heater.items()}
    estimated = choose("parameters", parameters, _constants(fs))
    fs.plant = ie.PlantModel(
        inputs={f"Q{side}": heater.power for side, heater in fs.heater.items()},
        **divide(outputs, measured),
        parameters=estimated,
        units={tag: "degC" for tag in (*outputs, *estimated) if tag in outputs or tag == "T_amb"},
        aliases=ALIASES,
        sample_time=1.0,
    )


def estimator_options(plant: Any) -> dict[str, Any]:
    """The prior, noise and bounds of the ready-made estimator, for any estimator block on `plant`."""
    # Chosen on eight measured runs, six by Alexander Dowling (Notre Dame) and two by APMonitor, so
    # that the error bars cover readings hidden for 30 s. Figures on those runs are therefore in-sample.
    fs = plant.parent_block()
    room = fs.ambient_temperature.value - ZERO_CELSIUS
    prior: dict[Any, Any] = {}
    process_noise: dict[str, float] = {}
    bounds = {}
    for side in fs.sides:
        # A log may begin on a hot board, but each heater is then within a few degrees of its sensor.
        prior[f"TH{side}", f"T{side}"] = ie.Gaussian(mean=[room, room], cov=[[100.0, 98.0], [98.0, 100.0]])
        process_noise |= {f"TH{side}": 0.07, f"T{side}": 0.06}

    relative_spread = {"b1": 0.4, "b2": 0.5, "U_a": 0.3, "U_h": 0.5, "U_s": 0.3}
    for tag, constant in _constants(fs).items():
        if tag not in plant.config.parameters:
            continue
        if tag == "T_amb":
            prior[tag], process_noise[tag] = ie.Gaussian(mean=room, std=4.0), 0.02
        elif tag == "T2_offset":
            prior[tag], process_noise[tag] = ie.Gaussian(mean=constant.value, std=1.0), 1e-4
        else:
            prior[tag] = ie.Gaussian(mean=constant.value, std=relative_spread[tag] * constant.value)
            process_noise[tag] = 1e-3 * constant.value
            bounds[tag] = (0, None)
    return {
        "prior": prior,
        "process_noise": process_noise,
        # Some boards read in steps of 0.32 °C, which alone gives 0.09.
        "measurement_noise": dict.fromkeys(plant.config.measured, 0.12),
        "bounds": bounds,
    }


def controller_options(plant: Any) -> dict[str, Any]:
    """For `ie.NMPC`: warm the two sensors to 40 and 32 °C."""
    return {"setpoints": {"T1": 40.0, "T2": 32.0}, "move_weights": {"Q1": 0.05, "Q2": 0.05}, "horizon": 30}


def _constants(fs: Any) -> dict[str, Any]:
    return {
        "T_amb": fs.ambient_temperature,
        "b1": fs.heater[1].gain,
        "b2": fs.heater[2].gain,
        "U_a": fs.conductance["air"],
        "U_h": fs.conductance["heater"],
        "U_s": fs.conductance["sensor"],
        "T2_offset": fs.heater[2].sensor_offset,
    }
