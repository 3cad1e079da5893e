"""Checking the settings against the flowsheet."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import isclose

from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.errors import listing, suggestion
from idaes_estim.live.guard import Guard
from idaes_estim.live.settings import Settings

_USUAL_MAX_AGE = 5  # In periods.


@dataclass(frozen=True)
class Loop:
    """The settings with the blocks that they fit. `period` is in seconds, and `max_age` in periods."""

    settings: Settings
    estimator: EstimatorBlockData
    controller: NMPCData | None
    guard: Guard | None
    period: float
    max_age: float
    remarks: list[str]

    def warm_up(self) -> None:
        """Build and compile on a trial step, or the first cycle would overrun with readings already old."""
        if self.controller is None:
            return
        model = self.controller.controller().model
        if self.estimator.session().runner.started:
            return
        # What fails here fails again in a cycle, where it is told.
        with suppress(Exception):
            inputs = dict(zip(model.tags.inputs, model.start.u.tolist(), strict=True))
            self.controller.step(self.estimator.step(u_prev=inputs, y={}))
        self.estimator.reset()
        self.controller.reset()


def bind(settings: Settings, estimator: EstimatorBlockData, controller: NMPCData | None) -> Loop:
    """Without `[control]`, the controller is left out."""
    plant, source, control = estimator.config.plant, settings.source, settings.control
    sensors, inputs, remarks = list(plant.config.measured), list(plant.config.inputs), []

    def require(keys: tuple[str, ...], given: Iterable[str], known: Collection[str], what: str) -> None:
        for tag in given:
            if tag not in known:
                raise source.error((*keys, tag), f"{tag!r} is not {what}. {suggestion(tag, known)}")

    require(("read",), settings.read, {*sensors, *inputs}, "a sensor or an input")
    if missing := [tag for tag in (*sensors, *inputs) if tag not in settings.read]:
        raise source.error(
            ("read",), f"[read] has no node for {listing(missing)}. It needs every sensor and every input."
        )
    require(("write",), settings.write, {*plant.tags, *(f"{tag}_std" for tag in plant.tags)}, "a tag")
    require(("page", "trends"), settings.trends or (), plant.tags, "a tag")
    guard = None
    if control is None:
        controller = None
    elif controller is None:
        raise source.error(("control",), f"{settings.case} has no controller. Attach an ie.NMPC in build().")
    else:
        guard = Guard(controller)
        require(("control", "moves"), control.moves, guard.manipulated, "an input that the controller moves")
        require(("control", "required"), control.required, sensors, "a sensor")
        if missing := [tag for tag in guard.manipulated if tag not in control.moves]:
            raise source.error(
                ("control", "moves"),
                f"`moves` has no node for {listing(missing)}. "
                "Add it, or leave it out of the NMPC's `manipulated`.",
            )
        if free := [tag for tag in guard.manipulated if tag not in guard.rates]:
            remarks.append(f"There is no rate limit on {listing(free)}, so a move may be of any size.")
        if controller.config.plant.config.sample_time != plant.config.sample_time:
            raise source.error(("control",), "the controller and the estimator need the same `sample_time`.")
    seconds = plant.seconds_per_time_unit()
    own = seconds and seconds * plant.config.sample_time
    if not (period := settings.period or own):
        raise source.error(("period",), "give `period` in seconds, since the flowsheet has no unit of time.")
    if own and not isclose(own, period, rel_tol=1e-3):
        remarks.append(
            f"Each period of {period:g} s counts as a sample of {own:g} s. That is right only for a "
            "simulated plant that runs at the same pace."
        )
    max_age = settings.max_age / period if settings.max_age else _USUAL_MAX_AGE
    if max_age < 1:
        raise source.error(
            ("max_age",), f"`max_age` is in seconds, and must be at least the period, {period:g}."
        )
    return Loop(settings, estimator, controller, guard, period, max_age, remarks)
