"""`compare`: several estimators on the same simulated runs, or on the same log."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import flag, tag_list, whole
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import listing
from idaes_estim.studies.comparison.candidates import entries
from idaes_estim.studies.comparison.executors import check_executor
from idaes_estim.studies.comparison.logged import compare_on_log
from idaes_estim.studies.comparison.ranking import Lineup
from idaes_estim.studies.comparison.result import Comparison
from idaes_estim.studies.comparison.simulated import compare_on_runs


def compare(
    estimators: Sequence[Any] | Mapping[str, Any],
    *,
    runs: int | None = None,
    steps: int | None = None,
    inputs: Mapping[str, float] | pd.DataFrame | None = None,
    plant: PlantModelData | None = None,
    initial: Mapping[Any, float] | str | None = None,
    process_noise: Mapping[Any, Any] | None = None,
    measurement_noise: Mapping[Any, Any] | None = None,
    controller: Any = None,
    seed: int | None = None,
    log: pd.DataFrame | None = None,
    hide: Sequence[str] | str | None = None,
    tags: Sequence[str] | str | None = None,
    skip: int = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Compare estimators over simulated runs with the same noise for all, or along a `log`.

    The blocks' own running state is left alone.

    Args:
        estimators: Blocks, or names of methods such as "ukf", which take the first block's shared options.
            A dict gives them labels. Errors are stated relative to the first.
        runs: The number of simulated runs, by default 20.
        steps: Samples in each, by default 100 or all rows of `inputs`.
        inputs: As for `simulate`.
        plant: The true plant, by default that of the first estimator.
        initial: The true start: values as for `simulate`, or "prior" for a draw from the first estimator's.
        process_noise: The true noise, by default what the first estimator was given.
        measurement_noise: Likewise.
        controller: An NMPC block, which closes the loop with each estimator in turn.
        seed: For the noise, by default 0. Results do not depend on the `executor`.
        log: Real data to use instead. Errors are then taken against readings that no estimator sees:
            those of the sensors in `hide`, and of any inferred tag that has a column.
        hide: Measured tags to withhold.
        tags: Those to score, by default all that the estimators share.
        skip: Rows at the start of each run to leave out of the errors and the control cost. By default 0.
        executor: A `concurrent.futures` executor or a dask.distributed Client. By default none.
        progress: Whether to show a bar on standard error; by default in terminals and notebooks.

    Example::

        result = ie.compare([m.fs.ekf, "ags-ekf", "mhe"], initial="prior", runs=10)
        result.to_html("comparison.html")
    """
    check_executor(executor)
    skip = checked("skip", whole(0), skip)
    progress = None if progress is None else checked("progress", flag, progress)
    wanted = None if tags is None else checked("tags", tag_list, tags)
    simulation: dict[str, Any] = {
        "runs": runs,
        "steps": steps,
        "inputs": inputs,
        "plant": plant,
        "initial": initial,
        "process_noise": process_noise,
        "measurement_noise": measurement_noise,
        "controller": controller,
        "seed": seed,
    }
    given = {name: value for name, value in simulation.items() if value is not None}
    if log is not None and given:
        raise OptionError(
            f"{listing(given)}: this is for simulated runs. Leave it out, or leave out the log."
        )
    if log is None and hide is not None:
        raise OptionError("hide: this needs a log. In simulated runs every tag's truth is known.")
    lineup = Lineup(entries(estimators), wanted, skip, executor, progress)
    if log is None:
        return compare_on_runs(lineup, **given)
    return compare_on_log(lineup, log, [] if hide is None else checked("hide", tag_list, hide))
