"""IDAES's moving bed for chemical looping, with the numbers of its test, made dynamic. Needs idaes-pse.

Its continuous equations are unstable within a second, and its own backward Euler steps pass over that.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.core.util.dyn_utils import copy_non_time_indexed_values, copy_values_at_time
from idaes.logger import CRITICAL
from idaes.models_extra.gas_solid_contactors.properties.methane_iron_OC_reduction import (
    GasPhaseParameterBlock,
    HeteroReactionParameterBlock,
    SolidPhaseParameterBlock,
)
from idaes.models_extra.gas_solid_contactors.unit_models.moving_bed import MBR

import idaes_estim as ie

TIMES = [0, 30, 60]
GAS = {"CO2": 0.02499, "H2O": 0.00001, "CH4": 0.975}
SOLID = {"Fe2O3": 0.45, "Fe3O4": 1e-9, "Al2O3": 0.55}


def flowsheet(**time):
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=bool(time), **time)
    fs.gas, fs.solid = GasPhaseParameterBlock(), SolidPhaseParameterBlock()
    fs.reactions = HeteroReactionParameterBlock(solid_property_package=fs.solid, gas_property_package=fs.gas)
    fs.bed = bed = MBR(
        finite_elements=3,
        has_holdup=True,
        gas_transformation_scheme="BACKWARD",
        solid_transformation_scheme="FORWARD",
        pressure_drop_type="ergun_correlation",
        gas_phase_config={"property_package": fs.gas},
        solid_phase_config={"property_package": fs.solid, "reaction_package": fs.reactions},
    )
    if time:
        pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=len(TIMES) - 1)
    bed.bed_diameter.fix(6.5)
    bed.bed_height.fix(5)
    bed.gas_inlet.flow_mol.fix(128.20513)
    bed.gas_inlet.temperature.fix(298.15)
    bed.gas_inlet.pressure.fix(2e5)
    bed.solid_inlet.flow_mass.fix(591.4)
    bed.solid_inlet.particle_porosity.fix(0.27)
    bed.solid_inlet.temperature.fix(1183.15)
    for fractions, given in (bed.gas_inlet.mole_frac_comp, GAS), (bed.solid_inlet.mass_frac_comp, SOLID):
        for name, fraction in given.items():
            fractions[:, name].fix(fraction)
    return m


def build(integration="flowsheet"):
    steady = flowsheet()
    steady.fs.bed.initialize(
        optarg={"tol": 1e-6},
        gas_phase_state_args={"flow_mol": 128.20513, "temperature": 1183.15, "pressure": 2e5},
        solid_phase_state_args={"flow_mass": 591.4, "temperature": 1183.15},
    )
    m = flowsheet(time_set=TIMES, time_units=pyo.units.s)
    bed = m.fs.bed
    copy_non_time_indexed_values(m.fs, steady.fs, copy_fixed=False, outlvl=CRITICAL)
    for t in m.fs.time:
        copy_values_at_time(m.fs, steady.fs, t, 0.0, copy_fixed=False, outlvl=CRITICAL)
    m.fs.fix_initial_conditions()
    m.plant = ie.PlantModel(
        inputs={"F": bed.gas_inlet.flow_mol},
        measured={"T": bed.gas_outlet.temperature, "CH4": bed.gas_outlet.mole_frac_comp[:, "CH4"]},
        inferred={"Fe2O3": bed.solid_outlet.mass_frac_comp[:, "Fe2O3"]},
        sample_time=30,
        integration=integration,
    )
    return m
