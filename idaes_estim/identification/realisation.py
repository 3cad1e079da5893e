"""Differential equations that pass through a model's samples when the inputs are held between them.

Time is counted in samples. The dynamics are the matrix logarithm of the one-sample map. A pole on the
negative axis makes it complex, and the imaginary parts become states that return to zero at each sample.
Inputs from before the last sample are kept in a delay line, which is the one approximate part of a mode.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm, logm

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.identification.model import SwitchedModel

MOST_LAG = 40
# A pole at zero has no logarithm, so one nearer than this is moved out to it.
_SMALLEST_POLE = 1e-4
# Keeps the couplings to a delay line moderate, so that the states do not swing between samples.
_RIDGE = 1e-4
_CHECK_SAMPLES = 150


@dataclass(frozen=True)
class Realisation:
    """d(state)/dt = Σ weight_k dynamics_k z and d(line)/dt = line_dynamics z, for z = [state, line, u, 1].

    The first state is the scaled output. `lags` z estimates the lagged terms that a gate reads.
    """

    dynamics: Matrix
    line_dynamics: Matrix
    lags: Matrix

    @property
    def n_states(self) -> int:
        return self.dynamics.shape[1] + len(self.line_dynamics)

    def rates(self, weights: Vector) -> Matrix:
        return np.vstack([np.tensordot(weights, self.dynamics, 1), self.line_dynamics])

    def at_rest(self, weights: Vector, u: Vector, y: float | None = None) -> Vector:
        """The steady state, or with `y` the nearest thing to one at that output."""
        rates, n = self.rates(weights), self.n_states
        A, forcing = rates[:, :n], rates[:, n:] @ np.append(u, 1)
        if y is None:
            return np.linalg.lstsq(A, -forcing)[0]
        return np.append(y, np.linalg.lstsq(A[1:, 1:], -forcing[1:] - A[1:, 0] * y)[0])


class _Line:
    """The last `length` samples of one input as Legendre coefficients, whose poles are a Padé delay's."""

    def __init__(self, length: int) -> None:
        self.order = order = 2 * length + 3 if length else 0
        i, j = np.indices((order, order))
        sizes = np.sqrt(2 * np.arange(order) + 1)
        self.rates = np.zeros((order + 1, order + 1))  # The held input is the last entry.
        window = length + 0.5
        self.rates[:order, :order] = (
            np.where(i < j, -1, (-1.0) ** (i - j + 1)) * np.outer(sizes, sizes) / window
        )
        self.rates[:order, order] = (-1.0) ** np.arange(order) * sizes / window
        step, pulses = expm(self.rates), [np.eye(order + 1)[order]]
        for _ in range(8 * length + 12 if length else 0):
            pulses.append(np.append(step[:order] @ pulses[-1], 0))
        # Column j is what an input held for one sample, j samples ago, leaves in the line.
        self._pulses = np.array(pulses).T

    def readout(self, wanted: Matrix) -> Matrix:
        """Weights on the line and input that give `wanted` times the inputs from now back, at the samples."""
        return self._match(np.eye(len(wanted) * (self.order + 1)), wanted)

    def coupling(self, A: Matrix, wanted: Matrix) -> Matrix:
        """L such that dx/dt = A x + L [line, u] adds that same sum to x over one sample."""
        # Gauss-Legendre quadrature of the convolution, as a linear map of L's entries.
        nodes, weights = np.polynomial.legendre.leggauss(32)
        transfer = sum(
            weight / 2 * np.kron(expm(A * (1 - node) / 2), expm(self.rates * (1 + node) / 2).T)
            for node, weight in zip(nodes, weights, strict=True)
        )
        return self._match(np.asarray(transfer), wanted)

    def _match(self, transfer: Matrix, wanted: Matrix) -> Matrix:
        if not self.order:
            return np.linalg.solve(transfer, wanted).astype(float)
        rows, pulses = len(wanted), self._pulses
        target = np.pad(wanted, ((0, 0), (0, pulses.shape[1] - wanted.shape[1])))
        # The sum over all ages is the steady gain, which must be right.
        pulses, target = (np.column_stack([each, 1e3 * each.sum(axis=1)]) for each in (pulses, target))
        system = np.vstack([np.kron(np.eye(rows), pulses.T) @ transfer, _RIDGE * np.eye(len(transfer))])
        solution = np.linalg.lstsq(system, np.append(target, np.zeros(len(transfer))))[0]
        return solution.reshape(rows, -1).astype(float)


