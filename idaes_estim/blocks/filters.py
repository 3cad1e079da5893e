"""The filters, as IDAES blocks."""

from typing import TYPE_CHECKING, Any

from idaes.core import declare_process_block_class

from idaes_estim.blocks.base import CheckedBlock
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.estimators.ags_ekf import AbridgedGaussianSumFilter
from idaes_estim.estimators.ekf import ExtendedKalmanFilter


@declare_process_block_class(
    "EKF", block_class=CheckedBlock, doc="Extended Kalman filter. It ignores bounds."
)
class EKFData(EstimatorBlockData):
    METHOD = "EKF"

    def recipe(self) -> Recipe:
        return ExtendedKalmanFilter


@declare_process_block_class("AGSEKF", block_class=CheckedBlock, doc="An EKF with bounds and mixture noise.")
class AGSEKFData(EstimatorBlockData):
    METHOD = "AGS-EKF"

    def recipe(self) -> Recipe:
        return AbridgedGaussianSumFilter


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class EKF(EKFData):
        def __init__(self, **config: Any) -> None: ...

    class AGSEKF(AGSEKFData):
        def __init__(self, **config: Any) -> None: ...
