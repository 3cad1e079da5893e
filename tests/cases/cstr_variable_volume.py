"""Saponification CSTR whose volume is an input, and steps down.

Five states. Every holdup jumps with the volume, while the concentrations and the temperature do not.
"""

from tests.cases.cstr_fixed_volume import build

__all__ = ["build", "spec"]


def spec(m):
    tank = m.fs.tank
    return {
        "flowsheet": m.fs,
        "inputs": {
            "feed_flow": tank.inlet.flow_vol[:],
            "feed_naoh": tank.inlet.conc_mol_comp[:, "NaOH"],
            "volume": tank.volume[:],
        },
        "measured": {
            "temperature": tank.outlet.temperature[:],
            "naoh": tank.outlet.conc_mol_comp[:, "NaOH"],
            "ethanol": tank.outlet.conc_mol_comp[:, "Ethanol"],
            "outflow": tank.outlet.flow_vol[:],
        },
        "sample_time": 5.0,
        "step": {"feed_flow": 1.1e-3, "volume": 0.025},
    }
