"""`idaes-estim train-lox`, and what `idaes-estim estimate` does with a network."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.models import OptionInfo

from idaes_estim.cli import console
from idaes_estim.cli.cases import load_case
from idaes_estim.cli.log_options import pairs, with_log_options
from idaes_estim.errors import EstimationError

if TYPE_CHECKING:
    import pandas as pd

SUFFIX = ".npz"


def _repeatable(text: str, metavar: str, *flags: str) -> OptionInfo:
    return typer.Option(*flags, help=f"{text} Repeatable.", metavar=metavar, show_default=False)


@with_log_options
def train_lox(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="CASE | RECORD...",
            help="A built-in flowsheet or a file.py; or files that each hold one run, with its true states.",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The .npz file to write. By default a new network.npz.")
    ] = None,
    ranges: Annotated[
        list[str] | None, _repeatable("For a flowsheet, an input's range.", "TAG=LOW:HIGH", "--range")
    ] = None,
    noise: Annotated[list[str] | None, _repeatable("A sensor's standard deviation.", "TAG=STD")] = None,
    process_noise: Annotated[
        list[str] | None, _repeatable("For a flowsheet, a variable's disturbance in one sample.", "TAG=STD")
    ] = None,
    inputs: Annotated[
        list[str] | None, _repeatable("For records, an input's column.", "TAG", "--input")
    ] = None,
    measured: Annotated[list[str] | None, _repeatable("For records, a sensor's column.", "TAG")] = None,
    inferred: Annotated[
        list[str] | None, _repeatable("For records, a column to estimate. By default all others.", "TAG")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(help="For a flowsheet, how many samples to simulate.")
    ] = None,
    inverse: Annotated[str, typer.Option(help="The inverse map: polynomial or network.")] = "polynomial",
    effort: Annotated[float, typer.Option(help="Multiplies the number of steps of descent.")] = 1.0,
    allow_unobservable: Annotated[
        bool, typer.Option("--allow-unobservable", help="Accept tags that the sensors cannot determine.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same network.")] = 0,
    *,
    log_options: dict[str, Any],
) -> None:
    """Train a Neural LOX observer. Writes the network to a file, and each tag's validation error as CSV."""
    from idaes_estim.blocks.methods import plant_on
    from idaes_estim.logs import read_log
    from idaes_estim.lox.training import train
    from idaes_estim.results.text import as_text, write_csv

    if out is None:
        out = Path(f"network{SUFFIX}")
        if out.exists():
            raise EstimationError(f"{out} exists. Name the file to write, or to replace, with --out.")
    if out.suffix.lower() != SUFFIX:
        raise EstimationError(f"--out: a network's file ends in {SUFFIX}, as in {out.stem}{SUFFIX}.")
    console.check_outputs([out], [Path(name) for name in sources])
    stds, disturbances = _stds("--noise", noise), _stds("--process-noise", process_noise)
    given = pairs("--range", ranges or [], "TAG=LOW:HIGH")
    input_ranges: Any = {tag: _numbers("--range", tag, text, "LOW:HIGH") for tag, text in given.items()}
    source: Any
    if len(sources) == 1 and Path(sources[0]).suffix.lower() in ("", ".py") and not measured:
        case = load_case(sources[0])
        source = plant_on(case.model)
        input_ranges = {
            tag: pair for tag, pair in case.input_ranges.items() if tag in source.config.inputs
        } | input_ranges
    elif not measured:
        raise EstimationError("name the records' sensors with --measured, and their inputs with --input.")
    else:
        source, inputs = [read_log(name, **log_options) for name in sources], inputs or []
    network = train.train_lox(
        source,
        input_ranges=input_ranges or None,
        measurement_noise=stds,
        process_noise=disturbances,
        samples=samples,
        inputs=inputs,
        measured=measured,
        inferred=inferred,
        inverse=inverse,
        effort=effort,
        allow_unobservable=allow_unobservable,
        seed=seed,
    )
    network.save(out)
    write_csv(network.validation.rename(index=as_text).rename_axis("tag"), console.results())
    console.say(f"Saved {out}. Run it with: idaes-estim estimate {out} LOG")


def _stds(flag: str, texts: list[str] | None) -> dict[str, float] | None:
    given = pairs(flag, texts or [], "TAG=STD")
    return {tag: _numbers(flag, tag, text, "STD")[0] for tag, text in given.items()} or None


def _numbers(flag: str, tag: str, text: str, form: str) -> tuple[float, ...]:
    try:
        if text.count(":") == form.count(":"):
            return tuple(map(float, text.split(":")))
    except ValueError:
        pass
    raise EstimationError(f"{flag} takes TAG={form}, in numbers, not '{tag}={text}'.")


def block_for(model: Any, network: Path, method: str | None) -> Any:
    """A NeuralLOX block on the model's plant. It is not attached to the model."""
    from idaes_estim.blocks.methods import block_class, plant_on
    from idaes_estim.lox.block import NeuralLOX

    if method is not None and block_class(method)[0] is not NeuralLOX:
        raise EstimationError(f"--network is for the method neural-lox, not {method}.")
    block = NeuralLOX(name="neural-lox", plant=plant_on(model), network=network)
    block.construct()
    return block


def estimate_alone(
    path: Path, log: "pd.DataFrame", out: Path | None, plot: Path | None, tags: list[str] | None
) -> None:
    """`estimate`, with a network's file in the place of a flowsheet."""
    from idaes_estim.lox.network import load_lox
    from idaes_estim.results.plotting import choose_tags

    network = load_lox(path)
    choose_tags(tags, [*network.tags, *network.inputs])
    with console.progress("Estimating", len(log)) as tick:
        estimates = network.run(log, progress=tick)
    if len(estimates) > 1 and not estimates.ok.iloc[1:].any():
        raise EstimationError(f"every step failed ({estimates.status.iloc[1]}). Check the inputs' values.")
    if plot is not None:
        estimates.plot(plot, tags=tags)
    estimates.to_csv(out or console.results())
    console.say(f"{estimates.method}: {len(estimates)} rows, {(~estimates.ok).sum() or 'none'} failed.")
    notes = Counter(note for status in estimates.status[estimates.ok] for note in status.split("; ")[1:])
    for note, count in sorted(notes.items()):
        console.say(f"  {note} ({count})")
