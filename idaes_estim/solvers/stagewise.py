"""The stage-wise solver: each solve of a `Program` is one call into machine code, with memory of its own."""

from time import perf_counter

import numpy as np
from scipy import sparse

from idaes_estim.arrays import Vector
from idaes_estim.model.machine.loops import compiled, entry_point, load_now
from idaes_estim.model.machine.memory import (
    Floats,
    Input,
    Output,
    Structure,
    cast,
    copy,
    data,
    floats,
    new,
    new_arena,
    raise_pending,
    release,
)
from idaes_estim.solvers.active_set import active_set
from idaes_estim.solvers.functions import Layout, linearise, new_values
from idaes_estim.solvers.interior_point import interior_point
from idaes_estim.solvers.nlp import Iterate, Program
from idaes_estim.solvers.riccati import Front, eliminate, new_riccati, restore
from idaes_estim.solvers.search import FAILED, SOLVED, Search
from idaes_estim.solvers.stages import UNKNOWN, Hints, Stages, StageTree

_ROOT, _NEWTON, _REAL_TIME, _INTERIOR, _POLISH = range(5)
# In scaled variables.
_LONGEST_STEP, _LONGEST_POLISH = 1e3, 0.05
# At an interior point, a constraint whose multiplier is not this many times its distance may be inactive.
_PLAINLY_ACTIVE = 1e3
# Past this many variables that join one stage to the next, Ipopt takes seconds.
_WIDE = 30


class Setup(Structure):
    layout: Layout
    tree: StageTree
    row_lower: Floats
    row_upper: Floats
    floors: Floats


class Stagewise:
    """Each method returns None where it does not converge, or converges to what is not a minimum.

    A `deadline` is a time of `perf_counter`. `floors` are the least that the variables can really be.
    A `square` problem has only `root`, which needs no second derivatives.
    """

    def __init__(
        self, program: Program, hints: Hints | None = None, floors: Vector | None = None, square: bool = False
    ) -> None:
        self._program, functions = program, program.functions
        self._n = n = functions.n
        self.stages = stages = Stages(functions, hints or Hints.none(n, functions.m), curved=not square)
        self.is_large = stages.widest_border > _WIDE
        self.iterations = 0  # Of all solves so far.
        lower, upper = np.where(program.equalities, 0.0, -np.inf), np.zeros(functions.m)
        defining = stages.defining[stages.defining != UNKNOWN]
        lower[defining], upper[defining] = -np.inf, np.inf
        floors = np.full(n, -np.inf) if floors is None else floors
        self._setup = Setup(
            layout=functions.layout, tree=stages.tree, row_lower=lower, row_upper=upper, floors=floors
        )
        self._size = n + functions.m
        load_now(_solve)  # Now, so that no solve spends its time limit on it.

    def newton(self, guess: Iterate, once: bool = False, deadline: float = np.inf) -> Iterate | None:
        """From near a solution. With `once`, only the quadratic programme at the guess is solved."""
        return self._run(_REAL_TIME if once else _NEWTON, guess, deadline)

    def interior(self, guess: Iterate, deadline: float = np.inf) -> Iterate | None:
        """From anywhere. The solution is a little off its bounds, and `polish` can put it on them."""
        return self._run(_INTERIOR, guess, deadline)

    def polish(self, interior: Iterate, deadline: float = np.inf) -> Iterate | None:
        """The solution next to an interior point's, with each bound either met exactly or without force."""
        return self._run(_POLISH, interior, deadline)

    def root(self, x: Vector) -> Vector | None:
        """By full Newton steps on the equations alone."""
        program, x, y = self._program, x.copy(), np.zeros(self._size)
        status, _ = _solve(self._setup, _ROOT, x, y, program.data, program.lower, program.upper, 0, np.inf)
        return x if status == SOLVED else None

    def matrix(self, iterate: Iterate) -> sparse.csr_array:
        """[[H, J'], [J, 0]], with H the Hessian of the Lagrangian and J the constraints' Jacobian."""
        return self._program.functions.matrix(iterate.x, iterate.on_rows, self._program.data)

    def _run(self, method: int, guess: Iterate, deadline: float) -> Iterate | None:
        program, n, clock = self._program, self._n, perf_counter
        x, y = guess.x.copy(), np.concatenate([guess.on_bounds, guess.on_rows])
        status, iterations = _solve(
            self._setup, method, x, y, program.data, program.lower, program.upper, id(clock), deadline
        )
        self.iterations += iterations
        return Iterate(x, y[n:], y[:n]) if status == SOLVED else None


@compiled
def _find_root(search: Search) -> int:
    x, step, previous = search.values.x, search.riccati.step, np.inf
    for _ in range(10):
        linearise(search.values)
        if not eliminate(search.riccati):
            return FAILED
        restore(search.riccati, cast(Front, search.riccati.fronts[0]))
        size, inside = 0.0, True
        for i in range(search.values.layout.n):
            x[i] += step[i]
            size, inside = max(size, abs(step[i])), inside and search.lower[i] <= x[i] <= search.upper[i]
        # Where the steps shrink as squares, the size of the next is known without taking it.
        if size < 1e-7 or (size < 1e-4 and size**3 < 1e-9 * previous**2 < np.inf):
            return SOLVED if inside else FAILED
        if not size < previous:
            return FAILED
        previous = size
    return FAILED


@entry_point
def _solve(
    setup: Setup,
    method: int,
    x: Output,
    y: Output,
    numbers: Input,
    lower: Input,
    upper: Input,
    clock: int,
    deadline: float,
) -> tuple[int, int]:
    """The status, and the number of iterations. `y` has the bounds' multipliers, and then the rows'."""
    n, m = setup.layout.n, setup.layout.m
    if not (
        len(x) == len(lower) == len(upper) == n and len(y) == n + m and len(numbers) == setup.layout.n_data
    ):
        raise ValueError("the numbers do not fit the problem")
    arena = new_arena()
    search = new(arena, Search)
    search.arena, search.floors, search.deadline = arena, setup.floors, deadline
    search.clock = clock if deadline < np.inf else 0
    search.values = new_values(arena, setup.layout, data(x), data(y), data(numbers))
    search.riccati = new_riccati(arena, setup.tree, search.values)
    search.lower, search.upper = floats(arena, n + m), floats(arena, n + m)
    copy(n, data(lower), search.lower)
    copy(n, data(upper), search.upper)
    copy(m, setup.row_lower, search.lower + n)
    copy(m, setup.row_upper, search.upper + n)
    if method == _ROOT:
        status = _find_root(search)
    elif method == _INTERIOR:
        status = interior_point(search)
    elif method == _POLISH:
        status = active_set(search, False, _LONGEST_POLISH, _PLAINLY_ACTIVE)
    else:
        status = active_set(search, method == _REAL_TIME, _LONGEST_STEP, 1.0)
    copy(n, search.values.x, data(x))
    copy(n + m, search.values.y, data(y))
    iterations = search.iterations
    release(arena)
    raise_pending()
    return status, iterations
