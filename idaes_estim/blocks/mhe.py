"""Moving horizon estimation, as an IDAES block."""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
from pyomo.common.config import ConfigDict, ConfigValue
from pyomo.core import ConcreteModel

from idaes_estim.blocks.base import declare_block
from idaes_estim.blocks.domains import one_of
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.blocks.horizon_options import (
    check_solver,
    declare_horizon_options,
    horizon_choices,
    refuse_additions,
)
from idaes_estim.estimators.mhe import MovingHorizonEstimator, WindowOptions
from idaes_estim.horizon.noise_cost import LOSSES
from idaes_estim.results.estimates import SmoothedWindow


@declare_block("MHE")
class MHEData(EstimatorBlockData):
    """Moving horizon estimation, which fits the most probable path to the last `horizon` samples.

    The path stays within the bounds, and a filter sums up the older data as the arrival cost.
    If a solve fails, the estimate is that filter's, and `ok` is false.

    Example::

        m.fs.estimator = ie.MHE(plant=m.fs.plant, measurement_noise={"T": 0.1}, horizon=15)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    USER_METHODS = (*EstimatorBlockData.USER_METHODS, "window", "problem")
    METHOD = "MHE"

    CONFIG = EstimatorBlockData.CONFIG()
    declare_horizon_options(CONFIG, horizon=10)
    CONFIG.declare(
        "arrival",
        ConfigValue("ags-ekf", one_of("ags-ekf", "ekf"), "The filter for the arrival cost, or 'ekf'."),
    )
    CONFIG.declare(
        "loss",
        ConfigValue(
            "squared",
            one_of(*LOSSES),
            "'huber' and 'cauchy' resist outliers on sensors whose noise is Gaussian.",
        ),
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        super().check_options(config)
        check_solver(config)

    def recipe(self) -> Recipe:
        config = self.config
        choices = horizon_choices(config, config.plant.compiled)
        return partial(
            MovingHorizonEstimator,
            options=WindowOptions(config.horizon, config.arrival, config.loss, *choices),
        )

    def check_portable(self) -> None:
        estimator = cast(MovingHorizonEstimator, self.session(up_to_date=True).estimator)
        refuse_additions(self, estimator.parts(estimator.model.start.chart, False).problem)

    def window(self) -> SmoothedWindow:
        """Every tag at each sample of the present window, given all samples so far."""
        session = self.session()
        ages, mean, std = cast(MovingHorizonEstimator, session.estimator).smoothed(session.runner.belief)
        index = pd.Index([session.clock(session.runner.time - age) for age in ages], name="time")
        return SmoothedWindow(*(pd.DataFrame(part, index, list(session.places)) for part in (mean, std)))

    def problem(self) -> ConcreteModel:
        """The Pyomo model that is solved, to inspect or to add constraints to.

        `value[tag, k]` is a tag at sample k of the window; the last sample is the present.
        """
        session = self.session()
        estimator = cast(MovingHorizonEstimator, session.estimator)
        belief = session.runner.belief
        return estimator.parts(belief.estimate.point.chart, belief.stretched).problem.expose()


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class MHE(MHEData):
        def __init__(self, **config: Any) -> None: ...
