"""A problem's rows, cost and derivatives, evaluated in machine code.

One call keeps all its numbers in one buffer, in this order: the n variables, the m rows, the cost, the
multipliers of those three (the cost's is one), the data, constants, the Jacobian's entries row by row with
the cost's gradient last, and the entries of the upper triangle of the Lagrangian's Hessian.
"""

import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Vector
from idaes_estim.model.machine.equations import MachineFunction, built_once
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Arena,
    Code,
    Floats,
    Input,
    Ints,
    Output,
    Structure,
    cast,
    clear,
    copy,
    data,
    evaluate,
    floats,
    new,
    new_arena,
    raise_pending,
    release,
)
from idaes_estim.solvers.templates import LinearTerm, Repeats


class Sweep(Structure):
    """Each use of the code reads the buffer at its `sources`, and adds to it at its `targets`."""

    code: Code
    n_uses: int
    n_inputs: int
    n_outputs: int
    sources: Ints
    targets: Ints
    following: int  # The address of the next sweep, or zero.


class Layout(Structure):
    """The linear part and the Jacobian are stored by rows. `first` and `second` are addresses of sweeps."""

    n: int
    m: int
    n_data: int
    n_constants: int
    n_hessian: int
    widest: int  # The most inputs and outputs of any sweep.
    constants: Floats
    linear_starts: Ints
    linear_sources: Ints
    linear_factors: Floats
    starts: Ints
    columns: Ints
    linear_entries: Floats
    hessian_rows: Ints
    hessian_columns: Ints
    first: int
    second: int


class Values(Structure):
    """The parts of one call's buffer, which begins at `x`. Rows follow the variables in `x` and in `y`."""

    layout: Layout
    x: Floats
    y: Floats
    jacobian: Floats
    hessian: Floats
    scratch: Floats


class Functions:
    """The last of the `n_sums` is the cost, and the others are the rows."""

    def __init__(
        self, n_sums: int, linear: list[LinearTerm], repeats: list[Repeats], n: int, n_data: int
    ) -> None:
        self.n, self.m, self.repeats = n, n_sums - 1, repeats
        self._y_start = n + n_sums
        data_start = 2 * self._y_start
        constants = np.concatenate([np.empty(0), *(each.factors.ravel() for each in repeats)])
        self._sources, end = [], data_start + n_data
        for each in repeats:
            factors = end + np.arange(each.factors.size).reshape(each.factors.shape)
            self._sources.append(np.hstack([each.variables, data_start + each.parameters, factors]))
            end += factors.size

        rows = np.array([row for row, _, _ in linear], dtype=int)
        sources = [
            data_start - 1 if leaf is None else leaf.place + (0 if leaf.is_variable else data_start)
            for _, leaf, _ in linear
        ]
        matrix = sparse.csr_array(
            ([term[2] for term in linear], (rows, np.array(sources, dtype=int))), (n_sums, end)
        )
        constant = matrix[:, :n].tocoo()
        keys = [constant.row.astype(int) * n + constant.col]
        for each in repeats:
            outputs, variables = each.template.jacobian_places
            keys.append(each.rows[:, outputs] * n + each.variables[:, variables])
        pattern, (constant_slots, *slots) = _merged(keys)
        entries = np.zeros(len(pattern))
        entries[constant_slots] = constant.data
        # Where the Jacobian has entries, with the cost's gradient as the last row.
        self.rows, self.columns = np.divmod(pattern, max(n, 1))
        self._hessian_start = end + len(pattern)
        self._sweeps: list[Sweep] = []
        self.layout = Layout(
            n=n,
            m=self.m,
            n_data=n_data,
            n_constants=len(constants),
            widest=0,
            constants=constants,
            linear_starts=matrix.indptr,
            linear_sources=matrix.indices,
            linear_factors=matrix.data,
            starts=np.searchsorted(self.rows, np.arange(n_sums + 1)),
            columns=self.columns,
            linear_entries=entries,
            first=0,
            second=0,
        )
        for each, inputs, own in zip(repeats, self._sources, slots, strict=True):
            targets = np.hstack([n + each.rows, end + own])
            self.layout.first = self._sweep(each.template.first, inputs, targets, self.layout.first)

    @built_once
    def hessian_places(self) -> tuple[Indices, Indices]:
        """The rows and the columns of its entries. The Hessian is compiled only once these are asked for."""
        keys, layout = [], self.layout
        for each in self.repeats:
            first, second = (each.variables[:, places] for places in each.template.second[1])
            keys.append(np.minimum(first, second) * self.n + np.maximum(first, second))
        pattern, slots = _merged(keys)
        rows, columns = np.divmod(pattern, max(self.n, 1))
        layout.n_hessian, layout.hessian_rows, layout.hessian_columns = len(pattern), rows, columns  # type: ignore[assignment]
        for each, inputs, own in zip(self.repeats, self._sources, slots, strict=True):
            if (code := each.template.second[0]) is not None:
                weighted = np.hstack([inputs, self._y_start + self.n + each.rows])
                layout.second = self._sweep(code, weighted, self._hessian_start + own, layout.second)
        return rows, columns

    def _sweep(self, code: MachineFunction, sources: Indices, targets: Indices, following: int) -> int:
        (n_uses, n_inputs), n_outputs = sources.shape, targets.shape[1]
        sizes = {"n_uses": n_uses, "n_inputs": n_inputs, "n_outputs": n_outputs}
        self._sweeps.append(Sweep(code=code, sources=sources, targets=targets, following=following, **sizes))
        self.layout.widest = max(self.layout.widest, n_inputs + n_outputs)
        return self._sweeps[-1].address

    def cost(self, x: Vector, numbers: Vector) -> float:
        return _evaluate(self.layout, x, numbers, np.zeros(self.n + self.m), np.empty(0), np.empty(0))

    def matrix(self, x: Vector, on_rows: Vector, numbers: Vector) -> sparse.csr_array:
        """[[H, J'], [J, 0]], with H the Hessian of the Lagrangian and J the rows' Jacobian."""
        (first, second), n, size = self.hessian_places, self.n, self.n + self.m
        jacobian, hessian, kept = np.empty(len(self.rows)), np.empty(len(first)), self.rows < self.m
        _evaluate(self.layout, x, numbers, np.append(np.zeros(n), on_rows), jacobian, hessian)
        entries = np.append(np.where(first == second, hessian / 2, hessian), jacobian[kept])
        places = np.append(first, n + self.rows[kept]), np.append(second, self.columns[kept])
        half = sparse.csr_array((entries, places), (size, size))
        return half + half.T


