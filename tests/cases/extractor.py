"""Counter-current washing of ethyl acetate in three stages: MSContactor.

Thirty-six accumulation terms but thirty states: water is pinned in each stream of each stage. The
engineer's own constraint gives the mass transfer.
"""

import pyomo.environ as pyo
from idaes.core import FlowDirection, FlowsheetBlock
from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
from idaes.models.unit_models import MSContactor

RICH = {"H2O": 55388.0, "NaOH": 5.0, "EthylAcetate": 80.0, "SodiumAcetate": 5.0, "Ethanol": 20.0}
LEAN = {"H2O": 55388.0, "NaOH": 1.0, "EthylAcetate": 2.0, "SodiumAcetate": 1.0, "Ethanol": 1.0}


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 100], time_units=pyo.units.s)
    fs.liquid = SaponificationParameterBlock()
    fs.column = column = MSContactor(
        number_of_finite_elements=3,
        streams={
            "rich": {"property_package": fs.liquid},
            "lean": {"property_package": fs.liquid, "flow_direction": FlowDirection.backward},
        },
        interacting_streams=[("lean", "rich")],
        has_holdup=True,
    )
    fs.kla = pyo.Param(initialize=8e-4, mutable=True, units=pyo.units.m**3 / pyo.units.s)

    @fs.Constraint(fs.time, column.elements)
    def transfer(fs, t, stage):
        rich, lean = (s[t, stage].conc_mol_comp["EthylAcetate"] for s in (column.rich, column.lean))
        return column.material_transfer_term[t, stage, "lean", "rich", "EthylAcetate"] == fs.kla * (
            rich - lean
        )

    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    column.material_transfer_term.fix(0.0)
    column.material_transfer_term[:, :, :, :, "EthylAcetate"].unfix()
    column.energy_transfer_term.fix(0.0)
    column.volume.fix(0.03)
    column.volume_frac_stream[:, :, "rich"].fix(0.4)
    for states, inlet, feed in (
        (column.rich, column.rich_inlet, RICH),
        (column.lean, column.lean_inlet, LEAN),
    ):
        inlet.flow_vol.fix(1e-3)
        inlet.temperature.fix(303.0)
        inlet.pressure.fix(1.2e5)
        states[:, :].flow_vol.set_value(1e-3)
        for j, c in feed.items():
            inlet.conc_mol_comp[:, j].fix(c)
            states[:, :].conc_mol_comp[j].set_value(c)
    for stream in ("rich", "lean"):
        column.component(f"{stream}_material_accumulation")[0, ...].fix(0.0)
        column.component(f"{stream}_energy_accumulation")[0, ...].fix(0.0)
    return m


def spec(m):
    column = m.fs.column
    return {
        "flowsheet": m.fs,
        "inputs": {
            "feed_ester": column.rich_inlet.conc_mol_comp[:, "EthylAcetate"],
            "wash_flow": column.lean_inlet.flow_vol[:],
            "wash_temperature": column.lean_inlet.temperature[:],
        },
        "measured": {
            "raffinate": column.rich_outlet.conc_mol_comp[:, "EthylAcetate"],
            "extract": column.lean_outlet.conc_mol_comp[:, "EthylAcetate"],
            "temperature": column.lean_outlet.temperature[:],
        },
        "sample_time": 10.0,
        "step": {"feed_ester": 110.0, "wash_flow": 1.4e-3, "wash_temperature": 310.0},
    }
