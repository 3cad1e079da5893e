"""The benzene-toluene drum with its level and pressure as inputs, both stepping down.

One state. The holdups jump with either input, and the composition too, as liquid flashes off.
The two steps are sized so that neither outflow has to reverse during the jump. Both outflows do pass
the property package's upper bound on flows then, as they must in any true step.
"""

from tests.cases.flash_drum import build

__all__ = ["build", "spec"]


def spec(m):
    drum = m.fs.drum
    out = drum.control_volume.properties_out
    return {
        "flowsheet": m.fs,
        "inputs": {
            "duty": drum.heat_duty[:],
            "level": drum.control_volume.phase_fraction[:, "Liq"],
            "pressure": drum.inlet.pressure[:],
        },
        "measured": {
            "temperature": out[:].temperature,
            "liquid_benzene": out[:].mole_frac_phase_comp["Liq", "benzene"],
            "vapour_flow": out[:].flow_mol_phase["Vap"],
        },
        "sample_time": 20.0,
        "step": {"level": 0.3984, "pressure": 9.5e4},
    }
