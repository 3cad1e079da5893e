"""The options and methods that every estimator block has."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import pandas as pd
from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks.base import CheckedBlockData, OptionError, mapping, positive
from idaes_estim.blocks.options import EstimatorOptions
from idaes_estim.blocks.plant import plant_option
from idaes_estim.blocks.session import Session
from idaes_estim.errors import EstimationError, LogError
from idaes_estim.estimators.base import Estimator
from idaes_estim.estimators.setting import Setting
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.estimates import Estimates

# Makes the numeric estimator. It pickles, so that workers can make their own.
Recipe = Callable[[CompiledModel, Setting], Estimator]


class EstimatorBlockData(CheckedBlockData):
    METHOD: ClassVar[str]

    CONFIG = CheckedBlockData.CONFIG()
    CONFIG.declare("plant", ConfigValue(domain=plant_option, description="The PlantModel to estimate."))
    CONFIG.declare(
        "prior",
        ConfigValue(
            {}, mapping, "Distributions at the start. The rest starts at the flowsheet's initial condition."
        ),
    )
    CONFIG.declare(
        "process_noise",
        ConfigValue(None, mapping, "Added in each sample time, to the variables named and to no others."),
    )
    CONFIG.declare("measurement_noise", ConfigValue({}, mapping, "For each measured tag."))
    CONFIG.declare("bounds", ConfigValue({}, mapping, "(lower, upper), in addition to the flowsheet's own."))

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        if config.plant is None:
            raise OptionError("give `plant`, the flowsheet's ie.PlantModel.")
        EstimatorOptions(config)

    def recipe(self) -> Recipe:
        raise NotImplementedError

    def step(
        self, *, u_prev: Mapping[str, float], y: Mapping[str, float], dt: float | None = None
    ) -> Estimate:
        """Advance one sample, and return x(k|k).

        Args:
            u_prev: The inputs held since the last sample. One that is absent or NaN keeps its last value.
            y: The sensors' readings now. One that is absent or NaN was not sampled.
            dt: The time since the last sample, by default the plant's `sample_time`.
        """
        session = self._cache.items.get("session")
        if session is None or not session.compilation.in_use:
            session = self.session()
        if dt is None:
            return session.step(u_prev, y, session.estimator.model.sample_time)
        try:
            dt = positive(dt / session.clock.tick if isinstance(dt, pd.Timedelta) else dt)
        except ValueError as error:
            raise LogError(f"dt: {error}") from None
        return session.step(u_prev, y, dt)

    def run(self, log: pd.DataFrame, *, progress: Callable[[], Any] | None = None) -> Estimates:
        """Estimate along a log, from the prior. `step` then goes on from the last row.

        Row k holds y(k) and the input applied from then on; row 0 only corrects the prior.
        `progress` is called after each row.
        """
        return self.session(up_to_date=True).run(log, progress)

    def reset(self) -> None:
        """Go back to the prior."""
        self._cache.items.pop("session", None)

    def session(self, up_to_date: bool = False) -> Session:
        """The estimator at work. With `up_to_date`, on the flowsheet's present values and these options."""
        plant, items = self.config.plant, self._cache.items
        compilation, old = plant.compilation(up_to_date), items.get("session")
        options = [dict(value) if isinstance(value, dict) else value for value in self.config.values()]
        if old is not None and old.compilation is compilation and _same(options, items["options"]):
            return old
        try:
            estimator = self.recipe()(compilation.model, EstimatorOptions(self.config).setting(compilation))
        except EstimationError as error:
            raise type(error)(f"{self.name}: {error}") from None
        session = Session(plant, compilation, estimator, self.METHOD)
        if old is not None and not up_to_date:
            session.carry_over(old)
        items.update(session=session, options=options)
        return session


def _same(new: Any, old: Any) -> bool:
    """By identity, since comparing Pyomo components builds an expression."""
    if isinstance(new, dict) and isinstance(old, dict):
        return _same(list(new), list(old)) and _same(list(new.values()), list(old.values()))
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_same, new, old))
    return new is old
