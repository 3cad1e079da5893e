"""The error bars that a Kalman filter would reach along a trial run. They do not depend on the readings."""

from collections.abc import Sequence

import numpy as np

from idaes_estim.arrays import Indices, Matrix
from idaes_estim.estimators.base import stds_of
from idaes_estim.estimators.kalman import condition, predict_covariance
from idaes_estim.studies.report.trial_run import Visit
from idaes_estim.uncertainty.priors_and_noise import ProcessNoise

SAMPLES = 100


def settled_stds(
    visits: Sequence[Visit], prior: Matrix, noise: Sequence[Matrix], sensors: Indices, sensor_cov: Matrix
) -> Matrix:
    """Each watched quantity's root mean variance over the second half of the run, with these `sensors`."""
    cov, variances = prior, []
    for k, visit in enumerate(visits):
        if k:
            cov = predict_covariance(cov, visit.transition, noise[k])
        if len(sensors):
            cov = condition(cov, visit.jacobian[sensors], sensor_cov).cov
        if k >= len(visits) // 2:
            variances.append(stds_of(visit.jacobian, cov) ** 2)
    return np.sqrt(np.mean(variances, axis=0))


def noise_along(visits: Sequence[Visit], noise: ProcessNoise) -> list[Matrix]:
    return [noise.at(visit.point)[2] for visit in visits]
