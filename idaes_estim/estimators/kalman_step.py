"""The step of the EKF and AGS-EKF as compiled loops, which change a belief in place."""

import math
from collections.abc import Callable

import numpy as np

from idaes_estim.estimators.kalman import LEAST_TOLERANCE, MOST_TOLERANCE, TOLERANCE_SHARE, propagate, update
from idaes_estim.estimators.mixtures import MixedNoise, weigh
from idaes_estim.model.dense import (
    congruence,
    count_nonzero,
    duplicate,
    multiply,
    product,
    standard_deviations,
    transposed,
    zeros,
)
from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE
from idaes_estim.model.integrators.stepping import integrate
from idaes_estim.model.integrators.system import ARRIVED, System
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Input,
    Ints,
    Output,
    OutputRows,
    Structure,
    cast,
    clear,
    copy,
    data,
    floats,
    ints,
    is_null,
    new,
    new_arena,
    raise_pending,
    release,
)
from idaes_estim.model.machine.optional import enable, optional
from idaes_estim.model.reading import READ, Reading, read
from idaes_estim.model.sparse_lu import add_scaled, dot
from idaes_estim.uncertainty.correction import (
    Route,
    Site,
    loading_at,
    move_site,
    project_again,
    region_at,
    visit,
)
from idaes_estim.uncertainty.truncation import Bounded, bound_prediction, bound_update

# How a step ends: well; where `CompiledModel` must integrate it; where the process noise or the watched
# quantities have no value; with a covariance of the sensors that is not positive; or with no finite estimate.
DONE, NOT_INTEGRATED, NO_VALUE, NOT_POSITIVE, NOT_FINITE = range(5)
# The stages of a step, to be added up.
INTEGRATE, PREDICT, CORRECT, REPORT = 1, 2, 4, 8
WHOLE_STEP = INTEGRATE + PREDICT + CORRECT + REPORT


class Noise(Structure):
    """The process noise of one sample: its own moments, and those that it gives the state."""

    size: int
    mean: Floats
    cov: Floats
    # Where its loading is not constant, it follows from these coordinates, and the last three are null.
    coordinates: Reading
    stds: Floats
    loading: Floats
    drift: Floats
    state_cov: Floats


class Filter(Structure):
    """All that a filter's step needs in one chart."""

    system: System  # Null if `CompiledModel` must take every step.
    jumps: Ints  # Whether a change of each input moves the states at once.
    probe_direction: Floats
    watched: Reading  # The measured tags, the other outputs, and then the bounded quantities.
    route: Route
    noise: Noise
    n_sensors: int
    sensor_mean: Floats
    sensor_cov: Floats
    n_outputs: int
    lowest: Floats
    highest: Floats
    mixed: MixedNoise
    truncation_table: Floats


class Belief(Structure):
    """As `Linearised`, with the `Extra` of a filter that has one."""

    site: Site
    step: float
    cov: Floats
    share: Floats
    pull: Floats
    loading: Floats
    held_back: bool  # Whether a bound pulled at the latest prediction.


@compiled
def _write_tolerances(arena: Arena, filter: Filter, cov: Floats, span: float, tolerances: Floats) -> None:
    """Those of the states, a probe as wide as the belief, and its own: more where noise hides an error."""
    n, noise_cov = filter.watched.n_states, filter.noise.state_cov
    stds = standard_deviations(arena, n, cov)
    # A state that is known exactly, and that the others disturb, must not ask for exact steps.
    least = 0.3 * math.sqrt(dot(n, stds, stds) / n) + 1e-30
    for i in range(n):
        tolerances[i] = min(TOLERANCE_SHARE * stds[i] + LEAST_TOLERANCE, MOST_TOLERANCE)
        hidden = 0.0 if is_null(noise_cov) else 2 * TOLERANCE_SHARE * math.sqrt(span * noise_cov[i * n + i])
        tolerances[n + i] = stds[i] * filter.probe_direction[i]
        tolerances[2 * n + i] = SENSITIVITY_TOLERANCE * (stds[i] + least) + hidden


