"""Newton's method on the optimality conditions, with the active set guessed from the last solution.

From a shifted solution it needs one or two factorisations, where an interior-point method needs four or
more. It has no line search, and only on a large problem does it shorten a step. Whatever it cannot do
quickly and surely, it leaves to Ipopt.
"""

from time import perf_counter

import casadi as ca
import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Mask, Vector
from idaes_estim.model.kernel import Kernel, jacobian, nonzeros
from idaes_estim.solvers.kkt_banded import Symmetric
from idaes_estim.solvers.kkt_by_stage import SchurByStage, interiors
from idaes_estim.solvers.kkt_condensed import Condensed
from idaes_estim.solvers.nlp import Iterate, Program
from idaes_estim.solvers.stages import Roles, Stages

# Keeps the matrix regular when active constraints repeat each other. It does not move the solution.
_REGULARISATION = 1e-11
_CONVERGED = 1e-6
_SLACK = 1e-9
_MOST_STEPS = 40
# Past this many choices and inequalities, their dense matrix is no longer small.
_MOST_CONDENSED = 600
_MOST_CONDENSED_STEPS = 150
# In units of the variables' scales, and as a share of the distance to a floor.
_SMALL_STEP, _LONGEST_MOVE, _ROOM_KEPT = 0.1, 0.5, 0.2
# A sparse factorisation costs as much as one or more of Ipopt's iterations, of which ten often suffice.
_MOST_SPARSE_FACTORISATIONS = 10


