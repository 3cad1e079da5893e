"""The Newton step of a horizon problem, by a Riccati recursion over a tree of stages.

With v the variables followed by the rows, and r the Lagrangian's gradient, the step d minimises

    r'd + d'Hd / 2 + sum(force * dv + weight * dv**2 / 2),  subject to the defining equations' linearisation.

Bounds and all other rows enter by their weights and forces alone. `eliminate` expresses each stage's implied
variables in its open ones, `factorise` works back from the leaves, and `solve` gives the step.
"""

from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Ints,
    Structure,
    address_of,
    cast,
    clear,
    copy,
    floats,
    ints,
    new,
)
from idaes_estim.model.machine.simd import LANES, add_row, inner, load, plus, store, zeros
from idaes_estim.model.sparse_lu import Factors, factorise_like, new_factors, solve_transposed
from idaes_estim.model.sparse_lu import solve as solve_square
from idaes_estim.solvers.functions import Values
from idaes_estim.solvers.stages import Stage, StageTree


class Front(Structure):
    """The numbers of one stage. Each matrix has a column for each open variable."""

    stage: Stage
    factors: Factors
    response: Floats  # How each of the stage's variables moves.
    curvature: Floats  # The Hessian, with the weights and the children's costs, times the response.
    reduced: Floats  # Upper triangle: the chosen variables' pivot rows, then the cost in terms of the border.
    gradient: Floats


class Riccati(Structure):
    """`weights`, `forces`, `step` and the multipliers' `change` are over the variables and the rows."""

    values: Values
    tree: StageTree
    fronts: Ints
    jacobian: Floats  # As it was at `eliminate`, so that old factors can serve at a new point.
    weights: Floats
    forces: Floats
    shift: float  # Added to the Hessian's diagonal.
    step: Floats
    change: Floats
    gradient: Floats  # Of the Lagrangian. The caller finds it.
    unmet: Floats
    scratch: Floats
    other_scratch: Floats


@compiled
def new_riccati(arena: Arena, tree: StageTree, values: Values) -> Riccati:
    riccati, layout = new(arena, Riccati), values.layout
    size = layout.n + layout.m
    n_entries, room = layout.starts[layout.m], 2 * tree.largest + layout.starts[layout.m] + size
    riccati.values, riccati.tree, riccati.fronts = values, tree, ints(arena, tree.n_stages)
    # In one piece, since the allocator would hand many small ones back to the system after each call.
    block = floats(arena, 6 * size + n_entries + 2 * room + tree.n_numbers)
    free = block + (6 * size + n_entries + 2 * room)
    clear(2 * size, block)
    riccati.weights, riccati.forces, riccati.step = block, block + size, block + 2 * size
    riccati.change, riccati.gradient, riccati.unmet = block + 3 * size, block + 4 * size, block + 5 * size
    riccati.jacobian = block + 6 * size
    riccati.scratch, riccati.other_scratch = (
        riccati.jacobian + n_entries,
        riccati.jacobian + (n_entries + room),
    )
    for k in range(tree.n_stages):
        front, stage = new(arena, Front), cast(Stage, tree.stages[k])
        width = stage.width
        tall = (stage.n_implied + width) * width
        front.stage, front.factors = stage, new_factors(arena, stage.pattern)
        front.response, free = free, free + (2 * tall + (width + 2) * width)
        front.curvature, front.reduced = front.response + tall, front.response + 2 * tall
        front.gradient = front.reduced + (width + 1) * width
        identity = front.response + stage.n_implied * width
        clear(width * width, identity)
        clear(width, front.reduced + width * width)
        for j in range(width):
            identity[j * width + j] = 1.0
        riccati.fronts[k] = address_of(front)
    return riccati


@compiled
def _respond(factors: Factors, width: int, right: Floats, response: Floats) -> None:
    """Solve for a block of right-hand sides, which is used up."""
    starts, middles, places, entries = factors.starts, factors.middles, factors.places, factors.entries
    size, pivots = factors.pattern.n_columns, factors.pivots
    for k in range(size):
        row = right + pivots[k] * width
        for p in range(middles[k], starts[k + 1]):
            add_row(width, -entries[p], row, right + places[p] * width)
    clear(size * width, response)
    for k in range(size - 1, -1, -1):
        row = response + factors.pattern.order[k] * width
        add_row(width, factors.inverse_pivots[k], right + pivots[k] * width, row)
        for p in range(starts[k], middles[k]):
            add_row(width, -entries[p], row, right + pivots[places[p]] * width)


@compiled
def eliminate(riccati: Riccati) -> bool:
    """False if a stage's equations do not determine its implied variables."""
    jacobian, scratch, layout = riccati.jacobian, riccati.scratch, riccati.values.layout
    copy(layout.starts[layout.m], riccati.values.jacobian, jacobian)
    for k in range(riccati.tree.n_stages):
        front = cast(Front, riccati.fronts[k])
        stage = front.stage
        slots, direct, width = stage.slots, stage.direct, stage.width
        for p in range(stage.pattern.n_entries):
            scratch[p] = jacobian[slots[p]]
        if not factorise_like(front.factors, scratch, cast(Front, riccati.fronts[max(k - 1, 0)]).factors):
            return False
        clear(stage.n_implied * width, scratch)
        for p in range(0, 3 * stage.n_direct, 3):
            scratch[direct[p + 1] * width + direct[p + 2]] = -jacobian[direct[p]]
        _respond(front.factors, width, scratch, front.response)
    return True