@compiled
def _integrate(arena: Arena, filter: Filter, belief: Belief, u: Floats, span: float, F: Floats) -> bool:
    site, n = belief.site, filter.watched.n_states
    if is_null(filter.system):
        return False
    for i in range(filter.watched.n_inputs):
        if filter.jumps[i] and u[i] != site.u[i]:
            return False
    tolerances, probe, allowance = floats(arena, 3 * n), cast(np.float64, 0), cast(np.float64, 0)
    _write_tolerances(arena, filter, belief.cov, span, tolerances)
    if is_null(filter.noise.coordinates):
        probe, allowance = tolerances + n, tolerances + 2 * n
    status, _, belief.step = integrate(
        filter.system, site.x, site.z, u, span, belief.step, tolerances, probe, allowance, F
    )
    site.u = u
    return status == ARRIVED


@optional
def _noise_at(arena: Arena, noise: Noise, site: Site) -> Noise:
    """The noise with its effect on the state at that site, or null if it has none."""
    there = visit(arena, noise.coordinates, site, 0.0, site.x)
    whole = cast(np.float64, 0) if is_null(there) else loading_at(arena, there, noise.stds)
    if is_null(whole):
        return cast(Noise, 0)
    found, n, size = new(arena, Noise), site.reading.n_states, noise.size
    found.loading = floats(arena, n * size)
    for i in range(n):
        copy(size, whole + i * noise.coordinates.n_values, found.loading + i * size)
    found.drift = product(arena, n, size, 1, found.loading, noise.mean)
    found.state_cov = congruence(arena, n, size, found.loading, noise.cov)
    return found


@optional
def _bound(
    arena: Arena, filter: Filter, belief: Belief, move: Floats, earlier: Floats, F: Floats, Q: Floats
) -> None:
    """Bound the move of a prediction, or of an update if F is null. `earlier` is the covariance before it."""
    bounded = new(arena, Bounded)
    bounded.region, bounded.table = region_at(arena, filter.route, belief.site), filter.truncation_table
    bounded.move, bounded.cov, bounded.share, bounded.pull = move, belief.cov, belief.share, belief.pull
    if is_null(F):
        bound_update(arena, bounded, earlier)
    else:
        bound_prediction(arena, bounded, earlier, F, Q)


@compiled
def _settle(arena: Arena, filter: Filter, belief: Belief, move: Floats, before: Floats) -> None:
    if count_nonzero(filter.watched.n_states, move):
        move_site(arena, filter.route, belief.site, move, belief.cov, before, cast(np.float64, 0))
        if filter.route.n_bounds:
            project_again(arena, filter.route, belief.site, belief.cov)


@compiled
def _predict(arena: Arena, filter: Filter, belief: Belief, span: float, F: Floats) -> bool:
    """The rest of a prediction, once the site has been integrated with the Jacobian F."""
    site, n, mixed = belief.site, filter.watched.n_states, filter.mixed
    noise = filter.noise if is_null(filter.noise.coordinates) else _noise_at(arena, filter.noise, site)
    if is_null(noise):
        return False
    add_scaled(n, span, noise.drift, site.x)
    clear(filter.watched.n_values * n, site.jacobian)
    if read(filter.watched, site.x, site.z, site.u, site.values, site.jacobian) != READ:
        return False
    Q, earlier = zeros(arena, n * n), duplicate(arena, n * n if filter.route.n_bounds else 0, belief.cov)
    add_scaled(n * n, span, noise.state_cov, Q)
    propagate(arena, n, belief.cov, F, Q)
    for j in range(mixed.n_process):
        for i in range(n):
            entry = noise.loading[i * filter.noise.size + mixed.places[j]]
            belief.loading[i * mixed.n_process + j] = math.sqrt(span) * entry
    if filter.route.n_bounds:
        move, before = zeros(arena, n), duplicate(arena, n * n, belief.cov)
        _bound(arena, filter, belief, move, earlier, F, Q)
        _settle(arena, filter, belief, move, before)
        belief.held_back = count_nonzero(n, belief.pull) > 0
    return True


