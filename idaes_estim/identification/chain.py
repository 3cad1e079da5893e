"""Filtering and smoothing a hidden Markov chain. Arrays have a row for each mode, a column for each time."""

import math

import numpy as np

from idaes_estim.arrays import Matrix, Vector


def predicted(start: Vector, transition: Matrix, likelihood: Matrix) -> Matrix:
    """The probability of each mode at t, given the samples before t.

    The record is cut into about √N pieces that advance together: first each piece's transfer matrix, then
    the belief at each piece's start, then the beliefs within. That is exact, and takes 3√N array steps.
    """
    modes, length = likelihood.shape
    width = max(1, math.isqrt(length // 2))
    pieces = -(-length // width)
    padded = np.ones((modes, pieces * width))
    padded[:, :length] = likelihood
    by_step = np.ascontiguousarray(padded.reshape(modes, pieces, width).transpose(2, 0, 1))
    forward = np.ascontiguousarray(transition.T)

    transfer = np.repeat(np.eye(modes)[:, :, None], pieces, axis=2)
    for i, step in enumerate(by_step):
        transfer = (forward @ (transfer * step[:, None]).reshape(modes, -1)).reshape(modes, modes, pieces)
        if i % 4 == 3:
            transfer /= transfer.sum(axis=(0, 1))

    firsts, belief = np.empty((pieces, modes)), start
    for i, matrix in enumerate(np.ascontiguousarray(transfer.transpose(2, 0, 1))):
        firsts[i] = belief
        belief = matrix.dot(belief)
        belief /= max(belief.tolist())

    beliefs, belief = np.empty_like(by_step), firsts.T
    for i, step in enumerate(by_step):
        beliefs[i] = belief
        belief = forward @ (belief * step)
        if i % 4 == 3:
            belief /= belief.sum(axis=0)
    result = beliefs.transpose(1, 2, 0).reshape(modes, -1)[:, :length]
    return result / result.sum(axis=0)


def smooth(start: Vector, transition: Matrix, likelihood: Matrix) -> tuple[Matrix, Matrix, float]:
    """Each mode's probability given all samples, the expected transition counts, and the log-likelihood.

    Each column of `likelihood` should peak near one, and no transition may be impossible.
    """
    filtered = predicted(start, transition, likelihood) * likelihood
    evidence = filtered.sum(axis=0)
    filtered /= evidence
    later = predicted(np.ones(len(start)), transition.T, likelihood[:, ::-1])[:, ::-1]
    smoothed = filtered * later
    onward = (later * likelihood)[:, 1:]
    onward /= ((transition.T @ filtered[:, :-1]) * onward).sum(axis=0)
    counts = transition * (filtered[:, :-1] @ onward.T)
    return smoothed / smoothed.sum(axis=0), counts, float(np.log(evidence).sum())