@compiled
def _add_product(
    depth: int, height: int, stride: int, left: Floats, width: int, right: Floats, target: Floats, upper: bool
) -> None:
    """Add left' right, or only the blocks of its `upper` triangle. `left` has its rows `stride` apart."""
    for i in range(0, height, LANES):
        for j in range(i if upper else 0, width, LANES):
            corner, a, b = target + (i * width + j), left + i, right + j
            first, second = load(corner), load(corner + width)
            third, fourth = load(corner + 2 * width), load(corner + 3 * width)
            for _ in range(depth):
                row = load(b)
                first, second = plus(first, a[0], row), plus(second, a[1], row)
                third, fourth = plus(third, a[2], row), plus(fourth, a[3], row)
                a, b = a + stride, b + width
            store(corner, first)
            store(corner + width, second)
            store(corner + 2 * width, third)
            store(corner + 3 * width, fourth)


@compiled
def _add_child(riccati: Riccati, front: Front, child: Front) -> None:
    """Add the curvature of all that follows from the child's border."""
    width, stride, first, places = (
        front.stage.width,
        child.stage.width,
        child.stage.n_chosen,
        child.stage.in_parent,
    )
    size, cost = child.stage.n_open - first, child.reduced + (first * stride + first)
    gathered, product = riccati.scratch, riccati.other_scratch
    for i in range(size):
        copy(width, front.response + places[i] * width, gathered + i * width)
        for j in range(i):
            cost[i * stride + j] = cost[j * stride + i]
    clear((size + LANES) * width, product)
    _add_product(size, size, stride, cost, width, gathered, product, False)
    for i in range(size):
        add_row(width, 1.0, product + i * width, front.curvature + places[i] * width)


@compiled
def _find_curvature(riccati: Riccati, front: Front) -> None:
    stage, response, curvature, layout = front.stage, front.response, front.curvature, riccati.values.layout
    width, hessian, places, row = stage.width, riccati.values.hessian, stage.hessian, riccati.scratch
    clear((stage.n_implied + width) * width, curvature)
    for p in range(0, 3 * stage.n_hessian, 3):
        entry, i, j = hessian[places[p]], places[p + 1] * width, places[p + 2] * width
        add_row(width, entry, response + j, curvature + i)
        if i != j:
            add_row(width, entry, response + i, curvature + j)
    for i in range(stage.n_implied + stage.n_chosen):
        weight = riccati.weights[stage.variables[i]] + riccati.shift
        if weight != 0:
            add_row(width, weight, response + i * width, curvature + i * width)
    jacobian, columns = riccati.jacobian, riccati.tree.local_columns
    for i in range(stage.n_implied, stage.n_rows):
        weight = riccati.weights[layout.n + stage.rows[i]]
        if weight != 0:
            begin, end = layout.starts[stage.rows[i]], layout.starts[stage.rows[i] + 1]
            clear(width, row)
            for p in range(begin, end):
                add_row(width, jacobian[p], response + columns[p] * width, row)
            for p in range(begin, end):
                add_row(width, weight * jacobian[p], row, curvature + columns[p] * width)
    for i in range(stage.n_children):
        _add_child(riccati, front, cast(Front, riccati.fronts[stage.children[i]]))


@compiled
def factorise(riccati: Riccati) -> bool:
    """False unless the cost is convex in all that is left to choose, so that the step is to a minimum."""
    for k in range(riccati.tree.n_stages - 1, -1, -1):
        front = cast(Front, riccati.fronts[k])
        stage, reduced = front.stage, front.reduced
        size, width = stage.n_implied, stage.width
        _find_curvature(riccati, front)
        copy(width * width, front.curvature + size * width, reduced)
        _add_product(size, width, width, front.response, width, front.curvature, reduced, True)
        for i in range(stage.n_chosen):
            row = reduced + i * width
            if not row[i] > 0:
                return False
            inverse = 1 / row[i]
            for j in range(i + 1, stage.n_open):
                if row[j] != 0:
                    skipped = j & -LANES
                    add_row(
                        width - skipped, -row[j] * inverse, row + skipped, reduced + (j * width + skipped)
                    )
    return True


@compiled
def restore(riccati: Riccati, front: Front) -> None:
    """Set the step of the implied variables to the one that meets their equations with no other move."""
    stage, right, rows = front.stage, riccati.scratch, riccati.values.x + riccati.values.layout.n
    for i in range(stage.n_implied):
        right[i] = -rows[stage.rows[i]]
    solve_square(front.factors, right)
    for i in range(stage.n_implied):
        riccati.step[stage.variables[i]] = right[i]


