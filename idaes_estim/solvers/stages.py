"""A problem's variables and rows, sorted into a tree of stages for the Riccati recursion.

A stage has *implied* variables with as many equations that define them, *chosen* variables such as inputs,
and a *border* of variables from earlier stages. Its parent is the latest stage in its border. That is read
from the sparsity, so a chain, a scenario tree and a user's constraint across samples need no special cases.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching

from idaes_estim.arrays import Indices, Mask
from idaes_estim.model.machine.memory import Ints, Structure
from idaes_estim.model.machine.simd import padded
from idaes_estim.model.sparse_lu import Pattern
from idaes_estim.solvers.functions import Functions

UNKNOWN = -1


class Hints(NamedTuple):
    """What the maker of a problem knows of each variable. It changes the speed, not the solution.

    Variables with a `defining` row are determined by those rows together. The `candidates` are then matched
    with the `spare_rows`, which are equations too.
    """

    stages: Indices  # Or UNKNOWN, for the first stage that uses the variable.
    defining: Indices  # Or UNKNOWN.
    candidates: Mask
    spare_rows: Mask

    @classmethod
    def none(cls, n: int, m: int) -> "Hints":
        return cls(np.full(n, UNKNOWN), np.full(n, UNKNOWN), np.zeros(n, dtype=bool), np.zeros(m, dtype=bool))


class Stage(Structure):
    """Its own numbering of `variables` and `rows` has the implied variables and their equations first.

    The `open` variables, the chosen and then the border, are the columns of its dense matrices.
    """

    n_implied: int
    n_chosen: int
    n_open: int
    width: int
    n_rows: int
    n_hessian: int
    n_children: int
    variables: Ints
    rows: Ints
    pattern: Pattern  # Of the equations in the implied variables.
    slots: Ints  # Those entries' places in the Jacobian.
    n_direct: int
    direct: Ints  # For each other entry of the equations: its place in the Jacobian, its row and its column.
    hessian: Ints  # Likewise, for each entry of the Hessian.
    children: Ints
    in_parent: Ints  # The parent's numbers for the border.


class StageTree(Structure):
    """A stage comes after its parent."""

    n_stages: int
    stages: Ints  # Addresses.
    local_columns: Ints  # For each entry of the Jacobian, its stage's number for the variable.
    largest: int  # The most numbers in any stage's dense matrix.
    n_numbers: int  # Enough for all stages' dense matrices.


class Stages:
    """Without `curved` the problem is square, and only its equations are solved."""

    def __init__(self, functions: Functions, hints: Hints, curved: bool = True) -> None:
        self._n, self._m, kept = functions.n, functions.m, functions.rows < functions.m
        self._rows, self._columns = functions.rows[kept], functions.columns[kept]
        self._hessian = functions.hessian_places if curved else (np.empty(0, dtype=int),) * 2
        self.defining = self._match(hints)
        self._implied = self.defining != UNKNOWN
        self._assign(self._stage_of_variables(hints))
        self.widest_border = max(map(len, self._borders))
        # With many states and few inputs it costs less to express all of them in the inputs at once.
        chosen = np.count_nonzero(~self._implied)
        if chosen < self.widest_border or not curved:
            self._assign(np.zeros(self._n, dtype=int))
        self._local_columns, self._patterns = np.zeros(len(self._rows), dtype=int), dict[bytes, Pattern]()
        self._stages = self._build()
        self.tree = StageTree(
            n_stages=len(self._stages),
            stages=[stage.address for stage in self._stages],
            local_columns=self._local_columns,
            n_numbers=sum(
                (2 * stage.n_implied + 3 * stage.width + 2) * stage.width for stage in self._stages
            ),
            largest=max((stage.n_implied + stage.width) * stage.width for stage in self._stages),
        )

    def _match(self, hints: Hints) -> Indices:
        """For each variable, the row that defines it."""
        pattern = sparse.csr_array(
            (np.ones(len(self._rows)), (self._rows, self._columns)), (self._m, self._n)
        )

        def matched(candidates: Mask) -> Indices:
            defining, rows, columns = (
                hints.defining.copy(),
                np.flatnonzero(hints.spare_rows),
                np.flatnonzero(candidates),
            )
            if len(rows) and len(columns):
                found = maximum_bipartite_matching(pattern[rows][:, columns], "row")
                defining[columns[found >= 0]] = rows[found[found >= 0]]
            return defining

        defining = matched(hints.candidates)
        implied = np.flatnonzero(defining != UNKNOWN)
        if not len(implied):
            return defining
        # Equations that close a loop in time, as a steady state's do, need not determine the first state.
        blocks = connected_components(pattern[defining[implied]][:, implied], connection="strong")[1]
        looped = np.zeros(self._n, dtype=bool)
        looped[implied] = np.bincount(blocks)[blocks] > 1
        looped &= hints.candidates & (hints.stages == 0)
        return matched(hints.candidates & ~looped) if looped.any() else defining

    def _latest_in_rows(self, stages: Indices) -> Indices:
        latest = np.full(self._m, UNKNOWN)
        np.maximum.at(latest, self._rows, stages[self._columns])
        return latest

    def _stage_of_variables(self, hints: Hints) -> Indices:
        stages, none = hints.stages.copy(), np.iinfo(int).max
        for _ in range(2):  # A slack on an input has a stage only once the input has.
            users, first = self._latest_in_rows(stages)[self._rows], np.full(self._n, none)
            np.minimum.at(first, self._columns, np.where(users == UNKNOWN, none, users))
            stages = np.where((stages == UNKNOWN) & (first < none), first, stages)
        stages = np.maximum(stages, 0)
        # A variable cannot come before any of those that it follows from.
        while (
            (needed := self._latest_in_rows(stages)[self.defining[self._implied]]) > stages[self._implied]
        ).any():
            stages[self._implied] = np.maximum(stages[self._implied], needed)
        return np.unique(stages, return_inverse=True)[1]

    def _assign(self, stages: Indices) -> None:
        """Give each row and each entry to the stage of its latest variable, and find the borders."""
        count, (first, second) = stages.max(initial=0) + 1, self._hessian
        of_rows = np.maximum(self._latest_in_rows(stages), 0)
        of_rows[self.defining[self._implied]] = stages[self._implied]
        self._own_variables, self._own_rows, self._own_entries, self._own_hessian = (
            _grouped(owners, count)
            for owners in (stages, of_rows, of_rows[self._rows], np.maximum(stages[first], stages[second]))
        )
        self._borders = [np.empty(0, dtype=int)] * count
        self._children: list[list[int]] = [[] for _ in range(count)]
        for k in reversed(range(count)):
            curved, passed = self._own_hessian[k], [self._borders[child] for child in self._children[k]]
            used = np.unique(
                np.concatenate([self._columns[self._own_entries[k]], first[curved], second[curved], *passed])
            )
            self._borders[k] = border = used[stages[used] < k]
            if len(border):
                self._children[stages[border].max()].append(k)

    def _build(self) -> list[Stage]:
        local, local_row = np.zeros(self._n, dtype=int), np.zeros(self._m, dtype=int)
        defines = np.zeros(self._m, dtype=bool)
        defines[self.defining[self._implied]] = True
        stages, in_parent = [], dict[int, Indices]()
        for k, (own, rows, entries) in enumerate(
            zip(self._own_variables, self._own_rows, self._own_entries, strict=True)
        ):
            implied, chosen = own[self._implied[own]], own[~self._implied[own]]
            variables, size = np.concatenate([implied, chosen, self._borders[k]]), len(implied)
            rows = np.append(self.defining[implied], rows[~defines[rows]])
            local[variables], local_row[rows] = np.arange(len(variables)), np.arange(len(rows))
            in_parent |= {child: local[self._borders[child]] for child in self._children[k]}
            i, j, curved = local_row[self._rows[entries]], local[self._columns[entries]], self._own_hessian[k]
            self._local_columns[entries] = j
            square, direct = np.flatnonzero((i < size) & (j < size)), (i < size) & (j >= size)
            square = square[np.lexsort((i[square], j[square]))]
            stage = Stage(
                n_implied=size,
                n_chosen=len(chosen),
                n_open=len(variables) - size,
                width=padded(len(variables) - size),
                n_rows=len(rows),
                n_hessian=len(curved),
                n_children=len(self._children[k]),
                variables=variables,
                rows=rows,
                pattern=self._pattern(size, i[square], j[square]),
                slots=entries[square],
                n_direct=np.count_nonzero(direct),
                direct=np.column_stack([entries, i, j - size])[direct],
                hessian=np.column_stack([curved, *(local[places[curved]] for places in self._hessian)]),
                children=self._children[k],
                in_parent=in_parent.get(k),
            )
            stages.append(stage)
        return stages

    def _pattern(self, size: int, rows: Indices, columns: Indices) -> Pattern:
        """Stages that are alike share one, and so share the search for its factors' structure."""
        key = np.concatenate([[size], rows, columns]).tobytes()
        if key not in self._patterns:
            sparsity = ca.Sparsity(
                size, size, np.searchsorted(columns, np.arange(size + 1)).tolist(), rows.tolist()
            )
            self._patterns[key] = Pattern.to_factorise(sparsity) if size else Pattern.of(sparsity)
        return self._patterns[key]


def _grouped(owners: Indices, count: int) -> list[Indices]:
    """The places that each owner has, in order."""
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=count))[:-1])