def realise(model: SwitchedModel, mode: int | None) -> Realisation:
    """One mode, or all of them on shared states. No input may act without a delay."""
    structure, shared = model.structure, mode is None
    n, (lags, sources) = max(structure.na, 1), structure.input_terms
    maps = [_one_sample_map(model, k, shared) for k in (range(model.n_modes) if mode is None else [mode])]
    logarithms = [np.asarray(logm(step), dtype=complex) for step, _, _ in maps]
    doubled = any(np.abs(L.imag).max() > 1e-9 * (1 + np.abs(L).max()) for L in logarithms)
    size = 2 * n if doubled else n
    lines = [_Line(forcing.shape[1] - 1) for forcing in maps[0][1]]

    ends = size + np.cumsum([0, *(line.order for line in lines)])
    width = ends[-1] + len(lines) + 1
    columns = [np.r_[ends[j] : ends[j + 1], ends[-1] + j] for j in range(len(lines))]
    dynamics = np.zeros((len(maps), size, width))
    for rates, L, (_, forcings, offset) in zip(dynamics, logarithms, maps, strict=True):
        A = rates[:, :size] = np.block([[L.real, -L.imag], [L.imag, L.real]]) if doubled else L.real
        pad = ((0, size - n), (0, 0))
        rates[:, -1:] = _Line(0).coupling(A, np.pad(offset, pad))
        for line, places, forcing in zip(lines, columns, forcings, strict=True):
            rates[:, places] = line.coupling(A, np.pad(forcing, pad))

    line_dynamics = np.zeros((ends[-1], width))
    reads = np.pad(np.eye(structure.na), ((0, len(lags)), (0, width - structure.na)))
    for j, (line, places) in enumerate(zip(lines, columns, strict=True)):
        line_dynamics[np.ix_(places[:-1], places)] = line.rates[:-1]
        for term in np.flatnonzero(sources == j) if shared else ():
            reads[structure.na + term, places] = line.readout(np.eye(lags[term])[-1:])[0]
    return Realisation(dynamics, line_dynamics[size:], reads)


def with_late_gate(model: SwitchedModel, realisation: Realisation) -> Realisation:
    """The gate reads the states through a lag of half a sample.

    The identified model picks its mode at the start of a sample, so a gate on the moving states runs ahead.
    """
    moving = np.flatnonzero(np.append(np.ones(model.structure.na), model.structure.input_terms[0] > 1))
    places = realisation.n_states + np.arange(len(moving))
    dynamics, line_dynamics, lags = (
        np.insert(part, [realisation.n_states] * len(moving), 0, axis=-1)
        for part in (realisation.dynamics, realisation.line_dynamics, realisation.lags)
    )
    copies = np.eye(lags.shape[1])[places]
    line_dynamics = np.vstack([line_dynamics, 2 * (lags[moving] - copies)])
    lags[moving] = copies
    return Realisation(dynamics, line_dynamics, lags)


def realise_with_gate(model: SwitchedModel, u: Matrix, smoothing: float) -> tuple[Realisation, float]:
    """All modes, under the form of the gate that follows the model best on `u`, and that one's mismatch."""
    trials = [plain := realise(model, None), with_late_gate(model, plain)]
    errors = [mismatch(model, trial, u, None, smoothing) for trial in trials]
    return trials[np.argmin(errors)], min(errors)


def liveliest(inputs: Matrix) -> Matrix:
    """The stretch with the most movement."""
    travelled, length = np.append(0, np.cumsum(np.abs(np.diff(inputs, axis=0)).sum(axis=1))), _CHECK_SAMPLES
    first = int(np.argmax(travelled[length:] - travelled[:-length])) if len(inputs) > length else 0
    return inputs[first : first + length]


