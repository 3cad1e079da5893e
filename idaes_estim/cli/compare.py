"""`idaes-estim compare`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from idaes_estim.cli.cases import Case, CaseArgument, controller_of, load_case
from idaes_estim.cli.console import option
from idaes_estim.cli.log_options import with_log_options
from idaes_estim.cli.lox import block_for
from idaes_estim.cli.outputs import check_files, check_report_name, deliver_report
from idaes_estim.errors import EstimationError

if TYPE_CHECKING:
    import pandas as pd

    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.nmpc import NMPCData

USUAL_METHODS = ("ekf", "ukf", "ags-ekf", "gsf", "particle-filter")
_LEVELS = 5
_OUTLIER_SIZE = 8.0


@with_log_options
def compare(
    case: CaseArgument,
    method: Annotated[
        list[str] | None,
        option(
            "Repeatable. By default the flowsheet's estimators if it has several, "
            f"and otherwise {', '.join(USUAL_METHODS)}."
        ),
    ] = None,
    network: Annotated[Path | None, option("Add the Neural LOX network in this .npz file.")] = None,
    runs: Annotated[int | None, option("The number of simulated runs, by default 20.")] = None,
    steps: Annotated[int | None, option("Samples in each run, by default 100.")] = None,
    seed: Annotated[int | None, option("For the simulated inputs and noise.", min=0)] = None,
    outliers: Annotated[
        float,
        option(f"Make this share of readings {_OUTLIER_SIZE:g} times as noisy; all are told.", min=0, max=1),
    ] = 0.0,
    from_prior: Annotated[
        bool, typer.Option("--from-prior", help="Start each run from a draw of the prior.")
    ] = False,
    closed_loop: Annotated[
        bool, typer.Option("--closed-loop", help="Use the flowsheet's NMPC block.")
    ] = False,
    log: Annotated[list[Path] | None, option("Use this log, and no simulation. Repeatable.")] = None,
    hide: Annotated[
        list[str] | None, option("A sensor in the log to withhold and score. Repeatable.")
    ] = None,
    tag: Annotated[list[str] | None, option("A tag to score, by default all. Repeatable.")] = None,
    skip: Annotated[int, option("Rows at the start to leave out of the scores.")] = 0,
    workers: Annotated[int, option("The number of processes to use.", min=1, max=512)] = 1,
    scheduler: Annotated[str | None, option("The address of a dask.distributed scheduler to use.")] = None,
    out: Annotated[Path | None, option("Save the report as .html, or the summary as .csv.")] = None,
    plot: Annotated[Path | None, option("Save accuracy against cost, as .png, .pdf or .svg.")] = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Compare estimators on simulated runs with the same noise, or on a log with some sensors hidden."""
    from idaes_estim.blocks.methods import block_class
    from idaes_estim.logs import read_log
    from idaes_estim.studies.comparison import compare as comparison
    from idaes_estim.studies.comparison.simulated import MOST_STEPS, USUAL_STEPS

    check_files([out], plot, [*(log or []), Path(case)])
    check_report_name(out)
    if log and (outliers or closed_loop or from_prior):
        raise EstimationError("--outliers, --from-prior and --closed-loop do not go with --log.")
    if not log and (hide or log_options):
        raise EstimationError("--hide and the options for reading a log need --log FILE.")
    if scheduler and workers > 1:
        raise EstimationError("give either --workers or --scheduler.")
    options: dict[str, Any] = {"log": read_log(log, **log_options), "hide": hide} if log else {}
    options["initial"] = "prior" if from_prior else None
    loaded = load_case(case)
    learned = [] if network is None else [block_for(loaded.model, network, None)]
    # A network is named by its file, so `--method neural-lox` beside it adds nothing.
    methods = [
        name for name in method or () if not (learned and isinstance(learned[0], block_class(name)[0]))
    ]
    estimators = [*_estimators(loaded, methods, outliers), *learned]
    if closed_loop:
        options["controller"] = _controller(loaded)
    elif not log:
        steps = USUAL_STEPS if steps is None else steps
        options["inputs"] = _moving_inputs(loaded, min(max(steps, 0), MOST_STEPS), seed or 0)
    with _executor(workers, scheduler) as executor:
        result = comparison.compare(
            estimators, runs=runs, steps=steps, seed=seed, tags=tag, skip=skip, executor=executor, **options
        )
    deliver_report(result, out, plot)


def _estimators(case: Case, methods: list[str], outliers: float) -> "list[EstimatorBlockData]":
    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.methods import blocks_on, estimator_on, sibling
    from idaes_estim.blocks.options import parse_sensor_noise
    from idaes_estim.distributions import GaussianMixture

    first, own = estimator_on(case.model), blocks_on(case.model, EstimatorBlockData)
    if not outliers:
        if not methods and len(own) > 1:
            return own
        return [estimator_on(case.model, method) for method in methods or USUAL_METHODS]
    plant = first.config.plant
    stated = parse_sensor_noise(plant, first.config.measurement_noise)
    noise = {
        tag: GaussianMixture([1 - outliers, outliers], [mean, mean], [std, _OUTLIER_SIZE * std])
        for tag, mean, std in zip(
            plant.config.measured, stated.mean, stated.cov.diagonal() ** 0.5, strict=True
        )
    }
    return [sibling(first, method, measurement_noise=noise) for method in methods or USUAL_METHODS]


def _controller(case: Case) -> "NMPCData":
    from idaes_estim.blocks.methods import plant_on

    if (found := controller_of(case, plant_on(case.model))) is None:
        raise EstimationError(
            "--closed-loop needs a controller. Attach one in build(), as in "
            "m.fs.nmpc = ie.NMPC(plant=m.fs.plant, setpoints={...})."
        )
    return found


def _moving_inputs(case: Case, steps: int, seed: int) -> "pd.DataFrame | None":
    from idaes_estim.blocks.methods import plant_on
    from idaes_estim.studies.scenarios import random_steps, usual_ranges

    plant = plant_on(case.model)
    inputs = random_steps(
        plant, case.input_ranges or usual_ranges(plant), steps, max(steps // _LEVELS, 1), seed
    )
    return inputs if len(inputs.columns) else None


@contextmanager
def _executor(workers: int, scheduler: str | None) -> Iterator[Any]:
    if scheduler:
        try:
            from distributed import Client
        except ImportError:
            raise EstimationError(
                '--scheduler needs dask. In your clone of idaes-estim, run: pip install ".[cluster]"'
            ) from None
        try:
            client = Client(scheduler, timeout=10)
        except (OSError, ValueError) as error:
            raise EstimationError(f"--scheduler: {scheduler} cannot be reached: {error}") from None
        with client:
            yield client
    elif workers > 1:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        # A forked worker would inherit the locks of this process's other threads.
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            yield pool
    else:
        yield None
