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
        if self._listed is None:
            errors = _Errors(H, np.zeros(2 * [len(point.x)]) if cov is None else cov)
            self.certain = [
                name for name, std in zip(self._uncertainty.names, errors.std, strict=True) if not std
            ]
            deviations = _within(errors.around(self._uncertainty.stds), now, *self._bounds)
            first = self._possible(point, errors.of_state(deviations, np.inf))
        else:
            deviations = self._listed - now
            first = deviations @ to_state.T
            if cov is not None:
                whole = self._possible(point, _Errors(H, cov).of_state(deviations, self._uncertainty.stds))
                first += whole - whole @ H.T @ to_state.T
        tree, children = self.tree, self._children
        branches, parents = tree.branches[children], tree.parents[children - 1]
        later = (deviations[branches] - deviations[tree.branches[parents]]) @ to_state.T
        return np.where((parents == 0)[:, None], first[branches], later)

    def _possible(self, point: Point, shifts: Matrix) -> Matrix:
        variables, chart = self._model.variables, point.chart
        bounds = (side[chart.states] / chart.scale for side in (variables.lower, variables.upper))
        return _within(shifts, point.x, *bounds)


class _Errors:
    """Of the estimates of the parameters, whose Jacobian in the state is `H`."""

    def __init__(self, H: Matrix, cov: Matrix) -> None:
        std = np.sqrt(np.abs(np.einsum("ij,jk,ik->i", H, cov, H)))
        self.std = std * (std > 1e-12 * np.abs(H).sum(axis=1))
        self._inverse_std = np.divide(1.0, std, out=np.zeros(len(std)), where=self.std > 0)
        H = H * self._inverse_std[:, None]
        values, self._axes = np.linalg.eigh(H @ cov @ H.T)
        self._lengths = np.sqrt(values * (values > 1e-10 * values.max()))
        self._with_state = self._axes.T @ H @ cov

    def around(self, stds: float) -> Matrix:
        """Deviations that surround the error ellipse."""
        root = (self._axes * self._lengths) @ self._axes.T
        return stds * _around_unit_ball(len(self.std)) @ root * self.std

    def of_state(self, deviations: Matrix, most_stds: float) -> Matrix:
        """How a hidden state errs with them. Far from the estimate, the covariance says nothing of that."""
        inverse = np.divide(1.0, self._lengths, out=np.zeros(len(self.std)), where=self._lengths > 0)
        along_axes = (deviations * self._inverse_std).clip(-most_stds, most_stds) @ self._axes * inverse
        return (along_axes.clip(-most_stds, most_stds) * inverse) @ self._with_state


def _around_unit_ball(count: int) -> Matrix:
    """The origin, and twice `count` points whose convex hull holds the unit ball."""
    if count == 2:  # Turned into a square's corners, they go less far along each axis.
        return np.array([(0, 0), *product((1, -1), repeat=2)], dtype=float)
    axes = np.sqrt(count) * np.eye(count)
    return np.vstack([np.zeros(count), axes, -axes])


def _within(deviations: Matrix, centre: Vector, lower: Vector, upper: Vector) -> Matrix:
    return np.clip(deviations, np.minimum(lower - centre, 0), np.maximum(upper - centre, 0))
