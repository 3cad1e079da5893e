"""Nonlinear model predictive control, as an IDAES block."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from idaes.core import declare_process_block_class
from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks import nmpc_saving
from idaes_estim.blocks.base import (
    Cache,
    CheckedBlock,
    CheckedBlockData,
    OptionError,
    flag,
    mapping,
    number,
    unchanged,
    whole,
)
from idaes_estim.blocks.horizon_options import check_solver, declare_horizon_options
from idaes_estim.blocks.known_state import point_at
from idaes_estim.blocks.nmpc_changes import Changes
from idaes_estim.blocks.nmpc_options import ControlOptions, not_negative, schedule
from idaes_estim.blocks.options import identify, label
from idaes_estim.blocks.plant import plant_option
from idaes_estim.control.nmpc import Controller, Decision, Memory, Plan, Schedule
from idaes_estim.control.offset_free import Situation
from idaes_estim.control.state_transfer import Feedback
from idaes_estim.errors import EstimationError, suggestion
from idaes_estim.logs.schema import Clock
from idaes_estim.model.chart import Point
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.move import Move
from idaes_estim.storage import PathLike


def _names(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | dict) else [value]


class _Running(Cache):
    """Holds the `controller`, or the `memory` that one has yet to take over, as that of a clone has."""

    def memory(self) -> Memory | None:
        return self.items["controller"].memory() if "controller" in self.items else self.items.get("memory")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Running":
        clone = _Running()
        clone.items["memory"] = self.memory()
        return clone


@declare_process_block_class("NMPC", block_class=CheckedBlock, doc="Nonlinear model predictive controller.")
class NMPCData(CheckedBlockData):
    """Minimises, over the horizon's samples, the sum of

    ``weight * (tag - set point)**2 + move_weight * (change of input)**2 + minimize - maximize``.

    Bounds on manipulated inputs are hard. All others are soft, as are the flowsheet's inequalities: they
    are kept whenever that is possible.

    >>> m.fs.nmpc = ie.NMPC(plant=m.fs.plant, setpoints={"level": (1.8, 2.2)}, fallback={"inflow": 0})
    >>> move = m.fs.nmpc.step(estimate)
    """

    CONFIG = CheckedBlockData.CONFIG()
    declare_horizon_options(CONFIG, horizon=20)
    for _name, _default, _domain, _description in (
        ("plant", None, plant_option, "The PlantModel to control."),
        ("manipulated", None, _names, "The inputs to move. By default all."),
        ("setpoints", {}, mapping, "Each a number, a pair for a zone, or a Series by time, previewed."),
        ("weights", {}, mapping, "On the squared distance from each set point. By default one."),
        ("minimize", None, None, "A tag or time-indexed Expression, for an economic objective."),
        ("maximize", None, None, "Likewise."),
        ("move_weights", {}, mapping, "On the squared change of each input. By default very small."),
        ("rate_limits", {}, mapping, "The largest change of each input from one sample to the next."),
        ("bounds", {}, mapping, "(lower, upper), in addition to the flowsheet's own."),
        (
            "back_off",
            0.0,
            not_negative,
            "Standard deviations of the estimate to keep from the soft `bounds`.",
        ),
        ("control_horizon", None, whole(1), "The number of moves, after which the inputs are held."),
        ("disturbances", {}, mapping, "The known course of inputs that are not manipulated."),
        ("fallback", {}, mapping, "Where inputs go when no plan can be had. By default they are held."),
        ("offset_free", True, flag, "Whether to remove the steady offset that a wrong model leaves."),
        ("offset_memory", 8.0, number("a number from 1 up", 1), "Samples to average its error over."),
        ("settle", None, flag, "Whether to aim at the best steady state. By default, unless it is a batch."),
    ):
        CONFIG.declare(_name, ConfigValue(_default, _domain, _description))

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        if config.plant is None:
            raise OptionError("give `plant`, the flowsheet's ie.PlantModel.")
        ControlOptions(config)
        check_solver(config)

    def build(self) -> None:
        super().build()
        self._cache: _Running = _Running()
        # Unlike the cache, these outlive a new controller and go along into a clone.
        self._changes = Changes()
        self._last: tuple[float, np.ndarray, Clock] | None = None

    def step(
        self,
        estimate: Estimate | Mapping[Any, float],
        *,
        setpoints: Mapping[Any, Any] | None = None,
        disturbances: Mapping[Any, Any] | None = None,
    ) -> Move:
        """The inputs to hold until the next sample.

        Args:
            estimate: An estimator's result. Or the state, if it is known, as values by tag; inputs among
                them are those applied until now, and are by default the last move's.
            setpoints: New ones, which stay in force. A list gives one for each of the coming samples.
            disturbances: Likewise, for inputs that are not manipulated. A list starts with the present.
        """
        items, dt = self._cache.items, self.config.plant.config.sample_time
        if isinstance(estimate, Estimate):
            session: Any = estimate.source
            if not hasattr(session, "estimator"):
                raise OptionError(
                    "step: this estimate has no flowsheet. Run the network in an ie.NeuralLOX block."
                )
            clock = session.clock
            controller, time = (
                self.controller(clock=clock),
                clock.time_of(estimate.time, "the estimate's time"),
            )
        else:
            last = self._last
            clock = last[2] if last else Clock()
            time = last[0] + dt if last else float(self.config.plant.time_set().first())
            controller = self.controller(self._parameters_edited(), clock)
        others = [
            tag for j, tag in enumerate(controller.goals.inputs) if j not in controller.goals.manipulated
        ]
        # Both are checked before either is changed, so that a refusal leaves the controller as it was.
        changes = (
            self._schedules("setpoints", setpoints, list(controller.setpoints), time + dt, clock),
            self._schedules("disturbances", disturbances, others, time, clock),
        )
        situation = None if isinstance(estimate, Estimate) else self._known(controller, estimate, time)
        self._changes.make(controller, *changes, clock)
        if isinstance(estimate, Estimate):
            if "feedback" not in items or items["feedback"].source is not session.estimator.model:
                items["feedback"] = Feedback(session.estimator.model, controller.model)
            decision = controller.respond(
                items["feedback"], session.estimator, estimate.record, time, estimate.u
            )
        elif situation is None:
            decision = controller.step_blind(
                time, self._last_input(controller), "the state is not a usable number"
            )
        else:
            decision = controller.step(situation)
        self._last = time, decision.u, clock
        return self._move(controller, decision, time, clock)

    def reset(self) -> None:
        """Forget the last plan, what was learned of the model's error, and set points given to `step`."""
        self._changes, self._last = Changes(), None
        self._cache.items.pop("memory", None)
        if "controller" in self._cache.items:
            self._cache.items["controller"].reset()

    def save(self, path: PathLike) -> None:
        """Write the running state to a file: the learnt offsets, the last plan, and what `step` was given.

        An existing file is replaced only by a complete one.

        >>> m.fs.nmpc.save("nmpc.npz")
        """
        controller = self.controller()
        state = nmpc_saving.RunningState(controller.memory(), self._changes, self._last)
        nmpc_saving.save(path, state, controller.model)

    def load(self, path: PathLike) -> None:
        """Go on from a saved controller of this plant, without a bump. Options stay this block's own.

        >>> m.fs.nmpc.load("nmpc.npz")
        """
        state = nmpc_saving.load(path, self.config.plant.compiled)
        controller = self.controller(clock=state.last[2] if state.last else None)
        controller.reset()
        controller.go_on_from(state.memory)
        self._changes, self._last = state.changes, state.last
        self._changes.apply(controller, self._cache.items["clock"])

    def problem(self) -> Any:
        """The Pyomo model that is solved, to inspect or to add constraints to.

        `value[tag, k]` is a tag at sample k from 1 on, or an input held from sample k, counted from 0.
        """
        controller = self.controller()
        return controller.planner(controller.model.start.chart).control.problem.expose()

    def controller(self, up_to_date: bool = False, clock: Clock | None = None) -> Controller:
        """The numeric controller, made anew if the plant has been compiled again or an option has changed.

        Its schedules are on `clock`, by default the one that was last in use.
        """
        items, options = self._cache.items, self.snapshot()
        plant, old = self.config.plant, items.get("controller")
        compilation = plant.compilation(up_to_date)
        serves = old is not None and old.model is compilation.model and unchanged(options, items["options"])
        if old is not None and serves and items["revision"] != plant.revision():
            with self._named_errors():
                serves = old.accepts(ControlOptions(self.config).limits(compilation))
        if old is None or not serves:
            if old is not None and old.is_extended():
                raise EstimationError(
                    f"{self.name}: the horizon problem must be built again, since the flowsheet or an option "
                    "has changed, and what you added to it would be lost. "
                    "Build a new block, and add it there."
                )
            with self._named_errors():
                checked = ControlOptions(self.config)
                clock = clock or (self._last[2] if self._last else checked.own_clock())
                controller = Controller(compilation.model, checked.setting(compilation, clock))
            if (memory := self._cache.memory()) is not None:
                controller.go_on_from(memory)
            self._changes.apply(controller, clock)
            items.update(controller=controller, options=options, clock=clock)
            items.pop("feedback", None)
        elif clock is not None and clock is not items["clock"]:
            # Each dated log counts its time from its own first row.
            if clock != items["clock"]:
                first = float(compilation.reading.first)
                setpoints, disturbances = ControlOptions(self.config).schedules(clock, first)
                old.setting = replace(old.setting, setpoints=setpoints, disturbances=disturbances)
                self._changes.apply(old, clock)
            items["clock"] = clock
        items["revision"] = plant.revision()
        return items["controller"]

    def _parameters_edited(self) -> bool:
        """Whether the values of `parameters`, which a known state is completed with, may have changed."""
        plant = self.config.plant
        if not plant.config.parameters:
            return False
        plant.compilation()
        return bool(plant.revision() != self._cache.items.get("revision"))

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except EstimationError as error:
            raise type(error)(f"{self.name}: {error}") from None

    def _schedules(
        self, option: str, given: Any, allowed: list[str], first: float, clock: Clock
    ) -> dict[str, Schedule]:
        found, plant = {}, self.config.plant
        if given is not None and not hasattr(given, "items"):
            raise OptionError(f"{option}: give a dict by tag, not a {type(given).__name__}.")
        for key, value in () if given is None else given.items():
            name = label(identify(plant, option, key))
            if name not in allowed:
                cause = (
                    "had no set point when the block was built"
                    if option == "setpoints"
                    else "is not a disturbance"
                )
                raise OptionError(f"{option}: {name} {cause}. {suggestion(name, allowed)}")
            found[name] = schedule(
                option, name, value, first + np.array([0.0, plant.config.sample_time]), clock
            )
        return found

    def _last_input(self, controller: Controller) -> np.ndarray:
        return self._last[1] if self._last else controller.model.start.u

    def _known(self, controller: Controller, given: Any, time: float) -> Situation | None:
        if not hasattr(given, "items"):
            raise OptionError(
                "step: give the result of an estimator's `step`, or the state as a dict by tag, not a "
                f"{type(given).__name__}."
            )
        point = point_at(
            self.config.plant, "step", dict(given.items()), self._last_input(controller), complete=True
        )
        unread = np.full(len(controller.model.tags.measured), np.nan)
        if point is None:
            return None
        return Situation(time, controller.model.at_time(point, time), None, point.u, unread)

    def _move(self, controller: Controller, decision: Decision, time: float, clock: Clock) -> Move:
        u = dict(zip(controller.goals.inputs, decision.u.tolist(), strict=True))
        return Move(
            clock(time),
            u,
            decision.ok,
            decision.status,
            partial(_prediction, controller, decision.plan, clock),
        )


def _prediction(controller: Controller, plan: Plan | None, clock: Clock) -> pd.DataFrame:
    tags = controller.model.tags
    if plan is None:
        return pd.DataFrame(columns=tags.outputs + tags.inputs, index=pd.Index([], name="time"), dtype=float)
    point, rows = plan.start, []
    for x, before, after in zip(
        plan.states, [plan.start.u, *plan.inputs], [*plan.inputs, plan.inputs[-1]], strict=True
    ):
        point, values = tags.readout.values(Point(point.chart, x, point.z, before))
        rows.append(np.append(values + plan.offset[: len(values)], after))
    return pd.DataFrame(
        rows, pd.Index([clock(t) for t in plan.times], name="time"), tags.outputs + tags.inputs
    )


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class NMPC(NMPCData):
        def __init__(self, **config: Any) -> None: ...
