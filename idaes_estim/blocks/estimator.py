"""The options and methods that every estimator block has."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, ClassVar

import pandas as pd
from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.arrays import Vector
from idaes_estim.blocks import feed, forecast, saving, smooth
from idaes_estim.blocks.base import Cache, CheckedBlockData, OptionError
from idaes_estim.blocks.domains import flag, mapping, positive, tag_list, whole
from idaes_estim.blocks.options import EstimatorOptions, label
from idaes_estim.blocks.plant import plant_option
from idaes_estim.blocks.session import Session
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.errors import EstimationError, LogError
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.estimates import Estimates
from idaes_estim.runtime.checkpoint import Checkpoint
from idaes_estim.runtime.stepper import RunnerOptions
from idaes_estim.storage import PathLike
from idaes_estim.uncertainty.setting import Setting

# Makes the numeric estimator. It pickles, so that workers can make their own.
Recipe = Callable[[CompiledModel, Setting], Estimator]


class _Running(Cache):
    """Holds the `session`, and as `earlier` a session or checkpoint whose state it has yet to take over.

    A clone gets a checkpoint, and goes on from it when it is first used.
    """

    def latest(self) -> Session | Checkpoint | None:
        session = self.items.get("session")
        return session if session is not None and session.runner.started else self.items.get("earlier")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Running":
        clone, latest = _Running(), self.latest()
        if latest is not None:
            clone.items["earlier"] = saving.checkpoint_of(latest) if isinstance(latest, Session) else latest
        return clone


class EstimatorBlockData(CheckedBlockData):
    USER_METHODS: ClassVar[tuple[str, ...]] = (
        "step",
        "run",
        "smooth",
        "forecast",
        "follow",
        "save",
        "load",
        "reset",
    )
    METHOD: ClassVar[str]
    KNOWS_NOISE: ClassVar[bool] = True  # Whether its noise is among its options, and not settled in training.

    CONFIG = CheckedBlockData.CONFIG()
    CONFIG.declare(
        "plant", ConfigValue(domain=plant_option, description="The PlantModel to estimate. Required.")
    )
    CONFIG.declare(
        "prior",
        ConfigValue(
            {},
            mapping,
            "A distribution by tag, at the start. By default, around the flowsheet's initial condition.",
        ),
    )
    CONFIG.declare(
        "process_noise",
        ConfigValue(
            None,
            mapping,
            "How far the plant may stray from the model in one sample, as a standard deviation or a "
            "distribution by tag. Only the variables named get any. By default, every state gets a little.",
        ),
    )
    CONFIG.declare(
        "measurement_noise",
        ConfigValue({}, mapping, "A standard deviation or a distribution for each measured tag. Required."),
    )
    CONFIG.declare(
        "bounds", ConfigValue({}, mapping, "(lower, upper) by tag, in addition to the flowsheet's own.")
    )
    CONFIG.declare(
        "screening", ConfigValue(True, flag, "Whether to set aside wild, frozen and dead readings.")
    )
    CONFIG.declare(
        "inflation",
        ConfigValue(
            None,
            flag,
            "Whether to add noise while the data contradict the model. By default, as `screening`.",
        ),
    )
    CONFIG.declare("trusted", ConfigValue([], tag_list, "Tags that are not to be screened."))
    CONFIG.declare(
        "valid_range",
        ConfigValue({}, mapping, "(lower, upper) for a sensor or input; the rest is set aside."),
    )
    CONFIG.declare(
        "history",
        ConfigValue(
            RunnerOptions.history, whole(1, 1_000_000), "The rows that a late sample can reach back."
        ),
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        if config.plant is None:
            raise OptionError("give `plant`, the flowsheet's ie.PlantModel.")
        EstimatorOptions(config)

    @classmethod
    def checked_options(cls, config: ConfigDict) -> EstimatorOptions:
        return EstimatorOptions(config)

    def build(self) -> None:
        super().build()
        self._cache: _Running = _Running()

    def recipe(self) -> Recipe:
        raise NotImplementedError

    def check_times(self, times: Vector) -> None:
        """Raise if the method cannot run on rows at these times."""

    def check_portable(self) -> None:
        """Raise if `recipe` would not make the same estimator elsewhere."""

    def trained_on(self, true_stds: Mapping[str, float] | None) -> dict[str, str]:
        """For a comparison, what takes the place of the noise options unless it `KNOWS_NOISE`."""
        raise NotImplementedError

    def step(
        self,
        *,
        u_prev: Mapping[str, float],
        y: Mapping[str, float],
        dt: float | None = None,
        late: Mapping[str, Any] | None = None,
    ) -> Estimate:
        """Advance one sample, and return the `Estimate` for now, x(k|k).

        Args:
            u_prev: The inputs held since the last sample. One that is absent or NaN keeps its last value.
            y: The sensors' readings now. One that is absent or NaN was not sampled.
            dt: The time since the last sample, by default the plant's `sample_time`.
            late: Results that arrive now, by tag, each as (time sampled, value) or a list of such pairs.
                They are applied at that time, on the clock of `estimate.time`.

        Example::

            estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
        """
        session = self._cache.items.get("stepping")
        if session is None or not session.compilation.in_use or self.options_changed():
            session = self._cache.items["stepping"] = self.session()
        if dt is None:
            return session.step(u_prev, y, session.estimator.model.sample_time, late)
        try:
            if isinstance(dt, timedelta) and session.seconds:
                dt = pd.Timedelta(dt) / pd.Timedelta(seconds=session.seconds)
            dt = positive(dt)
        except ValueError as error:
            raise LogError(f"dt: {error}") from None
        return session.step(u_prev, y, dt, late)

    def run(
        self,
        log: pd.DataFrame,
        *,
        resume: bool = False,
        ages: Mapping[str, float] | None = None,
        progress: Callable[[], object] | None = None,
    ) -> Estimates:
        """Estimate along a log, from the prior. `step` then goes on from the last row.

        Row k holds y(k) and the input applied from then on; row 0 only corrects the prior.
        With `resume` it goes on from the running state, and leaves out the rows already dealt with.
        A sample is applied `<tag>_age` before its row, if the log has that column, or else `ages[tag]`.
        `progress` is called after each row.

        Example::

            estimates = m.fs.estimator.run(ie.read_log("plant.csv"))
        """
        session = self.session(up_to_date=True)
        return (self.session() if resume else session).run(log, progress, resume, ages)

    def smooth(self, log: pd.DataFrame, *, progress: Callable[[], object] | None = None) -> Estimates:
        """The smoothed estimate: row k is x(k|N), from the whole log. The running state is kept.

        `progress` is called twice for each row.
        """
        return smooth.smooth(self.new_session(), log, progress)

    def forecast(
        self, *, inputs: Mapping[str, Any] | pd.DataFrame | None = None, steps: int | None = None
    ) -> Estimates:
        """What is to come, with error bars: the present and `steps` rows more. The running state is kept.

        The error bars grow by the process noise and any inflation, and cover whatever is still in doubt.

        Args:
            inputs: By tag, a number or a list with a value for each sample from now on. Or a log on the
                clock of `estimate.time`. An input that is left out keeps its last value.
            steps: The number of samples. By default, as far as the lists or the log go.

        >>> ahead = m.fs.estimator.forecast(inputs={"F_B": 6}, steps=40)
        """
        return forecast.forecast(self.session(), inputs, steps)

    def follow(
        self,
        rows: Iterable[tuple[Any, Mapping[str, float]]],
        *,
        ages: Mapping[str, float] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> Iterator[Estimate]:
        """Yield the present estimate after each `(time, values by tag)`, going on from the running state.

        Rows mean what they do in a log. One with an earlier time holds late samples; one that brings
        nothing new yields nothing. `units` are those of the rows' values and `time`, if not the plant's.
        """
        return feed.follow(self.session(), rows, {} if units is None else units, ages or {})

    def save(self, path: PathLike) -> None:
        """Write the running state to a checkpoint. An existing file is replaced only by a complete one."""
        saving.save(self.session(), path)

    def load(self, path: PathLike) -> None:
        """Go on from a checkpoint of this plant, exactly as if there had been no stop.

        If the method or the flowsheet's values have changed since, it warns and goes on from the
        checkpoint's mean and covariance. Options are this block's own, and are not restored.
        """
        reason = saving.load(self.session(up_to_date=True), path)
        self._cache.items.pop("earlier", None)
        if reason:
            warnings.warn(f"{path}: {reason}, so only its mean and covariance are taken over.", stacklevel=2)

    def reset(self) -> None:
        """Go back to the prior."""
        for key in ("session", "stepping", "earlier"):
            self._cache.items.pop(key, None)

    def session(self, up_to_date: bool = False) -> Session:
        """The estimator at work. With `up_to_date`, on the flowsheet's present values, for a fresh start."""
        plant, items = self.config.plant, self._cache.items
        compilation = plant.compilation(up_to_date or self._cache.latest() is None)
        session = items.get("session")
        if session is None or session.compilation is not compilation or self.options_changed():
            session = self._session_on(compilation)
            items.update(earlier=self._cache.latest(), session=session, stepping=None)
            self.note_options()
        earlier = items.get("earlier")
        # A run that is refused must not cost the running state, so that is kept until something starts.
        if earlier is not None and not up_to_date and not session.runner.started:
            saving.go_on_from(
                session, saving.checkpoint_of(earlier) if isinstance(earlier, Session) else earlier
            )
        if session.runner.started:
            items.pop("earlier", None)
        return session

    def new_session(self) -> Session:
        """An estimator of its own, for work on the side. The running state is left as it is."""
        return self._session_on(self.config.plant.compilation(up_to_date=True))

    def _session_on(self, compilation: Compilation) -> Session:
        checked = self.checked_options(self.config)
        try:
            estimator = self.recipe()(compilation.model, checked.setting(compilation))
        except EstimationError as error:
            raise type(error)(f"{self.name}: {error}") from None
        return Session(
            self.config.plant, compilation, estimator, self.METHOD, checked.tracking, self._design(checked)
        )

    def _design(self, checked: EstimatorOptions) -> str:
        """The method, with whatever decides the form of its beliefs."""
        own = {
            name: value
            for name, value in self.config.items()
            if name not in EstimatorBlockData.CONFIG and isinstance(value, str | int | float)
        }
        parts = [f"{name}={value}" for name, value in own.items()]
        if checked.bounds:
            parts.append(f"bounds on {', '.join(map(label, checked.bounds))}")
        return self.METHOD + (f" ({', '.join(parts)})" if parts else "")
