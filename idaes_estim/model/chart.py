"""The model written in one choice of states, and a point in those coordinates."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import casadi as ca
import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Mask, Vector
from idaes_estim.model.dae import Dae, Unknowns
from idaes_estim.model.kernel import jacobian, pick
from idaes_estim.model.linear import to_scipy
from idaes_estim.model.machine.equations import BUILDING, MachineFunction, built_once
from idaes_estim.model.ramps import Ramp
from idaes_estim.properties.ranges import blame_fluid, vapour_fractions
from idaes_estim.records import stored_as

Built = TypeVar("Built")


def reachable(graph: sparse.sparray, seeds: Mask) -> Mask:
    """The seeds, and every j with a path of entries graph[i, j] from one."""
    rows = sparse.csr_array(graph)
    seen, frontier = seeds.copy(), list(np.flatnonzero(seeds))
    while frontier:
        i = frontier.pop()
        fresh = [j for j in rows.indices[rows.indptr[i] : rows.indptr[i + 1]] if not seen[j]]
        seen[fresh] = True
        frontier += fresh
    return seen


def incidence(expression: ca.SX, variables: ca.SX) -> sparse.csr_array:
    """Ones where an entry of `expression` contains a variable."""
    pattern = ca.jacobian_sparsity(expression, variables)
    return sparse.csr_array(to_scipy(pattern, np.ones(pattern.nnz())))


@dataclass(eq=False)
class Chart:
    """A semi-explicit form of the flowsheet. Most flowsheets need only one.

    x holds the states and then the parameters, each divided by its `scale`. Equation i of g belongs to
    unknown i of z. `states` and `dependent` are places among the flowsheet's `variables`.
    """

    equations: ca.Function  # (x, z, u, du/dt) -> (f, g)
    variables: ca.Function  # (x, z, u) -> every variable of the flowsheet
    unknowns: Unknowns
    states: Indices
    scale: Vector
    unknown_places: Indices  # Those past the flowsheet's variables are derivatives that the compiler added.
    unknown_scale: Vector
    dependent: Indices  # Differentiated variables that follow from the states.
    jumps: Mask  # The inputs whose change moves the states at once.
    ramps: tuple[Ramp, ...] = ()
    cache: dict[Any, Any] = field(default_factory=dict)  # Machine code, which cannot be copied.

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"cache": {}}

    def built(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """The entry of the cache, which is built once whatever the threads."""
        if key not in self.cache:
            with BUILDING:
                if key not in self.cache:
                    self.cache[key] = build()
        return self.cache[key]

    @built_once
    def symbols(self) -> tuple[ca.SX, ca.SX, ca.SX]:
        x, z, u = (ca.SX.sym(name, self.equations.size1_in(i)) for i, name in enumerate("xzu"))
        return x, z, u

    @built_once
    def _held(self) -> tuple[ca.SX, ca.SX]:
        """f and g while the inputs are held."""
        return self.equations(*self.symbols, ca.SX.zeros(len(self.jumps)))

    @property
    def anchor(self) -> "Point":
        return Point(self, *self.unknowns.anchor)

    def guess_unknowns(self, values: Vector) -> Vector:
        """A guess at z from values of the flowsheet's variables."""
        z, known = self.unknowns.anchor[1].copy(), self.unknown_places < len(values)
        z[known] = values[self.unknown_places[known]] / self.unknown_scale[known]
        return z

    def blame_fluid(self, x: Vector, z: Vector, u: Vector) -> str:
        """The end of a message about a failure here, if a fluid has left its range."""
        held = np.zeros(self.equations.nnz_in(3))
        return blame_fluid(self.equations, [x, z, u, held]) or blame_fluid(self.variables, [x, z, u])

    @built_once
    def _vapour_fractions(self) -> MachineFunction | None:
        function = vapour_fractions(self.equations)
        return None if function is None else MachineFunction(function)

    @property
    def can_change_phase(self) -> bool:
        return self._vapour_fractions is not None

    def crosses_saturation(self, points: Iterable["Point"]) -> bool:
        """Whether a fluid is liquid, wet or dry at one of these solved points, and not so at another."""
        return self.can_change_phase and bool(np.ptp([self.phases(p) for p in points], axis=0).any())

    def phases(self, point: "Point") -> Vector:
        """For each fluid at a solved point: 0 if it is liquid, 1 if wet and 2 if dry."""
        if (fractions := self._vapour_fractions) is None:
            return np.empty(0)
        values = fractions(np.concatenate([point.x, point.z, point.u, np.zeros(len(self.jumps))]))
        return np.sign(values) + (values >= 1)

    def is_at_saturation(self, point: "Point") -> bool:
        """Whether a slight change of its unknowns would take a fluid across its saturation line."""
        move = 1e-3 * np.cos(np.arange(len(point.z)))
        return self.crosses_saturation(replace(point, z=point.z + sign * move) for sign in (-1, 1))

    def express(self, quantities: ca.Function) -> ca.SX:
        """A function of the flowsheet's variables, in this chart's symbols."""
        return ca.densify(quantities(self.variables(*self.symbols)))

    def subsystem(self, also: ca.SX | None = None, dynamics: bool = True) -> tuple[Dae, Indices]:
        """The system with only those unknowns that f, or `also`, needs, and their places in z."""
        (x, z, u), (f, g) = self.symbols, self._held
        f = f if dynamics else ca.SX(0, 1)
        kept = self._needed(f if also is None else ca.vertcat(f, also), g)
        # Readouts that need the same unknowns share a system, and so its machine code.
        return self.built(
            ("subsystem", dynamics, kept.tobytes()),
            lambda: (Dae(x, pick(z, kept), u, f, pick(g, kept), self._some_unknowns(kept)), kept),
        )

    @built_once
    def dynamics(self) -> tuple[Dae, Indices]:
        return self.subsystem()

    @built_once
    def jump(self) -> tuple[Dae, Indices]:
        """The path of the states while the inputs change in no time, and the places in z that it uses.

        Its states are x and then s, which runs from 0 to 1. Its inputs are u before, and then u after.
        Its unknowns are those of z, and then their derivatives in du/dt along the change.
        """
        x, z, u = self.symbols
        rate, before, after = (ca.SX.sym(name, u.numel()) for name in ("rate", "before", "after"))
        f, g = self.equations(x, z, u, rate)
        kept = self._needed(f, g)
        z, g, s, z_rates = pick(z, kept), pick(g, kept), ca.SX.sym("s"), ca.SX.sym("z_rates", len(kept))
        direction = ca.vertcat(z_rates, after - before)
        moved_f, moved_g = (jacobian(part, ca.vertcat(z, rate)) @ direction for part in (f, g))
        f, g = ca.substitute(
            [ca.densify(ca.vertcat(moved_f, 1)), ca.densify(ca.vertcat(g, moved_g))],
            [u, rate],
            [before + s * (after - before), ca.SX.zeros(u.numel())],
        )
        own, free = self._some_unknowns(kept), np.full(len(kept), np.inf)
        x0, z0, u0 = own.anchor
        anchor = np.append(x0, 0.0), np.append(z0, 0 * z0), np.append(u0, u0)
        unknowns = Unknowns(own.names * 2, np.append(own.lower, -free), np.append(own.upper, free), anchor)
        return Dae(ca.vertcat(x, s), ca.vertcat(z, z_rates), ca.vertcat(before, after), f, g, unknowns), kept

    def _needed(self, expression: ca.SX, g: ca.SX) -> Indices:
        z = self.symbols[1]
        return np.flatnonzero(reachable(incidence(g, z), incidence(expression, z).sum(axis=0) > 0))

    def _some_unknowns(self, kept: Indices) -> Unknowns:
        every, (x, z, u) = self.unknowns, self.unknowns.anchor
        return Unknowns([every.names[i] for i in kept], every.lower[kept], every.upper[kept], (x, z[kept], u))


@stored_as("point")
@dataclass(slots=True, eq=False)
class Point:
    """Where the plant is, and the input that it came there with. Treat it as immutable.

    z and the integrator's `step` size are only first guesses. They travel with the point so that a step
    depends on its arguments alone, and can be repeated exactly.

    Example::

        ahead = self.model.step(point.moved_to(point.x + correction), u, dt)
    """

    chart: Chart
    x: Vector
    z: Vector
    u: Vector
    step: float = 1.0

    def moved_to(self, x: Vector) -> "Point":
        return Point(self.chart, x, self.z, self.u, self.step)

    def with_unknowns(self, places: Indices, values: Vector) -> "Point":
        z = self.z.copy()
        z[places] = values
        return Point(self.chart, self.x, z, self.u, self.step)