@optional
def _weigh(
    arena: Arena,
    filter: Filter,
    belief: Belief,
    m: int,
    seen: Ints,
    H: Floats,
    residual: Floats,
    gain: Floats,
    whitener: Floats,
    move: Floats,
) -> None:
    """The mixed entries of the noise enter x by G, and the residual by D. Both are held transposed."""
    mixed, n, size = filter.mixed, filter.watched.n_states, filter.mixed.size
    G = zeros(arena, size * n)
    copy(mixed.n_process * n, transposed(arena, n, mixed.n_process, belief.loading), G)
    D = product(arena, size, n, m, G, transposed(arena, m, n, H))
    for j in range(mixed.n_process, size):
        for i in range(m):
            D[j * m + i] = 1.0 if seen[i] == mixed.places[j] else 0.0
    white = product(arena, m, m, size, whitener, transposed(arena, size, m, D))
    score = product(arena, 1, m, size, product(arena, m, m, 1, whitener, residual), white)
    information = product(arena, size, m, size, transposed(arena, m, size, white), white)
    multiply(size, m, n, -1.0, D, gain, G)
    weigh(arena, mixed, n, G, score, information, move, belief.cov)


@compiled
def _correct(arena: Arena, filter: Filter, belief: Belief, y: Floats) -> bool:
    site, n, every, m = belief.site, filter.watched.n_states, filter.n_sensors, 0
    seen, residual, H = ints(arena, every), floats(arena, every), floats(arena, every * n)
    for i in range(every):
        residual[m], seen[m] = y[i] - site.values[i] - filter.sensor_mean[i], i
        copy(n, site.jacobian + i * n, H + m * n)
        m += residual[m] == residual[m]
    if not m:
        return True
    R, gain, whitener = floats(arena, m * m), floats(arena, m * n), floats(arena, m * m)
    for i in range(m):
        for j in range(m):
            R[i * m + j] = filter.sensor_cov[seen[i] * every + seen[j]]
    before = duplicate(arena, n * n, belief.cov)
    if not update(arena, n, m, belief.cov, H, R, gain, whitener):
        return False
    move = product(arena, 1, m, n, residual, gain)
    if filter.mixed.size:
        _weigh(arena, filter, belief, m, seen, H, residual, gain, whitener, move)
    if filter.route.n_bounds:
        _bound(arena, filter, belief, move, before, cast(np.float64, 0), cast(np.float64, 0))
    _settle(arena, filter, belief, move, before)
    return True


@compiled
def _write_outputs(
    arena: Arena, filter: Filter, belief: Belief, count: int, means: Floats, stds: Floats
) -> None:
    site, n = belief.site, filter.watched.n_states
    couplings = product(arena, count, n, n, site.jacobian, belief.cov)
    for i in range(count):
        means[i] = min(max(site.values[i], filter.lowest[i]), filter.highest[i])
        stds[i] = math.sqrt(abs(dot(n, couplings + i * n, site.jacobian + i * n)))


