"""Loads the flowsheets in `tests/cases`."""

import importlib
import json
from pathlib import Path

import pandas as pd

import idaes_estim as ie

FOLDER = Path(__file__).parent / "cases"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
# One of each kind, for the tests that are too slow to run on all.
KINDS = [
    "plain_tanks",
    "gas_tank",
    "cstr_fixed_volume",
    "flash_drum",
    "pfr",
    "cstr_variable_volume",
    "pendulum",
]


def load(name, **sizes):
    """The model, its plant, and the step of the inputs."""
    module = importlib.import_module(f"tests.cases.{name}")
    m = module.build(**sizes)
    spec = module.spec(m)
    flowsheet, step = spec.pop("flowsheet"), spec.pop("step")
    flowsheet.plant = ie.PlantModel(**spec)
    return m, flowsheet.plant, step


def reference(name):
    """The number of states, and the step response."""
    data = json.loads((FOLDER / f"{name}.json").read_text())
    return data["n_states"], pd.DataFrame(data["measured"], data["time"])
