"""Two pure feeds, the reactor and its profit, at the classic optimum."""

from typing import Any

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import Feed
from pyomo.environ import units
from pyomo.network import Arc

import idaes_estim as ie

from .._time import discretise
from .properties import WilliamsOttoProperties
from .reactions import WilliamsOttoReactions
from .reactor import ConstantMassReactor

SAMPLE_TIME = 30.0
# Per kilogram, after Forbes and Marlin. The benchmark names no currency.
PRICES = {"A": 76.23, "B": 114.34, "E": 25.92, "P": 1143.38}


def build_flowsheet(samples: int = 10) -> pyo.ConcreteModel:
    """The flowsheet alone, at steady state and discretised over `samples` samples of 30 s."""
    m = pyo.ConcreteModel(name="Williams-Otto reactor")
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, samples * SAMPLE_TIME], time_units=units.s)
    fs.properties = WilliamsOttoProperties()
    fs.reactions = WilliamsOttoReactions(property_package=fs.properties)
    fs.feed_a = Feed(property_package=fs.properties)
    fs.feed_b = Feed(property_package=fs.properties)
    fs.reactor = ConstantMassReactor(
        property_package=fs.properties, reaction_package=fs.reactions, inlet_list=["inlet_a", "inlet_b"]
    )
    fs.stream_a = Arc(source=fs.feed_a.outlet, destination=fs.reactor.inlet_a)
    fs.stream_b = Arc(source=fs.feed_b.outlet, destination=fs.reactor.inlet_b)
    _add_profit(fs)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    discretise(fs, samples)
    _set_operating_point(fs)
    ie.start_at_steady_state(fs)
    return m


def _add_profit(fs: Any) -> None:
    fs.price = pyo.Param(list(PRICES), initialize=PRICES, mutable=True, units=units.kg**-1)

    @fs.Expression(fs.time, doc="Sales less the cost of the feeds, per second")
    def profit(fs: Any, t: float) -> Any:
        value = sum(fs.price[j] * fs.reactor.mass_frac[t, j] for j in ("P", "E"))
        cost = fs.price["A"] * fs.feed_a.flow_mass[t] + fs.price["B"] * fs.feed_b.flow_mass[t]
        return fs.reactor.outlet.flow_mass[t] * value - cost


def fix_pure_feed(feed: Any, species: str, flow: float) -> None:
    feed.flow_mass.fix(flow)
    feed.temperature.fix(298.15)
    feed.mass_frac_comp.fix(0.0)
    feed.mass_frac_comp[:, species].fix(1.0)


def _set_operating_point(fs: Any) -> None:
    fix_pure_feed(fs.feed_a, "A", 1.8275)
    fix_pure_feed(fs.feed_b, "B", 4.7875)
    fs.reactor.mass.fix(2105.2)
    fs.reactor.temperature.fix(273.15 + 89.703)
    # Studies usually keep to 4-7 kg/s and 70-100 °C, but some go well beyond.
    fs.feed_b.flow_mass.setub(15.0)
    fs.reactor.temperature.setlb(273.15 + 20)
    fs.reactor.temperature.setub(273.15 + 180)
