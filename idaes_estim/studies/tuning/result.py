"""What `tune` returns, and the file that keeps its options."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.distributions import Distribution, Gaussian, GaussianMixture
from idaes_estim.errors import DistributionError, StorageError
from idaes_estim.results.diagnosis import Diagnosis
from idaes_estim.results.text import paragraph, table
from idaes_estim.storage import PathLike, replacing

TUNED_OPTIONS = ("prior", "process_noise", "measurement_noise")
COLUMNS = ["start", "value", "low", "high", "determined", "unit", "note"]
MOST_BYTES = 64 * 2**20

_KIND, _VERSION = "idaes-estim options", 1


@dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """The noise levels and parameters that `tune` fitted. Its `options` go into any estimator block.

    `table` has a row for each (kind, name) that was fitted, with `low` and `high` as its 95% interval.

    `converged` says whether a maximum was reached, and `notes` what to look into.

    Example::

        tuning = ie.tune(m.fs.guess, log)
        m.fs.tuned = ie.AGSEKF(plant=m.fs.plant, **tuning.options)
    """

    options: dict[str, Any]
    table: pd.DataFrame
    log_likelihood: float
    start_log_likelihood: float
    n_samples: int
    n_set_aside: int
    converged: bool
    diagnoses: list[Diagnosis]  # Of the tuned filter, on each log.
    notes: list[str]
    starts: list[dict[str, float]] = field(default_factory=list)  # Of each log, known or fitted.

    @property
    def measurement_noise(self) -> dict[str, float]:
        """The fitted standard deviations."""
        return self._values("measurement_noise")

    @property
    def process_noise(self) -> dict[str, float]:
        """The fitted standard deviations, per sample time."""
        return self._values("process_noise")

    @property
    def parameters(self) -> dict[str, float]:
        return self._values("parameters")

    @property
    def undetermined(self) -> list[tuple[str, str]]:
        """The (kind, name) of each value that the data do not pin down."""
        return list(self.table.index[~self.table["determined"]])

    def interval(self, kind: str, name: str) -> tuple[float, float]:
        """The 95% interval, as in `interval("parameters", "k")`."""
        return float(self.table.loc[(kind, name), "low"]), float(self.table.loc[(kind, name), "high"])

    def save(self, path: PathLike) -> None:
        """Write the prior and noise as JSON, for `ie.read_options` and the command line's `--options`."""
        options = {name: [_entry(*item) for item in self.options[name].items()] for name in TUNED_OPTIONS}
        text = json.dumps({"kind": _KIND, "version": _VERSION} | options, indent=1)
        with replacing(path) as stream:
            stream.write(f"{text}\n".encode())

    def _values(self, kind: str) -> dict[str, float]:
        return {name: float(value) for (of, name), value in self.table["value"].items() if of == kind}

    def __repr__(self) -> str:
        rows = []
        for (kind, name), row in self.table.iterrows():
            digits = _digits(row["value"], row["high"] - row["low"])
            start, value, low, high = (f"{row[column]:.{digits}g}" for column in COLUMNS[:4])
            interval = "any" if np.isinf([row["low"], row["high"]]).all() else f"{low} to {high}"
            rows.append([kind, name, start, value, interval, row["unit"], row["note"]])
        head = (
            f"Fitted to {self.n_samples} samples, with {self.n_set_aside} set aside. The log-likelihood "
            f"went from {self.start_log_likelihood:.1f} to {self.log_likelihood:.1f}."
        )
        body = table(["", "name", "start", "fitted", "95% interval", "unit", ""], rows)
        return "\n\n".join([paragraph(head), body, *map(paragraph, self.notes)])


def _digits(value: float, width: float) -> int:
    """Enough to tell the ends of the interval apart."""
    return int(np.clip(2.5 + np.log10(abs(value) / width), 3, 10)) if value and 0 < width < np.inf else 3


def _entry(key: Any, value: Any) -> dict[str, Any]:
    names = {"names": list(key) if isinstance(key, tuple) else [key]}
    if not isinstance(value, Distribution):
        return names | {"std": value}
    if isinstance(value, Gaussian):
        if value.dim == 1:
            return names | {"mean": value.mean[0], "std": value.std[0]}
        return names | {"mean": value.mean.tolist(), "cov": value.cov.tolist()}
    return names | {part: getattr(value, part).tolist() for part in ("weights", "means", "covs")}


def _from_entry(entry: Mapping[str, Any]) -> tuple[Any, Any]:
    names, numbers = entry["names"], {part: value for part, value in entry.items() if part != "names"}
    key = names[0] if len(names) == 1 else tuple(names)
    if list(numbers) == ["std"]:
        return key, numbers["std"]
    return key, (GaussianMixture if "weights" in numbers else Gaussian)(**numbers)


def read_options(path: PathLike) -> dict[str, Any]:
    """Read the prior and noise that `Tuning.save` wrote to `path`, as options for an estimator block.

    Example::

        m.fs.tuned = ie.AGSEKF(plant=m.fs.plant, **ie.read_options("tuned.json"))
    """
    try:
        with Path(path).expanduser().open("rb") as stream:
            stored = json.loads(stream.read(MOST_BYTES))
        if stored["kind"] != _KIND:
            raise ValueError
        if stored["version"] > _VERSION:
            raise StorageError(f"{path} was written by a newer idaes-estim. Upgrade to read it.")
        return {name: dict(map(_from_entry, stored[name])) for name in TUNED_OPTIONS}
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror or error}.") from None
    except DistributionError as error:
        raise StorageError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise StorageError(f"{path} is damaged, or is not a file of options from `tune`.") from None
