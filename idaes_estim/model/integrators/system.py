"""A chart's equations in the form that the compiled integrators take, and the state of one integration."""

from typing import Self

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Vector
from idaes_estim.model.dae import Dae
from idaes_estim.model.kernel import jacobian
from idaes_estim.model.linear import to_scipy
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import (
    Arena,
    Code,
    Floats,
    Ints,
    Structure,
    clear,
    copy,
    floats,
    interrupted,
    is_null,
    new,
    new_arena,
    release,
)
from idaes_estim.model.newton import Algebra, new_newton, solve_unknowns
from idaes_estim.model.reading import READ, Reading, read
from idaes_estim.model.sparse_lu import Pattern

# How an integration ends: at its end; short of it; where the states have become poor coordinates; at once,
# because the unknowns have no solution; or where the quantities that tell the strain cannot be evaluated.
ARRIVED, STALLED, STRAINED, INCONSISTENT, UNWATCHABLE = range(5)
GOING = -1

SMALLEST_STEP = 1e-11
_UNWATCHED_MOVE = 0.01  # Of any scaled state or unknown.


def probe_direction(size: int) -> Vector:
    """A direction that has a share of every mode."""
    return np.cos(1.0 + 2.4 * np.arange(size) ** 1.5)


class Watch(Structure):
    """An integration stops where the first columns of the Jacobian of `reading` pass `limit`."""

    reading: Reading
    n_columns: int
    limit: float


class System(Structure):
    """dx/dt = f and 0 = g. The vector w is x and then z, with `size` entries in all."""

    n_states: int
    size: int
    n_inputs: int
    n_guesses: int  # The length of a point's z.
    places: Ints  # Of the unknowns in a point's z.
    algebra: Algebra
    rates: Code  # (w, u) -> f and g
    linearised: Code  # (w, u) -> f, g and the entries of their Jacobian in w
    jacobian: Pattern
    by_rows: Pattern  # Of its transpose.
    row_entries: Ints  # Where each entry of that is among the Jacobian's.
    diagonal: Ints  # Where each state's own entry is among those.
    stages: Pattern  # Of Radau's three stages together.
    fastest_rate: float  # Infinite with algebraic unknowns.
    usual_probe: Floats
    watch: Watch

    @classmethod
    def of(cls, dae: Dae, places: Indices, n_guesses: int, watch: Watch | None = None) -> Self:
        n, w, rates = dae.x.numel(), ca.vertcat(dae.x, dae.z), ca.densify(ca.vertcat(dae.f, dae.g))
        size, matrix = w.numel(), jacobian(rates, w)
        matrix = ca.project(matrix, matrix.sparsity() + ca.Sparsity.triplet(size, size, range(n), range(n)))
        rows, columns = (np.array(part) for part in matrix.sparsity().get_triplet())
        pattern, linearised = Pattern.to_factorise(matrix.sparsity()), dae.compile(rates, matrix)
        fastest_rate = np.inf
        if size == n:
            x, _, u = dae.unknowns.anchor
            fastest_rate = _spectral_radius(matrix.sparsity(), linearised(x, u)[size:])
        return cls(
            n_states=n,
            size=size,
            n_inputs=dae.u.numel(),
            n_guesses=n_guesses,
            places=places,
            algebra=dae.algebra,
            rates=dae.rates,
            linearised=linearised,
            jacobian=pattern,
            by_rows=Pattern.of(matrix.sparsity().T),
            row_entries=np.lexsort((columns, rows)),
            diagonal=np.flatnonzero(rows == columns)[:n],
            stages=_three_stages(pattern, n),
            fastest_rate=fastest_rate,
            usual_probe=probe_direction(n),
            watch=watch,
        )


@np.errstate(all="ignore")
def _spectral_radius(sparsity: ca.Sparsity, entries: Vector) -> float:
    """Roughly, by power iteration."""
    matrix, direction, growth = to_scipy(sparsity, entries), probe_direction(sparsity.size1()), []
    for _ in range(30):
        direction = matrix @ direction
        growth.append(np.linalg.norm(direction) + 1e-12)
        direction /= growth[-1]
    return float(np.exp(np.log(growth[10:]).mean()))


def _three_stages(one: Pattern, n_states: int) -> Pattern:
    """A column has the entries of its own stage. A state's then has one in each other stage, in turn."""
    size, starts = one.n_columns, np.asarray(one.starts)
    column_of = np.append(np.repeat(np.arange(size), np.diff(starts)), np.tile(np.arange(n_states), 2))
    row_of = np.append(np.asarray(one.rows), np.add.outer([size, 2 * size], np.arange(n_states)))
    first_rows = row_of[np.argsort(column_of, kind="stable")]
    shifts = size * np.arange(3)
    return Pattern(
        n_columns=3 * size,
        n_entries=3 * len(row_of),
        starts=np.append(0, np.cumsum(np.tile(np.bincount(column_of, minlength=size), 3))),
        rows=np.add.outer(shifts, first_rows).ravel() % (3 * size),
        order=np.add.outer(np.asarray(one.order), shifts).ravel(),
    )