def _one_sample_map(model: SwitchedModel, mode: int, shared: bool) -> tuple[Matrix, list[Matrix], Matrix]:
    """The states' own map; for each input, what it adds by its age in samples; and what the offset adds.

    Shared states are past outputs, which mean the same in every mode. One mode alone gets the observer
    form, whose states also hold the effect of recent inputs, so that it seldom needs a delay line.
    """
    structure, coefficients = model.structure, model.coefficients[mode]
    n, (lags, sources) = max(structure.na, 1), structure.input_terms
    poles = np.roots(np.append(1, -coefficients[: structure.na] if structure.na else 0))
    small = np.abs(poles) < _SMALLEST_POLE
    moved = _SMALLEST_POLE * (1 + 0.1 * np.arange(small.sum()))
    coefficients = coefficients * np.prod((1 - moved) / (1 - poles[small])).real  # The steady gain stays.
    poles[small] = moved
    step = np.eye(n, k=-1)
    step[0] = -np.poly(poles).real[1:]
    forcings = []
    for j in range(len(structure.inputs)):
        terms = np.flatnonzero(sources == j)
        rows = np.zeros(len(terms), int) if shared else np.minimum(lags[terms] - 1, n - 1)
        ages = lags[terms] - 1 - rows
        forcings.append(np.zeros((n, ages.max() + 1)))
        forcings[-1][rows, ages] = coefficients[structure.na + terms]
    offset = np.eye(n, 1) * (coefficients[structure.n_lagged] if structure.offset else 0)
    return step if shared else step.T, forcings, offset


def settle(
    model: SwitchedModel, realisation: Realisation, u: Vector, y: float, smoothing: float, hold: bool = False
) -> Vector:
    """The gate's weights under constant inputs: at the output `y`, or where it comes to rest from there."""
    structure, held = model.structure, u[model.structure.input_terms[1]]
    reach, before = 0.1, 0.0
    for _ in range(1 if hold else 200):
        weights = model.gate_weights(np.append(np.full(structure.na, y), held), smoothing)
        # With the other states at rest, the output's own rate says which way it goes.
        z = np.concatenate([realisation.at_rest(weights, u, y), u, [1]])
        direction = np.sign(realisation.rates(weights)[0] @ z)
        reach /= 2 if direction * before < 0 else 1
        y, before = y + direction * reach, direction
        if reach < 1e-12:
            break
    return weights


def mismatch(
    model: SwitchedModel, realisation: Realisation, u: Matrix, weights: Vector | None, smoothing: float = 1.0
) -> float:
    """The RMS difference between the two forms at the samples, in stds of the output.

    Both run free on the inputs `u` from a common start. Without `weights`, the gate sets them.
    """
    structure, (lags, sources) = model.structure, model.structure.input_terms
    u, na, n = u[:_CHECK_SAMPLES], structure.na, realisation.n_states
    gated = weights is None
    if weights is None:
        weights = settle(model, realisation, u[0], 0.0, smoothing)
    alone = len(realisation.dynamics) == 1
    z = np.concatenate([realisation.at_rest(np.ones(1) if alone else weights, u[0]), u[0], [1]])
    by_mode = np.array([realisation.rates(row) for row in np.eye(len(realisation.dynamics))])
    by_mode = np.pad(by_mode, ((0, 0), (0, len(z) - n), (0, 0)))
    step = expm(by_mode[0] if alone else np.tensordot(weights, by_mode, 1))
    substeps = int(np.clip(3 * np.abs(np.linalg.eigvals(by_mode)).max(), 8, 60))

    def rate(z: Vector) -> Vector:
        return model.gate_weights(realisation.lags @ z, smoothing) @ (by_mode @ z) / substeps

    outputs, errors = [z[0]] * max(na, 1), []
    with np.errstate(all="ignore"):
        for t in range(len(u)):
            terms = np.append(outputs[: -na - 1 : -1], u[np.maximum(t + 1 - lags, 0), sources])
            mix = model.gate_weights(terms, smoothing) if gated else weights
            regressor = np.append(terms, [1] * structure.offset)
            outputs.append(mix @ model.coefficients[:, : structure.n_plant] @ regressor)
            z[n:-1] = u[t]
            for _ in range(substeps if gated else 0):
                k2 = rate(z + (k1 := rate(z)) / 2)
                z = z + (k1 + 2 * k2 + 2 * (k3 := rate(z + k2 / 2)) + rate(z + k3)) / 6
            z = z if gated else step @ z
            # An unstable mode is compared in proportion to how far it has run.
            errors.append((z[0] - outputs[-1]) / max(1.0, abs(outputs[-1]) / 5))
        error = float(np.sqrt(np.mean(np.square(errors))))
    return error if math.isfinite(error) else math.inf
