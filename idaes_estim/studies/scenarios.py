"""Inputs that exercise a plant, for demonstrations and comparisons."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from idaes_estim.blocks.plant import PlantModelData

_DEFAULT_MOVE = 0.05


def usual_ranges(plant: PlantModelData) -> dict[str, tuple[float, float]]:
    """Within 5% of each input's value and within its bounds. An input at zero gets half of its range."""
    model, ranges = plant.compiled, {}
    for tag, value in zip(model.tags.inputs, model.start.u.tolist(), strict=True):
        lower, upper = model.tags.bounds[tag]
        move = _DEFAULT_MOVE * abs(value) or ((upper - lower) / 2 if np.isfinite(upper - lower) else 0.0)
        ranges[tag] = max(lower, value - move), min(upper, value + move)
    return ranges


def random_steps(
    plant: PlantModelData, ranges: Mapping[str, tuple[float, float]], steps: int, hold: int, seed: int
) -> pd.DataFrame:
    """A log of inputs that each step to a random level within their range every `hold` samples."""
    random = np.random.default_rng(seed)
    # The last row's input is never applied, so it starts no new level.
    periods = np.minimum(np.arange(steps + 1), max(steps - 1, 0)) // hold
    levels = {tag: random.uniform(low, high, periods[-1] + 1)[periods] for tag, (low, high) in ranges.items()}
    times = plant.time_set().first() + plant.config.sample_time * np.arange(steps + 1)
    return pd.DataFrame(levels, pd.Index(times, name="time"))
