"""A session's checkpoint, with its clock, and the file that holds it."""

from typing import Any

import pandas as pd

from idaes_estim.blocks.session import Session
from idaes_estim.errors import EvaluationError, StorageError
from idaes_estim.logs.clock import Clock
from idaes_estim.runtime.checkpoint import MALFORMED, Checkpoint, capture, check_fit, resume
from idaes_estim.runtime.migration import migrated
from idaes_estim.storage import PathLike, read_archive, write_archive

KIND, VERSION = "checkpoint", 2


def checkpoint_of(session: Session) -> Checkpoint:
    state = capture(session.runner, session.design)
    timing = {"clock": stored_clock(session.clock), "seconds": session.seconds}
    return Checkpoint(state.facts | timing, state.arrays)


def go_on_from(session: Session, checkpoint: Checkpoint) -> str:
    """Returns why only a mean and covariance were taken over, or else nothing."""
    clock = read_clock(checkpoint.facts["clock"])
    reason = resume(session.runner, checkpoint, session.design)
    session.clock = clock
    return reason


def save(session: Session, path: PathLike) -> None:
    checkpoint = checkpoint_of(session)
    write_archive(path, KIND, VERSION, checkpoint.facts, checkpoint.arrays)


def load(session: Session, path: PathLike) -> str:
    """As `go_on_from`, from a file that must be of this plant."""
    version, facts, arrays = read_archive(path, KIND, VERSION)
    try:
        checkpoint = Checkpoint(migrated(facts, version), arrays)
        check_fit(checkpoint, session.estimator.model)
        if len({checkpoint.facts["seconds"], session.seconds} - {None}) > 1:
            raise StorageError("its time is counted in another unit")
        return go_on_from(session, checkpoint)
    except (StorageError, EvaluationError) as error:
        raise StorageError(
            f"{path} does not fit {session.plant.name}: {error}. "
            "Load it into the plant that it was saved from, or start from the prior."
        ) from None
    except MALFORMED:
        raise StorageError(f"{path} is damaged, or is not an idaes-estim {KIND}.") from None


def stored_clock(clock: Clock) -> dict[str, Any]:
    origin = clock.origin
    if isinstance(origin, pd.Timestamp):
        zone = getattr(origin.tz, "key", None) or getattr(origin.tz, "zone", None)
        return {"date": origin.isoformat(), "zone": zone, "tick": clock.tick.value}
    if isinstance(origin, pd.Timedelta):
        return {"duration": origin.value, "tick": clock.tick.value}
    return {"number": float(origin), "tick": float(clock.tick)}


def read_clock(stored: dict[str, Any]) -> Clock:
    if "number" in stored:
        return Clock(float(stored["number"]), float(stored["tick"]))
    tick = pd.Timedelta(stored["tick"])
    if "duration" in stored:
        return Clock(pd.Timedelta(stored["duration"]), tick)
    origin = pd.Timestamp(stored["date"])
    return Clock(origin.tz_convert(stored["zone"]) if stored["zone"] else origin, tick)
