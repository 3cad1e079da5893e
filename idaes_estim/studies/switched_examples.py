"""Simulated switched systems with known modes, to try identification on.

Each function returns a log with the columns `u` and `y`, and the true mode of each row.
"""

import numpy as np
import pandas as pd

from idaes_estim.arrays import Indices, Vector

Example = tuple[pd.DataFrame, pd.Series]

# Each row multiplies y(t-1), u(t-1) and 1.
THREE_REGIONS = np.array([[-0.4, 1.0, 1.5], [-0.3, 0.5, -1.7], [0.5, -1.0, -0.5]])
# Each row multiplies y(t-1), y(t-2), u(t-1) and u(t-2).
THREE_REGIMES = np.array([[-0.4, 0.25, -0.15, 0.08], [1.55, -0.58, -2.1, 0.96], [1.0, -0.24, -0.65, 0.3]])
# Each row multiplies x(t-1), x(t-2), u(t-1), u(t-2), w(t-1) and v(t-1).
BOX_JENKINS = np.array([[1.2, -0.5, 1.0, 0.6, 0.5, 0.3], [-0.6, -0.3, -0.8, 1.2, -0.4, -0.3]])


def three_regions(rows: int = 1000, *, seed: int = 0) -> Example:
    """The last output and input set the mode. After Bemporad, Garulli, Paoletti and Vicino (2005)."""
    random = np.random.default_rng(seed)
    u, y = random.uniform(-4, 4, rows), random.uniform(-0.2, 0.2, rows)
    modes = np.full(rows, 2)
    for t in range(1, rows):
        modes[t] = 0 if 4 * y[t - 1] - u[t - 1] + 10 < 0 else 1 if 5 * y[t - 1] + u[t - 1] - 6 > 0 else 2
        y[t] += THREE_REGIONS[modes[t]] @ (y[t - 1], u[t - 1], 1)
    return _example(u, y, modes)


def three_regimes(
    rows: int = 1000, *, dwell: int = 50, noise: float = 0.3, hold: int = 1, seed: int = 0
) -> Example:
    """A mode is drawn every `dwell` rows, and an input every `hold` rows. After Bako (2011)."""
    random = np.random.default_rng(seed)
    u = random.normal(size=rows)[np.arange(rows) // hold]
    modes = random.integers(3, size=rows)[np.arange(rows) // dwell]
    y = random.normal(0, noise, rows)
    for t in range(2, rows):
        y[t] += THREE_REGIMES[modes[t]] @ (y[t - 1], y[t - 2], u[t - 1], u[t - 2])
    return _example(u, y, modes)


def box_jenkins(rows: int = 3000, *, dwell: int | None = None, noise: float = 0.2, seed: int = 0) -> Example:
    """Coloured noise on a second-order plant. With `dwell`, two modes take turns."""
    random = np.random.default_rng(seed)
    u, v = random.normal(size=rows), random.normal(0, noise, rows)
    modes = np.arange(rows) // (dwell or rows) % 2
    x, w = np.zeros(rows), np.zeros(rows)
    for t in range(2, rows):
        coefficients = BOX_JENKINS[modes[t]]
        x[t] = coefficients[:4] @ (x[t - 1], x[t - 2], u[t - 1], u[t - 2])
        w[t] = coefficients[4:] @ (w[t - 1], v[t - 1]) + v[t]
    return _example(u, x + w, modes)


def overflowing_tanks(rows: int = 1000, *, seed: int = 0) -> Example:
    """A pump fills a tank that drains into another, sampled every 4 s. In mode 1 the upper one overflows."""
    random = np.random.default_rng(seed)
    u = random.uniform(1.5, 5.0, rows)[np.arange(rows) // 15]
    y, modes, upper, lower = np.zeros(rows), np.zeros(rows, dtype=np.intp), 5.0, 5.0
    for t in range(rows):
        y[t] = lower
        for _ in range(4):
            drain = 0.09 * np.sqrt(upper)
            upper += 0.07 * u[t] - drain
            spill = max(upper - 8, 0)
            upper, lower = upper - spill, lower + drain + 0.5 * spill - 0.09 * np.sqrt(lower)
        modes[min(t + 1, rows - 1)] = spill > 0
    return _example(u, y + random.normal(0, 0.005, rows), modes, sample_time=4.0)


def label_agreement(labels: pd.Series, truth: pd.Series) -> float:
    """The share of labelled rows that are right, once found modes are paired with true ones."""
    from scipy.optimize import linear_sum_assignment

    table = pd.crosstab(labels.dropna(), truth).to_numpy()
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / table.sum())


def _example(u: Vector, y: Vector, modes: Indices, sample_time: float = 1.0) -> Example:
    index = pd.Index(np.arange(len(y)) * sample_time, name="time")
    return pd.DataFrame({"u": u, "y": y}, index), pd.Series(modes, index, name="true mode")
