"""Unit model: the ten-layer settler of Takács, Patry and Nolasco, in which nothing reacts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from pyomo.dae import DerivativeVar
from pyomo.environ import units

from .._units import StreamUnitData
from .properties import COMPONENTS, CONCENTRATION, SOLUBLES, accumulation, add_contents, concentration
from .smooth import clipped, smaller, smaller_unbiased, switch

TOP, FEED, BOTTOM = 1, 5, 10
_SPEED = units.m / units.day
CONSTANTS = {
    "area": (1500.0, units.m**2),
    "height": (4.0, units.m),
    "v_0": (474.0, _SPEED),
    "v_max": (250.0, _SPEED),
    "r_h": (0.000576, CONCENTRATION**-1),
    "r_p": (0.00286, CONCENTRATION**-1),
    "f_ns": (0.00228, units.dimensionless),
    "X_t": (3000.0, CONCENTRATION),
}
_FIRST_GUESS = (12.5, 18.1, 29.5, 69.0, 356.0, 356.0, 356.0, 356.0, 356.0, 6394.0)


@declare_process_block_class("Settler")
class SettlerData(StreamUnitData):
    """Set the flow of `underflow`; the rest leaves by `effluent`. Layers are counted from the top.

    Each layer holds `solids` and the solubles. Particulates leave in the proportions of the present feed.
    """

    def build(self) -> None:
        super().build()
        time = self.flowsheet().time
        for port in ("inlet", "effluent", "underflow"):
            self.add_stream(port)
        for name, (value, unit) in CONSTANTS.items():
            self.add_component(name, pyo.Var(initialize=value, units=unit))
            self.component(name).fix()
        flux = CONCENTRATION * _SPEED
        self.smoothing = pyo.Param(
            initialize=1.0, units=flux, mutable=True, doc="Rounds off the lesser of two settling fluxes"
        )
        # These layers hold equal solids at rest, so they sit on the kink. On one side of it, a layer draws in
        # more the more it holds: linearised there, a filter's error bars grow a thousandfold in a sample.
        self.plateau_smoothing = pyo.Param(
            initialize=2000.0, units=flux, mutable=True, doc="Likewise between the feed and the bottom layer"
        )
        self.layers = pyo.RangeSet(TOP, BOTTOM)
        add_contents(self, SOLUBLES, self.layers)
        self.solids = pyo.Var(
            time,
            self.layers,
            initialize=lambda _, t, layer: _FIRST_GUESS[layer - TOP],
            bounds=(0, None),
            units=CONCENTRATION,
        )
        if self.config.dynamic:
            self.solids_rate = DerivativeVar(
                self.solids, wrt=time, initialize=0.0, units=CONCENTRATION / units.day
            )
        self._add_settling(time)
        self._add_balances(time)
        self._add_outlets(time)

    def _add_settling(self, time: Any) -> None:
        @self.Expression(time, self.layers, doc="What would settle out of a layer if the next took it all")
        def free_flux(b: Any, t: float, layer: int) -> Any:
            settleable = b.solids[t, layer] - b.f_ns * b.inlet_state[t].TSS
            speed = b.v_0 * (pyo.exp(-b.r_h * settleable) - pyo.exp(-b.r_p * settleable))
            return clipped(speed, b.v_max, 1e-2 * _SPEED) * b.solids[t, layer]

        @self.Expression(time, range(TOP, BOTTOM), doc="What settles from a layer into the next")
        def flux(b: Any, t: float, layer: int) -> Any:
            free, taken = b.free_flux[t, layer], b.free_flux[t, layer + 1]
            if FEED <= layer < BOTTOM - 1:
                return smaller_unbiased(free, taken, b.smoothing, b.plateau_smoothing)
            hindered = smaller(free, taken, b.smoothing)
            if layer >= FEED:
                return hindered
            return free + switch(b.solids[t, layer + 1] - b.X_t, 1.0 * CONCENTRATION) * (hindered - free)

    def _carried(self, t: float, layer: int, fed: Any, held: Callable[[int], Any]) -> Any:
        """What the water brings to a layer, less what it takes away, per area."""
        if layer == FEED:
            return self.inlet_state[t].flow_vol * (fed - held(layer)) / self.area
        outlet, source = (
            (self.effluent_state, layer + 1) if layer < FEED else (self.underflow_state, layer - 1)
        )
        return outlet[t].flow_vol * (held(source) - held(layer)) / self.area

    def _add_balances(self, time: Any) -> None:
        depth = self.height / len(self.layers)

        @self.Constraint(time, self.layers)
        def solids_balance(b: Any, t: float, layer: int) -> Any:
            gain = b._carried(t, layer, b.inlet_state[t].TSS, lambda k: b.solids[t, k])
            if layer > TOP:
                gain += b.flux[t, layer - 1]
            if layer < BOTTOM:
                gain -= b.flux[t, layer]
            return gain / depth == (b.solids_rate[t, layer] if b.config.dynamic else 0)

        @self.Constraint(time, self.layers, SOLUBLES)
        def soluble_balance(b: Any, t: float, layer: int, j: str) -> Any:
            fed = concentration(b.inlet_state[t], j)
            gain = b._carried(t, layer, fed, lambda k: concentration(b, j, t, k))
            return gain / depth == accumulation(b, j, t, layer)

        @self.Expression(time)
        def solids_held(b: Any, t: float) -> Any:
            return b.area * depth * sum(b.solids[t, layer] for layer in b.layers)

    def _add_outlets(self, time: Any) -> None:
        outlets = {TOP: self.effluent_state, BOTTOM: self.underflow_state}

        @self.Constraint(time)
        def flow_balance(b: Any, t: float) -> Any:
            return b.inlet_state[t].flow_vol == sum(outlet[t].flow_vol for outlet in outlets.values())

        @self.Constraint(time, list(outlets), COMPONENTS)
        def outlet_composition(b: Any, t: float, layer: int, j: str) -> Any:
            feed, leaving = b.inlet_state[t], concentration(outlets[layer][t], j)
            if j in SOLUBLES:
                return leaving == concentration(b, j, t, layer)
            return leaving == feed.conc_mass_comp[j] * b.solids[t, layer] / feed.TSS


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class Settler(SettlerData): ...
