"""`idaes-estim serve`, `plant` and `certificate`."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import Case, CaseArgument, controller_of, load_case, with_tuned_options
from idaes_estim.errors import EstimationError, listing

if TYPE_CHECKING:
    from idaes_estim.live.binding import Loop
    from idaes_estim.live.server import VariableServer
    from idaes_estim.live.settings import Settings
    from idaes_estim.live.simulator import SimulatedPlant

_DEMO_CASE, _DEMO_PERIOD, _DEMO_STANDBY = "williams-otto", 1.0, 15
CyclesOption = Annotated[
    int | None, typer.Option(min=1, help="Stop after this many cycles. By default, at Ctrl-C or SIGTERM.")
]


def serve(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE.toml", help="The service's settings.", show_default=False)
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test every node, type, unit and permission, and write nothing.")
    ] = False,
    demo: Annotated[bool, typer.Option("--demo", help="Run on a simulated Williams-Otto reactor.")] = False,
    cycles: CyclesOption = None,
) -> None:
    """Estimate and control a live plant over OPC UA. This is no safety system."""
    if demo == (file is not None) or (demo and check):
        raise EstimationError("give either FILE.toml, with or without --check, or --demo.")
    _need_extra()
    from idaes_estim.live.settings import read_settings
    from idaes_estim.live.state import own_folder

    if file is None:
        _demo(cycles)
        return
    settings = read_settings(file)
    if check:
        _check(_bind(settings))
        return
    with own_folder(settings.state):
        _run(_bind(settings), cycles)


def _need_extra() -> None:
    if importlib.util.find_spec("asyncua") is None:
        raise EstimationError("this command needs OPC UA. Install it with: pip install 'idaes-estim[live]'")


def _say(text: str) -> None:
    """A closed terminal or a full disk behind it must not end the loop."""
    with suppress(OSError):
        console.say(text)


def _bind(settings: "Settings", case: Case | None = None) -> "Loop":
    from idaes_estim.blocks.methods import estimator_on
    from idaes_estim.live.binding import bind

    try:
        case = case or load_case(settings.case)
    except EstimationError as error:
        raise settings.source.error(("case",), str(error)) from None
    estimator = with_tuned_options(estimator_on(case.model, settings.method), settings.options)
    return bind(
        settings, estimator, controller_of(case, estimator.config.plant) if settings.control else None
    )


def _check(loop: "Loop") -> None:
    from idaes_estim.live.opcua import OpcUaLink
    from idaes_estim.results.text import table

    with closing(OpcUaLink(loop)) as link:
        link.check()
        snapshot = link.read()
    present = {"read": snapshot.readings, "move": snapshot.setpoints, "enable": {"": snapshot.enable}}
    units, rows = loop.estimator.config.plant.units(), []
    for variable in link.variables:
        shown, age = "", ""
        if reading := present.get(variable.role, {}).get(variable.tag):
            shown = reading.fault or f"{reading.value:.6g} {units.get(variable.tag, '')}"
            age = "" if reading.stamp is None else f"{snapshot.now - reading.stamp:.0f} s"
        rows.append([variable.role, variable.tag, variable.node.id, variable.type, variable.unit, shown, age])
    print(table(["use", "tag", "node", "type", "its unit", "value", "age"], rows), file=console.results())
    remarks = list(loop.remarks)
    if faulty := [tag for tag, one in (*snapshot.readings.items(), ("enable", snapshot.enable)) if one.fault]:
        remarks.append(f"There is no usable value of {listing(faulty)} at present.")
    for remark in (*remarks, f"All {len(rows)} nodes are fit for their use. Nothing was written."):
        console.say(remark)


def _run(
    loop: "Loop", cycles: int | None, before_cycle: Callable[[int], None] = lambda periods: None
) -> None:
    from idaes_estim.live.link import LinkError
    from idaes_estim.live.opcua import OpcUaLink
    from idaes_estim.live.pacing import Stop, ticks
    from idaes_estim.live.page import Page
    from idaes_estim.live.service import Service
    from idaes_estim.live.state import ESTIMATOR

    settings, stop = loop.settings, Stop()
    with ExitStack() as stack:
        link = stack.enter_context(closing(OpcUaLink(loop)))
        try:
            link.check()
        except LinkError:
            # A service that has run before waits for its server, as it must after a power cut.
            if not (settings.state / ESTIMATOR).exists():
                raise
        loop.warm_up()
        # A second signal must not cut short the closing, which saves the state and marks the estimates.
        stack.enter_context(stop.on_signals())
        service = stack.enter_context(closing(Service(loop, link, _say)))
        if settings.port is not None:
            _say(f"The page is at {stack.enter_context(closing(Page(service, settings.port))).url}")
        for periods in stop.between(islice(ticks(loop.period), cycles)):
            before_cycle(periods)
            service.cycle(periods)


def _demo(cycles: int | None) -> None:
    from idaes_estim.live.server import VariableServer
    from idaes_estim.live.settings import read_settings
    from idaes_estim.live.simulator import HEARTBEAT
    from idaes_estim.live.state import own_folder

    case = load_case(_DEMO_CASE)
    with TemporaryDirectory() as folder, closing(VariableServer(0)) as server:
        simulated, moved = _simulated(case, server, seed=0)
        server.start()
        path = Path(folder) / "demo.toml"
        path.write_text(simulated.settings(_DEMO_CASE, _DEMO_PERIOD, moved, port=0), encoding="utf-8")
        _say(
            f"A simulated reactor is at {server.url}. Its operator turns the controller on after "
            f"{_DEMO_STANDBY} samples. Enter turns it off or on, and Ctrl-C stops."
        )
        _switch_on_enter(simulated)
        has_switched = False

        def operate(periods: int) -> None:
            nonlocal has_switched
            simulated.advance(periods)
            if not has_switched and server.value(HEARTBEAT) == _DEMO_STANDBY:
                simulated.switch(has_switched := True)

        settings = read_settings(path)
        with own_folder(settings.state):
            _run(_bind(settings, case), cycles, operate)


def plant(
    case: CaseArgument,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="On 127.0.0.1. Give 0 for any free one.")
    ] = 4840,
    period: Annotated[
        float | None,
        typer.Option(min=0.001, help="Seconds of wall clock for each sample. By default the sample time."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Save settings for serve. By default, to standard output."),
    ] = None,
    enable: Annotated[bool, typer.Option("--enable", help="Start with the operator's switch on.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the noise repeatable.")] = None,
    cycles: CyclesOption = None,
) -> None:
    """Serve a simulated flowsheet over OPC UA, to rehearse a service on."""
    _need_extra()
    from idaes_estim.blocks.methods import plant_on
    from idaes_estim.live.pacing import Stop, ticks
    from idaes_estim.live.server import VariableServer
    from idaes_estim.storage import replacing

    console.check_outputs([out], [Path(case)])
    loaded, stop = load_case(case), Stop()
    model = plant_on(loaded.model)
    if not (period := period or (model.seconds_per_time_unit() or 0) * model.config.sample_time):
        raise EstimationError("give --period in seconds, since the flowsheet has no unit of time.")
    with closing(VariableServer(port)) as server:
        simulated, moved = _simulated(loaded, server, seed)
        server.start()
        name = Path(case).resolve().as_posix() if case.lower().endswith(".py") else case
        text = simulated.settings(name, period, moved, port=8080)
        if out is None:
            print(text, file=console.results(), flush=True)
        elif out.exists():
            _say(f"{out} exists, and is left as it is.")
        else:
            with replacing(out) as stream:
                stream.write(text.encode())
        _say(f"The plant is at {server.url}. Enter turns the operator's switch on or off, and Ctrl-C stops.")
        if enable:
            simulated.switch(True)
        _switch_on_enter(simulated)
        with stop.on_signals():
            for periods in stop.between(islice(ticks(period), cycles)):
                simulated.advance(periods)


def _simulated(case: Case, server: "VariableServer", seed: int | None) -> tuple["SimulatedPlant", list[str]]:
    """The case's plant on that server, and the inputs that its controller moves."""
    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.methods import blocks_on, plant_on
    from idaes_estim.live.guard import Guard
    from idaes_estim.live.simulator import SimulatedPlant

    model = plant_on(case.model)
    estimator, controller = (
        next(iter(blocks_on(case.model, EstimatorBlockData)), None),
        controller_of(case, model),
    )
    moved = [] if controller is None else Guard(controller).manipulated
    return SimulatedPlant(model, estimator, server, _say, seed), moved


