"""The in-process Ipopt as a Pyomo solver, for users' own `solve()` and for IDAES's initialisers."""

import logging
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
from pyomo.common.collections import Bunch
from pyomo.common.config import ConfigDict
from pyomo.common.log import LoggingIntercept
from pyomo.core.base.block import BlockData
from pyomo.opt import SolverFactory, SolverResults

from idaes_estim.errors import FlowsheetError, listing
from idaes_estim.properties.pyomo_functions import builtin_properties, needs_builtin_functions
from idaes_estim.properties.ranges import states_out_of_range
from idaes_estim.solvers.nlp import Program
from idaes_estim.solvers.pyomo_results import load_solution, results_of, starting_point, store_solution
from idaes_estim.solvers.scaled_ipopt import solve_scaled, user_scaling
from idaes_estim.solvers.watertap import watertap_without_pynumero

_log = logging.getLogger(__name__)

# The executable's other names for Ipopt's options.
_ALIASES = {"outlev": "print_level", "maxit": "max_iter"}
# HSL's linear solvers are not in the wheel, and there is no AMPL interface.
_HSL = ("ma27_", "ma28_", "ma57_", "ma77_", "ma86_", "ma97_")
_NEED_EXECUTABLE = ("halt_on_ampl_error", "wantsol", "linear_solver", "linear_system_scaling", "hsllib")


