"""The CASE argument: a built-in flowsheet, or a user's file with a `build()`."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from idaes_estim.errors import EstimationError, suggestion

if TYPE_CHECKING:
    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.nmpc import NMPCData
    from idaes_estim.blocks.plant import PlantModelData

CASE_HELP = (
    "A built-in flowsheet, such as williams-otto or tclab, or a file.py whose build() returns a model."
)
CaseArgument = Annotated[str, typer.Argument(metavar="CASE", help=CASE_HELP, show_default=False)]
MethodOption = Annotated[
    str | None,
    typer.Option(help="The estimator, such as ekf, ags-ekf or enkf. By default the flowsheet's own."),
]


@dataclass(frozen=True)
class Case:
    module: ModuleType
    model: Any

    @property
    def input_ranges(self) -> dict[str, tuple[float, float]]:
        """The module's optional INPUT_RANGES: where its inputs usually lie."""
        return getattr(self.module, "INPUT_RANGES", {})


def controller_of(case: Case, plant: "PlantModelData") -> "NMPCData | None":
    """The model's own NMPC, or one from the module's `controller_options`, or None."""
    import idaes_estim as ie
    from idaes_estim.blocks.methods import blocks_on

    found = blocks_on(case.model, ie.NMPC)
    if found or not hasattr(case.module, "controller_options"):
        return next(iter(found), None)
    block = ie.NMPC(name="nmpc", plant=plant, **case.module.controller_options(plant))
    block.construct()
    return block


def built_in_names() -> list[str]:
    package = importlib.import_module("idaes_estim.flowsheets")
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    return [name.replace("_", "-") for name in names if not name.startswith("_")]


def load_case(name: str) -> Case:
    path = Path(name)
    if path.suffix.lower() == ".py":
        return _load_file(path)
    if (key := name.lower().replace("_", "-")) not in built_in_names():
        raise EstimationError(
            f"{name!r} is neither a built-in flowsheet nor a .py file. {suggestion(name, built_in_names())}"
        )
    module = importlib.import_module(f"idaes_estim.flowsheets.{key.replace('-', '_')}")
    return Case(module, module.build())


def _load_file(path: Path) -> Case:
    from idaes_estim.solvers.pyomo_ipopt import builtin_ipopt

    spec = importlib.util.spec_from_file_location("idaes_estim_case", path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise EstimationError(f"there is no file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As Python does for a script, so that it finds its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with builtin_ipopt():
            spec.loader.exec_module(module)
            if not callable(getattr(module, "build", None)):
                raise EstimationError("it has no function build() that returns the model.")
            return Case(module, module.build())
    except Exception as error:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == spec.origin
        ]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        kind = "" if isinstance(error, EstimationError) else f"{type(error).__name__}: "
        raise EstimationError(f"{where}: {kind}{error}") from None


OptionsOption = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Use the prior and noise that tune saved.")
]


def with_tuned_options(estimator: "EstimatorBlockData", path: Path | None) -> "EstimatorBlockData":
    from idaes_estim.studies.tuning.result import read_options

    if path is not None:
        for name, value in read_options(path).items():
            estimator.config[name] = value
        try:
            estimator.check_options(estimator.config)
        except EstimationError as error:
            raise EstimationError(f"{path} does not fit {estimator.name}: {error}") from None
    return estimator
