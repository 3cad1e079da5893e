"""IDAES's pump, water tank and valve under PI level control, from its test. Needs idaes-pse and pytest."""

from idaes.core.util.dyn_utils import copy_non_time_indexed_values, copy_values_at_time
from idaes.logger import ERROR
from idaes.models.control.tests.test_pid_pump import get_model

import idaes_estim as ie


def build():
    steady, m = get_model(dynamic=False), get_model(dynamic=True)
    fs = m.fs
    copy_non_time_indexed_values(fs, steady.fs, copy_fixed=True, outlvl=ERROR)
    for t in fs.time:
        copy_values_at_time(fs, steady.fs, t, 0.0, copy_fixed=True, outlvl=ERROR)
    fs.controller.mv_ref.value = fs.valve.valve_opening[0].value
    fs.controller.mv_integral_component[:].value = 0
    m.plant = ie.PlantModel(
        inputs={"F": fs.pump.inlet.flow_mol},
        measured={"level": fs.tank.tank_level},
        inferred={"valve": fs.valve.valve_opening},
        sample_time=50,
    )
    return m
