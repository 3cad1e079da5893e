"""What simulated and logged comparisons share: who takes part, how they are scored, and the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import LogError, suggestion
from idaes_estim.logs.units import differ
from idaes_estim.studies.comparison import scores
from idaes_estim.studies.comparison.candidates import Entry, Noise
from idaes_estim.studies.comparison.executors import run_jobs
from idaes_estim.studies.comparison.result import Comparison
from idaes_estim.studies.comparison.runs import EstimatorSpec
from idaes_estim.studies.comparison.scores import TRACED_TAGS, Scorer
from idaes_estim.uncertainty.flowsheet_bounds import output_limits

FEWEST_ROWS = 3


@dataclass(frozen=True)
class Lineup:
    """`field` holds the estimators by label. The rest are options of `compare`."""

    field: Mapping[str, Entry]
    tags: list[str] | None
    skip: int
    executor: Any
    progress: bool | None

    @property
    def first(self) -> Entry:
        """The first estimator that was told about the noise, if any was."""
        return min(self.field.values(), key=lambda entry: not entry.block.KNOWS_NOISE)

    @property
    def specs(self) -> list[EstimatorSpec]:
        return [entry.spec for entry in self.field.values()]

    def check_units(self, plant: PlantModelData) -> None:
        """Numbers pass between `plant` and the estimators as they are."""
        true_units = plant.units()
        for label, entry in self.field.items():
            for tag, unit in entry.plant.units().items():
                if differ(unit, true_units.get(tag)):
                    raise OptionError(
                        f"{label} has {tag} in {unit}, and {plant.name} has it in {true_units[tag]}. "
                        "Give all plants the same `units`."
                    )

    def check_rows(self, rows: int) -> None:
        if rows < FEWEST_ROWS:
            raise LogError(f"a comparison needs at least {FEWEST_ROWS} rows, and there are {rows}.")
        if self.skip >= rows:
            raise OptionError(f"skip: {self.skip} would leave none of the {rows} rows to score.")

    def scorer(self, known: Sequence[str]) -> Scorer:
        """For the tags whose truth is `known`."""
        shared = [tag for tag in known if all(tag in one.model.tags.outputs for one in self.specs)]
        for tag in self.tags or ():
            if tag not in shared:
                raise OptionError(
                    f"tags: {tag!r} is not one that all estimators report and whose truth is known. "
                    f"{suggestion(tag, shared)}"
                )
        if not shared:
            raise OptionError(
                "the estimators share no tag whose truth is known. Give their plants the same tags."
            )
        return Scorer(self.tags or shared, self._limits(), self.skip)

    def run(self, trial: Callable[[Any, int], Any], study: Any, jobs: int) -> list[Any]:
        return run_jobs(trial, study, range(jobs), self.executor, self.progress)

    def result(
        self,
        outcomes: scores.Outcomes,
        tags: list[str],
        index: pd.Index,
        mode: str,
        setup: str,
        true_sensor_noise: Noise | None = None,
        true_process_noise: Noise | None = None,
    ) -> Comparison:
        errors = scores.error_table(outcomes, tags)
        runs = scores.run_table(outcomes, mode == "closed loop")
        summary = scores.summary_table(outcomes, errors, runs)
        told = [entry.told(true_sensor_noise, true_process_noise) for entry in self.field.values()]
        traces = {
            label: tuple(pd.DataFrame(part, index, tags[:TRACED_TAGS]) for part in some[0].trace)
            for label, some in outcomes.items()
            if some[0].trace is not None
        }
        return Comparison(
            summary=summary.join(pd.DataFrame(told, summary.index)),
            errors=errors,
            runs=runs,
            baseline=summary.attrs["baseline"],
            setup=setup + (f" The first {self.skip} rows are not scored." if self.skip else ""),
            units=self.first.plant.units(),
            traces=traces,
            mode=mode,
        )

    def _limits(self) -> dict[str, tuple[float, float]]:
        """Every estimator is held to the bounds that any of them has."""
        limits: dict[str, tuple[float, float]] = {}
        for spec in self.specs:
            bounds = output_limits(spec.model, spec.setting.limits)
            for tag, low, high in zip(spec.model.tags.outputs, *bounds, strict=True):
                known = limits.get(tag, (-math.inf, math.inf))
                limits[tag] = max(known[0], low), min(known[1], high)
        return limits
