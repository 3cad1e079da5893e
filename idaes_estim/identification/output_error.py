"""Fitting modes and gates together to the error of a free run.

A free run can be fitted well by a model that does anything at all on other inputs. So the log's inputs are
also played backwards and shuffled. There each start is drawn faintly towards the best single mode, and the
final fit towards the median of the starts, whose errors away from the data largely cancel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import LogError
from idaes_estim.identification.detection import Method
from idaes_estim.identification.free_run import FreeRun
from idaes_estim.identification.model import Scaling, SwitchedModel
from idaes_estim.identification.realisation import MOST_LAG, liveliest, realise_with_gate
from idaes_estim.identification.rows import Rows
from idaes_estim.identification.search import Search
from idaes_estim.identification.selection import Candidate
from idaes_estim.identification.structure import Structure
from idaes_estim.identification.switching import Gate, Switching

REGIONS = Method("regions")
MOST_ENTRIES = 30_000_000  # Rows times parameters.
# Beside the squared errors in units of the single mode's: the weights of the made-up inputs, of the
# differences between modes, and of the gate's slopes.
_PULL, _MODE_RIDGE, _GATE_RIDGE = 0.02, 100.0, 5.0
# Starts within this factor of the least cost are good, and their median response gets this weight.
_GOOD, _CONSENSUS_PULL = 3.0, 0.3
# A fit within this factor of the least cost may go first, if its `mismatch` in a flowsheet is below this.
_NEARLY, _SMOOTH = 1.5, 0.1
# The penalties fade once a fit's mean square error is this many times below the single mode's.
_FADING = 10.0
_MOST_ITERATIONS, _TOLERANCE = 60, 1e-4
# Starts are tried on so many stretches of a long log, of so many rows each.
_STRETCHES, _STRETCH_ROWS = 6, 500
# More modes must take this share off the held-out RMSE.
_MODE_GAIN = 0.05
_HELD_OUT_BLOCKS = 18


@dataclass(frozen=True)
class Objective:
    """The squared errors of the `scored` rows of a run, plus the penalties in units of `variance`."""

    run: FreeRun
    scored: Mask
    made_up: FreeRun | None = None
    variance: float = 1e-12
    pull: float = _PULL

    def cost(self, parameters: Matrix) -> float:
        flat = parameters.ravel()
        squares = sum(
            weight * np.square((run.y - run(parameters)[0])[rows]).sum()
            for run, rows, weight in self._terms()
        )
        return float(squares + flat @ self._ridge(len(parameters)) @ flat)

    def mean_square(self, parameters: Matrix) -> float:
        return float(np.square((self.run.y - self.run(parameters)[0])[self.scored]).mean())

    def normal_equations(self, parameters: Matrix) -> tuple[Matrix, Vector]:
        hessian = self._ridge(len(parameters))
        descent = -hessian @ parameters.ravel()
        for run, rows, weight in self._terms():
            x, _, jacobian = run(parameters, with_jacobian=True)
            jacobian = jacobian[rows]
            hessian += weight * (jacobian.T @ jacobian)
            descent += weight * ((run.y - x)[rows] @ jacobian)
        return hessian, descent

    def minimise(self, parameters: Matrix) -> Matrix:
        """By Levenberg and Marquardt's method. A start that diverges is returned as it is."""
        cost, damping = self.cost(parameters), 1e-3
        for _ in range(_MOST_ITERATIONS if 0 < cost < np.inf else 0):
            with np.errstate(all="ignore"):
                hessian, descent = self.normal_equations(parameters)
            if not np.isfinite(hessian).all():
                break
            curvatures, directions = np.linalg.eigh(hessian)
            for _ in range(15):
                step = directions @ (descent @ directions / (np.abs(curvatures) + damping * cost))
                trial = parameters + step.reshape(parameters.shape)
                if (reached := self.cost(trial)) < cost:
                    break
                damping *= 5
            else:
                break
            parameters, gain, cost, damping = trial, cost - reached, reached, damping / 4
            if gain < _TOLERANCE * cost or not cost:
                break
        return parameters

    def faded(self, share: float) -> "Objective":
        return replace(self, variance=share * self.variance, pull=share * self.pull)

    def _terms(self) -> Iterator[tuple[FreeRun, Mask, float]]:
        yield self.run, self.scored, 1.0
        if self.made_up is not None and (rows := self.made_up.scored).any():
            yield self.made_up, rows, self.pull * self.scored.sum() / rows.sum()

    def _ridge(self, modes: int) -> Matrix:
        structure = self.run.structure
        gate = np.concatenate([np.zeros(structure.n_plant), np.ones(structure.n_lagged), [0.1]])
        differences = np.kron(np.eye(modes) - 1 / modes, np.diag(1.0 * (gate == 0)))
        return self.variance * (_MODE_RIDGE * differences + _GATE_RIDGE * np.diag(np.tile(gate, modes)))