@compiled
def take_step(
    filter: Filter, belief: Belief, stages: int, u: Floats, span: float, F: Floats, y: Floats, report: Floats
) -> int:
    """Take the `stages` of a step of `span` samples. Unless it integrates, a prediction is given F.

    The report has the tags' means and stds, and the sensors' innovations, their stds and expected readings.
    """
    arena, m, count, status = new_arena(), filter.n_sensors, filter.n_outputs, DONE
    if stages & INTEGRATE:
        F = floats(arena, filter.watched.n_states * filter.watched.n_states)
        status = DONE if _integrate(arena, filter, belief, u, span, F) else NOT_INTEGRATED
    if status == DONE and stages & PREDICT and not _predict(arena, filter, belief, span, F):
        status = NO_VALUE
    if status == DONE and stages & REPORT:
        innovations = report + 2 * count
        stds, expected = innovations + m, innovations + 2 * m
        _write_outputs(arena, filter, belief, m, expected, stds)
        for i in range(m):
            expected[i] += filter.sensor_mean[i]
            innovations[i] = y[i] - expected[i]
            stds[i] = math.sqrt(stds[i] * stds[i] + filter.sensor_cov[i * m + i])
    if status == DONE and stages & CORRECT and not _correct(arena, filter, belief, y):
        status = NOT_POSITIVE
    if status == DONE and stages & REPORT:
        _write_outputs(arena, filter, belief, count, report, report + count)
        status = DONE if abs(dot(count, report, report + count)) < math.inf else NOT_FINITE
    release(arena)
    return status


def enable_loops(filter: Filter) -> None:
    """Compile those optional loops that this filter needs."""
    needs: dict[Callable[..., object], int] = {
        _noise_at: hasattr(filter.noise, "coordinates"),
        _bound: filter.route.n_bounds,
        _weigh: filter.mixed.size,
    }
    enable(*(loop for loop, needed in needs.items() if needed))


@compiled
def belief_size(filter: Filter) -> int:
    """The length of a belief that is packed as `unpack_belief` reads it."""
    watched, n = filter.watched, filter.watched.n_states
    return watched.n_guesses + watched.n_values * (1 + n) + n * (3 + n + filter.mixed.n_process)


@compiled
def unpack_belief(arena: Arena, filter: Filter, packed: Floats, u: Floats, step: float) -> Belief:
    """Views of x, z, the covariance, share and pull, the watched values and Jacobian, and the loading."""
    belief, site, watched, n = new(arena, Belief), new(arena, Site), filter.watched, filter.watched.n_states
    belief.site, belief.step, site.reading, site.u, site.x, site.z = (
        site,
        step,
        watched,
        u,
        packed,
        packed + n,
    )
    belief.cov = site.z + watched.n_guesses
    belief.share, belief.pull = belief.cov + n * n, belief.cov + (n * n + n)
    site.values = belief.pull + n
    site.jacobian = site.values + watched.n_values
    belief.loading = site.jacobian + watched.n_values * n
    return belief


@entry_point
def step_belief(
    filter: Filter, stages: int, packed: Output, step: float, before: Input, u: Input, span: float, y: Input
) -> tuple[int, float, bool]:
    """`take_step` on a packed belief, which came to its point with the input `before`.

    After the belief, `packed` has room for the report, and then F if that is given. It returns how the step
    ended, the integrator's next step, and whether a bound held the prediction back.
    """
    size, n, n_inputs = belief_size(filter), filter.watched.n_states, filter.watched.n_inputs
    end = size + 2 * filter.n_outputs + 3 * filter.n_sensors
    given = n * n if stages & (INTEGRATE + PREDICT) == PREDICT else 0
    if (
        len(packed) != end + given
        or len(before) != n_inputs
        or len(u) != n_inputs
        or len(y) != filter.n_sensors
    ):
        raise ValueError("the belief's arrays do not fit its chart")
    arena = new_arena()
    belief = unpack_belief(arena, filter, data(packed), data(before), step)
    status = take_step(
        filter, belief, stages, data(u), span, data(packed) + end, data(y), data(packed) + size
    )
    result = status, belief.step, belief.held_back
    release(arena)
    raise_pending()
    return result


@entry_point
def write_tolerances(filter: Filter, cov: Input, span: float, tolerances: OutputRows) -> None:
    """For a step that `CompiledModel` integrates. `cov` is flat, and `tolerances` has three rows."""
    n = filter.watched.n_states
    if len(cov) != n * n or tolerances.size != 3 * n:
        raise ValueError("the belief's arrays do not fit its chart")
    arena = new_arena()
    _write_tolerances(arena, filter, data(cov), span, data(tolerances))
    release(arena)
