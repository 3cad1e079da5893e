"""A semi-explicit system of index one, and the solution of its algebraic part."""

from dataclasses import dataclass
from functools import cached_property

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.model.kernel import Kernel, jacobian, nonzeros
from idaes_estim.model.linear import Factoriser, Solve

# A division that the compiler has guarded against 0/0 gives about 1e100 where it would have been infinite.
HUGE = 1e50

_CONVERGED = 1e-9
_BOUND_SLACK = 1e-6


def magnitude(*parts: ca.SX) -> ca.SX:
    """NaN if any entry is. A sum of squares would not do: CasADi simplifies the square of a root."""
    return sum(ca.norm_1(part) for part in parts if part.nnz()) + ca.SX(0)


def usable(values: Matrix) -> bool:
    """Whether every entry is a number of a sane size."""
    flat = values.ravel()
    return bool(flat.dot(flat) < HUGE * HUGE)


@dataclass(frozen=True)
class Unknowns:
    """The algebraic unknowns, scaled, and a point (x, z, u) at which they are on the right root."""

    names: list[str]
    lower: Vector
    upper: Vector
    anchor: tuple[Vector, Vector, Vector]


@dataclass(frozen=True)
class Dae:
    """dx/dt = f(x, z, u) and 0 = g(x, z, u), with x and z scaled and time counted in samples."""

    x: ca.SX
    z: ca.SX
    u: ca.SX
    f: ca.SX
    g: ca.SX
    unknowns: Unknowns

    @cached_property
    def algebra(self) -> "Algebra":
        return Algebra(self)

    def function(self) -> ca.Function:
        """(x, z, u) -> (f, g)."""
        return ca.Function("dae", [self.x, self.z, self.u], [self.f, self.g], {"cse": True})


class Algebra:
    """Newton's method on g(x, z, u) = 0, which stays on the root that the flowsheet starts on."""

    def __init__(self, dae: Dae) -> None:
        g_z = jacobian(dae.g, dae.z)
        self._linearised = Kernel([dae.x, dae.z, dae.u], [dae.g, nonzeros(g_z)])
        self._factorise = Factoriser(g_z.sparsity())
        self._unknowns = dae.unknowns
        self._lower, self._upper = dae.unknowns.lower - _BOUND_SLACK, dae.unknowns.upper + _BOUND_SLACK

    def solve(self, x: Vector, z: Vector, u: Vector) -> tuple[Vector, Solve]:
        """Return z, from the guess given, and a solver for the Jacobian of g in z there."""
        found = self._newton(x, z, u)
        if found is not None and self.within_bounds(found[0]):
            return found
        # A root outside the bounds is believed only if the path from the start leads to it too.
        found = self._follow_from_anchor(x, u) or found
        if found is None:
            raise EvaluationError(f"the equations for {listing(self._at_fault(x, z, u), 3)} have no solution")
        return found

    def within_bounds(self, z: Vector) -> bool:
        return not ((z < self._lower) | (z > self._upper)).any()

    @np.errstate(over="ignore", invalid="ignore")  # A step that diverges is caught by its size.
    def _newton(self, x: Vector, z: Vector, u: Vector) -> tuple[Vector, Solve] | None:
        g, g_z = self._linearised(x, z, u)
        trial = self._linearised.inputs[1]
        for _ in range(60):
            solve = self._factorise(g_z)
            if solve is None:
                return None
            step = solve(g)
            size = step.dot(step)
            if size < _CONVERGED**2 * (1 + z.dot(z)):
                return z - step, solve
            if not size < HUGE:
                return None
            damping = 1.0
            while True:
                trial[:] = z - damping * step
                self._linearised.run()
                # Progress is judged by the next Newton step, which does not depend on how g is scaled.
                following = solve(g)
                if following.dot(following) < (1 - damping / 4) * size:
                    break
                damping /= 3
                if damping < 1e-3:
                    return None
            z = trial.copy()
        return None

    def _follow_from_anchor(self, x: Vector, u: Vector) -> tuple[Vector, Solve] | None:
        x0, z, u0 = self._unknowns.anchor
        done, stride = 0.0, 1.0
        for _ in range(40):
            share = min(1.0, done + stride)
            found = self._newton(x0 + share * (x - x0), z, u0 + share * (u - u0))
            if found is None or (stride > 0.2 and not self.within_bounds(found[0])):
                stride /= 3
                if stride < 1e-3:
                    break
            elif share == 1.0:
                return found
            else:
                z, done, stride = found[0], share, min(2 * stride, 0.19)
        return None

    def _at_fault(self, x: Vector, z: Vector, u: Vector) -> list[str]:
        misfit = np.nan_to_num(np.abs(self._linearised(x, z, u)[0]), nan=np.inf)
        return [self._unknowns.names[i] for i in np.argsort(-misfit) if misfit[i] >= 0.1 * misfit.max()]
