"""PrOMMiS's dynamic roaster of rare-earth feed, set up as its test does. Needs prommis and pytest."""

from idaes.core.util.dyn_utils import copy_non_time_indexed_values, copy_values_at_time
from idaes.logger import ERROR
from prommis.roasting.tests.test_ree_feed_roaster_dyn import get_model

import idaes_estim as ie

TIMES = [0, 40, 80]


def build():
    steady, m = get_model(dynamic=False), get_model(time_set=TIMES, nstep=len(TIMES) - 1)
    copy_non_time_indexed_values(m.fs, steady.fs, copy_fixed=True, outlvl=ERROR)
    for t in m.fs.time:
        copy_values_at_time(m.fs, steady.fs, t, 0.0, copy_fixed=True, outlvl=ERROR)
    roaster = m.fs.roaster
    m.plant = ie.PlantModel(
        inputs={"Q": roaster.heat_duty},
        measured={"T": roaster.gas_outlet.temperature, "O2": roaster.gas_outlet.mole_frac_comp[:, "O2"]},
        inferred={"lime": roaster.solid_out[:].mass_frac_comp["CaO"]},
        sample_time=40,
    )
    return m
