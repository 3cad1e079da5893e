"""The in-process Ipopt as a Pyomo solver, for users' own `solve()` and for IDAES's initialisers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import casadi as ca
import numpy as np
from pyomo.common.config import ConfigDict
from pyomo.common.log import LoggingIntercept
from pyomo.core import Suffix
from pyomo.opt import SolverFactory, SolverResults, SolverStatus, TerminationCondition

from idaes_estim.errors import FlowsheetError, listing
from idaes_estim.solvers.ipopt import InProcessIpopt
from idaes_estim.solvers.nlp import Program

_NAMES = ("ipopt", "ipopt_v2")
_ENDINGS = {
    "Infeasible_Problem_Detected": TerminationCondition.infeasible,
    "Diverging_Iterates": TerminationCondition.unbounded,
    "Maximum_Iterations_Exceeded": TerminationCondition.maxIterations,
    "Maximum_CpuTime_Exceeded": TerminationCondition.maxTimeLimit,
    "Maximum_WallTime_Exceeded": TerminationCondition.maxTimeLimit,
}


class BuiltinIpopt:
    """Has the parts of Pyomo's solver interface that IDAES and most scripts use."""

    name = "ipopt"

    def __init__(self, options: Mapping[str, Any] | None = None, **_: Any) -> None:
        self.options = ConfigDict(implicit=True)
        self.options.set_value(dict((options or {}).items()))
        # IDAES sets options of the .nl writer here. No file is written, so they have no effect.
        self.config = ConfigDict(implicit=True)
        self.config.declare("writer_config", ConfigDict(implicit=True))

    def __enter__(self) -> "BuiltinIpopt":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def available(self, exception_flag: bool = True) -> bool:
        return True

    def license_is_valid(self) -> bool:
        return True

    def solve(
        self, block: Any, tee: bool = False, options: Any = None, timelimit: float | None = None, **other: Any
    ) -> SolverResults:
        program = Program(block)
        integers = [variable.name for variable in program.variables if not variable.is_continuous()]
        if integers:
            raise FlowsheetError(
                f"Ipopt cannot solve for the integer variables {listing(integers)}. Fix them."
            )
        given = {**self.options.value(), **(options or {}), **other.get("solver_options", {})}
        chosen = {name: value for name, value in given.items() if not _needs_executable(name, value)}
        chosen = {"print_level": 5 if tee else 0, "honor_original_bounds": "no"} | chosen
        if timelimit is not None:
            chosen["max_wall_time"] = timelimit
        if program.variables:
            solver = InProcessIpopt(program, chosen)
            outcome = solver(program.stored())
            solved, status = not outcome.failure, solver.status
            if other.get("load_solutions", True) and np.isfinite(outcome.iterate.x).all():
                program.write(outcome.iterate.x, np.arange(0))
                _write_duals(block, program, outcome.iterate.on_rows)
        else:
            g = np.array(ca.Function("g", [program.p], [program.g])(program.data).nonzeros())
            solved = bool((np.where(program.equalities, np.abs(g), g) < 1e-6).all())
            status = "Solve_Succeeded" if solved else "Infeasible_Problem_Detected"
        results = SolverResults()
        results.solver.status = SolverStatus.ok if solved else SolverStatus.warning
        ending = _ENDINGS.get(status, TerminationCondition.error)
        results.solver.termination_condition = TerminationCondition.optimal if solved else ending
        results.solver.message = f"Ipopt: {status.replace('_', ' ')}"
        return results


def _needs_executable(name: str, value: Any) -> bool:
    """IDAES asks for HSL's linear solvers, which the wheel lacks, and for options of the AMPL interface."""
    hsl = name.startswith(("ma27_", "ma57_", "ma77_", "ma86_", "ma97_", "OF_ma"))
    return hsl or (name == "linear_solver" and value != "mumps") or name in ("halt_on_ampl_error", "wantsol")


def _write_duals(block: Any, program: Program, multipliers: np.ndarray) -> None:
    suffix = block.component("dual")
    if isinstance(suffix, Suffix) and suffix.import_enabled():
        suffix.clear()
        for constraint, side, multiplier in zip(
            program.rows, program.sides, multipliers.tolist(), strict=True
        ):
            suffix[constraint] = suffix.get(constraint, 0.0) - program.sense * side * multiplier


def is_installed(name: str) -> bool:
    # Pyomo logs a warning for each solver that it cannot find.
    with LoggingIntercept(module="pyomo"):
        return bool(SolverFactory(name).available(exception_flag=False))


@contextmanager
def builtin_ipopt() -> Iterator[None]:
    """Within it, Pyomo's "ipopt" and "ipopt_v2" are the in-process Ipopt, unless an executable is installed.

    >>> with ie.builtin_ipopt():
    ...     m.fs.unit.initialize()
    ...     get_solver().solve(m)
    """
    import idaes.core.solvers  # noqa: F401  It registers IDAES's own wrappers, which must come first.

    missing = {
        name: (SolverFactory.get_class(name), SolverFactory.doc(name))
        for name in _NAMES
        if not is_installed(name)
    }
    try:
        for name in missing:
            SolverFactory.unregister(name)
            SolverFactory.register(name, doc="Ipopt, in-process, from the CasADi wheel")(BuiltinIpopt)
        yield
    finally:
        for name, (original, doc) in missing.items():
            SolverFactory.unregister(name)
            SolverFactory.register(name, doc=doc)(original)
