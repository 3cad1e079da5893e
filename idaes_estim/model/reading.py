"""A readout's compiled loops: solve for the unknowns that it needs, evaluate it, and differentiate it."""

from typing import Self

import casadi as ca
import numpy as np

from idaes_estim.model.chart import Chart
from idaes_estim.model.kernel import jacobian
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Code,
    Floats,
    Input,
    InputRows,
    Ints,
    Output,
    OutputMask,
    OutputRows,
    Structure,
    cast,
    clear,
    copy,
    data,
    evaluate,
    floats,
    interrupted,
    is_null,
    new_arena,
    raise_pending,
    release,
)
from idaes_estim.model.newton import (
    HUGE,
    Algebra,
    Newton,
    new_newton,
    solve_unknowns,
    solve_with_flows_opened,
)
from idaes_estim.model.sparse_lu import Pattern, add_product, solve_block

READ, NO_SOLUTION, NOT_FINITE = range(3)


class Reading(Structure):
    """Quantities y in one chart. Their Jacobian is in `n_varied` variables: x, u or none."""

    n_states: int
    n_inputs: int
    n_guesses: int  # The length of a point's z.
    n_unknowns: int
    places: Ints  # Of those unknowns in a point's z.
    n_values: int
    n_varied: int
    algebra: Algebra
    rates: Code
    code: Code  # (w, u) -> y, and the entries of the three matrices below
    n_results: int
    y_varied: Pattern
    y_z: Pattern
    g_varied: Pattern

    @classmethod
    def of(cls, chart: Chart, y: ca.SX, along: str) -> Self:
        dae, places = chart.subsystem(y)
        varied = {"x": dae.x, "u": dae.u, "": ca.SX(0, 1)}[along]
        pairs = {"y_varied": (y, varied), "y_z": (y, dae.z if along else varied), "g_varied": (dae.g, varied)}
        matrices = {name: jacobian(*pair) for name, pair in pairs.items()}
        return cls(
            n_states=dae.x.numel(),
            n_inputs=dae.u.numel(),
            n_guesses=chart.symbols[1].numel(),
            n_unknowns=len(places),
            places=places,
            n_values=y.numel(),
            n_varied=varied.numel(),
            algebra=dae.algebra,
            rates=dae.rates,
            code=dae.compile(ca.densify(y), *matrices.values()),
            n_results=y.numel() + sum(matrix.nnz() for matrix in matrices.values()),
            **{name: Pattern.of(matrix.sparsity()) for name, matrix in matrices.items()},
        )


@compiled
def _add_entries(pattern: Pattern, factor: float, entries: Floats, dense: Floats) -> None:
    for column in range(pattern.n_columns):
        for p in range(pattern.starts[column], pattern.starts[column + 1]):
            dense[pattern.rows[p] * pattern.n_columns + column] += factor * entries[p]


@compiled
def _magnitude(count: int, values: Floats) -> float:
    total = 0.0
    for i in range(count):
        total += abs(values[i])
    return total


@compiled
def read(reading: Reading, x: Floats, z: Floats, u: Floats, values: Floats, derivatives: Floats) -> int:
    """Solve for the point's z in place, write the values, and add their Jacobian, by rows, to `derivatives`.

    Returns `READ`, `NO_SOLUTION` or `NOT_FINITE`. After a failure z is as it was. If `derivatives` is null,
    the Jacobian's entries are only checked.
    """
    arena, newton = new_arena(), cast(Newton, 0)
    n, m, width = reading.n_states, reading.n_unknowns, reading.n_varied
    w = floats(arena, 2 * (n + m) + reading.n_results)
    rates, results = w + (n + m), w + 2 * (n + m)
    copy(n, x, w)
    if m:
        for i in range(m):
            w[n + i] = z[reading.places[i]]
        newton = new_newton(arena, reading.algebra)
        if not (solve_unknowns(newton, w, u) or solve_with_flows_opened(newton, w, u)):
            release(arena)
            return NO_SOLUTION
    evaluate(reading.code, w, u, results)
    copy(reading.n_values, results, values)
    y_varied = results + reading.n_values
    if not is_null(derivatives):
        _add_entries(reading.y_varied, 1.0, y_varied, derivatives)
    if m and width and not is_null(derivatives):
        y_z, z_varied = y_varied + reading.y_varied.n_entries, floats(arena, 2 * m * width)
        clear(m * width, z_varied)
        _add_entries(reading.g_varied, -1.0, y_z + reading.y_z.n_entries, z_varied)
        solve_block(newton.factors, width, z_varied, z_varied + m * width)
        add_product(reading.y_z, y_z, width, z_varied, derivatives)
    # The rates count too: from a point where they have no value, no later step could succeed.
    evaluate(reading.rates, w, u, rates)
    finite = _magnitude(n, rates) + _magnitude(reading.n_results, results) < HUGE
    for i in range(m if finite else 0):
        z[reading.places[i]] = w[n + i]
    release(arena)
    return READ if finite else NOT_FINITE


@entry_point
def read_point(
    reading: Reading, x: Input, z: Output, u: Input, values: Output, derivatives: OutputRows
) -> int:
    if len(x) != reading.n_states or len(z) != reading.n_guesses or len(u) != reading.n_inputs:
        raise ValueError("the point's arrays do not fit its chart")
    status = read(reading, data(x), data(z), data(u), data(values), data(derivatives))
    raise_pending()
    return status


@entry_point
def read_rows(
    reading: Reading, x: InputRows, z: OutputRows, u: Input, values: OutputRows, ok: OutputMask
) -> None:
    """`read` for each row that is `ok`, with no Jacobian. A row that fails is marked, and gets zeros."""
    n, n_guesses, n_values = reading.n_states, reading.n_guesses, reading.n_values
    fit = x.shape[1] == n and z.shape[1] == n_guesses and len(u) == reading.n_inputs
    if not (fit and len(x) == len(z) == len(ok)):
        raise ValueError("the points' arrays do not fit their chart")
    for row in range(len(x)):
        point, guesses, results = data(x) + row * n, data(z) + row * n_guesses, data(values) + row * n_values
        ok[row] = (
            ok[row]
            and _magnitude(n, point) < HUGE
            and read(reading, point, guesses, data(u), results, cast(np.float64, 0)) == READ
        )
        if not ok[row]:
            clear(n_values, results)
        if interrupted():
            break
    raise_pending()