@compiled
def _pass_back(riccati: Riccati, front: Front) -> None:
    stage, unmet, gradient, step = front.stage, riccati.unmet, front.gradient, riccati.step
    size, width, variables, starts = (
        stage.n_implied,
        stage.width,
        stage.variables,
        riccati.values.layout.starts,
    )
    jacobian, columns, forces = (
        riccati.jacobian,
        riccati.values.layout.columns,
        riccati.forces + riccati.values.layout.n,
    )
    for i in range(size, stage.n_rows):
        force = forces[stage.rows[i]]
        if force != 0:
            for p in range(starts[stage.rows[i]], starts[stage.rows[i] + 1]):
                unmet[columns[p]] += force * jacobian[p]
    restore(riccati, front)
    for j in range(0, width, LANES):
        first, second = zeros(), zeros()
        for i in range(size):
            first = plus(first, unmet[variables[i]], load(front.response + (i * width + j)))
            second = plus(second, step[variables[i]], load(front.curvature + (i * width + j)))
        store(gradient + j, plus(first, 1.0, second))
    for i in range(stage.n_chosen):
        row = front.reduced + i * width
        gradient[i] = pivoted = (gradient[i] + unmet[variables[size + i]]) / row[i]
        for j in range(i + 1, stage.n_open):
            gradient[j] -= pivoted * row[j]
    for j in range(stage.n_chosen, stage.n_open):
        unmet[variables[size + j]] += gradient[j]


@compiled
def _pass_forward(riccati: Riccati, front: Front) -> None:
    stage, step, moves, layout = front.stage, riccati.step, riccati.scratch, riccati.values.layout
    size, width, variables, n_open = stage.n_implied, stage.width, stage.variables, stage.n_open
    for i in range(n_open - 1, -1, -1):
        if i < stage.n_chosen:
            row, total = front.reduced + i * width, 0.0
            for j in range(i + 1, n_open):
                total += row[j] * moves[j]
            step[variables[size + i]] = -front.gradient[i] - total / row[i]
        moves[i] = step[variables[size + i]]
    clear(width - n_open, moves + n_open)
    for i in range(size):
        step[variables[i]] += inner(width, front.response + i * width, moves)
    for i in range(stage.n_rows):
        total = 0.0
        if i >= size:
            for p in range(layout.starts[stage.rows[i]], layout.starts[stage.rows[i] + 1]):
                total += riccati.jacobian[p] * step[layout.columns[p]]
        step[layout.n + stage.rows[i]] = total


@compiled
def _find_multipliers(riccati: Riccati, front: Front) -> None:
    """Those of the equations take up what the step leaves of the implied variables' gradient."""
    stage, unmet, layout, right = front.stage, riccati.unmet, riccati.values.layout, riccati.scratch
    size, variables, direct, on_rows = (
        stage.n_implied,
        stage.variables,
        stage.direct,
        riccati.change + layout.n,
    )
    jacobian, found = riccati.jacobian, riccati.other_scratch
    for i in range(size, stage.n_rows):
        change = on_rows[stage.rows[i]]
        if change != 0:
            for p in range(layout.starts[stage.rows[i]], layout.starts[stage.rows[i] + 1]):
                unmet[layout.columns[p]] += change * jacobian[p]
    for i in range(size):
        right[i] = -unmet[variables[i]]
    solve_transposed(front.factors, right, found)
    for i in range(size):
        on_rows[stage.rows[i]] = found[i]
    for p in range(0, 3 * stage.n_direct, 3):
        unmet[variables[size + direct[p + 2]]] += jacobian[direct[p]] * found[direct[p + 1]]


@compiled
def solve(riccati: Riccati) -> float:
    """Find `step` and `change`, and return the largest move of a variable."""
    values, step, change, unmet = riccati.values, riccati.step, riccati.change, riccati.unmet
    layout, gradient, forces, weights = values.layout, riccati.gradient, riccati.forces, riccati.weights
    n, count, largest, total = layout.n, riccati.tree.n_stages, 0.0, 0.0
    for i in range(n):
        unmet[i] = gradient[i] + forces[i]
    for k in range(count - 1, -1, -1):
        _pass_back(riccati, cast(Front, riccati.fronts[k]))
    for k in range(count):
        _pass_forward(riccati, cast(Front, riccati.fronts[k]))
    for i in range(n + layout.m):
        change[i] = forces[i] + weights[i] * step[i]
    for i in range(n):
        unmet[i] = gradient[i] + change[i] + riccati.shift * step[i]
        largest, total = max(largest, abs(step[i])), total + step[i]
    rows, columns, hessian = layout.hessian_rows, layout.hessian_columns, values.hessian
    for p in range(layout.n_hessian):
        unmet[rows[p]] += hessian[p] * step[columns[p]]
        if rows[p] != columns[p]:
            unmet[columns[p]] += hessian[p] * step[rows[p]]
    for k in range(count - 1, -1, -1):
        _find_multipliers(riccati, cast(Front, riccati.fronts[k]))
    return largest + 0 * total  # NaN if any move is.
