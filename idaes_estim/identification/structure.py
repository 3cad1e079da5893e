"""Which past values a model looks at."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector


@dataclass(frozen=True)
class Structure:
    """The orders. Coefficients come in the order: output lags, each input's lags, offset, w lags, v lags.

    `nb` and `delay` have an entry for each input. Without `box_jenkins` the model is ARX.
    """

    output: str
    inputs: tuple[str, ...]
    na: int
    nb: tuple[int, ...]
    delay: tuple[int, ...]
    offset: bool = True
    box_jenkins: bool = False
    nc: int = 0
    nd: int = 0

    @cached_property
    def input_terms(self) -> tuple[Indices, Indices]:
        """The lag and the input of each input term."""
        lags = [first + i for first, count in zip(self.delay, self.nb, strict=True) for i in range(count)]
        return np.array(lags, dtype=np.intp), np.repeat(np.arange(len(self.inputs)), self.nb)

    @property
    def n_lagged(self) -> int:
        return self.na + sum(self.nb)

    @property
    def n_plant(self) -> int:
        """The number of coefficients outside the noise model."""
        return self.n_lagged + self.offset

    @property
    def n_coefficients(self) -> int:
        return self.n_plant + self.nc + self.nd

    @property
    def memory(self) -> int:
        return int(self.input_terms[0].max(initial=self.na))

    @property
    def signals(self) -> list[str]:
        """The signal behind each lagged term."""
        return [self.output] * self.na + [self.inputs[j] for j in self.input_terms[1]]

    @property
    def terms(self) -> list[str]:
        lags = [*range(1, self.na + 1), *self.input_terms[0]]
        names = [f"{s}(t-{lag})" if lag else f"{s}(t)" for s, lag in zip(self.signals, lags, strict=True)]
        names += ["offset"] * self.offset
        names += [f"disturbance(t-{i + 1})" for i in range(self.nc)]
        return names + [f"innovation(t-{i + 1})" for i in range(self.nd)]

    def regressors(self, y: Vector, u: Matrix) -> Matrix:
        """A row of plant terms for each sample, with NaN where a value is missing or before the start."""
        terms = zip(*self.input_terms, strict=True)
        columns = [lagged(y, i + 1) for i in range(self.na)] + [lagged(u[:, j], lag) for lag, j in terms]
        return np.column_stack(columns + [np.ones(len(y))] * self.offset)


def lagged(values: Vector, lag: int, fill: float = np.nan) -> Vector:
    return np.concatenate([np.full(lag, fill), values])[: len(values)]
