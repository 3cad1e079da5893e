"""An economic NMPC for the aeration and the internal recycle."""

from collections.abc import Sequence
from typing import Any

import pyomo.environ as pyo
from pyomo.environ import units

import idaes_estim as ie

from .estimation import attach_plant
from .flowsheet import TANKS, build_flowsheet
from .properties import CONCENTRATION
from .smooth import positive

_STEP = 1 / 48
# The settler's kinks are at its steady state. Rounded off this much, they do not stall Newton's method.
_SMOOTHING = 1e4
# Below a KLa of 20 the benchmark charges for stirring.
_AERATION = (21.0, 360.0)
_AMMONIA_KNEE = 2.5 * CONCENTRATION


def build_controller(
    *,
    energy_price: float = 0.4,
    ammonia_price: float = 200.0,
    known_influent: bool = True,
    tanks: Sequence[tuple[float, float]] = TANKS,
    **options: Any,
) -> pyo.ConcreteModel:
    """A flowsheet whose `m.fs.nmpc` moves `Q_a` and the KLa of each aerated tank, looking six hours ahead.

    It minimises the nitrogen terms of the effluent quality index (kg/d), plus the two priced terms. These
    are taken in the last tank, since the settler would delay the reward for a move by hours. Its model
    takes backward steps of 30 minutes, and it may be asked for a move more often than that.

    Args:
        energy_price: Per kWh/d of aeration and pumping.
        ammonia_price: Per (g/m³)² of ammonia above 2.5 g/m³, to flatten its peaks.
        known_influent: As for the estimator that feeds it. If false, it plans on the daily pattern that the
            estimator has learnt.
        tanks: Likewise.
        options: Any of `ie.NMPC`'s, in place of those chosen here.
    """
    m = build_flowsheet(tanks=tanks, known_influent=known_influent)
    fs, last = m.fs, m.fs.tank[len(tanks)]
    fs.settler.smoothing, fs.settler.plateau_smoothing = _SMOOTHING, 0.0

    @fs.Expression(fs.time)
    def running_cost(fs: Any, t: float) -> Any:
        ammonia, nitrate = last.conc_mass_comp[t, "S_NH"], last.conc_mass_comp[t, "S_NO"]
        pollution = fs.settler.effluent_state[t].flow_vol * (30 * ammonia + 10 * nitrate) / (1000 * units.g)
        excess = positive(ammonia - _AMMONIA_KNEE, CONCENTRATION) / CONCENTRATION
        energy = (fs.AE[t] + fs.PE[t]) / units.kWh
        return (pollution + energy_price * energy) * units.day + ammonia_price * excess**2

    attach_plant(fs, (), sample_time=_STEP)
    blowers = [f"KLa_{k}" for k, (_, KLa) in enumerate(tanks, 1) if KLa > 0]
    chosen = {
        "manipulated": [*blowers, "Q_a"],
        "minimize": fs.running_cost,
        "bounds": dict.fromkeys(blowers, _AERATION),
        "move_weights": dict.fromkeys(blowers, 0.03) | {"Q_a": 1e-6},
        "horizon": 12,
        "collocation_points": 1,
        "elements": 1,
        # The influent never rests, so there is no steady state to aim at and no lasting offset to learn.
        "settle": False,
        "offset_free": False,
    }
    fs.nmpc = ie.NMPC(plant=fs.plant, **(chosen | options))
    return m
