"""The demonstration: the EKF beside AGS-EKF, on sensors that now and then read far off."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import sibling
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.blocks.options import parse_sensor_noise
from idaes_estim.distributions import GaussianMixture
from idaes_estim.results.estimates import Estimates
from idaes_estim.results.simulation import Simulation
from idaes_estim.studies.scenarios import random_steps, usual_ranges
from idaes_estim.studies.simulation import simulate

STEPS = 200
OUTLIER_SHARE, OUTLIER_SIZE = 0.1, 8.0


@dataclass(frozen=True)
class Demonstration:
    simulation: Simulation
    runs: dict[str, Estimates]

    @property
    def tags(self) -> list[str]:
        return [tag for tag in self.simulation.truth if tag not in self.simulation.inputs]

    def errors(self) -> pd.DataFrame:
        """Root mean square errors by tag, once the first tenth of the run has passed."""
        truth = self.simulation.truth[self.tags].iloc[STEPS // 10 :]
        return pd.DataFrame(
            {name: ((run.mean[self.tags] - truth) ** 2).mean() ** 0.5 for name, run in self.runs.items()}
        )


def demonstrate(
    estimator: EstimatorBlockData, ranges: Mapping[str, tuple[float, float]], seed: int
) -> Demonstration:
    """Both filters are told the true noise, of which the EKF can use only the overall variance."""
    plant = estimator.config.plant
    stds = np.sqrt(parse_sensor_noise(plant, estimator.config.measurement_noise).cov.diagonal())
    noise = {
        tag: GaussianMixture([1 - OUTLIER_SHARE, OUTLIER_SHARE], [0, 0], [std, OUTLIER_SIZE * std])
        for tag, std in zip(plant.config.measured, stds, strict=True)
    }
    inputs = random_steps(plant, ranges or usual_ranges(plant), STEPS, STEPS // 5, seed)
    simulation = simulate(
        plant,
        inputs=inputs if len(inputs.columns) else None,
        steps=STEPS,
        process_noise=estimator.config.process_noise,
        measurement_noise=noise,
        seed=seed,
    )
    filters = [sibling(estimator, method, measurement_noise=noise) for method in ("ekf", "ags-ekf")]
    return Demonstration(simulation, {block.METHOD: block.run(simulation.log) for block in filters})


def close_loop(estimator: EstimatorBlockData, controller: NMPCData, seed: int) -> Any:
    """The plant under the noise that its estimator states."""
    noise = {name: estimator.config[name] for name in ("process_noise", "measurement_noise")}
    plant = estimator.config.plant
    return simulate(plant, steps=STEPS, seed=seed, estimator=estimator, controller=controller, **noise)