def _switch_on_enter(simulated: "SimulatedPlant") -> None:
    from idaes_estim.live.simulator import ENABLE

    def listen() -> None:
        # Unbuffered, since Python cannot shut down while a thread waits in the buffer of standard input.
        while os.read(sys.stdin.fileno(), 1024):
            simulated.switch(not simulated.server.value(ENABLE))

    if sys.stdin is not None and sys.stdin.isatty():
        threading.Thread(target=listen, name="operator", daemon=True).start()


def certificate(
    name: Annotated[Path, typer.Argument(metavar="NAME", help="Writes NAME.der and NAME-key.pem.")] = Path(
        "client"
    ),
    days: Annotated[int, typer.Option(min=1, max=36500, help="How long it is valid.")] = 1825,
) -> None:
    """Make the certificate and private key with which serve signs and encrypts."""
    _need_extra()
    from idaes_estim.live.certificates import make_certificate, thumbprint

    public, private = Path(f"{name}.der"), Path(f"{name}-key.pem")
    made = make_certificate(public, private, days)
    print(
        f'certificate = "{public.as_posix()}"\nprivate_key = "{private.as_posix()}"', file=console.results()
    )
    console.say(
        f"Put these lines in [opcua], and have the server trust {public}. "
        f"Its thumbprint is {thumbprint(made)}, "
        f"and it expires on {made.not_valid_after_utc:%Y-%m-%d}. Keep {private} secret."
    )
