"""The rates at which a model moves near a point. Time is counted in samples."""

import numpy as np

from idaes_estim.arrays import Matrix
from idaes_estim.model.chart import Point
from idaes_estim.model.reading import NO_SOLUTION, Reading, read_point

# A rate below this, per sample or beside the fastest, is rounding.
_STILL, _STILL_BESIDE_FASTEST = 1e-9, 1e-13


def rate_jacobian(point: Point) -> Matrix:
    """The Jacobian of dx/dt in x, with the algebraic unknowns eliminated."""
    chart, n = point.chart, len(point.x)
    dae, places = chart.dynamics
    reading = chart.built("rates", lambda: Reading.of(chart, dae.f, "x"))
    x, z, u = (np.array(part, float) for part in (point.x, point.z, point.u))
    derivatives = np.zeros((n, n))
    if read_point(reading, x, z, u, np.empty(n), derivatives) == NO_SOLUTION:
        raise dae.no_solution(x, z[places], u)
    return derivatives


def eigenvalues(point: Point, n_states: int) -> np.ndarray:
    """Those of the states, the fastest first, with parts that are only rounding set to zero."""
    values = np.linalg.eigvals(np.nan_to_num(rate_jacobian(point)[:n_states, :n_states])).astype(complex)
    floor = max(_STILL, _STILL_BESIDE_FASTEST * np.abs(values).max())
    real = np.where(np.abs(values.real) > np.maximum(floor, 1e-9 * np.abs(values)), values.real, 0.0)
    values = real + 1j * np.where(np.abs(values.imag) > floor, values.imag, 0.0)
    return values[np.argsort(-np.abs(values), kind="stable")]
