"""The benchmark's indices of effluent quality and operating cost."""

from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.environ import units

import idaes_estim as ie

from .properties import COMPONENTS

EFFLUENT_LIMITS = {"N_tot_e": 18.0, "COD_e": 100.0, "S_NH_e": 4.0, "TSS_e": 30.0, "BOD5_e": 10.0}
RATES = ("IQI", "EQI", "AE", "PE", "ME")
_KG, _KWH = 1e-3 * units.kg / units.g, units.kWh


def add_indices(fs: Any) -> None:
    """The terms of the indices at each moment, as Expressions that a controller can minimise."""
    influent, effluent, tanks = fs.influent.properties, fs.settler.effluent_state, list(fs.tank.values())
    waste = fs.sludge_splitter.waste_state

    def pollution(stream: Any, bod: Any) -> Any:
        nitrogen = 30 * stream.TKN + 10 * stream.conc_mass_comp["S_NO"]
        return _KG * stream.flow_vol * (2 * stream.TSS + stream.COD + nitrogen + 2 * bod)

    def aeration(t: float) -> Any:
        oxygen = sum(tank.oxygen_saturation * tank.volume * tank.KLa[t] for tank in tanks)
        return _KG * oxygen / (1.8 * units.kg / _KWH)

    def pumping(t: float) -> Any:
        internal, returned = fs.recycle_splitter.recycle_state[t], fs.sludge_splitter.recycle_state[t]
        weighted = 0.004 * internal.flow_vol + 0.008 * returned.flow_vol + 0.05 * waste[t].flow_vol
        return weighted * _KWH / units.m**3

    def mixing(t: float) -> Any:
        stirred = sum(tank.volume * pyo.Expr_if(tank.KLa[t] * units.day < 20, 1, 0) for tank in tanks)
        return 24 * 0.005 * stirred * _KWH / units.m**3 / units.day

    def held(t: float) -> Any:
        return _KG * (fs.settler.solids_held[t] + sum(k.volume * k.outlet_state[t].TSS for k in tanks))

    rules = {
        "BOD5_e": lambda t: 0.25 * effluent[t].biodegradable_cod,
        "IQI": lambda t: pollution(influent[t], 0.65 * influent[t].biodegradable_cod),
        "EQI": lambda t: pollution(effluent[t], fs.BOD5_e[t]),
        "AE": aeration,
        "PE": pumping,
        "ME": mixing,
        "solids_wasted": lambda t: _KG * waste[t].flow_vol * waste[t].TSS,
        "solids_held": held,
    }
    for name, rule in rules.items():
        fs.add_component(name, pyo.Expression(fs.time, rule=_of_time(rule)))


def _of_time(rule: Any) -> Any:
    return lambda _, t: rule(t)


def evaluate(truth: pd.DataFrame, days: float = 7.0) -> pd.Series:
    """The benchmark's figures over the last `days` of a simulation's `truth`.

    They are the indices `IQI`, `EQI`, `SP` (kg/d), `AE`, `PE`, `ME` (kWh/d) and `OCI`; the mean `Q_e`;
    each effluent tag's mean, weighted by flow; and for each of `EFFLUENT_LIMITS`, `<tag>_95th` and
    `<tag>_days_above`. Each row counts until the next.
    """
    effluent = [f"{name}_e" for name in (*COMPONENTS, "TSS", "COD", "BOD5", "TKN", "N_tot")]
    for tag in (*RATES, *effluent, "Q_e", "solids_wasted", "solids_held"):
        if tag not in getattr(truth, "columns", ()):
            raise ie.LogError(
                f"there is no column {tag} to evaluate. Give the `.truth` of a BSM1 simulation."
            )
    times = truth.index.to_numpy(dtype=float)
    first = int(np.searchsorted(times, times[-1] - days - 1e-6))
    if not 0 < days <= times[-1] - times[0] + 1e-6 or first >= len(times) - 1:
        raise ie.LogError(
            f"the last {days:g} days cannot be evaluated in a run of {times[-1] - times[0]:g} days. "
            "Change `days`, or simulate for longer."
        )
    rows, lengths = truth.iloc[first:-1], np.diff(times[first:])

    def mean(tag: str, weights: Any = 1.0) -> float:
        return float(np.average(rows[tag], weights=lengths * weights))

    figures = {tag: mean(tag) for tag in RATES}
    gained = truth["solids_held"].iloc[-1] - truth["solids_held"].iloc[first]
    figures["SP"] = mean("solids_wasted") + gained / lengths.sum()
    figures["OCI"] = figures["AE"] + figures["PE"] + figures["ME"] + 5 * figures["SP"]
    figures["Q_e"] = mean("Q_e")
    figures |= {tag: mean(tag, rows["Q_e"]) for tag in effluent}
    for tag, limit in EFFLUENT_LIMITS.items():
        figures[f"{tag}_95th"] = float(np.percentile(rows[tag], 95, weights=lengths, method="inverted_cdf"))
        figures[f"{tag}_days_above"] = lengths[rows[tag] > limit].sum()
    return pd.Series(figures)
