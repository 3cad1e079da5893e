"""Small tools for CasADi expressions, and a quick way to call one that is not worth compiling."""

from collections.abc import Sequence

import casadi as ca
import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.model.merging import has_calls, merge, merged_function

# Merging equal terms of a larger expression than this takes seconds, and seldom pays for them.
_MOST_MERGED = 60_000


def jacobian(expression: ca.SX, variables: ca.SX) -> ca.SX:
    """Forward mode only: reverse mode lets a NaN out of the branch of an `if` that is not taken."""
    return ca.jacobian(expression, variables, {"allow_reverse": False})


def column(entries: Sequence[ca.SX]) -> ca.SX:
    """A dense column, which has no rows if there are no entries."""
    return ca.densify(ca.vcat([ca.SX(0, 1), *entries]))


def pick(vector: ca.SX, rows: Sequence[int] | np.ndarray) -> ca.SX:
    """The given rows as a column, also where there is one row or none."""
    return vector[[int(row) for row in rows], 0] if len(rows) else ca.SX(0, 1)


def resolve(symbols: ca.SX, formulas: ca.SX, expressions: list[ca.SX]) -> tuple[ca.SX, list[ca.SX]]:
    """Substitute `formulas`, each in terms of earlier `symbols`, into each other and into `expressions`."""
    if not has_calls([formulas, *expressions]):
        (formulas,), expressions = ca.substitute_inplace([symbols], [formulas], expressions, False)
        return formulas, expressions
    # CasADi's one-pass substitution crashes on calls to external functions.
    formulas, *expressions = merge([formulas, *expressions], defined=symbols)
    return formulas, expressions


class Kernel:
    """An interpreted function on fixed arrays, for the compiler, which calls each only a few times.

    An ordinary CasADi call costs about a hundred times more on a small plant. Each call overwrites the last
    one's results, so threads must not share it. `MachineFunction` has no such limit.
    """

    def __init__(self, argument: ca.SX, results: Sequence[ca.SX]) -> None:
        expressions = [ca.densify(result) for result in results]
        self._argument, self._results = np.zeros(argument.numel()), [np.zeros(e.numel()) for e in expressions]
        small = ca.n_nodes(ca.veccat(*expressions)) < _MOST_MERGED
        self._function = (merged_function if small else ca.Function)("kernel", [argument], expressions)
        self._buffer, self._evaluate = self._function.buffer()
        self._buffer.set_arg(0, self._argument.data)
        for i, array in enumerate(self._results):
            self._buffer.set_res(i, array.data)

    def __call__(self, argument: Vector) -> list[Vector]:
        self._argument[:] = argument
        self._evaluate()
        return self._results


def nonzeros(matrix: ca.SX) -> ca.SX:
    """A sparse matrix's entries, column by column, as a vector."""
    return ca.sparsity_cast(matrix, ca.Sparsity.dense(matrix.nnz(), 1))
