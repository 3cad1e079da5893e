"""All soft bounds in one table, and the penalties that rank them."""

from collections.abc import Mapping

import numpy as np

from idaes_estim.arrays import Mask, Vector
from idaes_estim.control.limits import BREACHED, Limits
from idaes_estim.control.request import Goals, Scales

# On a violation, in units of the quantity's scale, against an objective of about one. It is exact: a bound
# that can be kept is kept.
PENALTY = 2e3
# Each priority has this many times the penalty of the one below, within the second factor in all.
_RATIO, _WIDEST_RATIO = 1e2, 1e4


class SoftBounds:
    """A column for each of the goals' quantities, each terminal bound, and each of the flowsheet's limits.

    `sources` are the columns' places among the goals' quantities followed by those of the limits.
    """

    def __init__(self, goals: Goals, scales: Scales, limits: Limits, priorities: Mapping[str, float]) -> None:
        count = len(goals.quantities)
        own = np.append(np.arange(count), goals.terminal)
        self.sources = np.append(own, count + np.arange(len(limits.scale)))
        self.of_flowsheet = slice(len(own), None)
        self.names = [(goals.quantities.names + limits.quantities.names)[i] for i in self.sources]
        self.scale = np.append(scales.quantities[own], limits.scale)
        self.tolerance = np.append(np.full(len(own), BREACHED), limits.tolerance)
        self.terminal = np.zeros(len(self.names), dtype=bool)
        self.terminal[count : len(own)] = True
        # A batch should miss its end point before it breaks a bound on the way.
        wanted = [
            priorities.get(name, priorities.get(name.rsplit("[", 1)[0], -np.inf if terminal else 0.0))
            for name, terminal in zip(self.names, self.terminal, strict=True)
        ]
        self.ranks = np.unique(wanted, return_inverse=True)[1]
        ratio = min(_RATIO, _WIDEST_RATIO ** (1 / max(self.ranks.max(), 1)))
        self.penalties = PENALTY * ratio**self.ranks

    def raised(self, penalties: Vector, broken: Mask) -> Vector:
        """Penalties that put the highest `broken` bound further above the objective and the lower bounds.

        No fixed ratio can do that, since a little of one quantity may buy any amount of another.
        """
        return np.where(self.ranks >= self.ranks[broken].max(), _RATIO * penalties, penalties)
