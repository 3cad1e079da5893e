"""The belief of the filters that linearise."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.chart import Point
from idaes_estim.records import stored_as


@stored_as("linearised")
@dataclass(slots=True)
class Linearised:
    """A Gaussian belief, with the values and slopes at its mean of the quantities that the filter watches."""

    point: Point
    cov: Matrix
    values: Vector
    slopes: Matrix
    extra: Any = None


@stored_as("ags-ekf extra")
class Extra(NamedTuple):
    """`share` and `pull` are those of `BoundedBelief`.

    `loading` is that of process noise yet to be weighed.
    """

    share: Vector
    pull: Vector
    loading: Matrix | None = None
