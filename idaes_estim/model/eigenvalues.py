"""The rates at which a model moves near a point. Time is counted in samples."""

import numpy as np

from idaes_estim.arrays import Matrix
from idaes_estim.model.chart import Point
from idaes_estim.model.kernel import Kernel, jacobian

# A rate below this, per sample or beside the fastest, is rounding.
_STILL, _STILL_BESIDE_FASTEST = 1e-9, 1e-13


def rate_slopes(point: Point) -> Matrix:
    """The Jacobian of dx/dt in x, with the algebraic unknowns eliminated."""
    chart = point.chart
    dae, places = chart.dynamics
    if "rate slopes" not in chart.cache:
        parts = [jacobian(dae.f, dae.x), jacobian(dae.f, dae.z), jacobian(dae.g, dae.x)]
        chart.cache["rate slopes"] = Kernel([dae.x, dae.z, dae.u], [], parts if len(places) else parts[:1])
    if not len(places):
        return chart.cache["rate slopes"](point.x, 0.0, point.u)[0].copy()
    z, solve = dae.algebra.solve(point.x, point.z[places], point.u)
    f_x, f_z, g_x = chart.cache["rate slopes"](point.x, z, point.u)
    return f_x - f_z @ solve(g_x)


def eigenvalues(point: Point, n_states: int) -> np.ndarray:
    """Those of the states, the fastest first, with parts that are only rounding set to zero."""
    values = np.linalg.eigvals(np.nan_to_num(rate_slopes(point)[:n_states, :n_states])).astype(complex)
    floor = max(_STILL, _STILL_BESIDE_FASTEST * np.abs(values).max())
    real = np.where(np.abs(values.real) > np.maximum(floor, 1e-9 * np.abs(values)), values.real, 0.0)
    values = real + 1j * np.where(np.abs(values.imag) > floor, values.imag, 0.0)
    return values[np.argsort(-np.abs(values), kind="stable")]
