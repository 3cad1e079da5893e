"""Calling a solver through either of Pyomo's interfaces: the classic one, or `pyomo.contrib.solver`."""

from collections.abc import Mapping
from typing import Any

from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.results import Results, SolutionStatus
from pyomo.opt import check_optimal_termination


def solve_arguments(solver: Any, options: Mapping[str, Any], time_limit: float | None) -> dict[str, Any]:
    if isinstance(solver, SolverBase) and not isinstance(solver, LegacySolverWrapper):
        arguments = {"solver_options": dict(options), "raise_exception_on_nonoptimal_result": False}
        return arguments | {"load_solutions": True} | ({"time_limit": time_limit} if time_limit else {})
    return {"options": dict(options)} | ({"timelimit": time_limit} if time_limit else {})


def failure_of(results: Any) -> str:
    """Empty if the solver converged."""
    if isinstance(results, Results):
        return "" if results.solution_status == SolutionStatus.optimal else results.termination_condition.name
    return "" if check_optimal_termination(results) else str(results.solver.termination_condition)
