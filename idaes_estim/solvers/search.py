"""What the compiled iterations share: the state of one solve, and the ways in which it can end."""

from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Arena, Floats, Structure, interrupted, read_clock
from idaes_estim.solvers.functions import Values
from idaes_estim.solvers.riccati import Riccati

SOLVED, FAILED, STOPPED = 0, 1, 2

# An active constraint is a spring that is at least this stiff, and this much stiffer than the cost. Its
# multiplier takes up the force at each step, so the stiffness changes the convergence and not the solution.
_LEAST_STIFFNESS, _STIFFER = 1e9, 1e5


class Search(Structure):
    """The bounds are over the variables and the rows. A row that defines a variable has none."""

    arena: Arena
    values: Values
    riccati: Riccati
    lower: Floats
    upper: Floats
    floors: Floats  # The least that each variable can really be, which only guides long steps.
    clock: int  # The `id` of a Python function, or zero if there is no deadline.
    deadline: float
    iterations: int


@compiled
def must_stop(search: Search) -> bool:
    return interrupted() or (search.clock != 0 and read_clock(search.clock) > search.deadline)


@compiled
def stiffness(values: Values) -> float:
    largest = 0.0
    for p in range(values.layout.n_hessian):
        largest = max(largest, abs(values.hessian[p]))
    return max(_LEAST_STIFFNESS, _STIFFER * largest)
