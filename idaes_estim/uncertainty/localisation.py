"""Localisation: an ensemble's correlations count for less the further apart two variables are.

Distance is the number of links in the graph of the equations, which needs no geometry. How far a correlation
reaches depends on the grid and the flow, so it is read from the ensemble: out to the furthest state whose
correlation is beyond chance.
"""

import math

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.model.chart import Chart, incidence
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.machine.equations import BUILDING

_LEAST_REACH = 2.0
_FADING = 2.5  # The weight falls from one to zero over this many times the reach.
_MARGIN = 0.7  # In standard errors, past the largest correlation that chance usually gives.
_UNLINKED = 1e9


def taper(distances: Vector, reach: float) -> Vector:
    """One within `reach`, and then smoothly down to zero."""
    beyond = np.clip((distances / reach - 1) / _FADING, 0.0, 1.0)
    return (1 - beyond) ** 4 * (1 + 4 * beyond)


def reach_of(correlations: Vector, distances: Vector, n_members: int) -> float:
    """The furthest distance at which a correlation is beyond chance, by Fisher's transformation."""
    chance = (math.sqrt(2 * math.log(len(distances))) + _MARGIN) / math.sqrt(max(n_members - 3, 1))
    return float(distances[np.abs(correlations) > math.tanh(chance)].max(initial=_LEAST_REACH))


class EquationGraph:
    """Its nodes are x and then z. Each is linked to the variables in its own equation."""

    def __init__(self, model: CompiledModel, chart: Chart) -> None:
        with BUILDING:
            x, z, u = chart.symbols
            nodes = ca.vertcat(x, z)
            links = incidence(ca.vertcat(*chart.equations(x, z, u, ca.SX.zeros(len(chart.jumps)))), nodes)
            read = incidence(chart.express(model.tags.readout.quantities), nodes)
        self._size = x.numel()
        # No path leads on from a parameter, or one rate constant would make all cells neighbours.
        leads_on = np.ones(nodes.numel())
        leads_on[model.n_states : self._size] = 0.0
        self._links = sparse.csr_array(sparse.diags_array(leads_on) @ (links + links.T))
        self._links.eliminate_zeros()
        sources = [read.indices[read.indptr[i] : read.indptr[i + 1]] for i in range(len(model.tags.measured))]
        # From each sensor, to each entry of x and then to each sensor.
        self.from_sensors = np.empty((len(sources), self._size + len(sources)), np.float32)
        sensors = np.repeat(np.arange(len(sources)), [len(some) for some in sources])
        for row, some in zip(self.from_sensors, sources, strict=True):
            distances = self._from(some)
            row[: self._size], row[self._size :] = distances[: self._size], _UNLINKED
            np.minimum.at(row, self._size + sensors, distances[read.indices[: len(sensors)]])

    def from_states(self, places: Indices) -> Vector:
        """The distance of each entry of x from the nearest of these."""
        return self._from(places)[: self._size]

    def between_states(self) -> Matrix:
        distances = dijkstra(self._links, indices=np.arange(self._size), unweighted=True)[:, : self._size]
        return np.minimum(np.minimum(distances, distances.T), _UNLINKED)

    def _from(self, nodes: Indices) -> Vector:
        if not len(nodes):
            return np.full(self._links.shape[0], _UNLINKED)
        return np.minimum(dijkstra(self._links, indices=nodes, unweighted=True, min_only=True), _UNLINKED)
