"""Two feeds, the reactor, a decanter for G, a column for P, and a purged recycle of its bottoms."""

from typing import Any

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import Feed
from pyomo.environ import units
from pyomo.network import Arc

import idaes_estim as ie

from .._time import discretise
from .._units import FlowSplitter
from ..williams_otto import WilliamsOttoProperties, WilliamsOttoReactions
from ..williams_otto.flowsheet import fix_pure_feed
from .reactor import VariableMassReactor
from .separator import SharpSeparator

SAMPLE_TIME = 0.1
# The paper's units, in those of the packages.
KLB, HOUR, RANKINE = 453.59237, 3600.0, 1 / 1.8
# Its Arrhenius factors (1/h) and activation temperatures (°R), rounded otherwise than the reactor's.
_KINETICS = {1: (5.9755e9, 12000.0), 2: (2.5962e12, 15000.0), 3: (9.6283e15, 20000.0)}
_FIRST_GUESS = {"A": 3.0, "B": 7.0, "C": 1.0, "E": 10.0, "G": 0.2, "P": 2.0}


def build_flowsheet(samples: int = 10) -> pyo.ConcreteModel:
    """The flowsheet alone, at steady state and discretised over `samples` samples of 0.1 h."""
    m = pyo.ConcreteModel(name="Williams-Otto plant")
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, samples * SAMPLE_TIME], time_units=units.h)
    fs.properties = liquid = WilliamsOttoProperties()
    fs.reactions = WilliamsOttoReactions(property_package=liquid)
    fs.feed_a = Feed(property_package=liquid)
    fs.feed_b = Feed(property_package=liquid)
    fs.reactor = VariableMassReactor(
        property_package=liquid, reaction_package=fs.reactions, inlet_list=["inlet_a", "inlet_b", "recycle"]
    )
    fs.decanter = SharpSeparator(property_package=liquid, species="G")
    fs.column = SharpSeparator(property_package=liquid, species="P", retained={"E": 0.1})
    fs.splitter = FlowSplitter(property_package=liquid, outlet_list=["purge", "recycle"])
    fs.purge_fraction = pyo.Var(fs.time, bounds=(0, 1), units=units.dimensionless)

    @fs.Constraint(fs.time)
    def purging(fs: Any, t: float) -> Any:
        return fs.splitter.purge.flow_mass[t] == fs.purge_fraction[t] * fs.splitter.inlet.flow_mass[t]

    fs.stream_a = Arc(source=fs.feed_a.outlet, destination=fs.reactor.inlet_a)
    fs.stream_b = Arc(source=fs.feed_b.outlet, destination=fs.reactor.inlet_b)
    fs.outflow = Arc(source=fs.reactor.outlet, destination=fs.decanter.inlet)
    fs.column_feed = Arc(source=fs.decanter.rest, destination=fs.column.inlet)
    fs.bottoms = Arc(source=fs.column.rest, destination=fs.splitter.inlet)
    fs.recycle = Arc(source=fs.splitter.recycle, destination=fs.reactor.recycle)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    discretise(fs, samples)
    _set_operating_point(fs)
    ie.start_at_steady_state(fs)
    return m


def _set_operating_point(fs: Any) -> None:
    for r, (factor, activation) in _KINETICS.items():
        fs.reactions.factor[r].fix(factor / HOUR)
        fs.reactions.activation_temperature[r].fix(activation * RANKINE)
    fix_pure_feed(fs.feed_a, "A", 10 * KLB / HOUR)
    fix_pure_feed(fs.feed_b, "B", 20 * KLB / HOUR)
    fs.reactor.outlet.flow_mass.fix(129.5 * KLB / HOUR)
    fs.reactor.temperature.fix(580 * RANKINE)
    fs.purge_fraction.fix(0.2)
    fs.feed_b.flow_mass.setub(56 * KLB / HOUR)
    fs.reactor.temperature.setlb(200 * RANKINE)
    fs.reactor.temperature.setub(800 * RANKINE)
    # The column's rule gives a negative product for as long as there is less P than E retains.
    fs.column.taken.flow_mass.setlb(None)
    for j, mass in _FIRST_GUESS.items():
        fs.reactor.holdup[:, j].set_value(mass * KLB)
