"""The Ipopt that comes in the CasADi wheel, on a `Program`."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import casadi as ca
import numpy as np

from idaes_estim.compiler.roots import QUIET_IPOPT
from idaes_estim.errors import EstimationError
from idaes_estim.model.machine.equations import BUILDING
from idaes_estim.solvers.interrupts import Interruptible
from idaes_estim.solvers.nlp import Iterate, Outcome, Program

_SOLVED = ("Solve_Succeeded", "Solved_To_Acceptable_Level", "Feasible_Point_Found")

WARM_START = {
    "warm_start_init_point": "yes",
    "mu_init": 1e-5,
    **{f"warm_start_{name}": 1e-8 for name in ("bound_push", "slack_bound_push", "mult_bound_push")},
}


class _Timer(ca.Callback):
    """Called after each iteration. It stops Ipopt if another one would end after the `deadline`."""

    def __init__(self) -> None:
        super().__init__()
        self.deadline, self.last_call = np.inf, 0.0
        self.construct("timer", {})

    def get_n_in(self) -> int:
        return ca.nlpsol_n_out()

    def get_sparsity_in(self, i: int) -> ca.Sparsity:
        return ca.Sparsity(0, 0)

    def eval(self, arguments: Any) -> list[int]:
        before, self.last_call = self.last_call, perf_counter()
        return [int(2 * self.last_call - before > self.deadline)]


class InProcessIpopt:
    """One that is `timed` heeds the deadline of a call, which is a time of `perf_counter`."""

    def __init__(
        self,
        program: Program,
        options: Mapping[str, Any],
        timed: bool = False,
    ) -> None:
        self._program = program
        given = {f"ipopt.{name}": value for name, value in options.items()}
        self._timer = _Timer() if timed else None
        if timed:
            given["iteration_callback"] = self._timer
        try:
            with BUILDING:
                self._solver = ca.nlpsol("ipopt", "ipopt", program.symbolic._asdict(), QUIET_IPOPT | given)
        except RuntimeError as error:
            raise EstimationError(
                f"Ipopt refused its options: {str(error).rsplit(':', 1)[-1].strip()}"
            ) from None
        self._lowest = np.where(program.equalities, 0.0, -np.inf)

    def __call__(self, guess: Iterate, deadline: float = np.inf) -> Outcome:
        program = self._program
        if self._timer is not None:
            self._timer.deadline, self._timer.last_call = deadline, perf_counter()
        with Interruptible():
            found = self._solver(
                x0=guess.x,
                lam_g0=guess.on_rows,
                lam_x0=guess.on_bounds,
                p=program.data,
                lbx=program.lower,
                ubx=program.upper,
                lbg=self._lowest,
                ubg=0,
            )
        iterate = Iterate(*(np.array(found[key].nonzeros()) for key in ("x", "lam_g", "lam_x")))
        # A failed solve returns numbers like any other.
        stats = self._solver.stats()
        self.status, self.iterations = stats["return_status"], int(stats.get("iter_count", 0))
        return Outcome(iterate, "" if self.status in _SOLVED else self.status.replace("_", " ").lower())
