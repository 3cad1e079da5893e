"""Newton's method on g(x, z, u) = 0, which stays on the root that the flowsheet starts on.

Here and in the integrators, w is x followed by z.
"""

from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Arena, Code, Floats, Structure, copy, evaluate, floats, new
from idaes_estim.model.sparse_lu import Factors, Pattern, add_scaled, dot, factorise, new_factors, solve

# A division that the compiler has guarded against 0/0 gives about 1e100 where it would have been infinite.
HUGE = 1e50
STOPPED = 1e-4  # A flow below this may be all that is left of none.

_CONVERGED = 1e-9
_BOUND_SLACK = 1e-6
# At the saturation line a slope can change by a factor of 1e5, and no step across it need look like progress.
# A step that is refused when it is this short starts at the line. It is taken, to get the slopes beyond.
_ACROSS_KINK = 1e-7


class Algebra(Structure):
    """The algebraic part of a system, and an `anchor` at which its unknowns are on the right root."""

    n_states: int
    n_unknowns: int
    n_inputs: int
    linearised: Code  # (w, u) -> g, and the entries of its Jacobian in z
    pattern: Pattern
    lower: Floats
    upper: Floats
    anchor: Floats  # x, z and u
    kinked: bool  # Whether a fluid in g can change its phase.


class Newton(Structure):
    """The work of one call. After a solution, `factors` are those of the Jacobian of g in z."""

    algebra: Algebra
    factors: Factors
    values: Floats
    step: Floats
    following: Floats
    trial: Floats
    followed: Floats
    candidate: Floats
    guess: Floats


@compiled
def new_newton(arena: Arena, algebra: Algebra) -> Newton:
    newton, m, size = new(arena, Newton), algebra.n_unknowns, algebra.n_states + algebra.n_unknowns
    newton.algebra, newton.factors = algebra, new_factors(arena, algebra.pattern)
    newton.values, newton.step = floats(arena, m + algebra.pattern.n_entries), floats(arena, 3 * m)
    newton.following = newton.step + 2 * m
    newton.guess, newton.trial = newton.step + m, floats(arena, 3 * size + algebra.n_inputs)
    newton.followed, newton.candidate = newton.trial + size, newton.trial + 2 * size
    return newton


@compiled
def _iterate(newton: Newton, w: Floats, u: Floats) -> bool:
    """Damped steps from the z in `w`, which they overwrite."""
    algebra, g, step, trial = newton.algebra, newton.values, newton.step, newton.trial
    n, m = algebra.n_states, algebra.n_unknowns
    z, following = w + n, newton.following
    copy(n, w, trial)
    evaluate(algebra.linearised, w, u, g)
    for _ in range(60):
        if not factorise(newton.factors, g + m):
            return False
        copy(m, g, step)
        solve(newton.factors, step)
        size = dot(m, step, step)
        if size < _CONVERGED * _CONVERGED * (1 + dot(m, z, z)):
            add_scaled(m, -1.0, step, z)
            return True
        if not size < HUGE:
            return False
        damping = 1.0
        while True:
            copy(m, z, trial + n)
            add_scaled(m, -damping, step, trial + n)
            evaluate(algebra.linearised, trial, u, g)
            # Progress is judged by the next Newton step, which does not depend on how g is scaled.
            copy(m, g, following)
            solve(newton.factors, following)
            if dot(m, following, following) < (1 - damping / 4) * size:
                break
            if algebra.kinked and damping * damping * size < _ACROSS_KINK * _ACROSS_KINK:
                break
            damping /= 3
            if damping < (1e-12 if algebra.kinked else 1e-3):
                return False
        copy(m, trial + n, z)
    return False


@compiled
def _within_bounds(algebra: Algebra, w: Floats) -> bool:
    z = w + algebra.n_states
    for i in range(algebra.n_unknowns):
        if z[i] < algebra.lower[i] - _BOUND_SLACK or z[i] > algebra.upper[i] + _BOUND_SLACK:
            return False
    return True


@compiled
def _follow_from_anchor(newton: Newton, w: Floats, u: Floats) -> bool:
    """Move x and u from the anchor to their values in strides. The z in `w` changes only on success."""
    algebra, reached, candidate = newton.algebra, newton.followed, newton.candidate
    n, m, anchor = algebra.n_states, algebra.n_unknowns, algebra.anchor
    inputs, anchor_inputs = candidate + (n + m), anchor + (n + m)
    copy(m, anchor + n, reached)
    done, stride = 0.0, 1.0
    for _ in range(40):
        share = done + stride if done + stride < 1 else 1.0
        for i in range(n):
            candidate[i] = anchor[i] + share * (w[i] - anchor[i])
        for i in range(algebra.n_inputs):
            inputs[i] = anchor_inputs[i] + share * (u[i] - anchor_inputs[i])
        copy(m, reached, candidate + n)
        if not _iterate(newton, candidate, inputs) or (
            stride > 0.2 and not _within_bounds(algebra, candidate)
        ):
            stride /= 3
            if stride < 1e-3:
                break
        elif share == 1.0:
            copy(m, candidate + n, w + n)
            return True
        else:
            copy(m, candidate + n, reached)
            done, stride = share, 2 * stride if 2 * stride < 0.19 else 0.19
    return False


@compiled
def solve_unknowns(newton: Newton, w: Floats, u: Floats) -> bool:
    """Overwrite the guess at z in `w` with the solution. It is left as it was if there is none."""
    algebra = newton.algebra
    z, m = w + algebra.n_states, algebra.n_unknowns
    copy(m, z, newton.guess)
    found = _iterate(newton, w, u)
    # A root outside the bounds is believed only if the path from the start does not lead to another.
    if (found and _within_bounds(algebra, w)) or _follow_from_anchor(newton, w, u):
        return True
    # The factors are those of the failed path by now.
    if found and _iterate(newton, w, u):
        return True
    copy(m, newton.guess, z)
    return False


@compiled
def solve_with_flows_opened(newton: Newton, w: Floats, u: Floats) -> bool:
    """Newton's method cannot leave a flow of zero, and a plant that starts shut has no better guess."""
    algebra, any_stopped = newton.algebra, False
    z = w + algebra.n_states
    for i in range(algebra.n_unknowns):
        if algebra.lower[i] == 0 and z[i] < STOPPED:
            z[i], any_stopped = 1.0, True
    return any_stopped and solve_unknowns(newton, w, u)
