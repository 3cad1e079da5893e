"""`System`: the implicit equations that pass from one stage of the compiler to the next."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import casadi as ca
import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Vector
from idaes_estim.model.kernel import Kernel, jacobian, nonzeros
from idaes_estim.model.linear import to_scipy


@dataclass(frozen=True)
class System:
    """residual(v) = 0, with a value, a scale and bounds for each entry of v.

    The inputs, their rates of change, the parameters and the states are known; the rest are the unknowns.
    Stages only ever append variables, so a place in v keeps its meaning.
    """

    residual: ca.Function
    equations: list[str]
    names: list[str]
    values: Vector
    scale: Vector
    lower: Vector
    upper: Vector
    inputs: list[int] = field(default_factory=list)
    input_rates: list[int] = field(default_factory=list)
    input_tags: list[str] = field(default_factory=list)
    # What steps in a ramped input is its slope, so that is among the inputs. This leads from it to the value.
    # Both count as parameters too, since they are carried in x.
    ramps: dict[int, int] = field(default_factory=dict)
    # By a ramped input's number: the second and later derivatives of its slope, where the equations need any.
    higher_rates: dict[int, list[int]] = field(default_factory=dict)
    # For the same inputs: how far each state jumps when the slope changes by one.
    corner_jumps: dict[int, Vector] = field(default_factory=dict)
    parameters: list[int] = field(default_factory=list)
    clock: list[int] = field(default_factory=list)  # Time, if it is used. It counts as the last parameter.
    states: list[int] = field(default_factory=list)
    rate_of: dict[int, int] = field(default_factory=dict)  # For states, and for those that were states.

    @property
    def unknowns(self) -> Indices:
        return np.setdiff1d(np.arange(len(self.names)), self._outside + self.states)

    @property
    def _outside(self) -> list[int]:
        higher = [place for places in self.higher_rates.values() for place in places]
        return self.inputs + self.input_rates + higher + self.parameters

    @property
    def input_values(self) -> list[int]:
        """The places of the inputs as the user knows them."""
        return [self.ramps.get(place, place) for place in self.inputs]

    def mobility(self) -> Vector:
        """One for each state and unknown, and zero for what is given from outside."""
        mobility = np.ones(len(self.names))
        mobility[self._outside] = 0.0
        return mobility

    def rescaled(self, scale: Vector) -> "System":
        return replace(self, scale=scale)

    def pinned(self, places: list[int]) -> "System":
        """With an equation more for each of `places`, which holds it at its value."""
        if not places:
            return self
        v, residual = self.symbolic()
        pinned = ca.Function("pinned", [v], [ca.vertcat(residual, v[places] - self.values[places])])
        labels = [f"the value of {self.names[i]} at the start" for i in places]
        return replace(self, residual=pinned, equations=self.equations + labels)

    def symbolic(self) -> tuple[ca.SX, ca.SX]:
        v = ca.SX.sym("v", len(self.names))
        return v, self.residual(v)

    def linearize(self, values: Vector) -> tuple[Vector, sparse.csc_array]:
        """The residual, and its Jacobian in the unscaled variables."""
        kernel, pattern = _linearisation(self.residual)
        residual, entries = kernel(values)
        return residual.copy(), to_scipy(pattern, entries.copy())

    @cached_property
    def pattern(self) -> sparse.csr_array:
        pattern = _linearisation(self.residual)[1]
        return sparse.csr_array(to_scipy(pattern, np.ones(pattern.nnz())))


def _linearisation(residual: ca.Function) -> tuple[Kernel, ca.Sparsity]:
    """Kept on the function, so that systems which differ only in their numbers share it."""
    if "linearisation" not in residual.__dict__:
        v = ca.SX.sym("v", residual.size1_in(0))
        value = residual(v)
        derivatives = jacobian(value, v)
        residual.__dict__["linearisation"] = Kernel(v, [value, nonzeros(derivatives)]), derivatives.sparsity()
    return residual.__dict__["linearisation"]
