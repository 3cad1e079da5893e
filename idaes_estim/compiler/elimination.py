"""From an implicit system of index one to a semi-explicit one, with as few unknowns as is safe."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import casadi as ca
import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices
from idaes_estim.compiler.scaling import row_weights
from idaes_estim.compiler.structure import match, triangular_blocks
from idaes_estim.compiler.system import System
from idaes_estim.compiler.translation import binary, unary
from idaes_estim.model.chart import Chart, incidence
from idaes_estim.model.dae import Unknowns
from idaes_estim.model.kernel import column, jacobian, nonzeros, pick, resolve
from idaes_estim.model.linear import to_scipy
from idaes_estim.model.merging import merged_function
from idaes_estim.model.ramps import Ramp

# With no flow through a unit, its equations read 0 = 0 and leave its outlet open. A pull this weak towards
# the value at the start settles that case, and is lost in rounding in any other.
_PULL = 1e-100
# Inside a loop, solving for a variable with a small coefficient would magnify errors around the loop.
_SMALLEST_PIVOT = 0.05
_MOST_SOLVED_BY_FORMULA = 3
# A shut valve passes this share of its usual flow, so that its outlet keeps a temperature and a composition.
# So does one whose pressure drop is reversed by less than this share of the usual one.
_LEAK, _REVERSED = 1e-7, 1e-4


@dataclass
class _Plan:
    """Variables with a formula, each in terms of earlier ones, and the unknowns left with their equations."""

    formulas: dict[int, ca.SX] = field(default_factory=dict)
    torn: dict[int, ca.SX] = field(default_factory=dict)


class _Eliminator:
    def __init__(self, system: System) -> None:
        self.system, self.plan = system, _Plan()
        self.symbols = [ca.SX.sym("v") for _ in system.names]
        v = column(self.symbols)
        values = ca.SX(v)
        # Folding constants first removes terms that they multiply by zero, and with them false loops.
        self.constant = self._constants()
        if len(self.constant):
            values[self.constant.tolist()] = system.values[self.constant]
        residual = system.residual(values)
        derivatives = jacobian(residual, v)
        self.residuals, self.derivatives = ca.vertsplit(residual), ca.vertsplit(nonzeros(derivatives))
        # Entry (i, j) is one more than the place of that derivative in `self.derivatives`.
        self.entries = sparse.csr_array(
            to_scipy(derivatives.sparsity(), np.arange(1.0, derivatives.nnz() + 1))
        )
        self.derivative_contains = incidence(nonzeros(derivatives), v)
        scaled = system.linearize(system.values)[1] @ sparse.diags_array(system.scale)
        self.weights = row_weights(scaled)
        self.sizes = sparse.csr_array(sparse.diags_array(self.weights) @ scaled)

    def _constants(self) -> Indices:
        system, unknowns = self.system, self.system.unknowns
        varies = np.ones(len(system.names), dtype=bool)
        self.settled_rows = np.zeros(len(system.equations), dtype=bool)
        pattern = system.pattern
        for rows, columns in triangular_blocks(pattern[:, unknowns]):
            varies[unknowns[columns]] = False
            if any(varies[_row(pattern, i)].any() for i in rows):
                varies[unknowns[columns]] = True
            else:
                self.settled_rows[rows] = True
        return np.flatnonzero(~varies)

    def run(self) -> _Plan:
        self.plan.formulas = {j: ca.SX(self.system.values[j]) for j in self.constant.tolist()}
        rows, columns = np.flatnonzero(~self.settled_rows), np.setdiff1d(self.system.unknowns, self.constant)
        for block_rows, block_columns in triangular_blocks(self.entries[rows][:, columns]):
            if len(block_rows) == 1:
                self._solve_one(int(rows[block_rows[0]]), int(columns[block_columns[0]]))
            else:
                self._tear(rows[block_rows].tolist(), columns[block_columns].tolist())
        return self.plan

    def _derivative(self, i: int, j: int) -> tuple[ca.SX, Indices]:
        """The derivative of equation i in variable j, and the variables that it contains."""
        place = int(_entry(self.entries, i, j)) - 1
        return self.derivatives[place], _row(self.derivative_contains, place)

    def _solve_one(self, i: int, j: int) -> None:
        slope, contains = self._derivative(i, j)
        symbol, system = self.symbols[j], self.system
        if j not in contains:
            self.plan.formulas[j] = self._linear_formula(i, j)
            return
        curvature = jacobian(slope, symbol)
        at_zero, slope_at_zero = ca.substitute([self.residuals[i], slope], [symbol], [ca.SX(0)])
        if system.lower[j] >= 0 and slope_at_zero.is_zero() and not ca.depends_on(curvature, symbol):
            # A valve law in the square of the flow. Newton's method fails where its two roots meet.
            square = -2 * at_zero / (curvature * system.scale[j] ** 2)
            shut = ca.logic_and(square < _LEAK**2, square > -_REVERSED)
            self.plan.formulas[j] = system.scale[j] * ca.sqrt(ca.if_else(shut, _LEAK**2, square))
        else:
            self._leave([j], [i], [self.residuals[i]])

    def _linear_formula(self, i: int, j: int) -> ca.SX:
        slope, contains = self._derivative(i, j)
        rest = unary(ca.OP_NEG, ca.substitute(self.residuals[i], self.symbols[j], ca.SX(0)))
        if len(contains):
            rest, slope = (
                binary(ca.OP_ADD, rest, _PULL * self.system.values[j]),
                binary(ca.OP_ADD, slope, _PULL),
            )
        return binary(ca.OP_DIV, rest, slope)

    def _tear(self, rows: list[int], columns: list[int]) -> None:
        """Guess a few of a loop's variables, so that the others follow one by one."""
        members = set(columns)
        waiting = {i: members.intersection(_row(self.entries, i).tolist()) for i in rows}
        pivots = {i: {j for j in waiting[i] if self._is_safe_pivot(i, j, members)} for i in rows}
        users: dict[int, list[int]] = {j: [] for j in columns}
        for i in rows:
            for j in waiting[i]:
                users[j].append(i)
        formulas: dict[int, ca.SX] = {}
        torn: list[int] = []
        unused, ready = dict.fromkeys(rows), list[int]()

        def settle(j: int) -> None:
            for i in users.pop(j):
                waiting[i].discard(j)
                if len(waiting[i]) == 1:
                    ready.append(i)

        def gain(j: int) -> tuple[bool, float]:
            """Prefer a variable that no equation could give, and then one that brings many close to ready."""
            needed = not any(j in pivots[i] for i in users[j])
            return needed, sum(
                1 / (len(waiting[i]) - 0.9) for i in users[j] if pivots[i] & (waiting[i] - {j})
            )

        while users:
            if not ready:
                torn.append(max(users, key=gain))
                settle(torn[-1])
            elif waiting[i := ready.pop()] & pivots[i]:
                (j,) = waiting[i]
                formulas[j] = self._linear_formula(i, j)
                del unused[i]
                settle(j)
        residuals = [self.residuals[i] for i in unused]
        if len(torn) > _MOST_SOLVED_BY_FORMULA or not self._solve_linear_loop(torn, residuals, formulas):
            self._leave(torn, list(unused), residuals)
        self.plan.formulas |= formulas

    def _is_safe_pivot(self, i: int, j: int, loop: set[int]) -> bool:
        size = {k: abs(_entry(self.sizes, i, k)) for k in loop.intersection(_row(self.entries, i).tolist())}
        return not len(self._derivative(i, j)[1]) and size[j] >= _SMALLEST_PIVOT * max(size.values())

    def _solve_linear_loop(self, torn: list[int], residuals: list[ca.SX], formulas: dict[int, ca.SX]) -> bool:
        unknown = column([self.symbols[j] for j in torn])
        (residual,) = self.substitute(formulas, [column(residuals)])
        matrix = jacobian(residual, unknown)
        if ca.depends_on(matrix, unknown):
            return False
        rest = _PULL * self.system.values[torn] - ca.substitute(residual, unknown, ca.SX.zeros(len(torn)))
        solution = ca.inv_minor(matrix + _PULL * ca.DM.eye(len(torn))) @ rest
        self.plan.formulas |= dict(zip(torn, ca.vertsplit(ca.densify(solution)), strict=True))
        return True

    def _leave(self, columns: list[int], rows: list[int], residuals: list[ca.SX]) -> None:
        for j, i, residual in zip(columns, rows, residuals, strict=True):
            self.plan.torn[j] = binary(ca.OP_MUL, residual, self.weights[i])

    def substitute(self, formulas: dict[int, ca.SX], expressions: list[ca.SX]) -> list[ca.SX]:
        if not formulas:
            return expressions
        symbols = column([self.symbols[j] for j in formulas])
        return resolve(symbols, column(list(formulas.values())), expressions)[1]


