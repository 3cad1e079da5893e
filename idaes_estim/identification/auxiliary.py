"""A switched Box-Jenkins model run along a labelled record, which yields the unmeasured x, w and v."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import solve_banded

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.identification.structure import Structure


def is_stable(coefficients: list[float]) -> bool:
    """Whether x(t) = c1 x(t-1) + c2 x(t-2) + ... dies out, by the Schur-Cohn test."""
    while coefficients:
        last = coefficients[-1]
        if not abs(last) < 1:
            return False
        head = coefficients[:-1]
        coefficients = [(a + last * b) / (1 - last * last) for a, b in zip(head, head[::-1], strict=True)]
    return True


def is_admissible(structure: Structure, coefficients: Vector) -> bool:
    """Whether A and D are stable, without which the estimates of x and v grow without end."""
    values = coefficients.tolist()
    moving_average = [-value for value in values[len(values) - structure.nd :]]
    return is_stable(values[: structure.na]) and is_stable(moving_average)


class AuxiliaryModel:
    """A row may have a label only if its output and lags were all measured. The others have -1."""

    def __init__(
        self, structure: Structure, y: Vector, u: Matrix, labels: Indices, least_std: float = 1e-10
    ) -> None:
        self._least_variance = least_std**2
        self.structure, self.modes, self._y, self._labels = structure, int(labels.max()) + 1, y, labels
        self._given = np.nan_to_num(structure.regressors(y, u)[:, structure.na :])
        self.active = labels[:, None] == np.arange(self.modes)

    def sweep(
        self, coefficients: Matrix, update: Callable[[int, Vector, float], None] | None = None
    ) -> tuple[Matrix, Vector]:
        """The regressors and innovations, from one history for all modes. `update` may refit as it goes."""
        structure = self.structure
        na, plant, nc, nd = structure.na, structure.n_plant, structure.nc, structure.nd
        regressors, innovations = np.zeros((len(self._y), structure.n_coefficients)), np.zeros(len(self._y))
        regressors[:, na:plant] = self._given
        xs, ws, vs = [0.0] * na, [0.0] * nc, [0.0] * nd
        for t, (measured, mode) in enumerate(zip(self._y.tolist(), self._labels.tolist(), strict=True)):
            x, w, v = measured, 0.0, 0.0  # After a gap, x restarts from the output.
            if mode >= 0:
                row = regressors[t]
                row[:na], row[plant:] = xs, ws + vs
                if update is not None:
                    update(mode, row, measured)
                x = float(row[:plant].dot(coefficients[mode, :plant]))
                w, v = measured - x, measured - float(row.dot(coefficients[mode]))
                innovations[t] = v
            xs, ws, vs = [x, *xs][:na], [w, *ws][:nc], [v, *vs][:nd]
        return regressors, innovations

    def variances(self, innovations: Vector) -> Vector:
        return np.maximum(
            np.square(innovations) @ self.active / self.active.sum(axis=0), self._least_variance
        )

    def by_mode(self, regressors: Matrix) -> Matrix:
        """Each row's regressor in its own mode's columns."""
        return (self.active[:, :, None] * regressors[:, None]).reshape(len(regressors), -1)

    def jacobian(self, coefficients: Matrix, regressors: Matrix) -> Matrix:
        """The derivative of each row's forecast with respect to every mode's coefficients."""
        structure, by_row, jacobian = self.structure, self.active @ coefficients, self.by_mode(regressors)
        size, plant = structure.n_coefficients, structure.n_plant
        in_plant = np.tile(np.arange(size) < plant, self.modes)
        jacobian[:, in_plant] = of_x = _recur(by_row[:, : structure.na], jacobian[:, in_plant])
        for lag in range(1, structure.nc + 1):
            jacobian[lag:, in_plant] -= by_row[lag:, plant + lag - 1, None] * of_x[:-lag]
        return _recur(-by_row[:, size - structure.nd :], jacobian)


def _recur(coefficients: Matrix, forcing: Matrix) -> Matrix:
    """Solve z(t) = c1(t) z(t-1) + c2(t) z(t-2) + ... + forcing(t), which is a banded system."""
    order = coefficients.shape[1]
    bands = np.ones((order + 1, len(forcing)))
    for lag in range(1, order + 1):
        bands[lag, :-lag] = -coefficients[lag:, lag - 1]
    return solve_banded((order, 0), bands, forcing, check_finite=False)
