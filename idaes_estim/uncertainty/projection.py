"""Linearised bounds, and the most probable point of a Gaussian within them."""

import math
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.dense import duplicate, identity, multiply, product, standard_deviations, zeros
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Input,
    Output,
    Structure,
    clear,
    copy,
    data,
    floats,
    new,
    new_arena,
    release,
)
from idaes_estim.model.sparse_lu import add_scaled, dot

# In standard deviations. Of a longer projection the rest is for good: otherwise a model that drives a state
# through its bound would wind the belief up, and it would be late to leave.
_MOST_TAKEN_BACK = 2.0
_ROUNDING = 1e-12
# As a share of the worst violation. It keeps rounding from leaving a value just below zero.
_MARGIN = 1e-9


class LinearBounds(NamedTuple):
    """lo ≤ values + rows @ (x − mean) ≤ hi, with `rows` of shape (m, n). `lo` and `hi` may be infinite."""

    values: Vector
    rows: Matrix
    lo: Vector
    hi: Vector

    def shifted(self, move: Vector) -> "LinearBounds":
        """The same bounds about the point ``mean + move``."""
        return LinearBounds(self.values + self.rows @ move, self.rows, self.lo, self.hi)

    def depths(self) -> Vector:
        """How far each value is inside its nearer bound; negative outside."""
        return np.minimum(self.values - self.lo, self.hi - self.values)

    def violated(self) -> bool:
        """Whether any value is outside its bounds by more than rounding."""
        return bool((self.depths() < -_ROUNDING * np.abs(self.values)).any())

    def packed(self) -> Vector:
        """For `unpack_region`."""
        return np.concatenate([self.values, self.lo, self.hi, self.rows.ravel()], dtype=float)


class Region(Structure):
    """`LinearBounds` for compiled loops, on n states. A `move` is measured from where they are linearised."""

    n: int
    count: int
    values: Floats
    rows: Floats
    lo: Floats
    hi: Floats


@compiled
def unpack_region(arena: Arena, n: int, length: int, packed: Floats) -> Region:
    region, count = new(arena, Region), length // (n + 3)
    region.n, region.count, region.values = n, count, packed
    region.lo, region.hi, region.rows = packed + count, packed + 2 * count, packed + 3 * count
    return region


@compiled
def values_after(arena: Arena, region: Region, move: Floats) -> Floats:
    values = duplicate(arena, region.count, region.values)
    multiply(region.count, region.n, 1, 1.0, region.rows, move, values)
    return values


@compiled
def depth_of(region: Region, i: int, value: float) -> float:
    above, below = value - region.lo[i], region.hi[i] - value
    return above if above < below else below


@compiled
def is_violated(region: Region, values: Floats) -> bool:
    for i in range(region.count):  # noqa: SIM110
        if depth_of(region, i, values[i]) < -_ROUNDING * abs(values[i]):
            return True
    return False


@compiled
def std_limit(n: int, row: Floats, stds: Floats) -> float:
    """A cheap upper limit on the standard deviation of `row @ x`."""
    total = 0.0
    for j in range(n):
        total += abs(row[j]) * stds[j]
    return total


@compiled
def row_std(n: int, row: Floats, value: float, cov: Floats, stds: Floats, coupling: Floats) -> float:
    """Zero if it is mere rounding, as for a sum of mass fractions. It writes `row @ cov` to `coupling`."""
    clear(n, coupling)
    multiply(1, n, n, 1.0, row, cov, coupling)
    variance, limit = dot(n, row, coupling), std_limit(n, row, stds)
    return math.sqrt(variance) if variance > _ROUNDING * (limit * limit + _ROUNDING * value * value) else 0.0


@compiled
def _orthogonalise(
    arena: Arena, n: int, k: int, rows: Floats, moves: Floats, mixes: Floats, room: int
) -> None:
    """Find the mix of the bounds up to k that moves bound k alone. Its variance ends that row of `mixes`."""
    overlaps, mix = product(arena, k + 1, n, 1, rows, moves + k * n), mixes + k * (room + 1)
    clear(k, mix)
    mix[k] = 1.0
    for i in range(k):
        earlier = mixes + i * (room + 1)
        add_scaled(i + 1, -dot(i + 1, earlier, overlaps) / earlier[room], earlier, mix)
    mix[room] = dot(k + 1, mix, overlaps)


