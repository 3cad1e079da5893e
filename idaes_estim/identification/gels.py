"""Auxiliary-model multi-innovation generalised extended least squares (AM-MI-GELS)."""

from collections import deque

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.identification.auxiliary import AuxiliaryModel, is_admissible
from idaes_estim.identification.structure import Structure

_HALVINGS = 10
# Forgetting stops where P has grown this much, as it would without end while the inputs rest.
_MOST_GROWTH = 1e3


class Recursion:
    """Coefficients and a matrix P for each mode, updated from that mode's latest samples.

    With one innovation and an ARX structure, this is recursive least squares.
    """

    def __init__(
        self, structure: Structure, coefficients: Matrix, P: Matrix, innovations: int, forgetting: float = 1.0
    ) -> None:
        self.coefficients, self.P = coefficients.copy(), P.copy()
        self._structure, self._forgetting = structure, forgetting
        self._ceilings = _MOST_GROWTH * P.diagonal(axis1=1, axis2=2)
        self._latest: list[deque[tuple[Vector, float]]] = [deque(maxlen=innovations) for _ in coefficients]

    def update(self, mode: int, regressor: Vector, y: float) -> None:
        before, P = self.coefficients[mode], self.P[mode]
        if self._forgetting < 1 and (P.diagonal() < self._ceilings[mode]).all():
            P /= self._forgetting
        self._latest[mode].append((regressor, y))
        # One column at a time equals the stacked update, needs no inverse, and keeps P symmetric.
        after = before
        for column, target in self._latest[mode]:
            direction = P.dot(column)
            variance = 1 + column.dot(direction)
            after = after + direction * ((target - column.dot(after)) / variance)
            P -= direction[:, None] * direction / variance
        for _ in range(_HALVINGS + 1):
            if not self._structure.box_jenkins or is_admissible(self._structure, after):
                self.coefficients[mode] = after
                return
            after = (before + after) / 2


def estimate(record: AuxiliaryModel, innovations: int = 3, passes: int = 2) -> Matrix:
    """Each mode's coefficients. A later pass starts from the last one's, with P = I."""
    size = record.structure.n_coefficients
    coefficients, eye = np.full((record.modes, size), 1e-6), np.tile(np.eye(size), (record.modes, 1, 1))
    for number in range(passes):
        recursion = Recursion(record.structure, coefficients, eye if number else 1e6 * eye, innovations)
        coefficients = recursion.coefficients
        record.sweep(coefficients, recursion.update)
    return coefficients
