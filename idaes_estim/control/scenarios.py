"""The scenarios of multi-stage robust NMPC, after Lucia, Finkler and Engell (2013)."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.horizon.tree import Tree
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel


@dataclass(frozen=True)
class Uncertainty:
    """Parameters with their `values`, or else with values `stds` standard deviations from their estimates."""

    names: list[str] = field(default_factory=list)
    values: list[list[float]] | None = None
    robust_horizon: int = 1
    stds: float = 3.0

    @property
    def n_branches(self) -> int:
        if self.values is None:
            return 2 * len(self.names) + 1
        return int(np.prod([float(len(values)) for values in self.values]))


class Scenarios:
    """Each branch of the `tree` shifts the state, of which the parameters are entries."""

    def __init__(self, model: CompiledModel, uncertainty: Uncertainty, length: int) -> None:
        self._model, self._uncertainty, names = model, uncertainty, uncertainty.names
        self.tree = tree = Tree(length, uncertainty.n_branches, uncertainty.robust_horizon)
        self._children = np.flatnonzero((tree.depths > 0) & (tree.depths <= tree.splits))
        self._parameters = model.tags.readout.select([model.tags.outputs.index(name) for name in names])
        self._bounds = np.array([model.tags.bounds.get(name, (-np.inf, np.inf)) for name in names]).T
        self._listed = None if uncertainty.values is None else np.array(list(product(*uncertainty.values)))
        self._none = np.empty((0, len(model.start.x)))
        self.certain: list[str] = []  # The parameters that had no error bar to draw values from.

    def shifts(self, point: Point, cov: Matrix | None) -> Matrix:
        """For each interval that begins a branch."""
        if not self._uncertainty.names:
            return self._none
        _, now, H = self._parameters.linearize(point)
        to_state = (H / (H**2).sum(axis=1)[:, None]).T
        if self._listed is not None:
            deviations = self._listed - now
            first = deviations @ to_state.T
        else:
            deviations, first = self._drawn(
                point, now, H, np.zeros(2 * [len(point.x)]) if cov is None else cov
            )
        tree, children = self.tree, self._children
        branches, parents = tree.branches[children], tree.parents[children - 1]
        later = (deviations[branches] - deviations[tree.branches[parents]]) @ to_state.T
        return np.where((parents == 0)[:, None], first[branches], later)

    def _drawn(self, point: Point, now: Vector, H: Matrix, cov: Matrix) -> tuple[Matrix, Matrix]:
        """The parameters' deviations, and the whole state's. A hidden state errs together with them."""
        std = np.sqrt(np.abs(np.einsum("ij,jk,ik->i", H, cov, H)))
        known = std <= 1e-12 * np.abs(H).sum(axis=1)
        self.certain = [name for name, sure in zip(self._uncertainty.names, known, strict=True) if sure]
        inverse_std = np.divide(1.0, std, out=np.zeros(len(std)), where=~known)
        H = H * inverse_std[:, None]
        correlation = H @ cov @ H.T
        values, vectors = np.linalg.eigh(correlation)
        root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
        deviations = self._uncertainty.stds * _around_unit_ball(len(std)) @ root * std
        deviations = _within(deviations, now, *self._bounds)
        whole = (deviations * inverse_std) @ np.linalg.pinv(correlation, 1e-10, hermitian=True) @ H @ cov
        variables, chart = self._model.variables, point.chart
        bounds = (side[chart.states] / chart.scale for side in (variables.lower, variables.upper))
        return deviations, _within(whole, point.x, *bounds)


def _around_unit_ball(count: int) -> Matrix:
    """The origin, and twice `count` points whose convex hull holds the unit ball."""
    if count == 2:  # Turned into a square's corners, they go less far along each axis.
        return np.array([(0, 0), *product((1, -1), repeat=2)], dtype=float)
    axes = np.sqrt(count) * np.eye(count)
    return np.vstack([np.zeros(count), axes, -axes])


def _within(deviations: Matrix, centre: Vector, lower: Vector, upper: Vector) -> Matrix:
    return np.clip(deviations, np.minimum(lower - centre, 0), np.maximum(upper - centre, 0))
