"""`idaes-estim commission`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import (
    CaseArgument,
    MethodOption,
    OptionsOption,
    controller_of,
    load_case,
    with_tuned_options,
)
from idaes_estim.cli.log_options import pairs
from idaes_estim.cli.outputs import PlotOption, check_files, check_report_name, deliver_report
from idaes_estim.errors import EstimationError

# Typer uses 2 for a wrong command line, and we use 1 for every other error.
_FINDINGS_EXIT_CODE = 3


def commission(
    case: CaseArgument,
    method: MethodOption = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND[:TAG[=SIZE]]",
            help="Such as spike, stuck-valve:F_B or step:T_feed=10. Repeatable. By default all.",
        ),
    ] = None,
    severity: Annotated[float, typer.Option(help="Multiplies the sizes that are chosen for you.")] = 1.0,
    per_kind: Annotated[int, typer.Option(help="The most tags that one kind of upset is tried on.")] = 3,
    steps: Annotated[int | None, typer.Option(help="Samples in each run, by default 100.")] = None,
    sensor: Annotated[
        list[str] | None,
        typer.Option(metavar="TAG=EVERY[,DELAY]", help="A slow or late sensor, in samples. Repeatable."),
    ] = None,
    open_loop: Annotated[bool, typer.Option("--open-loop", help="Try the estimator alone.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="For the simulated inputs and noise.")] = 0,
    options: OptionsOption = None,
    out: Annotated[Path | None, typer.Option(help="Save the report as .html, or the table as .csv.")] = None,
    plot: PlotOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 3 if there is a finding.")] = False,
) -> None:
    """Run the flowsheet's estimator and controller through upsets, sensor faults and a restart."""
    import idaes_estim as ie
    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.methods import blocks_on, estimator_on, plant_on

    check_files([out], plot, [Path(case), *filter(None, [options])])
    check_report_name(out)
    scenarios = [_scenario(text) for text in scenario or ()]
    sensors = {tag: _sensor(text) for tag, text in pairs("--sensor", sensor or [], "TAG=EVERY,DELAY").items()}
    loaded = load_case(case)
    plant = plant_on(loaded.model)
    controller, estimator = None if open_loop else controller_of(loaded, plant), None
    if controller is None or method or options or blocks_on(loaded.model, EstimatorBlockData):
        estimator = with_tuned_options(estimator_on(loaded.model, method), options)
    with console.progress("Running scenarios", None) as advance:
        report = ie.commission(
            plant,
            estimator=estimator,
            controller=controller,
            scenarios=scenarios or getattr(loaded.module, "SCENARIOS", None),
            severity=severity,
            per_kind=per_kind,
            steps=steps,
            sensors=sensors,
            seed=seed,
            progress=lambda name: advance(),
        )
    deliver_report(report, out, plot)
    if strict and not report.passed:
        raise typer.Exit(_FINDINGS_EXIT_CODE)


def _scenario(text: str) -> Any:
    from idaes_estim.studies.commissioning.upsets import Upset

    kind, _, target = text.partition(":")
    if not target:
        return kind
    tag, equals, size = target.rpartition("=")
    try:
        amount = float(size) if equals else None
    except ValueError:
        raise EstimationError(f"--scenario: {size!r}, given for {tag}, is not a number.") from None
    return Upset(kind.replace("-", " "), tag if equals else target, amount)


def _sensor(text: str) -> Any:
    from idaes_estim.studies.sensors import Sensor

    every, _, delay = text.partition(",")
    if not (every.strip().isdecimal() and (delay or "0").strip().isdecimal()):
        raise EstimationError(f"--sensor takes whole numbers of samples, as in X_P=10,5, not {text!r}.")
    return Sensor(int(every), int(delay or 0))