class Path(Structure):
    """One integration. Time is counted in samples."""

    system: System
    arena: Arena
    u: Floats
    guesses: Floats  # The point's whole z.
    w: Floats
    remaining: float
    step: float
    tolerance: Floats
    # The sensitivities of x follow w in memory, `width` in each row. The first is the probe, whose error is
    # held to `allowance`: a plant at rest shows no error in its state, whatever the step.
    width: int
    tangents: Floats
    allowance: Floats
    # Where it is `logging`: for each step taken, its length and the mean entries of the Jacobian over it.
    logging: bool
    log: Floats
    n_logged: int
    log_capacity: int
    watched_at: Floats  # The w at which the strain was last found, or null.


@compiled
def new_path(
    arena: Arena, system: System, x: Floats, z: Floats, u: Floats, tolerance: Floats, width: int
) -> Path:
    """The tangents are left for the caller to fill."""
    path, n = new(arena, Path), system.n_states
    path.system, path.arena, path.u, path.guesses, path.tolerance = system, arena, u, z, tolerance
    path.width, path.w = width, floats(arena, system.size + n * width)
    path.tangents = path.w + system.size
    copy(n, x, path.w)
    for i in range(system.size - n):
        path.w[n + i] = z[system.places[i]]
    return path


@compiled
def make_consistent(path: Path) -> bool:
    algebra = path.system.algebra
    return is_null(algebra) or solve_unknowns(new_newton(path.arena, algebra), path.w, path.u)


@compiled
def is_kinked(system: System) -> bool:
    return not is_null(system.algebra) and system.algebra.kinked


@compiled
def write_unknowns(path: Path, z: Floats) -> None:
    system = path.system
    for i in range(system.size - system.n_states):
        z[system.places[i]] = path.w[system.n_states + i]


@compiled
def at_least(value: float, least: float) -> float:
    """`least` in the place of a NaN too."""
    return value if value > least else least


@compiled
def next_length(path: Path) -> float:
    """About `step`, in a whole number of steps to the end."""
    return path.remaining / np.ceil(0.9 * path.remaining / path.step)


@compiled
def step_factor(error: float, exponent: float, most: float) -> float:
    """By how much to change a step that had this error, over what is allowed. A NaN gives the least."""
    factor = at_least(0.85 * (error + 1e-10) ** -exponent, 0.2)
    return factor if factor < most else most


@compiled
def log_step(path: Path, length: float) -> Floats:
    """Zeros, to which the caller adds the step's mean Jacobian."""
    record = 1 + path.system.jacobian.n_entries
    if path.n_logged == path.log_capacity:
        path.log_capacity = 2 * path.log_capacity + 32
        larger = floats(path.arena, path.log_capacity * record)
        copy(path.n_logged * record, path.log, larger)
        path.log = larger
    entry = path.log + path.n_logged * record
    path.n_logged += 1
    clear(record, entry)
    entry[0] = length
    return entry + 1


@compiled
def _is_due(path: Path) -> bool:
    """Finding the strain costs a third of a step, and it does not grow while nothing moves."""
    size, due = path.system.size, is_null(path.watched_at)
    if due:
        path.watched_at = floats(path.arena, size)
    for i in range(size):
        due = due or not abs(path.w[i] - path.watched_at[i]) < _UNWATCHED_MOVE
    copy(size if due else 0, path.w, path.watched_at)
    return due


@compiled
def _watched(path: Path) -> int:
    watch, arena, status = path.system.watch, new_arena(), GOING
    count, width = watch.reading.n_values, watch.reading.n_varied
    z, derivatives = floats(arena, path.system.n_guesses), floats(arena, count * (width + 1))
    copy(path.system.n_guesses, path.guesses, z)
    write_unknowns(path, z)
    clear(count * width, derivatives)
    if read(watch.reading, path.w, z, path.u, derivatives + count * width, derivatives) != READ:
        status = UNWATCHABLE
    else:
        for row in range(count):
            for column in range(watch.n_columns):
                if abs(derivatives[row * width + column]) > watch.limit:
                    status = STRAINED
    release(arena)
    return status


@compiled
def status_after(path: Path, moved: bool) -> int:
    """`GOING`, or how the integration ends, after a try at a step."""
    status = _watched(path) if moved and not is_null(path.system.watch) and _is_due(path) else GOING
    if status != GOING:
        return status
    if path.remaining <= 0:
        return ARRIVED
    return GOING if path.step >= SMALLEST_STEP and not interrupted() else STALLED
