"""Predicting across a step of any length."""

import math

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.estimators.base import AnyBelief, Estimator, strides
from idaes_estim.model.dae import HUGE, usable


def predict(estimator: Estimator, belief: AnyBelief, u: Vector, dt: float) -> AnyBelief:
    model = estimator.model
    if not dt:
        return belief
    if not math.hypot(*u.tolist()) < HUGE:
        names = [tag for tag, value in zip(model.tags.inputs, u, strict=True) if not usable(value)]
        raise EvaluationError(f"the input {listing(names)} is not a usable number")
    if (count := strides(dt, model.sample_time)) == 1:
        return estimator.predict(belief, u, dt)
    for part in model.inputs_by_stride(estimator.point(belief).u, u, count):
        belief = estimator.predict(belief, part, dt / count)
    return belief
