"""Whole numbers for on/off and integer inputs, from a plan in which they are continuous.

Sum-up rounding, after Sager, gives a first plan. Branch and bound then fixes one input after another in the
order of time, and keeps the most promising partial plans, as many as its budget allows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Mask, Matrix
from idaes_estim.control.request import Goals, Request
from idaes_estim.horizon.tree import Tree
from idaes_estim.solvers.nlp import Iterate

_WHOLE = 1e-6
# A partial plan is dropped unless it could beat the best whole one by this share of its cost.
_GAP = 1e-3
# The budget is spread over the next so many choices, since the nearest matter most.
_FORESIGHT = 10


@dataclass(frozen=True)
class Node:
    """The best plan within `bounds`. It has a row for each decision, and a column for each movable input."""

    bounds: Matrix
    plan: Matrix
    cost: float
    iterate: Iterate


class WholeNumbers:
    def __init__(self, goals: Goals, tree: Tree, moves: int, request: Request) -> None:
        self._whole: Mask = goals.integer[goals.manipulated] & request.aims.free
        self._tree, self._request, self._last = tree, request, request.last_input[goals.manipulated]
        self._count = int(np.count_nonzero(tree.depths < min(moves, request.aims.n_active)))
        self.bounds = request.input_bounds[:, tree.depths[: tree.n_decisions]]

    def rounded(self, plan: Matrix, bounds: Matrix) -> tuple[Matrix, Matrix]:
        """The plan whose running total stays nearest to this one's, and bounds that pin it."""
        tree, whole = self._tree, self._whole
        plan, bounds, owed = plan.copy(), bounds.copy(), np.zeros((self._count, np.count_nonzero(whole)))
        for d in range(self._count):
            span = self._request.aims.spans[tree.depths[d]]
            due = plan[d, whole] + (owed[tree.parents[d - 1]] / span if d else 0.0)
            nearest = np.clip(np.round(due), *self._room(plan, bounds, d)[:, whole])
            plan[d, whole] = bounds[:, d, whole] = nearest
            owed[d] = span * (due - nearest)
        return plan, bounds

    def search(self, root: Node, solve: Callable[[Matrix, Node], Node | None], budget: int) -> Node | None:
        """The best whole plan that about `budget` solves find. `solve` gives None where it fails."""
        if self._is_whole(root):
            return root
        best, beam = solve(self.rounded(root.plan, root.bounds)[1], root), [root]
        choices = [(d, j) for d in range(self._count) for j in np.flatnonzero(self._whole).tolist()]
        for done, (d, j) in enumerate(choices):
            if budget <= 0:
                break
            width, children = max(budget // (2 * min(len(choices) - done, _FORESIGHT)), 1), []
            for node in beam[:width]:
                for value in self._values(node, d, j):
                    bounds = node.bounds.copy()
                    bounds[:, d, j], budget = value, budget - 1
                    if (child := solve(bounds, node)) is not None:
                        children.append(child)
            beam = []
            for child in sorted(children, key=lambda child: child.cost):
                if best is not None and child.cost > best.cost - _GAP * abs(best.cost):
                    break
                if self._is_whole(child):
                    best = child
                else:
                    beam.append(child)
        finished = [solve(self.rounded(node.plan, node.bounds)[1], node) for node in beam[:2]]
        return min(filter(None, [best, *finished]), key=lambda node: node.cost, default=None)

    def _is_whole(self, node: Node) -> bool:
        plan = node.plan[: self._count, self._whole]
        return bool(np.abs(plan - np.round(plan)).max(initial=0) < _WHOLE)

    def _values(self, node: Node, d: int, j: int) -> list[float]:
        """The whole numbers on either side of the node's value."""
        value, (low, high) = node.plan[d, j], self._room(node.plan, node.bounds, d)[:, j]
        near = np.arange(np.ceil(value - 1 - _WHOLE), np.floor(value + 1 + _WHOLE) + 1)
        return list(np.unique(near.clip(low, high)))

    def _room(self, plan: Matrix, bounds: Matrix, d: int) -> Matrix:
        """The whole numbers that the bounds and the rate limits leave, given the decisions before."""
        before = plan[self._tree.parents[d - 1]] if d else self._last
        rate = self._request.rate_limits[self._tree.depths[d]]
        return np.clip([np.ceil(before - rate - _WHOLE), np.floor(before + rate + _WHOLE)], *bounds[:, d])
