"""Published flowsheets, and what each must do. To add one, put NAME.py and NAME.json in `cases/`.

The module's `build()` returns the model with `m.plant`. In the JSON, `inputs` are held for `steps` samples,
and `reference` has each tag at each sample, from the flowsheet's own equations solved by Ipopt as `method`
says. `tolerance` is a share of each tag's range, or of 0.001 of its size if that is more. `noise` is that of
the sensors, `nmpc` has options for `ie.NMPC`, and `needs` names the packages that it is built from.
"""

import importlib
import json
import os
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from pyomo.common import Executable

import idaes_estim as ie

FOLDER = Path(__file__).parent / "cases"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))


@contextmanager
def pip_alone():
    """Within `ie.builtin_ipopt()`, with any Ipopt executable hidden."""
    try:
        with patch.dict(os.environ, PATH=""):
            Executable("ipopt").rehash()
            with ie.builtin_ipopt():
                yield
    finally:
        Executable("ipopt").rehash()


class Case:
    def __init__(self, name):
        self.name = name
        self.spec = json.loads((FOLDER / f"{name}.json").read_text())
        self.reference = pd.DataFrame(self.spec["reference"])
        self.ranges = np.fmax(self.reference.max() - self.reference.min(), 1e-3 * self.reference.abs().max())

    def missing_packages(self):
        return [name for name in self.spec["needs"] if not list(distributions(name=name))]

    @cached_property
    def model(self):
        with pip_alone():
            return importlib.import_module(f"tests.published.cases.{self.name}").build()

    @property
    def plant(self):
        return self.model.plant

    @cached_property
    def run(self):
        """The step response, with a noisy log."""
        spec = self.spec
        return ie.simulate(
            self.plant, inputs=spec["inputs"], steps=spec["steps"], measurement_noise=spec["noise"], seed=0
        )

    def reference_error(self):
        """The largest, as a share of its tag's range."""
        errors = self.run.truth[self.reference.columns].to_numpy() - self.reference.to_numpy()
        return float((np.abs(errors) / self.ranges.to_numpy()).max())

    def estimator(self, kind, **options):
        block = kind(plant=self.plant, measurement_noise=self.spec["noise"], **options)
        block.construct()
        return block

    def controller(self, **options):
        given = self.spec["nmpc"] | {"bounds": {k: tuple(v) for k, v in self.spec["nmpc"]["bounds"].items()}}
        block = ie.NMPC(plant=self.plant, **given | options)
        block.construct()
        return block

    def final_error(self, estimates, truth):
        """The largest at the last sample, in standard deviations. Rounding is allowed for in a known tag."""
        tags = self.reference.columns
        errors = (estimates.mean[tags].iloc[-1] - truth[tags].iloc[-1]).abs()
        return float((errors / (estimates.std[tags].iloc[-1] + 1e-5 * self.ranges)).max())

    def closed_loop(self, steps):
        """MHE and NMPC on the simulated plant."""
        return ie.simulate(
            self.plant,
            steps=steps,
            measurement_noise=self.spec["noise"],
            seed=0,
            estimator=self.estimator(ie.MHE, horizon=4),
            controller=self.controller(),
        )

    def setpoint_error(self, truth):
        """The distance from the set points at the end, as a share of that at the start."""
        setpoints = pd.Series(self.spec["nmpc"]["setpoints"])
        distances = ((truth[setpoints.index] - setpoints) / setpoints).pow(2).sum(axis=1) ** 0.5
        return float(distances.iloc[-1] / distances.iloc[0])
