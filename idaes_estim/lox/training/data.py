"""What a network is trained from, whether that came from a plant or from records, and the checks on it."""

from dataclasses import dataclass, field

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import TrainingError, listing
from idaes_estim.logs.schema import Schema
from idaes_estim.lox.observer import Names
from idaes_estim.lox.records import Records, moves

FEWEST_SAMPLES, MOST_SAMPLES = 500, 2_000_000
MOST = {"inputs": 40, "sensors": 40, "tags": 500}
MOST_VALUES = 100_000_000
NOISE_DRAWS = 50_000
_FEWEST_TIME_SCALES = 20


@dataclass(frozen=True)
class Material:
    """Nothing here is scaled. `names.tags` is the user's `tags`, and then any states that they leave open."""

    names: Names
    tags: list[str]
    terms: Schema
    forced: Records
    unforced: Records | None
    nominal: Vector
    added_noise: Matrix  # Draws of the noise that training adds to the sensors.
    logged_noise: Vector  # The standard deviation of the noise that they already have.
    tag_noise: Vector  # Likewise for the recorded tags.
    direct: Mask
    bounds: Matrix
    disturbances: str  # The process noise in the runs, in a word or two.
    optional: list[str] = field(default_factory=list)  # Tags that may turn out to be poorly known.
    notes: list[str] = field(default_factory=list)


def check_size(names: Names, samples: int) -> None:
    if not names.measured:
        raise TrainingError("an observer needs a sensor. List at least one tag in `measured`.")
    for (kind, most), found in zip(MOST.items(), (names.inputs, names.measured, names.tags), strict=True):
        if len(found) > most:
            raise TrainingError(
                f"{len(found)} {kind} are past the limit of {most}. Train on part of the plant."
            )
    if samples > (most := min(MOST_SAMPLES, MOST_VALUES // len(names.tags))):
        raise TrainingError(f"{samples:,} samples are past the limit of {most:,}. Use fewer.")


def check_records(names: Names, records: Records, remedy: str) -> float:
    """Returns the records' time scale. `remedy` says how to get more of them."""
    if len(records) < FEWEST_SAMPLES:
        raise TrainingError(
            f"too little data: {len(records)} usable samples of {listing(names.tags)}, where training needs "
            f"at least {FEWEST_SAMPLES}. {remedy}"
        )
    if still := [tag for tag, moving in zip(names.inputs, moves(records.u), strict=True) if not moving]:
        raise TrainingError(
            f"the input {listing(still)} never moves, so its effect cannot be learned. Record runs in which "
            "it does, or leave it out of `inputs` if it is a constant."
        )
    counts = (~np.isnan(records.y)).sum(axis=0)
    if rare := [tag for tag, count in zip(names.measured, counts, strict=True) if count < 100]:
        raise TrainingError(
            f"too little data: the sensor {listing(rare)} has fewer than 100 readings. {remedy}"
        )
    if still := [tag for tag, moving in zip(names.measured, moves(records.y), strict=True) if not moving]:
        raise TrainingError(
            f"the sensor {listing(still)} never moves, so it tells nothing of the states. Leave it out of "
            "`measured`."
        )
    _check_independent(names.inputs, records.u)
    time_scale = records.time_scale()
    if len(records) < _FEWEST_TIME_SCALES * time_scale:
        raise TrainingError(
            f"too little data: the plant takes about {time_scale:.0f} samples to respond, and {len(records)} "
            f"samples hold fewer than {_FEWEST_TIME_SCALES} such responses. {remedy}"
        )
    return time_scale


def _check_independent(inputs: list[str], u: Matrix) -> None:
    if len(inputs) > 1:
        strengths, directions = np.linalg.eigh(np.corrcoef(u.T))
        if strengths[0] < 1e-4:
            tied = [tag for tag, share in zip(inputs, directions[:, 0], strict=True) if abs(share) > 0.05]
            raise TrainingError(
                f"the inputs {listing(tied)} only ever move together, so their effects cannot be told apart. "
                "Record runs in which they move separately, or keep one of them in `inputs`."
            )


def follows_inputs(records: Records) -> Mask:
    """The tags that make most of their response to an input within the sample."""
    rows = np.flatnonzero(records.age > 1)
    du, dx = records.u[rows] - records.u[rows - 1], records.x[rows] - records.x[rows - 1]
    left = dx - du @ np.linalg.lstsq(du, dx)[0]
    return (left**2).sum(axis=0) < 0.5 * (dx**2).sum(axis=0)