def fit_output_error(
    structure: Structure,
    scaling: Scaling,
    scaled: Matrix,
    rows: Rows,
    counts: Sequence[int],
    starts: int,
    random: np.random.Generator,
    progress: Callable[[], None],
) -> tuple[SwitchedModel, Matrix, Candidate, list[Candidate]]:
    """The model, each sample's weights, the chosen candidate and all that were tried."""
    size = max(counts) * (structure.n_plant + structure.n_lagged + 1)
    if len(scaled) * size > MOST_ENTRIES:
        raise LogError(
            f"A fit of the free run takes up to {MOST_ENTRIES // size:,} rows with these orders and modes, "
            f"and the log has {len(scaled):,}. Give a part of it, or resample it."
        )
    sample = _stretches(scaled)
    whole, brief = (FreeRun.of(structure, signals, rows.centre) for signals in (scaled, sample))
    brief = brief if brief.scored.sum() > 3 * size else whole
    single = _single_mode(Objective(whole, whole.scored), rows.pooled)
    variance = max(Objective(whole, whole.scored).mean_square(single), 1e-12)
    made_up = _made_up_run(structure, sample, single, rows.centre, random)
    is_smooth = partial(_is_smooth, whole, scaling, scaled)
    search, fits, tried = Search(rows, starts, random), {}, []
    for modes in counts:
        objective = Objective(brief, brief.scored, made_up if modes > 1 else None, variance)
        guesses = _starts(single, modes, starts, search, random)
        agreed, best = _consensus(objective, [objective.minimise(guess) for guess in guesses], is_smooth)
        objective, agreed = (replace(o, run=whole, scored=whole.scored) for o in (objective, agreed))
        best = agreed.minimise(best)
        if (share := max(_FADING * agreed.mean_square(best), 1e-12) / variance) < 1:
            objective, agreed = objective.faded(share), agreed.faded(share)
            best = agreed.minimise(best)
        # What the starts agree on has seen every output, so it has no part in this.
        errors = _held_out_errors(objective, best)
        fits[modes] = agreed, best, errors
        squares = np.square(errors[whole.scored])
        tried.append(Candidate(REGIONS, modes, [], np.nan, np.nan, squares=squares))
        progress()
    least = min(candidate.squares.mean() for candidate in tried)
    chosen = next(c for c in tried if (1 - _MODE_GAIN) ** 2 * c.squares.mean() <= least + 1e-12)
    return *_model(scaling, *fits[chosen.modes], rows.least_std), chosen, tried


def _stretches(signals: Matrix) -> Matrix:
    if len(signals) <= _STRETCHES * _STRETCH_ROWS:
        return signals
    gap = np.full((1, signals.shape[1]), np.nan)
    return np.vstack([p for part in np.array_split(signals, _STRETCHES) for p in (part[:_STRETCH_ROWS], gap)])


def _single_mode(objective: Objective, pooled: Vector) -> Matrix:
    """From the ARX fit, with its poles drawn in as far as that helps its free run."""
    structure = objective.run.structure
    start = np.append(pooled, np.zeros(structure.n_lagged + 1))[None]
    powers = np.zeros(start.shape)
    powers[0, : structure.na] = 1 + np.arange(structure.na)
    starts = [start * share**powers for share in (1.0, 0.99, 0.9, 0.5, 0.0)]
    return objective.minimise(min(starts, key=objective.cost))


def _made_up_run(
    structure: Structure, signals: Matrix, single: Matrix, typical: Vector, random: np.random.Generator
) -> FreeRun | None:
    """The single mode's response to the log's inputs in other orders."""
    inputs = signals[np.isfinite(signals[:, 1:]).all(axis=1), 1:]
    blocks = np.array_split(inputs, 12)
    inputs = np.vstack([inputs[::-1], *(blocks[i] for i in random.permutation(len(blocks)))])
    run = FreeRun.of(
        structure, np.column_stack([np.full(len(inputs), np.nanmean(signals[:, 0])), inputs]), typical
    )
    response = run(single)[0]
    return replace(run, y=response) if np.isfinite(response).all() else None


def _starts(
    single: Matrix, modes: int, count: int, search: Search, random: np.random.Generator
) -> Iterator[Matrix]:
    """Copies of the single mode under random gates, and the regions that forecast one step best."""
    if modes == 1:
        yield single
        return
    n_plant = len(search.rows.pooled)
    for _ in range(count):
        start = single.repeat(modes, axis=0)
        start[:, n_plant:] = 0.5 * random.normal(size=start[:, n_plant:].shape)
        yield start
    regions = search.fit(REGIONS, modes)
    if (gate := regions.switching.gate) is not None:
        yield np.column_stack([regions.coefficients, gate.linear, gate.constant])


def _consensus(
    objective: Objective, fits: list[Matrix], is_smooth: Callable[[Matrix], bool]
) -> tuple[Objective, Matrix]:
    """The objective that draws towards the good fits' median response, and the best fit under that.

    Among fits that are nearly as good, one that differential equations can follow goes first.
    """
    costs = np.array([objective.cost(fit) for fit in fits])
    good = [fit for fit, cost in zip(fits, costs, strict=True) if cost <= _GOOD * costs.min()]
    if objective.made_up is not None:
        median = np.median([objective.made_up(fit)[0] for fit in good], axis=0)
        objective = replace(objective, made_up=replace(objective.made_up, y=median), pull=_CONSENSUS_PULL)
    fits = sorted(map(objective.minimise, good), key=objective.cost)
    close = [fit for fit in fits if objective.cost(fit) <= _NEARLY * objective.cost(fits[0])]
    return objective, next(filter(is_smooth, close), fits[0]) if len(close) > 1 else fits[0]


