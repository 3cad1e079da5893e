"""Index reduction by dummy derivatives, with ranks taken from the numbers.

A hidden constraint is a combination of equations from which every unknown cancels. It ties the states, so
one of them becomes an unknown, and the combination's time derivative joins the equations. The pattern alone
misses some, such as mole fractions that sum to one without being told to.
"""

from collections.abc import Collection
from dataclasses import replace

import casadi as ca
import numpy as np
from scipy import linalg, sparse

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.compiler.roots import damped_inverse, project
from idaes_estim.compiler.scaling import equilibrate
from idaes_estim.compiler.structure import match, triangular_blocks
from idaes_estim.compiler.system import System
from idaes_estim.errors import FlowsheetError, listing
from idaes_estim.model.kernel import column, pick

# Smoothed phase equilibrium leaves singular values near 1e-9 that stand for zero; true ones are larger.
_SINGULAR = 1e-7
_GAP = 10
_MOST_ROUNDS = 8
_RELUCTANT = 1e-3
# In scales. Further from the start than this, a flow may have stopped and changed the rank.
_NEAR = 0.5


def reduce_index(system: System, sample_time: float, avoided: Collection[int] = ()) -> System:
    """An equivalent system of index one. Inputs that make the states jump keep their rates in it.

    The `avoided` variables remain states only where no others will do.
    """
    near, jumping, tied = _generic_point(system), set[int](), set[int]()
    for _ in range(_MOST_ROUNDS):
        jacobian = system.linearize(near)[1] @ sparse.diags_array(system.scale)
        rows, columns = equilibrate(jacobian[:, system.unknowns])
        jacobian = sparse.diags_array(rows) @ jacobian
        in_unknowns = sparse.csr_array(jacobian[:, system.unknowns] @ sparse.diags_array(columns))
        null = left_null_space(in_unknowns)
        if not null.shape[1] or _regular_by_blocks(in_unknowns):
            return _without_idle_rates(system, jumping)
        # Rank is judged against the size of the terms that are summed, so that cancelled ones count as zero.
        known = system.states + system.inputs + system.input_rates
        ties = (jacobian[:, known].T @ null).T
        ties /= (abs(jacobian[:, known]).T @ np.abs(null)).max(initial=1e-300)
        on_states, on_inputs, on_rates = np.split(
            ties, np.cumsum([len(system.states), len(system.inputs)]), axis=1
        )
        # A rough ramp keeps its first states for good, so they must not fold. A state that an earlier round
        # has tied comes back with a coefficient that varies and may vanish, and so is not solved for.
        kept = tied if system.higher_rates else set(system.states) - set(avoided) if len(avoided) else set()
        demoted = _demote(system, on_states, null, in_unknowns, kept)
        tied |= {system.states[i] for i in np.flatnonzero(np.abs(on_states).max(axis=0) > _SINGULAR)}
        reach = np.linalg.pinv(on_states)
        jumping |= set(np.flatnonzero(np.abs(reach @ on_inputs).max(axis=0) > 1e-6))
        twice = np.flatnonzero(np.abs(reach @ on_rates).max(axis=0) > 1e-6)
        _refuse_steps(system, twice.tolist())
        system = _with_higher_rates(system, {*twice.tolist(), *system.higher_rates}, sample_time)
        involved = np.flatnonzero(np.linalg.norm(null, axis=1) > 1e-9)
        moving = _independent_columns(in_unknowns[involved], len(involved) - null.shape[1])
        system = _differentiate(system, involved, system.unknowns[moving], demoted, sample_time)
        extended = np.concatenate([near, system.values[len(near) :]])
        near = _required(project(system, extended, system.mobility()), system)
    raise FlowsheetError(f"the equations were still of high index after {_MOST_ROUNDS} differentiations.")


