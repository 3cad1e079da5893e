"""The compiled model over a horizon, as a pyomo.dae model. MHE and NMPC add their own parts to it.

Each interval between samples has a time of its own that runs from 0 to 1, so that intervals can differ in
length and the state can be disturbed between them. States and unknowns are scaled as in the compiled model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.dae import ContinuousSet, DerivativeVar

from idaes_estim.arrays import Indices
from idaes_estim.compiler.elements import Term
from idaes_estim.horizon.to_pyomo import Replay
from idaes_estim.horizon.tree import Tree
from idaes_estim.model.chart import Chart
from idaes_estim.model.dae import Unknowns
from idaes_estim.model.ramps import jump_ends
from idaes_estim.model.readout import Readout

# A bound on an unknown is there to choose a root, and must not make the problem infeasible.
_BOUND_MARGIN = 0.02

# The inputs over a part of an interval, and its length in samples.
Part = tuple[list[Term], Any]


@dataclass(frozen=True)
class Scheme:
    """Radau collocation with `points` in each element, or backward differences if `points` is 0."""

    points: int
    elements: int
    rounds_roots: bool = False

    def apply(self, model: BlockData, time: ContinuousSet) -> None:
        if self.points:
            options = {"ncp": self.points, "scheme": "LAGRANGE-RADAU"}
            pyo.TransformationFactory("dae.collocation").apply_to(
                model, wrt=time, nfe=self.elements, **options
            )
        else:
            pyo.TransformationFactory("dae.finite_difference").apply_to(model, wrt=time, nfe=self.elements)


def numbers(*sets: Any, value: float = 0.0) -> Any:
    """A Param that is set anew for each solve."""
    return pyo.Param(*sets, initialize=value, mutable=True, within=pyo.Reals)


class Transcription:
    """`model.state[k, i]` is the state at sample k, and `ends[k]` where interval k leads from it.

    Add the inputs and call `collocate`. Then tie each end to the next state. On a `Tree` the samples are its
    nodes, and interval k leads from its parent to sample k + 1.
    """

    def __init__(self, name: str, chart: Chart, length: int | Tree, scheme: Scheme) -> None:
        self.tree = length if isinstance(length, Tree) else Tree(length)
        length = self.tree.n_intervals
        self.chart, self.model = chart, pyo.ConcreteModel(name=name)
        self._scheme = scheme
        self.definitions: list[tuple[Any, Any]] = []
        # Variables with the equations that determine them, and the node that they lead to or belong to.
        self.implied: list[tuple[Any, Any, int]] = []
        self.ends: list[list[Term]] = []
        self.observed: dict[str, Indices] = {}  # The places in z of the unknowns that each observation needs.
        m = self.model
        m.samples, m.intervals = pyo.RangeSet(0, length), pyo.RangeSet(0, length - 1)
        m.entries = pyo.Set(initialize=range(len(chart.states)))
        m.tau = ContinuousSet(bounds=(0, 1))
        self._systems = {"path": chart.dynamics[0]}
        if chart.jumps.any():
            self._systems = {"jump": chart.jump[0]} | self._systems
        for part, dae in self._systems.items():
            # Parameters do not move within an interval, so they need no variables there.
            moving = pyo.Set(initialize=[i for i in range(dae.x.numel()) if not dae.f[i].is_zero()])
            anchor = dae.unknowns.anchor[0]
            m.add_component(f"{part}_entries", moving)
            path = pyo.Var(m.intervals, m.tau, moving, initialize=lambda m, k, t, i, *, x=anchor: float(x[i]))
            m.add_component(part, path)
            m.add_component(f"{part}_rate", DerivativeVar(path, wrt=m.tau, initialize=0.0))
        scheme.apply(m, m.tau)
        m.nodes = pyo.Set(initialize=list(m.tau)[1:])
        m.state = pyo.Var(m.samples, m.entries, initialize=lambda m, k, i: float(chart.anchor.x[i]))

    def state(self, k: int) -> list[Term]:
        return [self.model.state[k, i] for i in self.model.entries]

    def later(self, component: str, k: int) -> int:
        """The first index of the member that stands for member k one sample later, if there is one."""
        tree, by_interval = self.tree, component.startswith(tuple(self._systems))
        if tree.is_chain:
            return k + 1
        node = k + by_interval
        return int(tree.successors[node]) - by_interval if 0 <= node < tree.n_decisions else k

    def collocate(
        self,
        held: Callable[[int], list[Term]],
        span: Callable[[int], Term],
        start: Callable[[int], list[Term]] | None = None,
        split: Callable[[int], list[Part]] | None = None,
    ) -> None:
        """`held(k)` is the input over interval k, or before the first if k is -1. `span(k)` is in samples.

        `start(k)` is where the interval begins, by default at its parent's state. Where inputs switch within
        it, `split(k)` gives its parts, which share the elements equally.
        """
        self._held, parents = held, self.tree.parents.tolist()
        intervals = range(len(parents))
        starts = [start(k) if start else self.state(parents[k]) for k in intervals]
        if "jump" in self._systems:
            ramps = self.chart.ramps
            ends = (jump_ends(ramps, starts[k], held(parents[k] - 1), held(k), span(k)) for k in intervals)
            changes = [before + after for before, after in ends]
            jumps = self._add("jump", [[*s, 0.0] for s in starts], [[(change, 1.0)] for change in changes])
            starts = [end[:-1] for end in jumps]
        self.ends = self._add(
            "path", starts, [split(k) if split else [(held(k), span(k))] for k in intervals]
        )

    def _add(self, part: str, starts: list[list[Term]], courses: list[list[Part]]) -> list[list[Term]]:
        m, dae = self.model, self._systems[part]
        path, rate, moving = (m.component(part + suffix) for suffix in ("", "_rate", "_entries"))
        unknown, unknowns = self._unknowns(f"{part}_unknown", dae.unknowns, m.intervals, m.nodes)
        begins, balance, algebra = (
            self._add_constraint(f"{part}_{name}", *sets)
            for name, sets in (
                ("start", (m.intervals, moving)),
                ("balance", (m.intervals, m.nodes, moving)),
                ("algebra", (m.intervals, m.nodes, unknowns)),
            )
        )
        equations, discretisation = (
            Replay(m, [dae.x, dae.z, dae.u], [dae.f, dae.g]),
            m.component(f"{part}_rate_disc_eq"),
        )
        if self._scheme.rounds_roots:
            equations.round_roots(*dae.unknowns.anchor)
        ends = []
        for k, (start, course) in enumerate(zip(starts, courses, strict=True)):
            for i in moving:
                begins[k, i] = path[k, 0, i] - start[i] == 0
                self.definitions.append((path[k, 0, i], begins[k, i]))
            for t in m.nodes:
                x = [path[k, t, i] if i in moving else value for i, value in enumerate(start)]
                inputs, span = course[ceil(t * len(course) - 1e-4) - 1]  # Pyomo rounds t to six digits.
                f, g = equations(x, [unknown[k, t, j] for j in unknowns], inputs)
                for i in moving:
                    balance[k, t, i] = rate[k, t, i] == len(course) * span * f[i]
                    self.definitions.append((rate[k, t, i], discretisation[k, t, i]))
                    self.implied.append((path[k, t, i], balance[k, t, i], k + 1))
                for j in unknowns:
                    algebra[k, t, j] = g[j] == 0
                    self.implied.append((unknown[k, t, j], algebra[k, t, j], k + 1))
            ends.append(x)
        return ends

    def observe(self, name: str, readout: Readout, samples: Sequence[int]) -> dict[int, list[Term]]:
        """The quantities at those samples, each read just before the input changes."""
        m, y = self.model, self.chart.express(readout.quantities)
        dae, self.observed[name] = self.chart.subsystem(y, dynamics=False)
        unknown, unknowns = self._unknowns(f"{name}_unknown", dae.unknowns, samples)
        algebra = self._add_constraint(f"{name}_algebra", samples, unknowns)
        replay, values = Replay(m, [dae.x, dae.z, dae.u], [y, dae.g]), {}
        for k in samples:
            values[k], g = replay(self.state(k), [unknown[k, j] for j in unknowns], self._held(k - 1))
            for j in unknowns:
                algebra[k, j] = g[j] == 0
                self.implied.append((unknown[k, j], algebra[k, j], k))
        return values

    def _unknowns(self, name: str, unknowns: Unknowns, *sets: Any) -> tuple[Any, range]:
        start, places = unknowns.anchor[1], range(len(unknowns.names))
        lower, upper = unknowns.lower - _BOUND_MARGIN, unknowns.upper + _BOUND_MARGIN
        variable = pyo.Var(
            *sets,
            places,
            initialize=lambda m, *index: float(start[index[-1]]),
            bounds=lambda m, *index: (float(lower[index[-1]]), float(upper[index[-1]])),
        )
        self.model.add_component(name, variable)
        return variable, places

    def _add_constraint(self, name: str, *sets: Any) -> Any:
        self.model.add_component(name, pyo.Constraint(*sets))
        return self.model.component(name)