def _is_smooth(run: FreeRun, scaling: Scaling, signals: Matrix, parameters: Matrix) -> bool:
    """Whether `IdentifiedModel` would follow it closely."""
    structure, modes, n = run.structure, len(parameters), run.structure.n_plant
    if 0 in structure.delay or structure.memory > MOST_LAG:
        return True
    switching = Switching(np.full(modes, 1 / modes), gate=Gate(parameters[:, -1], parameters[:, n:-1]))
    model = SwitchedModel(
        structure, scaling, parameters[:, :n], np.empty(0), np.ones(modes), switching, run.typical
    )
    inputs = signals[np.isfinite(signals).all(axis=1), 1:]
    return realise_with_gate(model, liveliest(inputs), 1.0)[1] < _SMOOTH


def _held_out_errors(objective: Objective, parameters: Matrix) -> Vector:
    """The errors in every third block, once the fit has been repeated without those blocks' outputs."""
    run, errors = objective.run, np.zeros(len(objective.scored))
    blocks = np.array_split(np.flatnonzero(objective.scored), _HELD_OUT_BLOCKS)
    for third in (np.concatenate(blocks[first::3]) for first in range(3)):
        rest = objective.scored.copy()
        rest[third] = False
        errors[third] = (run.y - run(replace(objective, scored=rest).minimise(parameters))[0])[third]
    return errors


def _model(
    scaling: Scaling, objective: Objective, parameters: Matrix, held_out: Vector, least_std: float
) -> tuple[SwitchedModel, Matrix]:
    run, scored = objective.run, objective.scored
    structure, modes, n = run.structure, len(parameters), run.structure.n_plant
    leaders = np.append(run(parameters)[1][scored].argmax(axis=1), np.arange(modes))
    parameters = parameters[np.argsort(np.unique(leaders, return_index=True)[1])]
    x, weights, jacobian = run(parameters, with_jacobian=True)
    fitted = np.where(scored, run.y - x, 0.0)
    noise, variance = _autoregression(fitted, held_out, scored, structure.nc)
    variance = max(variance, least_std**2 / 4)
    # A sandwich, since the errors of a free run are far from independent.
    hessian, by_row = objective.normal_equations(parameters)[0], jacobian[scored]
    inverse = np.linalg.pinv(hessian, 1e-14, hermitian=True)
    root = lfilter([1.0], np.append(1, -noise), (jacobian * scored[:, None])[::-1], axis=0) @ inverse
    # What only the penalties decide is as unsure as a prior of their weight, against the errors' slow part.
    penalties = variance / (1 - noise.sum()) ** 2 * (hessian - by_row.T @ by_row)
    joint = variance * root.T @ root + inverse @ penalties @ inverse
    covariances = np.zeros((modes, structure.n_coefficients, structure.n_coefficients))
    for k, own in enumerate(np.split(root, modes, axis=1)):
        covariances[k, :n, :n] = variance * own[:, :n].T @ own[:, :n]
    covariances[:, n:, n:] = np.eye(structure.nc) * (1 - noise[-1:] ** 2) / scored.sum()
    gate = Gate(parameters[:, -1].copy(), parameters[:, n:-1].copy()) if modes > 1 else None
    model = SwitchedModel(
        structure,
        scaling,
        np.column_stack([parameters[:, :n], np.tile(noise, (modes, 1))]),
        covariances,
        np.full(modes, variance),
        Switching(weights[scored].mean(axis=0), gate=gate),
        run.typical,
        blended=True,
        joint_covariance=joint,
        usual_variance=float((by_row @ joint * by_row).sum(axis=1).mean()),
    )
    return model, weights


def _autoregression(fitted: Vector, held_out: Vector, scored: Mask, order: int) -> tuple[Vector, float]:
    """A model of the errors, and its innovations' variance, by Yule and Walker's equations.

    It changes from sample to sample as the `fitted` errors do, and gets as large as the `held_out` ones.
    """
    size = np.square(fitted[scored]).mean()
    if np.isfinite(held_out).all():
        size = max(size, np.square(held_out[scored]).mean())
    changes = [0.0]
    for lag in range(1, order + 1):
        pairs = scored[lag:] & scored[:-lag]
        changes.append(np.square(fitted[lag:] - fitted[:-lag])[pairs].mean() if pairs.any() else 2 * size)
    covariances = size - np.array(changes) / 2
    for used in range(order if size > 1e-20 else 0, 0, -1):
        noise = solve_toeplitz(covariances[:used], covariances[1 : used + 1])
        variance = size - noise @ covariances[1 : used + 1]
        if variance > 0 and np.abs(np.roots(np.append(1, -noise))).max(initial=0.0) < 1:
            return np.pad(noise, (0, order - used)), float(variance)
    return np.zeros(order), float(size)
