"""The options that MHE and NMPC share: how the horizon is discretised and solved."""

from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks.base import CheckedBlockData, OptionError
from idaes_estim.blocks.domains import flag, mapping, one_of, positive, whole
from idaes_estim.horizon.interval import Discretisation
from idaes_estim.horizon.problem import Problem, SolverChoice
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.solvers.pyomo_ipopt import is_installed

MOST_SAMPLES = 1000
# States times samples. Building takes about a minute at this size.
MOST_SIZE = 30_000


def declare_horizon_options(config: ConfigDict, horizon: int) -> None:
    for name, default, domain, description in (
        ("horizon", horizon, whole(1, MOST_SAMPLES), "The number of sample intervals."),
        (
            "discretisation",
            "collocation",
            one_of("collocation", "finite-difference"),
            "Radau 'collocation', or a backward 'finite-difference'.",
        ),
        ("collocation_points", 3, whole(1, 5), "The Radau points in each element."),
        ("elements", None, whole(1, 100), "In each sample interval. By default as many as the plant needs."),
        ("solver", None, None, "A Pyomo solver or its name, such as 'ipopt'. By default the built-in ones."),
        ("solver_options", {}, mapping, "Passed to the solver."),
        ("time_limit", None, positive, "A deadline for each step's solves, in seconds."),
        ("real_time", False, flag, "Solve one quadratic programme a sample, not to convergence."),
    ):
        config.declare(name, ConfigValue(default, domain, description))


def check_solver(config: ConfigDict) -> None:
    solver = config.solver
    if solver is None:
        return
    if config.real_time:
        raise OptionError("`real_time` uses the in-process solver. Leave out `solver`.")
    if not (is_installed(solver) if isinstance(solver, str) else hasattr(solver, "solve")):
        raise OptionError(
            f"solver: {solver!r} is not installed, or not on the PATH. Install it (Ipopt comes with "
            "`idaes get-extensions`), or leave out `solver` to use the in-process Ipopt."
        )


def horizon_choices(config: ConfigDict, model: CompiledModel) -> tuple[Discretisation, SolverChoice]:
    if config.horizon * len(model.start.x) > MOST_SIZE:
        raise OptionError(
            f"horizon: {config.horizon} samples of {len(model.start.x)} states are past the limit of "
            f"{MOST_SIZE:,} for their product. Shorten it, or lengthen the sample time."
        )
    return (
        Discretisation(config.discretisation, config.collocation_points, config.elements),
        SolverChoice(config.solver, config.solver_options, config.time_limit, config.real_time),
    )


def refuse_additions(block: CheckedBlockData, problem: Problem) -> None:
    if problem.is_extended():
        raise OptionError(
            f"{block.name}: each run builds its own horizon problem, which would lack what you added to "
            "problem(). State it in `bounds`, or use ie.simulate."
        )
