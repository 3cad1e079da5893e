"""The `--options` flag, which gives an estimator the result of `tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from idaes_estim.errors import EstimationError

OptionsOption = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Use the prior and noise that tune saved.")
]


def with_tuned_options(estimator: Any, path: Path | None) -> Any:
    from idaes_estim.studies.tuning.result import read_options

    if path is not None:
        for name, value in read_options(path).items():
            estimator.config[name] = value
        try:
            estimator.check_options(estimator.config)
        except EstimationError as error:
            raise EstimationError(f"{path} does not fit {estimator.name}: {error}") from None
    return estimator