def _merged(keys: list[Indices]) -> tuple[Indices, list[Indices]]:
    """The distinct keys in order, and the place among them of each that was given."""
    pattern = np.unique(np.concatenate([np.empty(0, dtype=int), *(each.ravel() for each in keys)]))
    return pattern, [np.searchsorted(pattern, each) for each in keys]


@compiled
def new_values(arena: Arena, layout: Layout, x: Floats, y: Floats, numbers: Floats) -> Values:
    values, size = new(arena, Values), layout.n + layout.m + 1
    n_given, n_entries = layout.n_data + layout.n_constants, layout.starts[layout.m + 1]
    values.layout, values.x = layout, floats(arena, 2 * size + n_given + n_entries + layout.n_hessian)
    values.y, values.jacobian = values.x + size, values.x + (2 * size + n_given)
    values.hessian, values.scratch = values.jacobian + n_entries, floats(arena, layout.widest)
    copy(layout.n, x, values.x)
    copy(size - 1, y, values.y)
    values.y[size - 1] = 1.0
    copy(layout.n_data, numbers, values.y + size)
    copy(layout.n_constants, layout.constants, values.y + (size + layout.n_data))
    return values


@compiled
def _run(address: int, buffer: Floats, inputs: Floats) -> None:
    while address:
        sweep = cast(Sweep, address)
        n_inputs, n_outputs, sources, targets = sweep.n_inputs, sweep.n_outputs, sweep.sources, sweep.targets
        outputs = inputs + n_inputs
        for _ in range(sweep.n_uses):
            for i in range(n_inputs):
                inputs[i] = buffer[sources[i]]
            evaluate(sweep.code, inputs, inputs, outputs)
            for i in range(n_outputs):
                buffer[targets[i]] += outputs[i]
            sources, targets = sources + n_inputs, targets + n_outputs
        address = sweep.following


@compiled
def linearise(values: Values) -> None:
    """Work out the rows, the cost and their Jacobian at `x`."""
    layout, x = values.layout, values.x
    starts, sources, factors, rows = (
        layout.linear_starts,
        layout.linear_sources,
        layout.linear_factors,
        x + layout.n,
    )
    for row in range(layout.m + 1):
        total = 0.0
        for p in range(starts[row], starts[row + 1]):
            total += factors[p] * x[sources[p]]
        rows[row] = total
    copy(layout.starts[layout.m + 1], layout.linear_entries, values.jacobian)
    _run(layout.first, x, values.scratch)


@compiled
def find_hessian(values: Values) -> None:
    clear(values.layout.n_hessian, values.hessian)
    _run(values.layout.second, values.x, values.scratch)


@compiled
def find_gradient(values: Values, gradient: Floats) -> None:
    """Of the Lagrangian, after `linearise`."""
    layout, entries = values.layout, values.jacobian
    starts, columns, on_rows = layout.starts, layout.columns, values.y + layout.n
    copy(layout.n, values.y, gradient)
    for row in range(layout.m + 1):
        multiplier = on_rows[row]
        for p in range(starts[row], starts[row + 1]):
            gradient[columns[p]] += multiplier * entries[p]


@entry_point
def _evaluate(layout: Layout, x: Input, numbers: Input, y: Input, jacobian: Output, hessian: Output) -> float:
    """The cost, and the derivatives if there is room for them."""
    if len(x) != layout.n or len(numbers) != layout.n_data or len(y) != layout.n + layout.m:
        raise ValueError("the numbers do not fit the problem")
    arena = new_arena()
    values = new_values(arena, layout, data(x), data(y), data(numbers))
    linearise(values)
    if len(jacobian) == layout.starts[layout.m + 1] and len(hessian) == layout.n_hessian:
        find_hessian(values)
        copy(len(jacobian), values.jacobian, data(jacobian))
        copy(len(hessian), values.hessian, data(hessian))
    cost = values.x[layout.n + layout.m]
    release(arena)
    raise_pending()
    return cost
