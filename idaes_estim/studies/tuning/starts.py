"""The `starts` of `tune`: where each run begins."""

from collections.abc import Mapping, Sequence
from math import isfinite
from numbers import Real
from typing import Any, NamedTuple

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.options import Name, identify, label
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.distributions import Gaussian

StartOption = Mapping[Any, float | Gaussian | None] | None


class Start(NamedTuple):
    """One value of one run. It is known if its `std` is zero. With no `value`, the prior gives the guess."""

    name: Name
    value: float | None
    std: float


def parse_starts(
    plant: PlantModelData, given: Sequence[StartOption] | StartOption, runs: int
) -> list[list[Start]]:
    entries = [given] * runs if given is None or (isinstance(given, Mapping) and runs == 1) else given
    if not isinstance(entries, list | tuple) or len(entries) != runs:
        found = f"{len(entries)}" if isinstance(entries, list | tuple) else f"a {type(entries).__name__}"
        raise OptionError(f"starts: give a list with a dict for each of the {runs} logs, not {found}.")
    return [_parse_run(plant, f"starts: log {run}", entry) for run, entry in enumerate(entries, 1)]


def _parse_run(plant: PlantModelData, where: str, given: Any) -> list[Start]:
    if given is not None and not hasattr(given, "items"):
        raise OptionError(f"{where}: give a dict of first values by tag, not a {type(given).__name__}.")
    starts: list[Start] = []
    for key, value in () if given is None else given.items():
        name = identify(plant, where, key)
        if name in plant.config.inputs:
            raise OptionError(f"{where}: {label(name)} is an input. Give its values in the log.")
        if any(start.name == name for start in starts):
            raise OptionError(f"{where}: {label(name)} is given twice.")
        if value is None:
            starts.append(Start(name, None, 0.0))
            continue
        if isinstance(value, Gaussian) and value.dim == 1:
            mean, std = float(value.mean[0]), float(value.std[0])
        elif isinstance(value, Real) and not isinstance(value, bool) and isfinite(value):
            mean, std = float(value), 0.0
        else:
            raise OptionError(
                f"{where}: {label(name)}: give a number if it is known, and otherwise None or "
                f"ie.Gaussian(mean=..., std=...) to fit it, not {value!r}."
            )
        lower, upper = plant.own_bounds(name)
        if not lower <= mean <= upper:
            raise OptionError(
                f"{where}: {label(name)} is {mean:g}, outside the flowsheet's bounds ({lower:g}, {upper:g})."
            )
        starts.append(Start(name, mean, std))
    return starts