class BuiltinIpopt:
    """Stands in for `SolverFactory("ipopt")`."""

    name = "ipopt"
    _scales_model = False

    def __init__(self, options: Any = None, solver_options: Any = None, **other: Any) -> None:
        self.options = _as_dict(options) | _as_dict(solver_options)
        # Of the options of the .nl writer only `scale_model` matters, since no file is written.
        self.config = ConfigDict(implicit=True)
        self.config.declare("writer_config", ConfigDict(implicit=True))
        self.config.writer_config.set_value(
            {"scale_model": self._scales_model} | _as_dict(other.get("writer_config"))
        )

    @property
    def options(self) -> Bunch:
        return self._options

    @options.setter
    def options(self, options: Any) -> None:
        self._options = Bunch(**_as_dict(options))

    def set_options(self, options: Any) -> None:
        self.options = _as_dict(self.options) | _as_dict(options)

    def __enter__(self) -> "BuiltinIpopt":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def available(self, exception_flag: bool = True) -> bool:
        return True

    def license_is_valid(self) -> bool:
        return True

    def warm_start_capable(self) -> bool:
        return False

    def version(self) -> tuple[int, ...]:
        """The series that CasADi's wheels carry."""
        return 3, 14

    def solve(
        self, model: BlockData, tee: bool = False, load_solutions: bool = True, **other: Any
    ) -> SolverResults:
        """Also `options`, `options_string`, `solver_options`, `timelimit`, `logfile`, `writer_config`."""
        started = perf_counter()
        program = Program(model)
        integers = [variable.name for variable in program.variables if not variable.is_continuous()]
        if integers:
            raise FlowsheetError(
                f"Ipopt cannot solve for the integer variables {listing(integers)}. Fix them."
            )
        options = self._ipopt_options(tee, other)
        writer = self.config.writer_config.value() | _as_dict(other.get("writer_config"))
        by_user = options.get("nlp_scaling_method") == "user-scaling"
        if by_user:
            options["nlp_scaling_method"] = "none"
        scaling = user_scaling(model, program) if by_user or writer.get("scale_model") else None
        found, status = solve_scaled(program, starting_point(model, program), options, scaling)
        # Ipopt may pass outside a fluid's range on its way, but what it finds there is no solution.
        problem = program.symbolic.function()
        outside = states_out_of_range(problem, [found.x, program.data])
        results = results_of(
            program, found, "Infeasible_Problem_Detected" if outside else status, perf_counter() - started
        )
        if outside:
            results.solver.message = f"Ipopt stopped where {outside[0]}"
            _log.warning("%s: %s", model.name, results.solver.message)
        if np.isfinite(found.x).all():
            if load_solutions:
                load_solution(model, program, found)
            else:
                store_solution(results, program, found)
        return results

    def _ipopt_options(self, tee: bool, arguments: Mapping[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"honor_original_bounds": "no"}
        for given in (self.options, *map(arguments.get, ("options", "solver_options", "options_string"))):
            for name, value in _as_dict(given).items():
                name = name.removeprefix("OF_")
                if value is not None and name not in _NEED_EXECUTABLE and not name.startswith(_HSL):
                    options[_ALIASES.get(name, name)] = _typed(value)
        if arguments.get("timelimit"):
            options["max_wall_time"] = arguments["timelimit"]
        if arguments.get("logfile"):
            options["output_file"] = str(arguments["logfile"])
        level = options.get("print_level", 5)
        if "output_file" in options:
            options.setdefault("file_print_level", level)
        # The executable's output is shown only with `tee`.
        return options | {"print_level": level if tee else 0}


class BuiltinIpoptV2(BuiltinIpopt):
    """Stands in for `SolverFactory("ipopt_v2")`, which applies the model's scaling factors by default."""

    name = "ipopt_v2"
    _scales_model = True


_STAND_INS = {solver.name: solver for solver in (BuiltinIpopt, BuiltinIpoptV2)}


def _as_dict(options: Any) -> dict[str, Any]:
    """From a mapping, a ConfigDict, or text such as "tol=1e-6 max_iter=50"."""
    if not isinstance(options, str):
        return dict((options or {}).items())
    words = shlex.split(options.replace("=", " "))
    if len(words) % 2:
        raise FlowsheetError(f"Ipopt's options must be written as name=value, not as {options!r}.")
    return dict(zip(words[::2], words[1::2], strict=True))


def _typed(value: Any) -> Any:
    """The executable reads every value as text, while CasADi wants each in its own type."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(str(value))
    return str(value)


def is_installed(name: str) -> bool:
    # Pyomo logs a warning for each solver that it cannot find.
    with LoggingIntercept(module="pyomo"):
        return bool(SolverFactory(name).available(exception_flag=False))


@contextmanager
def builtin_ipopt() -> Iterator[None]:
    """Within it, IDAES builds, initialises and solves flowsheets with none of its compiled extensions.

    Pyomo's "ipopt" and "ipopt_v2" are the in-process Ipopt, unless an executable is installed. IDAES's
    property functions (steam and the other Helmholtz fluids, the cubic roots and `cbrt`) are this package's
    own, unless their libraries are installed. A model that uses ours is always solved in the process, and
    keeps them afterwards. Everything else is restored on leaving.

    >>> with ie.builtin_ipopt():
    ...     m.fs.unit.initialize()
    ...     get_solver().solve(m)
    """
    import idaes.core.solvers  # noqa: F401  It registers IDAES's own wrappers, which must come first.

    with ExitStack() as changes:
        for name, stand_in in _STAND_INS.items():
            original, doc = SolverFactory.get_class(name), SolverFactory.doc(name)
            if issubclass(original, BuiltinIpopt):
                continue
            if is_installed(name):
                changes.enter_context(patch.object(original, "solve", _diverted(original.solve, stand_in)))
            else:
                changes.callback(_register, name, original, doc)
                _register(name, stand_in, "Ipopt, in-process, from the CasADi wheel")
        changes.enter_context(builtin_properties())
        changes.enter_context(watertap_without_pynumero())
        yield


def _register(name: str, solver: type, doc: str) -> None:
    SolverFactory.unregister(name)
    SolverFactory.register(name, doc=doc)(solver)


def _diverted(solve: Callable[..., Any], stand_in: type[BuiltinIpopt]) -> Callable[..., Any]:
    """An executable's `solve`, which hands over the models whose functions it could not call."""

    def solve_here_if_needed(solver: Any, model: BlockData, *arguments: Any, **options: Any) -> Any:
        if not (hasattr(model, "component_data_objects") and needs_builtin_functions(model)):
            return solve(solver, model, *arguments, **options)
        writer = getattr(getattr(solver, "config", None), "writer_config", None)
        return stand_in(options=solver.options, writer_config=writer).solve(model, *arguments, **options)

    return solve_here_if_needed
