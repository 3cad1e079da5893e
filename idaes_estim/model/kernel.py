"""Calling CasADi from NumPy at the least cost."""

from collections.abc import Callable, Sequence

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix
from idaes_estim.model.merging import has_calls, merge, merged_function

# Beyond this many entries, writing a matrix's zeros on every call costs more than scattering the rest.
_DENSE_ENTRIES = 400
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
    """A function that reads and writes fixed arrays: fill `inputs`, call `run()`, read `outputs`.

    An ordinary CasADi call costs about a hundred times more on a small plant. The `vectors` come first in
    `outputs`, as 1-D arrays, and then the `matrices`. Each call overwrites them,
    so a kernel must not belong to anything that threads share. `MachineFunction` has no such limit.
    With `reading`, those arrays are its inputs, so that kernels can share them.
    """

    def __init__(
        self,
        inputs: Sequence[ca.SX],
        vectors: Sequence[ca.SX],
        matrices: Sequence[ca.SX] = (),
        reading: Sequence[Matrix] = (),
    ) -> None:
        self.inputs = list(reading) or [np.zeros(symbol.numel()) for symbol in inputs]
        expressions = [ca.densify(vector) for vector in vectors]
        written = [np.zeros(vector.numel()) for vector in vectors]
        self.outputs: list[Matrix] = list(written)
        self._scattered = []
        for matrix in matrices:
            dense = np.zeros(matrix.shape)
            self.outputs.append(dense)
            if matrix.numel() <= _DENSE_ENTRIES:
                expressions.append(ca.densify(matrix.T))
                written.append(dense.reshape(-1))
            else:
                expressions.append(matrix)
                written.append(np.zeros(matrix.nnz()))
                rows, columns = (np.array(part, dtype=int) for part in matrix.sparsity().get_triplet())
                self._scattered.append((dense.reshape(-1), rows * matrix.shape[1] + columns, written[-1]))
        small = isinstance(inputs[0], ca.SX) and ca.n_nodes(ca.veccat(*expressions)) < _MOST_MERGED
        self.function = (merged_function if small else ca.Function)("kernel", list(inputs), expressions)
        self._buffer, self._evaluate = self.function.buffer()
        for i, array in enumerate(self.inputs):
            self._buffer.set_arg(i, array.data)
        for i, array in enumerate(written):
            self._buffer.set_res(i, array.data)
        self.run: Callable[[], None] = self._run_and_scatter if self._scattered else self._evaluate

    def _run_and_scatter(self) -> None:
        self._evaluate()
        for dense, places, nonzeros in self._scattered:
            dense[places] = nonzeros

    def __call__(self, *arguments: Matrix | float) -> list[Matrix]:
        for array, argument in zip(self.inputs, arguments, strict=False):
            array[:] = argument
        self.run()
        return self.outputs


def nonzeros(matrix: ca.SX) -> ca.SX:
    """A sparse matrix's entries, column by column, as a vector."""
    return ca.sparsity_cast(matrix, ca.Sparsity.dense(matrix.nnz(), 1))
