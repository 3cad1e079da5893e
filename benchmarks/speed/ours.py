"""Our contenders, through the public interface.

Each returns a function from a sample's number to a result.
"""

from collections.abc import Callable
from typing import Any

import idaes_estim as ie
from benchmarks.release.job import rows_of
from benchmarks.speed.plants import Plant

Step = Callable[[int], Any]


def estimator_rows(plant: Plant) -> list[dict[str, dict[str, float]]]:
    return rows_of(plant.block, plant.run.log)


def estimator(plant: Plant, kind: Any = None, **changes: Any) -> Step:
    """Its result is the measured tags' estimates."""
    block, rows = plant.attach(kind or ie.EKF, **plant.options | changes), estimator_rows(plant)

    def step(k: int) -> Any:
        estimate = block.step(**rows[k])
        return lambda: [estimate[tag] for tag in plant.model.tags.measured]

    return step


def controller(plant: Plant, **changes: Any) -> Step:
    block = plant.attach(ie.NMPC, **plant.control | changes)
    return lambda k: list(block.step(plant.situations[k][0]).u.values())
