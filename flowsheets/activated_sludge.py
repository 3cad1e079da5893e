"""A small activated-sludge plant: an aerated reactor and a three-layer clarifier, with six states.

It is in the style of the model of the Manresa plant used in the literature on integrated design and control.
Its constants were not checked against those papers, and its sizes and operating point are our own choice.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock, UnitModelBlockData, declare_process_block_class
from pyomo.dae import DerivativeVar
from pyomo.environ import units
from pyomo.network import Arc, Port

import idaes_estim as ie

from ._tags import choose, divide
from ._time import discretise

MEASURED = ("s", "c", "x_d")
INPUT_RANGES = {
    "q_i": (450.0, 550.0),
    "s_i": (330.0, 400.0),
    "q_r": (250.0, 450.0),
    "q_p": (5.0, 40.0),
    "f_k": (0.02, 1.0),
}
SAMPLE_TIME = 0.5
EFFLUENT_LIMITS = {"s": 100.0}

_CONCENTRATION, _FLOW, _PER_HOUR = units.mg / units.L, units.m**3 / units.h, units.h**-1
_RATIO = units.dimensionless
_REACTOR = {
    "V": (2000.0, units.m**3),
    "mu": (0.1824, _PER_HOUR),
    "y": (0.5948, _RATIO),
    "k_s": (300.0, _CONCENTRATION),
    "k_d": (5e-5, _PER_HOUR),
    "k_c": (1.3333e-4, _PER_HOUR),
    "f_d": (0.2, _RATIO),
    "k_la": (0.7, _PER_HOUR),
    "k_01": (1e-4, _RATIO),
    "c_s": (8.0, _CONCENTRATION),
}
_CLARIFIER = {
    "A": (1500.0, units.m**2),
    "l_d": (2.0, units.m),
    "l_b": (1.5, units.m),
    "l_r": (0.5, units.m),
    "n": (3.1563, units.m / units.h),
    "a": (7.8567e-4, _CONCENTRATION**-1),
}


class _SludgeUnitData(UnitModelBlockData):
    def add_constants(self, constants: dict[str, tuple[float, Any]]) -> None:
        for name, (value, unit) in constants.items():
            self.add_component(name, pyo.Var(initialize=value, units=unit))
            self.component(name).fix()

    def add_signal(self, name: str, guess: float, unit: Any, bounds: tuple[Any, Any] = (0, None)) -> Any:
        self.add_component(name, pyo.Var(self.flowsheet().time, initialize=guess, bounds=bounds, units=unit))
        return self.component(name)

    def add_state(self, name: str, guess: float, bounds: tuple[Any, Any] = (0, None)) -> None:
        state = self.add_signal(name, guess, _CONCENTRATION, bounds)
        self.add_component(
            f"{name}_rate", DerivativeVar(state, initialize=0.0, units=_CONCENTRATION * _PER_HOUR)
        )


@declare_process_block_class("Bioreactor")
class BioreactorData(_SludgeUnitData):
    """Biomass `x`, substrate `s` and oxygen `c`. Fix the influent (`q_i`, `s_i`, `x_i`) and aeration, `f_k`.

    The returned sludge has the reactor's own substrate concentration, and no oxygen.
    """

    def build(self) -> None:
        super().build()
        time = self.flowsheet().time
        self.add_constants(_REACTOR)
        self.add_state("x", 2000.0)
        self.add_state("s", 70.0, (1, None))  # The death rate divides by it.
        self.add_state("c", 2.0, (0, _REACTOR["c_s"][0]))
        for name, guess in (("q_i", 500.0), ("q_r", 300.0), ("q", 800.0)):
            self.add_signal(name, guess, _FLOW)
        for name, guess in (("s_i", 366.0), ("x_i", 80.0), ("x_r", 5000.0)):
            self.add_signal(name, guess, _CONCENTRATION)
        self.add_signal("f_k", 0.15, _RATIO, (0, 1))
        self.recycle = Port(initialize={"flow": self.q_r, "biomass": self.x_r})
        self.outlet = Port(initialize={"flow": self.q, "biomass": self.x})

        @self.Expression(time)
        def uptake(b: Any, t: float) -> Any:
            return b.mu * b.s[t] * b.x[t] / (b.k_s + b.s[t])

        @self.Expression(time)
        def death(b: Any, t: float) -> Any:
            return b.k_d * b.x[t] ** 2 / b.s[t] + b.k_c * b.x[t]

        @self.Constraint(time)
        def overflow(b: Any, t: float) -> Any:
            return b.q[t] == b.q_i[t] + b.q_r[t]

        @self.Constraint(time)
        def biomass_balance(b: Any, t: float) -> Any:
            carried = b.q_i[t] * b.x_i[t] + b.q_r[t] * b.x_r[t] - b.q[t] * b.x[t]
            return b.x_rate[t] == b.y * b.uptake[t] - b.death[t] + carried / b.V

        @self.Constraint(time)
        def substrate_balance(b: Any, t: float) -> Any:
            return b.s_rate[t] == b.f_d * b.death[t] - b.uptake[t] + b.q_i[t] * (b.s_i[t] - b.s[t]) / b.V

        @self.Constraint(time)
        def oxygen_balance(b: Any, t: float) -> Any:
            transfer = b.k_la * b.f_k[t] * (b.c_s - b.c[t])
            return b.c_rate[t] == transfer - b.k_01 * b.uptake[t] - b.q[t] * b.c[t] / b.V


@declare_process_block_class("Clarifier")
class ClarifierData(_SludgeUnitData):
    """Biomass `x_d`, `x_b` and `x_r` in the top, feed and bottom layers. Fix the flows `q_r` and `q_p`."""

    def build(self) -> None:
        super().build()
        time = self.flowsheet().time
        self.add_constants(_CLARIFIER)
        for name, guess in (("x_d", 40.0), ("x_b", 400.0), ("x_r", 5000.0)):
            self.add_state(name, guess)
        for name, guess in (("q", 800.0), ("q_r", 300.0), ("q_p", 20.0), ("q_e", 480.0)):
            self.add_signal(name, guess, _FLOW)
        self.add_signal("x", 2000.0, _CONCENTRATION)
        self.inlet = Port(initialize={"flow": self.q, "biomass": self.x})
        self.recycle = Port(initialize={"flow": self.q_r, "biomass": self.x_r})
        self.purge = Port(initialize={"flow": self.q_p, "biomass": self.x_r})
        self.effluent = Port(initialize={"flow": self.q_e, "biomass": self.x_d})

        def settling(biomass: Any) -> Any:
            return self.n * biomass * pyo.exp(-self.a * biomass)

        @self.Constraint(time)
        def flow_balance(b: Any, t: float) -> Any:
            return b.q[t] == b.q_e[t] + b.q_r[t] + b.q_p[t]

        @self.Constraint(time)
        def top_balance(b: Any, t: float) -> Any:
            return b.l_d * b.x_d_rate[t] == b.q_e[t] * (b.x_b[t] - b.x_d[t]) / b.A - settling(b.x_d[t])

        @self.Constraint(time)
        def feed_balance(b: Any, t: float) -> Any:
            settled = settling(b.x_d[t]) - settling(b.x_b[t])
            return b.l_b * b.x_b_rate[t] == b.q[t] * (b.x[t] - b.x_b[t]) / b.A + settled

        @self.Constraint(time)
        def bottom_balance(b: Any, t: float) -> Any:
            underflow = b.q_r[t] + b.q_p[t]
            return b.l_r * b.x_r_rate[t] == underflow * (b.x_b[t] - b.x_r[t]) / b.A + settling(b.x_b[t])


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class Bioreactor(BioreactorData): ...

    class Clarifier(ClarifierData): ...


def build(measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> pyo.ConcreteModel:
    """The plant at its nominal steady state, with `m.fs.plant` and `m.fs.estimator` attached.

    The inputs are the influent's flow `q_i` (m³/h), substrate `s_i` and biomass `x_i` (mg/L), the recycle
    `q_r` and purge `q_p` (m³/h), and the aeration factor `f_k`. They are sampled every half hour.

    Args:
        measured: Any of the reactor's `x`, `s` and `c`, the clarifier's `x_d`, `x_b` and `x_r` (mg/L), and
            the effluent flow `q_e`. The rest are inferred.
        parameters: To estimate too: `mu`, `y`, `k_s`, `k_d`, `k_c`, `k_la`, the settling constants `n` and
            `a`, or `s_i` and `x_i`, which are then not inputs.
    """
    m = build_flowsheet()
    attach_plant(m.fs, measured, parameters)
    m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, **estimator_options(m.fs.plant))
    return m


def build_flowsheet(samples: int = 10) -> pyo.ConcreteModel:
    """The flowsheet alone, at steady state and discretised over `samples` samples of half an hour."""
    m = pyo.ConcreteModel(name="Activated-sludge plant")
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, samples * SAMPLE_TIME], time_units=units.h)
    fs.reactor = Bioreactor()
    fs.clarifier = Clarifier()
    fs.mixed_liquor = Arc(source=fs.reactor.outlet, destination=fs.clarifier.inlet)
    fs.return_sludge = Arc(source=fs.clarifier.recycle, destination=fs.reactor.recycle)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    discretise(fs, samples)
    for variable in _inputs(fs).values():
        variable.fix()
    ie.start_at_steady_state(fs)
    return m


def attach_plant(fs: Any, measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> None:
    """Add `fs.plant` to a flowsheet from `build_flowsheet`. The arguments are those of `build`."""
    outputs = _states(fs) | {"q_e": fs.clarifier.q_e}
    estimated = choose("parameters", parameters, _constants(fs))
    fs.plant = ie.PlantModel(
        inputs={tag: variable for tag, variable in _inputs(fs).items() if tag not in estimated},
        **divide(outputs, measured),
        parameters=estimated,
        sample_time=SAMPLE_TIME,
    )


def estimator_options(plant: Any) -> dict[str, Any]:
    """The prior, noise and bounds of the ready-made estimator, for any estimator block on `plant`.

    There are no measured data, so these are round shares of the nominal values: 20% for the start, 0.5% for
    each sample's disturbance, and 2% for the sensors.
    """
    fs = plant.parent_block()
    start = fs.time.first()
    nominal = {tag: state[start].value for tag, state in _states(fs).items()}
    process_noise = {tag: 0.005 * value for tag, value in nominal.items()}
    bounds = {}
    for tag, constant in plant.config.parameters.items():
        in_influent = constant.is_indexed()
        nominal[tag] = (constant[start] if in_influent else constant).value
        process_noise[tag] = (0.02 if in_influent else 0.001) * nominal[tag]
        bounds[tag] = (0, None)
    readings = nominal | {"q_e": fs.clarifier.q_e[start].value}
    return {
        "prior": {tag: ie.Gaussian(mean=value, std=0.2 * value) for tag, value in nominal.items()},
        "process_noise": process_noise,
        "measurement_noise": {tag: 0.02 * readings[tag] for tag in plant.config.measured},
        "bounds": bounds,
    }


def _named(unit: Any, *names: str) -> dict[str, Any]:
    return {name: unit.component(name) for name in names}


def _inputs(fs: Any) -> dict[str, Any]:
    return _named(fs.reactor, "q_i", "s_i", "x_i", "f_k") | _named(fs.clarifier, "q_r", "q_p")


def _states(fs: Any) -> dict[str, Any]:
    return _named(fs.reactor, "x", "s", "c") | _named(fs.clarifier, "x_d", "x_b", "x_r")


def _constants(fs: Any) -> dict[str, Any]:
    kinetics = _named(fs.reactor, "mu", "y", "k_s", "k_d", "k_c", "k_la", "s_i", "x_i")
    return kinetics | _named(fs.clarifier, "n", "a")
