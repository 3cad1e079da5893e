"""A semi-explicit system of index one, and its machine code."""

from dataclasses import dataclass, fields
from typing import Any

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.model.kernel import jacobian
from idaes_estim.model.machine.equations import MachineFunction, built_once
from idaes_estim.model.merging import merged_function
from idaes_estim.model.newton import HUGE, Algebra
from idaes_estim.model.sparse_lu import Pattern
from idaes_estim.properties.ranges import blame_fluid, can_change_phase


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

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def function(self) -> ca.Function:
        """(x, z, u) -> (f, g)."""
        return merged_function("dae", [self.x, self.z, self.u], [self.f, self.g])

    def compile(self, *outputs: ca.SX) -> MachineFunction:
        """(w, u) -> the nonzeros of the outputs, where w is x followed by z."""
        return MachineFunction.of(ca.vertcat(self.x, self.z), self.u, *outputs)

    @built_once
    def rates(self) -> MachineFunction:
        """(w, u) -> f and g."""
        return self.compile(ca.densify(self.f), ca.densify(self.g))

    @built_once
    def algebra(self) -> Algebra | None:
        """None if there are no unknowns."""
        if not self.z.numel():
            return None
        g_z = jacobian(self.g, self.z)
        return Algebra(
            n_states=self.x.numel(),
            n_unknowns=self.z.numel(),
            n_inputs=self.u.numel(),
            linearised=self.compile(ca.densify(self.g), g_z),
            pattern=Pattern.to_factorise(g_z.sparsity()),
            lower=self.unknowns.lower,
            upper=self.unknowns.upper,
            anchor=np.concatenate(self.unknowns.anchor),
            kinked=can_change_phase(self.g),
        )

    def no_solution(self, x: Vector, z: Vector, u: Vector) -> EvaluationError:
        """The error for a failure of Newton's method from this guess. It names the equations furthest off."""
        misfit = np.nan_to_num(np.abs(self.rates(np.append(x, z), u)[self.f.numel() :]), nan=np.inf)
        at_fault = [self.unknowns.names[i] for i in np.argsort(-misfit) if misfit[i] >= 0.1 * misfit.max()]
        cause = blame_fluid(self.rates.function, [np.append(x, z), u])
        return EvaluationError(f"the equations for {listing(at_fault, 3)} have no solution{cause}")
