"""Bounds that may differ from one of the flowsheet's time points to the next."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.readout import Readout


@dataclass(frozen=True)
class TimedBounds:
    """`lower` and `upper` have a row for each of `times`, which holds until the next. The last holds on."""

    times: Vector
    lower: Matrix
    upper: Matrix

    @property
    def varies(self) -> bool:
        return bool((self.lower != self.lower[0]).any() or (self.upper != self.upper[0]).any())

    def while_held(self, samples: Vector) -> tuple[Matrix, Matrix]:
        """For each interval between `samples`, the tightest bounds that hold at any time in it."""
        slack = 1e-6 * (samples[1] - samples[0])
        return self._tightest(self._row_at(samples[:-1] + slack), self._row_at(samples[1:] - slack))

    def at_ends(self, samples: Vector, reach: float = 0.0) -> tuple[Matrix, Matrix]:
        """For the end of each interval. Time points inside it count too, and those up to `reach` after it."""
        nudged = samples + 1e-6 * (samples[1] - samples[0])
        rows = self._row_at(nudged)
        return self._tightest(np.minimum(rows[:-1] + 1, rows[1:]), self._row_at(nudged[1:] + reach))

    def _row_at(self, times: Vector) -> np.ndarray:
        return np.maximum(np.searchsorted(self.times, times, side="right") - 1, 0)

    def _tightest(self, first: np.ndarray, last: np.ndarray) -> tuple[Matrix, Matrix]:
        spans = [slice(a, b + 1) for a, b in zip(first.tolist(), last.tolist(), strict=True)]
        return (
            np.array([self.lower[span].max(axis=0) for span in spans]),
            np.array([self.upper[span].min(axis=0) for span in spans]),
        )


@dataclass(frozen=True)
class FlowsheetLimits:
    """What a flowsheet asks of a controller, beyond the constant bounds in the compiled model.

    `quantities` are its inequalities' bodies, and the variables whose bounds change with time. The compiled
    bounds of the variables at the places `superseded` do not count. Equal `keys` mean equal quantities.
    """

    quantities: Readout
    keys: list[Hashable]
    bounds: TimedBounds
    input_bounds: TimedBounds
    superseded: list[int]
