"""The shape of a horizon: a chain of intervals, or a tree of scenarios."""

from itertools import product

import numpy as np


class Tree:
    """A horizon of `length` intervals that splits into `branches` at each of its first `splits` samples.

    Nodes are samples, numbered level by level from the present, node 0. Interval k leads from the node
    `parents[k]` to the node k + 1. The first `n_decisions` nodes have intervals that leave them, and so an
    input. With one branch, node k is sample k.
    """

    def __init__(self, length: int, branches: int = 1, splits: int = 0) -> None:
        self.length, self.splits = length, min(splits, length) if branches > 1 else 0
        routes = list(product(range(branches), repeat=self.splits))
        nodes: dict[tuple[int, tuple[int, ...]], int] = {}
        # Each scenario's node at each sample.
        self.paths = np.array(
            [
                [nodes.setdefault((depth, route[:depth]), len(nodes)) for route in routes]
                for depth in range(length + 1)
            ]
        ).T
        self.n_intervals, self.n_decisions = len(nodes) - 1, int(self.paths[0, -1])
        self.depths = np.array([depth for depth, _ in nodes])
        self.branches = np.array([route[-1] if route else 0 for _, route in nodes])  # The last one taken.
        self.probabilities = np.bincount(self.paths.ravel()) / len(routes)
        self.parents = np.zeros(self.n_intervals, dtype=int)
        self.parents[self.paths[:, 1:] - 1] = self.paths[:, :-1]
        # Each decision's first child, which stands for it one sample later.
        self.successors = np.unique(self.parents, return_index=True)[1] + 1

    @property
    def is_chain(self) -> bool:
        return len(self.paths) == 1
