"""An iterate as Pyomo's solver interface shows it: results, values and Suffixes of multipliers."""

import numpy as np
from pyomo.common.collections import ComponentMap
from pyomo.core import Suffix, SymbolMap
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ComponentData
from pyomo.core.base.label import NumericLabeler
from pyomo.opt import Solution, SolverResults, SolverStatus, TerminationCondition

from idaes_estim.solvers.nlp import Iterate, Program

_TERMINATIONS = {
    "Solve_Succeeded": (TerminationCondition.optimal, "Optimal Solution Found"),
    "Solved_To_Acceptable_Level": (TerminationCondition.optimal, "Solved To Acceptable Level."),
    "Feasible_Point_Found": (TerminationCondition.optimal, "Found feasible point for square problem."),
    "Infeasible_Problem_Detected": (
        TerminationCondition.infeasible,
        "Converged to a locally infeasible point.",
    ),
    "Diverging_Iterates": (TerminationCondition.unbounded, "Iterates diverging; problem might be unbounded."),
    "Maximum_Iterations_Exceeded": (
        TerminationCondition.maxIterations,
        "Maximum Number of Iterations Exceeded.",
    ),
    "Maximum_CpuTime_Exceeded": (TerminationCondition.maxTimeLimit, "Maximum CPU Time Exceeded."),
    "Maximum_WallTime_Exceeded": (TerminationCondition.maxTimeLimit, "Maximum Wallclock Time Exceeded."),
}


def results_of(program: Program, found: Iterate, status: str, seconds: float) -> SolverResults:
    termination, message = _TERMINATIONS.get(status, (TerminationCondition.error, status.replace("_", " ")))
    results = SolverResults()
    solved = termination == TerminationCondition.optimal
    results.solver.status = SolverStatus.ok if solved else SolverStatus.warning
    results.solver.termination_condition = termination
    results.solver.message = f"Ipopt: {message}"
    results.solver.time = seconds
    results.problem.number_of_variables = len(found.x)
    results.problem.number_of_constraints = len({id(row) for row in program.rows})
    return results


def starting_point(block: BlockData, program: Program) -> Iterate:
    """The stored values, with the multipliers that the model exports for a warm start."""
    guess = program.stored()
    duals = _exported(block, "dual", program.rows) * -program.sense * np.array(program.sides)
    on_bounds = np.add(
        *(_exported(block, name, program.variables) for name in ("ipopt_zL_in", "ipopt_zU_in"))
    )
    return Iterate(
        guess.x, np.where(program.equalities, duals, np.fmax(duals, 0)), -program.sense * on_bounds
    )


def _exported(block: BlockData, name: str, items: list[ComponentData]) -> np.ndarray:
    suffix = block.component(name)
    known = suffix if isinstance(suffix, Suffix) and suffix.export_enabled() else ComponentMap()
    return np.array([known.get(item, 0.0) for item in items], dtype=float)


def _multipliers(program: Program, found: Iterate) -> dict[str, ComponentMap]:
    """By the name of their Suffix, with AMPL's signs."""
    suffixes = {name: ComponentMap() for name in ("dual", "rc", "ipopt_zL_out", "ipopt_zU_out")}
    duals = suffixes["dual"]
    for constraint, side, multiplier in zip(program.rows, program.sides, found.on_rows.tolist(), strict=True):
        duals[constraint] = duals.get(constraint, 0.0) - program.sense * side * multiplier
    for variable, multiplier in zip(program.variables, found.on_bounds.tolist(), strict=True):
        suffixes["rc"][variable] = -program.sense * multiplier
        if variable.has_lb():
            suffixes["ipopt_zL_out"][variable] = -program.sense * min(multiplier, 0.0)
        if variable.has_ub():
            suffixes["ipopt_zU_out"][variable] = -program.sense * max(multiplier, 0.0)
    return suffixes


def load_solution(block: BlockData, program: Program, found: Iterate) -> None:
    program.write(found.x, np.arange(0))
    wanted = [s for s in block.component_objects(Suffix, descend_into=False) if s.import_enabled()]
    multipliers = _multipliers(program, found) if wanted else {}
    for suffix in wanted:
        if suffix.local_name in multipliers:
            suffix.clear()
            suffix.update(multipliers[suffix.local_name])


def store_solution(results: SolverResults, program: Program, found: Iterate) -> None:
    """For `model.solutions.load_from(results)`."""
    solution, symbols = Solution(), SymbolMap(NumericLabeler("x"))
    for variable, value in zip(program.variables, found.x.tolist(), strict=True):
        solution.variable[symbols.getSymbol(variable)] = {"Value": value}
    for name, multipliers in _multipliers(program, found).items():
        for item, multiplier in multipliers.items():
            if name == "dual":
                solution.constraint[symbols.getSymbol(item)] = {"Dual": multiplier}
            else:
                solution.variable[symbols.getSymbol(item)][name] = multiplier
    results.solution.insert(solution)
    results._smap = symbols