def _row(matrix: sparse.csr_array, i: int) -> Indices:
    return matrix.indices[matrix.indptr[i] : matrix.indptr[i + 1]]


def _entry(matrix: sparse.csr_array, i: int, j: int) -> float:
    return float(matrix.data[matrix.indptr[i] : matrix.indptr[i + 1]][_row(matrix, i) == j].sum())


def eliminate(system: System, n_variables: int, sample_time: float) -> Chart:
    """The chart for the system's states. Its first `n_variables` variables are the flowsheet's."""
    eliminator = _Eliminator(system)
    plan = eliminator.run()
    states, torn = (
        np.array(system.states + system.parameters, dtype=int),
        np.array(list(plan.torn), dtype=int),
    )
    scale, values = system.scale, system.values
    x, z = ca.SX.sym("x", len(states)), ca.SX.sym("z", len(torn))
    # No equation uses where a ramp is to end.
    u = column([ca.SX.sym("end") if j in system.ramps else eliminator.symbols[j] for j in system.inputs])
    rate = ca.SX.sym("rate", len(system.inputs))
    scaled = _scaled(states, x, scale[states]) | _scaled(torn, z, scale[torn])
    scaled |= _scaled(system.input_rates, rate, np.full(rate.numel(), 1 / sample_time))
    v, g = eliminator.substitute(
        scaled | plan.formulas, [column(eliminator.symbols), column(list(plan.torn.values()))]
    )
    rates = pick(v, [system.rate_of[state] for state in system.states])
    f = ca.vertcat(rates * (sample_time / scale[system.states]), ca.SX.zeros(len(system.parameters)))
    if system.clock:
        f[-1] = sample_time / scale[system.clock[0]]
    for j, jump in system.corner_jumps.items():
        f[: len(jump)] += rate[j] * ca.DM(jump / scale[system.states])
    ramps = _ramps(system, states.tolist())
    jumps = system.pattern[:, system.input_rates].sum(axis=0) > 0
    for ramp in ramps:
        f[ramp.value] = x[ramp.slope] * (ramp.slope_scale / ramp.value_scale)
        f[ramp.slope] = rate[ramp.input] / ramp.slope_scale
        jumps[ramp.input] = True
    g = pick(g, np.argsort(match(incidence(g, z)))) + _PULL * (z - values[torn] / scale[torn])
    held = ca.substitute(v[:n_variables], rate, ca.SX.zeros(rate.numel()))
    unknowns = Unknowns(
        [system.names[j] for j in torn],
        system.lower[torn] / scale[torn],
        system.upper[torn] / scale[torn],
        (values[states] / scale[states], values[torn] / scale[torn], values[system.input_values]),
    )
    return Chart(
        equations=merged_function("equations", [x, z, u, rate], [ca.densify(f), ca.densify(g)]),
        variables=merged_function("variables", [x, z, u], [ca.densify(held)]),
        unknowns=unknowns,
        states=states,
        scale=scale[states],
        unknown_places=torn,
        unknown_scale=scale[torn],
        dependent=np.setdiff1d(list(system.rate_of), system.states).astype(int),
        jumps=jumps,
        ramps=ramps,
    )


def _ramps(system: System, carried: list[int]) -> tuple[Ramp, ...]:
    return tuple(
        Ramp(
            system.inputs.index(slope),
            carried.index(value),
            carried.index(slope),
            float(system.scale[value]),
            float(system.scale[slope]),
            rough=system.inputs.index(slope) in system.corner_jumps,
        )
        for slope, value in system.ramps.items()
    )


def _scaled(places: Iterable[int], symbols: ca.SX, scale: np.ndarray) -> dict[int, ca.SX]:
    return {int(j): binary(ca.OP_MUL, symbols[k], scale[k]) for k, j in enumerate(places)}
