"""What is assumed of sewage that nobody analyses: its composition wanders about a daily pattern.

Random walks would trail the same rise every morning. A filter adds up that repeated miss where the sensors
see least, and trades heterotrophs for inert solids. So the pattern is learnt, and every departure fades.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyomo.environ as pyo
from idaes.core import UnitModelBlockData, declare_process_block_class
from pyomo.dae import DerivativeVar
from pyomo.environ import units

import idaes_estim as ie

from .influent import CONSTANT_INFLUENT
from .properties import ALKALINITY, COMPONENTS, CONCENTRATION, concentration

PRESENT = tuple(j for j in COMPONENTS if CONSTANT_INFLUENT[f"{j}_0"])
_SWINGING = tuple(j for j in PRESENT if j not in ("S_I", "S_ALK"))
_HARMONICS = (1, 2, 3)  # In cycles a day.
# The solubles, S, share one pattern, and the particulates, X, another.
_WAVES = tuple((kind, cycles, phase) for kind in "SX" for cycles in _HARMONICS for phase in ("now", "ahead"))
_alike = np.equal.outer(*2 * [[j[0] for j in _SWINGING]])
# For each part of the logarithm of the composition: its index, the days in which it fades, its covariance.
_PARTS: dict[str, tuple[tuple[Any, ...], float, np.ndarray]] = {
    "level": (PRESENT, 100.0, 0.15**2 * np.eye(len(PRESENT))),
    "wave": (_WAVES, 100.0, np.diag([0.2**2 / cycles for _, cycles, _ in _WAVES])),
    "swing": (_SWINGING, 0.15, 0.1**2 * np.eye(len(_SWINGING)) + 0.12**2 * (1 + _alike) / 2),
    "dilution": (("rain",), 1.0, np.array([[0.15**2]])),
}


@declare_process_block_class("Sewage")
class SewageData(UnitModelBlockData):
    """Each `composition` is the constant influent's, times the exponential of a sum of states.

    They are the component's lasting `level`, the daily `wave`s, a `swing` of hours, and `dilution` by rain.
    """

    def build(self) -> None:
        super().build()
        time = self.flowsheet().time
        for name, (index, days, _) in _PARTS.items():
            self._add_part(name, index, days)

        @self.Expression(time, PRESENT)
        def composition(b: Any, t: float, j: str) -> Any:
            usual = CONSTANT_INFLUENT[f"{j}_0"]
            if j == "S_ALK":
                return usual * ALKALINITY * pyo.exp(b.level[t, j])
            departure = b.level[t, j] - b.dilution[t, "rain"]
            if j in _SWINGING:
                departure += b.swing[t, j] + sum(b.wave[t, j[0], cycles, "now"] for cycles in _HARMONICS)
            return usual * CONCENTRATION * pyo.exp(departure)

    def _add_part(self, name: str, index: tuple[Any, ...], days: float) -> None:
        time = self.flowsheet().time
        state = pyo.Var(time, index, initialize=0.0)
        self.add_component(name, state)
        rate = DerivativeVar(state, wrt=time, initialize=0.0, units=units.day**-1)
        self.add_component(f"{name}_rate", rate)

        def fades(b: Any, t: float, *key: Any) -> Any:
            change = -state[(t, *key)] / days
            if name == "wave":
                kind, cycles, phase = key
                other = state[t, kind, cycles, "ahead"] if phase == "now" else -state[t, kind, cycles, "now"]
                change += 2 * np.pi * cycles * other
            return rate[(t, *key)] == change / units.day

        self.add_component(f"{name}_change", pyo.Constraint(time, index, rule=fades))

    def uncertainty(self, sample_time: float) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The prior of the states, and the process noise that keeps up that spread as they fade."""
        prior, noise = {}, {}
        for name, (index, days, cov) in _PARTS.items():
            keys = (key if isinstance(key, str) else ",".join(map(str, key)) for key in index)
            names, zero = tuple(f"{self.name}.{name}[*,{key}]" for key in keys), np.zeros(len(index))
            prior[names] = ie.Gaussian(mean=zero, cov=cov)
            noise[names] = ie.Gaussian(mean=zero, cov=-np.expm1(-2 * sample_time / days) * cov)
        return prior, noise


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class Sewage(SewageData): ...


def add_sewage(fs: Any) -> None:
    """Let `fs.sewage` set the components of `fs.influent` that are `PRESENT`."""
    fs.sewage = Sewage()

    @fs.Constraint(fs.time, PRESENT)
    def sewer(fs: Any, t: float, j: str) -> Any:
        return concentration(fs.influent, j, t) == fs.sewage.composition[t, j]
