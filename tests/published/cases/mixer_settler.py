"""PrOMMiS's dynamic solvent extraction in three mixer-settlers, set up by its functions. Needs prommis."""

from importlib.resources import files

from prommis.solvent_extraction import mixer_settler_ex_flowsheet_dynamic as flowsheet

import idaes_estim as ie


def build():
    m = flowsheet.build_model_and_discretize(dosage=5, number_of_stages=3, time_duration=12)
    steady_state = files("prommis.solvent_extraction") / "mixer_settler_extraction.json"
    flowsheet.import_steady_value(m, str(steady_state))
    flowsheet.initialize_set_input_and_initial_conditions(m, dosage=5, perturb_time=0)
    train = m.fs.mixer_settler_ex
    m.plant = ie.PlantModel(
        inputs={"F": train.aqueous_inlet.flow_vol},
        measured={"H": train.aqueous_outlet.conc_mass_comp[:, "H"]},
        inferred={"Y": train.aqueous_outlet.conc_mass_comp[:, "Y"]},
        sample_time=1,
    )
    return m
