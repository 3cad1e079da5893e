"""`forecast`, for every estimator block: a copy of the running state, stepped on with no readings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import whole
from idaes_estim.blocks.input_limits import check_inputs
from idaes_estim.blocks.session import Session
from idaes_estim.errors import LogError, listing
from idaes_estim.logs.schema import BoundLog, to_vector
from idaes_estim.results.estimates import Estimates
from idaes_estim.runtime.state import Track

MOST_STEPS = 1_000_000


def forecast(
    session: Session, inputs: Mapping[str, Any] | pd.DataFrame | None, steps: int | None
) -> Estimates:
    runner, model, names = session.runner.fork(), session.estimator.model, list(session.inputs)
    times, given = _schedule(session, inputs, steps)
    index = pd.Index([session.clock(time) for time in times.tolist()], name="time")
    if np.isinf(given).any():
        raise LogError(f"inputs: {listing(np.array(names)[np.isinf(given).any(axis=0)])} is infinite.")
    held, left_out = np.where(np.isnan(runner.u), model.start.u, runner.u), np.isnan(given).all(axis=0)
    given = pd.DataFrame(given).ffill().to_numpy()
    applied = np.where(np.isnan(given), held, given)
    check_inputs(session.plant, index, applied, [names[j] for j in np.flatnonzero(left_out)])
    # An input that is missing now, and is not given for the future either, stays in doubt.
    missing = [j for j, absence in runner.state.doubts.absences.items() if absence.run]
    known = applied.copy()
    known[:, missing] = given[:, missing]
    applied[0, model.ramped] = held[model.ramped]

    unread = np.full(len(session.sensors), np.nan)
    records = [runner.amend([]).for_track()]
    for k, time in enumerate(times[1:].tolist()):
        record = runner.step_to(time, time - runner.time, model.input_between(known[k], known[k + 1]), unread)
        records.append(record.for_track())
        if not record.ok and record.expected is None:
            # With no reading to set it right, all that follows a lost step is lost too.
            lost = replace(records[-1], mean=np.nan * record.mean, std=np.nan * record.std)
            records[k + 1 :] = [lost] * (len(times) - k - 1)
            break
    samples = np.tile(unread, (len(times), 1))
    track = Track.of(records, len(unread))
    estimates = session.estimates(index, track, applied, samples, times)
    return replace(estimates, method=f"{estimates.method} forecast", as_stated=None)


def _schedule(session: Session, inputs: Any, steps: int | None) -> tuple[Vector, Matrix]:
    """The rows' times from the present on, and the inputs from each, with NaN where none is given."""
    now, sample_time = session.runner.time, session.estimator.model.sample_time
    count = None if steps is None else checked("steps", whole(0, MOST_STEPS), steps) + 1
    if isinstance(inputs, pd.DataFrame):
        times, given = _from_log(session, inputs)
    else:
        given = _from_lists(session, {} if inputs is None else inputs)
        times = now + sample_time * np.arange(len(given))
        if count is None and not any(map(pd.api.types.is_list_like, (inputs or {}).values())):
            raise OptionError("give `steps`, the number of samples to forecast, or a log as `inputs`.")
    if count is not None and count > len(times):
        times = np.append(times, times[-1] + sample_time * np.arange(1, count - len(times) + 1))
        given = np.vstack([given, np.full((count - len(given), given.shape[1]), np.nan)])
    return times[:count], given[:count]


def _from_log(session: Session, log: pd.DataFrame) -> tuple[Vector, Matrix]:
    bound, names, now = (
        BoundLog(session.plant.schema(), log, "inputs"),
        list(session.inputs),
        session.runner.time,
    )
    if not any(tag in bound.columns for tag in names):
        bound.require(names)
    times = session.clock.time_of(bound.frame.index, "the first time of `inputs`")
    times = times if isinstance(bound.clock.tick, pd.Timedelta) else bound.times
    given = pd.DataFrame(bound.values(names)).ffill().to_numpy()
    first = int(np.searchsorted(times, now + session.runner.history.slack(now)))
    if first == len(times) and times[-1] < now - session.runner.history.slack(now):
        raise LogError(
            f"`inputs` ends at {bound.frame.index[-1]}, and the estimator is already at "
            f"{session.clock(now)}. Give its rows times from then on, on the clock of `estimate.time`."
        )
    present = given[first - 1] if first else np.full(len(names), np.nan)
    return np.append(now, times[first:]), np.vstack([present, given[first:]])


def _from_lists(session: Session, inputs: Any) -> Matrix:
    """A number, or a list with a value for each sample from the present on. A last row ends the last step."""
    if not isinstance(inputs, Mapping):
        raise OptionError(f"inputs: give a dict by tag or a log, not a {type(inputs).__name__}.")
    if series := [tag for tag, values in inputs.items() if isinstance(values, pd.Series)]:
        raise OptionError(f"inputs: {series[0]} is a Series. To go by its times, give pd.DataFrame(inputs).")
    lists = {tag: list(v) if pd.api.types.is_list_like(v) else [v] for tag, v in inputs.items()}
    blank = np.full(len(session.inputs), np.nan)
    return np.array(
        [
            to_vector("inputs", {tag: v[k] for tag, v in lists.items() if k < len(v)}, session.inputs, blank)
            for k in range(max(map(len, lists.values()), default=0) + 1)
        ]
    )
