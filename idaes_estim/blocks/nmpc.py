"""Nonlinear model predictive control, as an IDAES block."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks import nmpc_saving
from idaes_estim.blocks.base import Cache, CheckedBlockData, OptionError, declare_block, unchanged
from idaes_estim.blocks.domains import flag, mapping, number, positive, whole
from idaes_estim.blocks.horizon_options import check_solver, declare_horizon_options
from idaes_estim.blocks.known_state import point_at
from idaes_estim.blocks.nmpc_changes import Changes
from idaes_estim.blocks.nmpc_moves import labelled_move
from idaes_estim.blocks.nmpc_options import MOST_SPARE_INPUTS, ControlOptions
from idaes_estim.blocks.nmpc_schedules import (
    check_whole_numbers,
    name_list,
    not_negative,
    read_schedules,
    require,
)
from idaes_estim.blocks.plant import plant_option
from idaes_estim.compiler.inequalities import read_limits
from idaes_estim.control.dead_time import controller_for
from idaes_estim.control.nmpc import Controller, Memory
from idaes_estim.control.offset_free import Situation
from idaes_estim.control.setting import Schedules
from idaes_estim.control.state_transfer import Feedback
from idaes_estim.errors import EstimationError
from idaes_estim.logs.clock import Clock
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.move import Move, describe
from idaes_estim.storage import PathLike


class _Running(Cache):
    """Holds the `controller`, or the `memory` that one has yet to take over, as that of a clone has."""

    def memory(self) -> Memory | None:
        return self.items["controller"].memory() if "controller" in self.items else self.items.get("memory")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Running":
        clone = _Running()
        clone.items["memory"] = self.memory()
        controller = self.items.get("controller")
        if "additions_lost" in self.items or (controller is not None and controller.is_extended()):
            clone.items["additions_lost"] = True
        return clone


@declare_block("NMPC")
class NMPCData(CheckedBlockData):
    """Nonlinear model predictive control, which plans the inputs with the flowsheet at each sample.

    It minimises, over the horizon's samples, the sum of

    ``weight * (tag - set point)**2 + move_weight * (change of input)**2 + minimize - maximize``.

    Bounds on manipulated inputs are hard. All others are soft, as are the flowsheet's inequalities: they
    are kept whenever that is possible.

    Example::

        m.fs.nmpc = ie.NMPC(plant=m.fs.plant, setpoints={"level": 2}, bounds={"inflow": (0, 3)})
        move = m.fs.nmpc.step(estimate)
    """

    USER_METHODS = ("step", "report", "problem", "save", "load", "reset")

    CONFIG = CheckedBlockData.CONFIG()
    declare_horizon_options(CONFIG, horizon=20)
    for _name, _default, _domain, _description in (
        ("plant", None, plant_option, "The PlantModel to control. Required."),
        ("manipulated", None, name_list, "The inputs to move. By default all."),
        ("setpoints", {}, mapping, "Each a number, a pair for a zone, or a Series by time, previewed."),
        ("weights", {}, mapping, "On the squared distance from each set point. By default one."),
        ("minimize", None, None, "A tag or time-indexed Expression, for an economic objective."),
        ("maximize", None, None, "As `minimize`, for a profit."),
        ("end_time", None, None, "When a batch ends. The horizon shrinks to it."),
        ("minimize_final", None, None, "As `minimize`, at the end of the batch or else of the horizon."),
        ("maximize_final", None, None, "As `minimize_final`, for a yield."),
        ("terminal_bounds", {}, mapping, "(lower, upper) at that end. They are soft."),
        ("uncertain", None, None, "Parameters' values by tag, or tags whose values come from the estimate."),
        ("robust_horizon", 1, whole(1), "The number of samples at which the scenarios branch."),
        (
            "scenario_stds",
            3.0,
            positive,
            "How far from the estimate such values lie, in standard deviations.",
        ),
        ("move_weights", {}, mapping, "On the squared change of each input. By default very small."),
        ("rate_limits", {}, mapping, "The largest change of each input from one sample to the next."),
        (
            "bounds",
            {},
            mapping,
            "(lower, upper), each a number or a Series by time, beside the flowsheet's own.",
        ),
        ("priorities", {}, mapping, "When soft bounds conflict, the higher is kept. By default zero."),
        (
            "back_off",
            0.0,
            not_negative,
            "Standard deviations of the estimate to keep from the soft `bounds`.",
        ),
        ("control_horizon", None, whole(1), "The moves before the inputs are held. By default `horizon`."),
        ("disturbances", {}, mapping, "The known course of inputs that are not manipulated."),
        ("fallback", {}, mapping, "Where inputs go when no plan can be had. By default they are held."),
        (
            "offset_free",
            None,
            flag,
            "Whether to remove steady offset. By default, unless scenarios are listed.",
        ),
        ("offset_memory", 8.0, number("a number from 1 up", 1), "Samples to average the offset over."),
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
        bounds: Mapping[Any, Any] | None = None,
        weights: Mapping[Any, float] | None = None,
        move_weights: Mapping[Any, float] | None = None,
        manipulated: Any = None,
        end_time: Any = None,
    ) -> Move:
        """The inputs to hold until the next sample.

        Args:
            estimate: An estimator's result. Or the state, if it is known, as values by tag; inputs among
                them are those applied until now, and are by default the last move's.
            setpoints: New ones, which stay in force. A list gives one for each of the coming samples.
            disturbances: Likewise, for inputs that are not manipulated. A list starts with the present.
            bounds: Likewise, in place of the option's for these tags. `(None, None)` lifts them.
            weights: Likewise, as are `move_weights`.
            manipulated: The inputs to move from now on. The others stay where they are reported to be.
            end_time: A new end for the batch, or that of the next one.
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
        options = {"setpoints": setpoints, "disturbances": disturbances, "bounds": bounds, "weights": weights}
        options |= {"move_weights": move_weights, "manipulated": manipulated, "end_time": end_time}
        given = {option: value for option, value in options.items() if value is not None}
        # All is checked before anything is changed, so that a refusal leaves the controller as it was.
        changes = self._checked_changes(controller, given, time, clock) if given else {}
        situation = None if isinstance(estimate, Estimate) else self._known(controller, estimate, time)
        self._changes.make(controller, changes, clock)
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
        return labelled_move(controller, decision, clock, self.config.plant.units)

    def report(self, time_point: float = 0, dof: bool = False, ostream: Any = None, prefix: str = "") -> None:
        """Print the last move, its cost and solve time, and each binding limit with its price.

        The arguments are those of any IDAES `report`. Only `ostream` and `prefix` have an effect.

        >>> m.fs.nmpc.report()
        """
        controller, text = self._cache.items.get("controller"), f"{self.name} has made no move yet."
        if controller is not None and controller.last is not None:
            move = labelled_move(
                controller, controller.last, self._cache.items["clock"], self.config.plant.units
            )
            text = describe(move, self.name)
        for line in text.splitlines():
            print(prefix + line, file=ostream)

    def reset(self) -> None:
        """Forget the last plan, what was learned of the model's error, and all that was given to `step`."""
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
        With `uncertain` it is `value[tag, k, scenario]`.
        """
        self._cache.items.pop("additions_lost", None)
        controller = self.controller()
        return controller.planner(controller.model.start.chart).control.problem.expose()

    def controller(self, up_to_date: bool = False, clock: Clock | None = None) -> Controller:
        """The numeric controller, made anew if the plant has been compiled again or an option has changed.

        Its schedules are on `clock`, by default the one that was last in use.
        """
        items, options = self._cache.items, self.snapshot()
        if "additions_lost" in items:
            raise EstimationError(
                f"{self.name}: this is a clone, and what was added to the original's `problem()` did not "
                "come along. Call `problem()` here too, and add it again."
            )
        plant, old = self.config.plant, items.get("controller")
        compilation = plant.compilation(up_to_date)
        serves = old is not None and old.model is compilation.model and unchanged(options, items["options"])
        if old is not None and serves and items["revision"] != plant.revision():
            with self._named_errors():
                checked, goals = ControlOptions(self.config), old.goals
                integers = [goals.inputs[j] for j in np.flatnonzero(goals.integer)]
                serves = checked.integers(compilation) == integers and old.accepts(read_limits(compilation))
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
                controller = controller_for(compilation.model, checked.setting(compilation, clock))
            if (memory := self._cache.memory()) is not None:
                controller.go_on_from(memory)
            self._changes.apply(controller, clock)
            items.update(controller=controller, options=options, clock=clock)
            items.pop("feedback", None)
        elif clock is not None and clock is not items["clock"]:
            # Each dated log counts its time from its own first row.
            if clock != items["clock"]:
                first = float(compilation.reading.first)
                old.setting = replace(
                    old.setting, schedules=ControlOptions(self.config).schedules(clock, first)
                )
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

    def _checked_changes(
        self, controller: Controller, given: dict[str, Any], time: float, clock: Clock
    ) -> Schedules:
        plant, goals = self.config.plant, controller.goals
        changes = read_schedules(plant, given, clock, time, plant.config.sample_time, in_future=True)
        movable = [goals.inputs[j] for j in goals.manipulated]
        moved = [tag for tag, on in changes["manipulated"].items() if on.values[0]] or controller.manipulated
        require(
            "manipulated",
            moved,
            movable,
            f"was one of more than {MOST_SPARE_INPUTS} inputs left out when the block was built. "
            "List it there, and take it out at the first step",
        )
        for option in ("setpoints", "weights"):
            require(
                option,
                changes[option],
                list(controller.setpoints),
                "had no set point when the block was built",
            )
        others = [tag for tag in goals.inputs if tag not in moved]
        require("disturbances", changes["disturbances"], others, "is not a disturbance")
        require("move_weights", changes["move_weights"], movable, "is not a manipulated input")
        known = goals.quantities.names + goals.inputs
        require(
            "bounds", changes["lower"], known, "is no tag. Name it in the block's `bounds`, as (None, None)"
        )
        check_whole_numbers(changes, [goals.inputs[j] for j in np.flatnonzero(goals.integer)])
        if changes["end_time"] and not controller.schedules["end_time"]:
            raise OptionError("end_time: the block was built with none. Give it one there first.")
        return changes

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


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class NMPC(NMPCData):
        def __init__(self, **config: Any) -> None: ...
