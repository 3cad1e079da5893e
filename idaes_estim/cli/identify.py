"""`idaes-estim identify`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from idaes_estim.cli import console
from idaes_estim.cli.console import option
from idaes_estim.cli.log_options import LogArgument, with_log_options
from idaes_estim.cli.outputs import PlotOption, check_files
from idaes_estim.errors import EstimationError, LogError

if TYPE_CHECKING:
    import pandas as pd

    from idaes_estim.identification.result import Identification


@with_log_options
def identify(
    logs: LogArgument,
    output: Annotated[
        str | None, option("The column to forecast. By default, the last.", "--output", "-y")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        option("A column that drives it. Repeatable. By default, all others.", "--input", "-u"),
    ] = None,
    na: Annotated[int, option("The number of past outputs in each model.")] = 2,
    nb: Annotated[
        list[int] | None, option("The number of values of an input (2). Once, or for each.")
    ] = None,
    delay: Annotated[list[int] | None, option("The age of the newest (1). Once, or for each input.")] = None,
    modes: Annotated[int | None, option("The number of modes. By default it is chosen, from 1 to 6.")] = None,
    fit: Annotated[
        str, option("one-step, or simulation: fit the free run, for a model that NMPC will use.")
    ] = "one-step",
    method: Annotated[str, option("auto, mixture, markov, regions or gmm.")] = "auto",
    criterion: Annotated[str, option("What chooses: held-out, aic or bic.")] = "held-out",
    hard: Annotated[bool, option("Round the posteriors to 0 or 1.", "--hard")] = False,
    naive_bayes: Annotated[bool, option("Relabel the clusters of gmm.", "--naive-bayes")] = False,
    nc: Annotated[int | None, option("The noise's autoregressive order, for Box-Jenkins models.")] = None,
    nd: Annotated[int | None, option("The noise's moving-average order, likewise.")] = None,
    offset: Annotated[bool, option("Whether each model has a constant.")] = True,
    labels: Annotated[str | None, option("The column that holds each row's mode, if known.")] = None,
    max_gap: Annotated[
        float | None, option("A longer time between rows is a gap. Seconds, for dates.")
    ] = None,
    seed: Annotated[int, option("Of the random starts.")] = 0,
    test_rows: Annotated[int, option("Keep the last rows out of the fit, and score forecasts on them.")] = 0,
    out: Annotated[Path | None, option("Write each row's mode and probabilities, as CSV.")] = None,
    forecast: Annotated[Path | None, option("Write each row's one-step forecast, as CSV.")] = None,
    save: Annotated[Path | None, option("Save the model, as .npz.")] = None,
    plot: PlotOption = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Find a log's regimes and a model for each. Prints the parameters, dwell times and candidates."""
    from idaes_estim.identification.identify import identify_switched

    check_files([out, forecast, save], plot, logs)
    log = _read(logs, log_options)
    if not 0 <= test_rows < len(log):
        raise EstimationError(
            f"--test-rows must be from 0 to {len(log) - 1}, as the log has {len(log)} rows."
        )
    for cell in log.attrs["text_columns"].values() if inputs is None else ():
        console.say(f"{cell} is text, so that column is left out.")
    if output is None:
        output = str(log.columns[-1])
        console.say(f"Taking the last column, {output!r}, as the output. Choose another with --output.")
    training = log.iloc[: len(log) - test_rows]
    orders: dict[str, Any] = {"output": output, "na": na, "offset": offset, "max_gap": max_gap}
    orders |= {
        name: given if given[1:] else given[0] for name, given in (("nb", nb), ("delay", delay)) if given
    }
    choices: dict[str, Any] = {"modes": modes, "method": method, "criterion": criterion, "seed": seed}
    choices |= {"hard": hard, "naive_bayes": naive_bayes, "nc": nc, "nd": nd, "labels": labels, "fit": fit}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with console.progress("Identifying", None) as tick:
            found = identify_switched(training, inputs=inputs, progress=tick, **orders, **choices)
        report = [repr(found), _candidates(found)]
        if test_rows:
            single = identify_switched(training, inputs=found.inputs, modes=1, **orders)
            report.append(_scores({"this model": found, "one ARX": single}, log, test_rows))
        for path, write in ((out, found.to_csv), (save, found.save), (plot, found.plot)):
            if path is not None:
                write(path)
        if forecast is not None:
            found.predict(log).to_csv(forecast)
    print("\n\n".join(filter(None, report)), file=console.results())
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        console.say(f"warning: {message}")


def _read(logs: list[Path], options: dict[str, Any]) -> "pd.DataFrame":
    """Identification counts in samples, so one file needs no times."""
    from idaes_estim.logs import read_log

    try:
        return read_log(logs, **options)
    except LogError as error:
        if len(logs) > 1 or "time" in options or "has no time column" not in str(error):
            raise
    log = read_log(logs, interval=1, **options)
    console.say(f"{logs[0]} has no time column, so its rows are numbered. See --time and --interval.")
    return log


def _candidates(found: "Identification") -> str:
    if len(found.selection) < 2:
        return ""
    table = found.selection.dropna(axis="columns", how="all").round({"aic": 1, "bic": 1})
    table["chosen"] = table["chosen"].map({True: "*", False: ""})
    formats = dict.fromkeys(("held_out_loss", "held_out_rmse"), "{:.4g}".format)
    lines = table.to_string(index=False, formatters=formats).splitlines()
    return "\n".join(["Candidates (lower is better):", *map(str.rstrip, lines)])


def _scores(models: dict[str, "Identification"], log: "pd.DataFrame", rows: int) -> str:
    lines = [
        f"RMSE on the last {rows} rows, which were not fitted:",
        f"{'':12}{'one step ahead':>16}{'free run':>12}",
    ]
    for name, model in models.items():
        one_step = model.predict(log).tail(rows)
        free_run = model.simulate(log.tail(rows + model.model.structure.memory))
        lines.append(f"{name:12}{one_step.rmse:16.4g}{free_run.rmse:12.4g}")
    return "\n".join(lines)