def _refuse_steps(system: System, rough: list[int]) -> None:
    if stepping := [i for i in rough if system.inputs[i] not in system.ramps]:
        raise FlowsheetError(
            "the equations need the second derivative of the input "
            f"{listing(system.names[system.inputs[i]] for i in stepping)}, so it cannot step. Give the "
            f"PlantModel ramped={[system.input_tags[i] for i in stepping]}, to move it in a straight line "
            "between samples, or pass it through a lag."
        )


def _with_higher_rates(system: System, inputs: set[int], sample_time: float) -> System:
    """With one more derivative of each of these ramps, for the next differentiation to use."""
    for j in sorted(inputs):
        places, size = system.higher_rates.get(j, []), len(system.names)
        v = ca.SX.sym("v", size + 1)
        system = replace(
            system,
            residual=ca.Function("reduced", [v], [system.residual(v[:size])]),
            names=[*system.names, f"a higher derivative of {system.input_tags[j]}"],
            values=np.append(system.values, 0.0),
            scale=np.append(system.scale, system.scale[system.inputs[j]] / sample_time ** (len(places) + 2)),
            lower=np.append(system.lower, -np.inf),
            upper=np.append(system.upper, np.inf),
            higher_rates=system.higher_rates | {j: [*places, size]},
        )
    return system


def left_null_space(matrix: sparse.sparray) -> Matrix:
    """As from a dense SVD, but by inverse iteration on the sparse matrix, whose cost is about linear."""
    size, random = matrix.shape[0], np.random.default_rng(0)
    solve, width = damped_inverse(matrix, _SINGULAR / 10), 8
    while True:
        basis = random.standard_normal((size, min(width, size)))
        for _ in range(4):
            basis = np.linalg.qr(
                solve(np.vstack([basis, np.zeros((matrix.shape[1], basis.shape[1]))]))[:size]
            )[0]
        _, values, turns = np.linalg.svd(matrix.T @ basis, full_matrices=False)
        if (values > _SINGULAR).sum() >= 2 or width >= size:
            return basis @ turns[_count_nonzero(values) :].T
        width *= 3


def _count_nonzero(values: Vector) -> int:
    """Of falling singular values. A long chain of cells has true ones that run on below the limit."""
    count = int((values > _SINGULAR).sum())
    while 0 < count < len(values) and values[count] > values[count - 1] / _GAP:
        count += 1
    return count


def _regular_by_blocks(matrix: sparse.csr_array) -> bool:
    """A long chain of regular blocks, as along a tube, can magnify errors enough to look singular."""
    if (match(matrix) < 0).any():
        return False
    of_row, of_column = np.empty((2, matrix.shape[0]), dtype=int)
    for k, (rows, columns) in enumerate(triangular_blocks(matrix)):
        of_row[rows] = of_column[columns] = k
    blocks = sparse.coo_array(matrix, copy=True)
    blocks.data *= of_row[blocks.row] == of_column[blocks.col]
    return not left_null_space(blocks).shape[1]


def _generic_point(system: System) -> Vector:
    """A solution near the start. At rest or at zero, derivatives vanish that otherwise do not."""
    furthest, far = _NEAR * np.fmax(system.scale, np.abs(system.values)), []
    for seed, size in enumerate((3e-4, 3e-4, 1e-4, 1e-5)):
        random = np.random.default_rng(seed)
        move = (
            size
            * system.scale
            * random.uniform(0.5, 1, len(system.values))
            * random.choice([-1, 1], len(system.values))
        )
        outward = (system.values + move < system.lower) | (system.values + move > system.upper)
        move[outward | (system.values == 0)] = np.abs(move)[outward | (system.values == 0)]
        move[system.values + move > system.upper] *= -1
        unbounded = replace(system, lower=system.lower - system.scale, upper=system.upper + system.scale)
        for candidate in (system, unbounded):
            near = project(candidate, system.values + move, system.mobility())
            if near is not None:
                if (np.abs(near - system.values) <= furthest).all():
                    return near
                far.append(near)
    # Equations that contradict each other have no solution at all. The start then serves to name them.
    return far[-1] if far else system.values