class Newton:
    """Returns None where it does not converge, or converges to what cannot be a minimum."""

    def __init__(self, program: Program, stages: Stages | None = None, roles: Roles | None = None) -> None:
        self._program, (x, p, g) = program, (program.x, program.p, program.g)
        self._n, multipliers, weight = x.numel(), ca.SX.sym("multipliers", g.numel()), ca.SX.sym("weight")
        gradient = ca.gradient(weight * program.f + ca.dot(multipliers, g), x)
        hessian, constraint_jacobian = ca.triu(ca.jacobian(gradient, x, {"symmetric": True})), jacobian(g, x)
        # Ipopt would otherwise work these out again, which is most of the time that it takes to build.
        self.derivatives = {
            "hess_lag": ca.Function("hessian", [x, p, weight, multipliers], [hessian]),
            "jac_g": ca.Function("slopes", [x, p], [g, constraint_jacobian]),
        }
        both = ca.vertcat(x, multipliers)
        self._residual = Kernel([both, p, weight], [ca.vertcat(gradient, g)])
        entries = ca.vertcat(nonzeros(hessian), nonzeros(constraint_jacobian))
        self._entries = Kernel([both, p, weight], [entries])
        h_rows, h_columns, g_rows, g_columns = (
            np.array(part, dtype=int)
            for matrix in (hessian, constraint_jacobian)
            for part in matrix.sparsity().get_triplet()
        )
        rows, columns = np.append(h_rows, self._n + g_rows), np.append(h_columns, g_columns)
        self._on_diagonal, self._off_diagonal = (
            np.flatnonzero(rows == columns),
            np.flatnonzero(rows != columns),
        )
        self._diagonal_places = rows[self._on_diagonal]
        self._rows, self._columns = rows[self._off_diagonal], columns[self._off_diagonal]
        self._size = both.numel()
        whole = Symmetric(self._rows, self._columns, self._size)
        self._factorise: Symmetric | SchurByStage = whole
        if stages is not None and (inside := interiors(stages)) is not None:
            by_stage = SchurByStage(self._rows, self._columns, self._size, inside, whole)
            self._factorise = by_stage if by_stage.fits else whole
        self._shift = _REGULARISATION * np.where(np.arange(self._size) < self._n, 1.0, -1.0)
        # A multiplier is a variable too: that of an inequality has the lower bound zero.
        self._least_multipliers = np.where(program.equalities, -np.inf, 0.0)
        self._most_multipliers = np.full(g.numel(), np.inf)
        self._sign = np.sign(self._shift)
        self._eliminated: tuple[Indices, Indices] | None = None
        if roles is not None and not self._factorise.banded:
            implied, defining = np.flatnonzero(~roles.chosen), self._n + np.flatnonzero(program.equalities)
            if len(implied) == len(defining) and 0 < self._size - 2 * len(implied) <= _MOST_CONDENSED:
                self._eliminated, self._roles = (implied, defining), roles

    @property
    def condenses(self) -> bool:
        """If so it shortens long steps, and is worth trying even from a poor guess."""
        return self._eliminated is not None

    def matrix(self, iterate: Iterate) -> sparse.csr_array:
        """[[H, J'], [J, 0]], with H the Hessian of the Lagrangian and J the constraints' Jacobian."""
        return self._assemble(*self._linearise(np.append(iterate.x, iterate.on_rows)))

    def _assemble(self, off_diagonal: Vector, diagonal: Vector) -> sparse.csr_array:
        half = sparse.csr_array((off_diagonal, (self._rows, self._columns)), (self._size, self._size))
        return half + half.T + sparse.diags_array(diagonal)

    def __call__(self, guess: Iterate, once: bool = False, deadline: float = np.inf) -> Iterate | None:
        """With `once`, solve only the quadratic programme at the guess: a real-time iteration."""
        program, n, self.iterations = self._program, self._n, 0
        lower = np.concatenate([program.lower, self._least_multipliers])
        upper = np.concatenate([program.upper, self._most_multipliers])
        w, pinned = np.concatenate([guess.x, guess.on_rows]).clip(lower, upper), lower == upper
        force = np.concatenate([guess.on_bounds, -1.0 * (guess.on_rows < 1e-7)])
        low, high = (w <= lower + 1e-7) & (force < 0) | pinned, (w >= upper - 1e-7) & (force > 0)
        self._residual.inputs[1][:], self._residual.inputs[2][0] = program.data, 1.0
        residual, factors, fresh, previous = self._residual(w)[0], None, True, np.inf
        condensed, allowed = (
            None,
            _MOST_STEPS if self._factorise.banded or self.condenses else _MOST_SPARSE_FACTORISATIONS,
        )

        def times(v: Vector) -> Vector:
            product = self._times(off_diagonal, diagonal, v)
            return product if condensed is None else product + condensed.added_times(v)

        for _ in range(_MOST_CONDENSED_STEPS if self.condenses else _MOST_STEPS):
            if perf_counter() > deadline:
                return None
            if factors is None:
                if fresh:
                    off_diagonal, diagonal = self._linearise(w)
                    condensed = self._condense(off_diagonal, diagonal)
                held = low | high
                free = ~held
                if condensed is not None and not condensed.can_hold(held):
                    condensed = None
                if (fresh or condensed is None) and (allowed := allowed - 1) < 0:
                    return None
                if condensed is not None:
                    condensed.convexify_if_needed(held)
                    factors = condensed.holding(held)
                else:
                    factors = self._factorise(
                        off_diagonal * (free[self._rows] & free[self._columns]),
                        np.where(held, 1.0, diagonal + self._shift),
                    )
                if factors is None:
                    return None
            forced = np.where(low, lower - w, np.where(high, upper - w, 0.0))
            rhs = residual + times(forced) if forced.any() else residual
            self.iterations += 1
            step = factors[0](np.where(held, forced, -rhs))
            size = np.abs(step[:n]).max()
            # Old factors serve for as long as the steps shrink fast.
            if not size < 0.15 * previous and previous < np.inf:
                factors, fresh, previous = None, True, np.inf
                continue
            if not size < 1e3:
                return None
            reached = w + step
            push = self._sign * (residual + times(step))
            new_low = (low & (push > -_SLACK)) | (reached < lower - _SLACK) | pinned
            new_high = (high & (push < _SLACK)) | (reached > upper + _SLACK)
            if (new_low != low).any() or (new_high != high).any():
                low, high, factors, fresh, previous = new_low, new_high, None, False, np.inf
                continue
            if condensed is not None and not once and size > _SMALL_STEP:
                w = np.clip(self._cautiously(w, step), lower, upper)
                residual, factors, fresh, previous = self._residual(w)[0], None, True, np.inf
                continue
            w = reached.clip(lower, upper)
            if once or size < _CONVERGED:
                if not self._is_minimum(factors[1], free) or np.abs(push[n:][free[n:]]).max(initial=0) > 1e-6:
                    return None
                if not once and condensed is not None and condensed.convexified:
                    return None
                return Iterate(w[:n], w[n:], np.where(held[:n], -push[:n], 0.0))
            residual = self._residual(w)[0]
            previous = size
        return None

    def _cautiously(self, w: Vector, step: Vector) -> Vector:
        """A long step, cut short. Past a floor, such as no substrate, the slopes would point nowhere."""
        (chosen, floors), x = self._roles, w[: self._n]
        reached = w + step / max(1.0, np.abs(step[: self._n][chosen]).max() / _LONGEST_MOVE)
        nearest = np.where(x > floors, _ROOM_KEPT * x + (1 - _ROOM_KEPT) * floors, -np.inf)
        reached[: self._n] = np.maximum(reached[: self._n], nearest)
        return reached

    def _condense(self, off_diagonal: Vector, diagonal: Vector) -> Condensed | None:
        if self._eliminated is None:
            return None
        try:
            return Condensed(self._assemble(off_diagonal, diagonal + self._shift), *self._eliminated, self._n)
        except RuntimeError:
            return None

    def _is_minimum(self, determinant_sign: float, free: Mask) -> bool:
        """At a minimum the matrix has one negative eigenvalue for each active constraint."""
        return determinant_sign == (-1) ** np.count_nonzero(free[self._n :])

    def _linearise(self, w: Vector) -> tuple[Vector, Vector]:
        (entries,), diagonal = self._entries(w, self._program.data, 1.0), np.zeros(self._size)
        diagonal[self._diagonal_places] = entries[self._on_diagonal]
        return entries[self._off_diagonal], diagonal

    def _times(self, off_diagonal: Vector, diagonal: Vector, v: Vector) -> Vector:
        rows, columns, size = self._rows, self._columns, self._size
        return (
            np.bincount(rows, off_diagonal * v[columns], size)
            + np.bincount(columns, off_diagonal * v[rows], size)
            + diagonal * v
        )
