"""Tanks in series and a settler, with an internal recycle and returned sludge."""

from collections.abc import Collection, Sequence
from math import inf
from typing import Any

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import Feed, Mixer, MixingType, MomentumMixingType
from pyomo.environ import units
from pyomo.network import Arc

import idaes_estim as ie

from .._time import discretise
from .._units import FlowSplitter
from .control import add_pi_loops
from .evaluation import add_indices
from .influent import CONSTANT_INFLUENT, SAMPLE_TIME, WASTE_FLOW
from .properties import COMPONENTS, ASM1Properties, concentration
from .reactions import ASM1Reactions
from .settler import Settler
from .sewage import PRESENT, add_sewage
from .tank import AerationTank

# The volume (m³) and KLa (1/d) of each tank, in the order of the flow.
TANKS = ((1000.0, 0.0), (1000.0, 0.0), (1333.0, 240.0), (1333.0, 240.0), (1333.0, 84.0))
MOST_TANKS = 50


def build_flowsheet(
    samples: int = 1,
    *,
    tanks: Sequence[tuple[float, float]] = TANKS,
    pi_loops: bool = False,
    known_influent: bool = True,
) -> pyo.ConcreteModel:
    """The flowsheet alone, at its steady state under the constant influent, over `samples` of 15 minutes.

    Args:
        tanks: The volume (m³) and KLa (1/d) of each tank. The internal recycle leaves from the last.
        pi_loops: Whether the default PI loops move the last tank's KLa and the internal recycle.
            Nitrate is then measured in the last of the unaerated tanks at the head of the plant.
        known_influent: If false, the influent's composition follows from the states of `fs.sewage`.
    """
    _check_tanks(tanks, pi_loops)
    m = pyo.ConcreteModel(name="Benchmark Simulation Model no. 1")
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, samples * SAMPLE_TIME], time_units=units.day)
    _add_units(fs, len(tanks))
    _connect(fs)
    add_indices(fs)
    if not known_influent:
        add_sewage(fs)
        # This model never plays the plant, so it can give up the exact steady state for steadier error bars.
        fs.settler.smoothing, fs.settler.plateau_smoothing = 1000.0, 0.0
    if pi_loops:
        anoxic = next((k for k, (_, KLa) in enumerate(tanks) if KLa > 0), len(tanks) - 1)
        add_pi_loops(fs, fs.tank[anoxic], fs.tank[len(tanks)])
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    discretise(fs, samples)
    _set_operating_point(fs, tanks, COMPONENTS if known_influent else set(COMPONENTS) - set(PRESENT))
    if pi_loops:
        fs.tank[len(tanks)].KLa.unfix()
        fs.recycle_splitter.recycle.flow_vol.unfix()
        for loop in (fs.oxygen_loop, fs.nitrate_loop):
            loop.setpoint.fix()
            loop.noise.fix()
    ie.start_at_steady_state(fs)
    return m


def _check_tanks(tanks: Sequence[tuple[float, float]], pi_loops: bool) -> None:
    if not 1 <= len(tanks) <= MOST_TANKS:
        raise ie.FlowsheetError(f"`tanks` must list from 1 to {MOST_TANKS} tanks, not {len(tanks)}.")
    for k, tank in enumerate(tanks, 1):
        try:
            volume, KLa = tank
            valid = 0 < volume < inf and 0 <= KLa <= 360
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise ie.FlowsheetError(
                f"tanks: tank {k} is {tank!r}. Give (volume, KLa): a positive volume, and 0 to 360 per day."
            )
    if pi_loops and (len(tanks) < 2 or tanks[0][1] > 0):
        raise ie.FlowsheetError("the PI loops need two tanks or more, of which the first has a KLa of 0.")


def _add_units(fs: Any, tanks: int) -> None:
    fs.properties = water = ASM1Properties()
    fs.reactions = ASM1Reactions(property_package=water)
    fs.influent = Feed(property_package=water)
    fs.mixer = Mixer(
        property_package=water,
        inlet_list=["influent", "internal_recycle", "return_sludge"],
        energy_mixing_type=MixingType.none,
        momentum_mixing_type=MomentumMixingType.none,
    )
    fs.tanks = pyo.RangeSet(tanks)
    fs.tank = AerationTank(fs.tanks, property_package=water, reaction_package=fs.reactions)
    fs.recycle_splitter = FlowSplitter(property_package=water, outlet_list=["recycle", "onward"])
    fs.settler = Settler(property_package=water)
    fs.sludge_splitter = FlowSplitter(property_package=water, outlet_list=["recycle", "waste"])


def _connect(fs: Any) -> None:
    fs.raw_water = Arc(source=fs.influent.outlet, destination=fs.mixer.influent)
    fs.tank_feed = Arc(
        fs.tanks,
        directed=True,
        rule=lambda fs, k: ((fs.tank[k - 1] if k > 1 else fs.mixer).outlet, fs.tank[k].inlet),
    )
    fs.mixed_liquor = Arc(source=fs.tank[fs.tanks.last()].outlet, destination=fs.recycle_splitter.inlet)
    fs.internal_recycle = Arc(source=fs.recycle_splitter.recycle, destination=fs.mixer.internal_recycle)
    fs.settler_feed = Arc(source=fs.recycle_splitter.onward, destination=fs.settler.inlet)
    fs.underflow = Arc(source=fs.settler.underflow, destination=fs.sludge_splitter.inlet)
    fs.return_sludge = Arc(source=fs.sludge_splitter.recycle, destination=fs.mixer.return_sludge)


def _set_operating_point(fs: Any, tanks: Sequence[tuple[float, float]], known: Collection[str]) -> None:
    fs.influent.flow_vol.fix(CONSTANT_INFLUENT["Q_0"])
    for t in fs.time:
        for j in known:
            concentration(fs.influent, j, t).fix(CONSTANT_INFLUENT[f"{j}_0"])
            concentration(fs.influent, j, t).setlb(0)
    for tank, (volume, KLa) in zip(fs.tank.values(), tanks, strict=True):
        tank.volume.fix(volume)
        tank.KLa.fix(KLa)
    for port, flow, most in (
        (fs.recycle_splitter.recycle, 55338.0, 92230.0),
        (fs.sludge_splitter.recycle, 18446.0, 36892.0),
        (fs.sludge_splitter.waste, WASTE_FLOW, 1844.6),
    ):
        port.flow_vol.fix(flow)
        port.flow_vol.setub(most)