def _required(values: Vector | None, system: System) -> Vector:
    if values is None:
        raise FlowsheetError(
            f"the time derivatives of {listing(system.equations[-3:])} could not be solved at the start. "
            "Start the flowsheet at a point where its flows and holdups are not zero."
        )
    return values


def _demote(
    system: System, on_states: Matrix, null: Matrix, in_unknowns: sparse.sparray, kept: set[int]
) -> list[int]:
    """The states on which the hidden constraints bear most. Those to be `kept` count for less."""
    count = null.shape[1]
    turns, strengths, _ = np.linalg.svd(on_states)
    rank = int((strengths > _SINGULAR).sum())
    if rank < count:
        redundant = np.linalg.norm(null @ turns[:, rank:], axis=1)
        loose = np.linalg.norm(left_null_space(in_unknowns.T), axis=1)
        equations = (system.equations[i] for i in np.argsort(-redundant) if redundant[i] > 1e-3)
        variables = (system.names[system.unknowns[i]] for i in np.argsort(-loose) if loose[i] > 1e-3)
        raise FlowsheetError(
            f"the model is singular: {listing(dict.fromkeys(equations))} repeat or contradict each other, "
            f"and nothing determines {listing(dict.fromkeys(variables))}. Unfix a variable in those "
            "equations or deactivate one, and fix one of those variables."
        )
    weighted = on_states * np.where(np.isin(system.states, list(kept)), _RELUCTANT, 1.0)
    return [system.states[i] for i in linalg.qr(weighted, mode="r", pivoting=True)[1][:count]]


def _independent_columns(matrix: sparse.csr_array, count: int) -> Indices:
    used = np.unique(matrix.indices)
    return (
        used[linalg.qr(matrix[:, used].toarray(), mode="r", pivoting=True)[1][:count]] if count else used[:0]
    )


def _differentiate(
    system: System, rows: Indices, moving: Indices, demoted: list[int], sample_time: float
) -> System:
    """Add the time derivatives of `rows`, with a new unknown for the derivative of each variable in `moving`.

    The derivatives of other unknowns cancel from the hidden constraints, so zero serves for them.
    """
    v, residual = system.symbolic()
    added = ca.SX.sym("added", len(moving))
    rates = ca.SX.zeros(v.numel())
    changing = system.states + system.inputs
    rates[changing] = pick(v, [system.rate_of[state] for state in system.states] + system.input_rates)
    if system.clock:
        rates[system.clock] = 1
    for slope, value in system.ramps.items():
        rates[value] = v[slope] / sample_time
    for j, places in system.higher_rates.items():
        rates[[system.input_rates[j], *places[:-1]]] = pick(v, places)
    if len(moving):
        rates[moving.tolist()] = added
    residual = ca.vertcat(residual, ca.jtimes(pick(residual, rows), v, rates))
    free = np.full(len(moving), np.inf)
    return replace(
        system,
        residual=ca.Function("reduced", [column([v, added])], [ca.densify(residual)]),
        equations=system.equations + [system.equations[i] for i in rows],
        names=system.names + [f"d({system.names[i]})/dt" for i in moving],
        values=np.append(system.values, np.zeros(len(moving))),
        scale=np.append(system.scale, system.scale[moving] / sample_time),
        lower=np.append(system.lower, -free),
        upper=np.append(system.upper, free),
        states=[state for state in system.states if state not in set(demoted)],
    )


def _without_idle_rates(system: System, jumping: set[int]) -> System:
    """Put zero for the rate of each input that cancels from every hidden constraint."""
    v = ca.SX.sym("v", len(system.names))
    idle = [rate for i, rate in enumerate(system.input_rates) if i not in jumping]
    if not idle or not system.pattern[:, idle].nnz:
        return system
    held = ca.SX(v)
    held[idle] = 0
    return replace(system, residual=ca.Function("reduced", [v], [system.residual(held)]))
