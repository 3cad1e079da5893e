"""Integration within one chart: the choice of method, for one point and for many."""

import numpy as np

from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE, STABLE_SPAN, dormand_prince
from idaes_estim.model.integrators.exponential import jacobian_from_log
from idaes_estim.model.integrators.radau import radau
from idaes_estim.model.integrators.rodas import rodas
from idaes_estim.model.integrators.system import (
    ARRIVED,
    GOING,
    INCONSISTENT,
    SMALLEST_STEP,
    STALLED,
    STRAINED,
    Path,
    System,
    is_kinked,
    make_consistent,
    new_path,
    write_unknowns,
)
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Floats,
    Input,
    Output,
    OutputInts,
    OutputRows,
    cast,
    clear,
    copy,
    data,
    floats,
    interrupted,
    is_null,
    new_arena,
    raise_pending,
    release,
)

# Where stability alone calls for more explicit steps than these, implicit ones cost less.
MOST_EXPLICIT_TRIES, _MOST_WITH_MANY_TANGENTS, _MOST_IN_A_BATCH = 500, 100, 50
# In states. Past the second, the Jacobian is a product of exponentials.
FEW_TANGENTS, _MOST_TANGENTS = 24, 64
_LARGE = 150


@compiled
def _begin(path: Path, span: float, step: float, stable_steps: int) -> int:
    """Take explicit steps while they are cheap. `GOING` means that implicit ones must do the rest."""
    path.remaining, path.step = span, step if step >= SMALLEST_STEP else 1e-6
    if not make_consistent(path):
        return INCONSISTENT
    if not span > 0:
        return ARRIVED if span <= 0 else STALLED
    if not (span * path.system.fastest_rate <= STABLE_SPAN * stable_steps and is_null(path.system.watch)):
        return GOING
    return ARRIVED if dormand_prince(path, MOST_EXPLICIT_TRIES) == ARRIVED else GOING


@compiled
def _start_tangents(path: Path, probe: Floats, allowance: Floats) -> None:
    """The probe, and after it the identity if there is room."""
    n, width = path.system.n_states, path.width
    path.allowance = floats(path.arena, n)
    clear(n * width, path.tangents)
    for i in range(n):
        path.tangents[i * width] = probe[i]
        path.allowance[i] = SENSITIVITY_TOLERANCE if is_null(allowance) else allowance[i]
        if width > 1:
            path.tangents[i * width + 1 + i] = 1.0


@compiled
def integrate(
    system: System,
    x: Floats,
    z: Floats,
    u: Floats,
    span: float,
    step: float,
    tolerance: Floats,
    probe: Floats,
    allowance: Floats,
    jacobian: Floats,
) -> tuple[int, float, float]:
    """Move a point's x and z on by `span` samples, in place, trying a length of `step` first.

    Returns how it ended, the span that remains, and the step to try next. Unless `jacobian` is null, it gets
    the Jacobian of the new x in the old, by rows. `probe` and `allowance` are a `Probe`, or both null.
    """
    n, width, stable_steps = system.n_states, 0, MOST_EXPLICIT_TRIES
    if not is_null(jacobian):
        width = n + 1 if n <= _MOST_TANGENTS else 1
        stable_steps = MOST_EXPLICIT_TRIES if n <= FEW_TANGENTS else _MOST_WITH_MANY_TANGENTS
        probe = system.usual_probe if is_null(probe) else probe
    while True:
        arena = new_arena()
        path = new_path(arena, system, x, z, u, tolerance, width)
        path.logging = width == 1
        if width:
            _start_tangents(path, probe, allowance)
        status = _begin(path, span, step, stable_steps)
        if status == GOING:
            status = radau(path)
        usable = status in (ARRIVED, STRAINED)
        if not (path.logging and usable) or jacobian_from_log(path, probe, jacobian):
            break
        release(arena)
        width = n + 1
    for i in range(n if width > 1 else 0):
        copy(n, path.tangents + (i * width + 1), jacobian + i * n)
    copy(n, path.w, x)
    write_unknowns(path, z)
    remaining, step = path.remaining, path.step
    release(arena)
    return status, remaining, step


@entry_point
def integrate_point(
    system: System,
    x: Output,
    z: Output,
    u: Input,
    span: float,
    step: float,
    tolerance: Input,
    probe: Input,
    allowance: Input,
    jacobian: OutputRows,
) -> tuple[int, float, float]:
    """`integrate` on arrays, with empty ones in the place of nulls."""
    n, null = system.n_states, cast(np.float64, 0)
    fit = len(x) == n and len(tolerance) == n and len(z) == system.n_guesses and len(u) == system.n_inputs
    if not (fit and len(probe) == len(allowance) and (len(probe) == n or not len(probe))):
        raise ValueError("the point's arrays do not fit its chart")
    direction, allowed = (data(probe), data(allowance)) if len(probe) else (null, null)
    matrix = data(jacobian) if len(jacobian) else null
    result = integrate(
        system, data(x), data(z), data(u), span, step, data(tolerance), direction, allowed, matrix
    )
    raise_pending()
    return result


@entry_point
def integrate_rows(
    system: System,
    x: OutputRows,
    z: OutputRows,
    u: Input,
    spans: Output,
    steps: Output,
    tolerance: Input,
    statuses: OutputInts,
) -> None:
    """Move each row whose status is `GOING` on by its own span, in place, with steps of its own."""
    n, count = system.n_states, len(x)
    fit = (
        x.shape[1] == n
        and len(tolerance) == n
        and z.shape[1] == system.n_guesses
        and len(u) == system.n_inputs
    )
    if not (
        fit and len(z) == count and len(spans) == count and len(steps) == count and len(statuses) == count
    ):
        raise ValueError("the points' arrays do not fit their chart")
    likely = np.inf
    for row in range(count):
        if statuses[row] != GOING:
            continue
        arena, point, guesses = new_arena(), data(x) + row * n, data(z) + row * system.n_guesses
        path = new_path(arena, system, point, guesses, data(u), data(tolerance), 0)
        status = _begin(path, spans[row], steps[row], _MOST_IN_A_BATCH)
        if status == GOING and is_kinked(system):
            # With one Jacobian for a whole step, Rodas cannot cross a kink.
            status = radau(path)
        elif status == GOING:
            # Noise starts a fast transient in every row, and a large plant pays dearly to find its step anew.
            if system.size > _LARGE and likely < path.step:
                path.step = likely
            status, first = rodas(path)
            likely = 1.1 * first if first < 0.1 * steps[row] else np.inf
        statuses[row] = status
        copy(n, path.w, point)
        write_unknowns(path, guesses)
        spans[row], steps[row] = path.remaining, path.step
        release(arena)
        if interrupted():
            break
    raise_pending()
