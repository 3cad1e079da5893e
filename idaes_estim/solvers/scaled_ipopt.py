"""One solve of a user's own model by the in-process Ipopt, with the model's scaling factors."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import Objective
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ComponentData
from pyomo.core.base.suffix import SuffixFinder

from idaes_estim.arrays import Vector
from idaes_estim.model.kernel import pick
from idaes_estim.solvers.ipopt import InProcessIpopt
from idaes_estim.solvers.nlp import Iterate, Program, Symbolic, active

_FEASIBLE = 1e-6


@dataclass(frozen=True)
class Scaling:
    """What the variables, the rows and the objective are multiplied by."""

    x: Vector
    rows: Vector
    objective: float


def user_scaling(block: BlockData, program: Program) -> Scaling:
    """From the Suffixes called `scaling_factor`."""
    finder = SuffixFinder("scaling_factor", default=1.0)

    def factors(items: list[ComponentData]) -> Vector:
        return np.array([abs(finder.find(item) or 1.0) for item in items], dtype=float)

    objective = float(factors(active(block, Objective)).prod())
    return Scaling(factors(program.variables), factors(program.rows), objective)


def solve_scaled(
    program: Program, guess: Iterate, options: dict[str, Any], scaling: Scaling | None
) -> tuple[Iterate, str]:
    """The last iterate, in the model's own units, and Ipopt's status."""
    scaling = scaling or Scaling(np.ones(len(guess.x)), np.ones(len(program.rows)), 1.0)
    problem = program.symbolic.function()
    # A row of fixed variables alone would use up a degree of freedom.
    varies = np.zeros(len(program.rows), dtype=bool)
    varies[problem.jac_sparsity(1, 0).row()] = True
    g = np.array(problem(guess.x, program.data)[1].nonzeros())
    holds = np.where(program.equalities, np.abs(g), g) * scaling.rows < _FEASIBLE
    if not (holds | varies).all() or (program.lower > program.upper).any():
        return guess, "Infeasible_Problem_Detected"
    if not program.variables:
        return guess, "Solve_Succeeded"

    rows = np.flatnonzero(varies)
    x, p, cost, every_row = program.symbolic
    if (scaling.x != 1).any():
        cost, every_row = problem(x / scaling.x, p)
    scaled, kept = copy(program), pick(every_row, rows) * ca.DM(scaling.rows[rows])
    vars(scaled)["symbolic"] = Symbolic(x, p, scaling.objective * cost, kept)
    scaled.lower, scaled.upper = program.lower * scaling.x, program.upper * scaling.x
    scaled.equalities = program.equalities[rows]
    per_row, per_bound = scaling.rows[rows] / scaling.objective, scaling.x / scaling.objective
    solver = InProcessIpopt(scaled, options)
    found = solver(
        Iterate(guess.x * scaling.x, guess.on_rows[rows] / per_row, guess.on_bounds / per_bound)
    ).iterate
    on_rows = np.zeros(len(program.rows))
    on_rows[rows] = found.on_rows * per_row
    return Iterate(found.x / scaling.x, on_rows, found.on_bounds * per_bound), solver.status