@compiled
def _least_pull(arena: Arena, region: Region, start: Floats, metric: Floats, pull: Floats) -> float:
    """Write the pull for which `metric @ pull` is the shortest feasible move from the values `start`.

    It returns the worst violation in standard deviations. The pull is zero if the bounds contradict each
    other. This is Goldfarb and Idnani's dual method, so it works only on the bounds that the move runs into.
    """
    n, active, furthest = region.n, 0, 0.0
    room = min(n, region.count) + 1
    # For each active bound: its row, inward and of unit variance, that row's move, and its multiplier.
    rows, moves, multipliers = floats(arena, room * n), floats(arena, room * n), floats(arena, room)
    mixes, stds = floats(arena, room * (room + 1)), standard_deviations(arena, n, metric)
    row_stds, coupling, values = zeros(arena, region.count), floats(arena, n), start
    for _ in range(4 * region.count + 20):
        worst, need = -1, 0.0
        for i in range(region.count):
            depth = depth_of(region, i, values[i])
            if depth < -_ROUNDING * abs(values[i]):
                if row_stds[i] == 0:
                    row_stds[i] = row_std(n, region.rows + i * n, start[i], metric, stds, coupling)
                if row_stds[i] > 0 and -depth > need * row_stds[i]:
                    worst, need = i, -depth / row_stds[i]
        if worst < 0 or active == room:
            break
        furthest = furthest if furthest else need
        need += _MARGIN * furthest
        row, inward = rows + active * n, 1.0 if values[worst] < region.lo[worst] else -1.0
        clear(n, row)
        add_scaled(n, inward / row_stds[worst], region.rows + worst * n, row)
        copy(n, product(arena, 1, n, n, row, metric), moves + active * n)
        multipliers[active], leaving = 0.0, active
        while leaving >= 0:
            for k in range(leaving, active + 1):
                _orthogonalise(arena, n, k, rows, moves, mixes, room)
            mix, leaving = mixes + active * (room + 1), -1
            length = need / mix[room] if mix[room] > _ROUNDING else math.inf
            for k in range(active):
                if mix[k] < 0 and multipliers[k] < -length * mix[k]:
                    leaving, length = k, -multipliers[k] / mix[k]
            if not length < 1e9 * furthest:
                clear(n, pull)
                return furthest
            add_scaled(active + 1, length, mix, multipliers)
            if leaving >= 0:
                need, later = need - length * mix[room], active - leaving
                copy(later * n, rows + (leaving + 1) * n, rows + leaving * n)
                copy(later * n, moves + (leaving + 1) * n, moves + leaving * n)
                copy(later, multipliers + (leaving + 1), multipliers + leaving)
                active -= 1
        active += 1
        values = duplicate(arena, region.count, start)
        multiply(
            region.count, n, 1, 1.0, region.rows, product(arena, 1, active, n, multipliers, moves), values
        )
    copy(n, product(arena, 1, active, n, multipliers, rows), pull)
    return furthest


@compiled
def project_move(arena: Arena, region: Region, move: Floats, cov: Floats, pull: Floats) -> None:
    """Extend `move` to the most probable feasible point, and write the pull to take back later."""
    n, values = region.n, values_after(arena, region, move)
    clear(n, pull)
    if not is_violated(region, values):
        return
    whole = floats(arena, n)
    furthest = _least_pull(arena, region, values, cov, whole)
    multiply(1, n, n, 1.0, whole, cov, move)
    add_scaled(n, _MOST_TAKEN_BACK / max(furthest, _MOST_TAKEN_BACK), whole, pull)
    values = values_after(arena, region, move)
    if is_violated(region, values):
        _least_pull(arena, region, values, identity(arena, n), whole)
        add_scaled(n, 1.0, whole, move)


@entry_point
def _project(packed: Input, cov: Input, move: Output) -> None:
    arena, n = new_arena(), len(move)
    region = unpack_region(arena, n, len(packed), data(packed))
    project_move(arena, region, data(move), data(cov), floats(arena, n))
    release(arena)


def project(mean: Vector, cov: Matrix, bounds: LinearBounds) -> Vector:
    """The most probable point of N(mean, cov) within the bounds; the nearest, if `cov` allows none."""
    if not bounds.violated():
        return mean
    move = np.zeros(len(mean))
    _project(bounds.packed(), np.asarray(cov, float).reshape(len(mean) ** 2).copy(), move)
    return mean + move
