"""The outcome of a comparison of estimators."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import pandas as pd

from idaes_estim.files import PathLike
from idaes_estim.results import plotting
from idaes_estim.results.files import as_text, write_csv
from idaes_estim.results.html import write_page
from idaes_estim.studies.comparison import html, plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Print it, show it in a notebook, or save it with `to_html`.

    `summary` has a row for each estimator, `errors` for each estimator and tag, and `runs` for each
    estimator and run. Columns that end in `_low` and `_high` are the ends of a 95% interval.
    """

    summary: pd.DataFrame
    errors: pd.DataFrame
    runs: pd.DataFrame
    baseline: str  # The estimator that `mse_ratio` is relative to.
    setup: str
    units: Mapping[str, str]
    traces: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]]  # The first run's estimates, and their truth.
    mode: str

    def __repr__(self) -> str:
        return html.as_plain_text(self)

    def _repr_html_(self) -> str:
        return html.as_fragment(self)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Accuracy against the time that a step takes, saved to `path` if one is given."""
        return plotting.finish(plots.accuracy_and_cost(self, path), path)

    def plot_run(self, path: PathLike | None = None) -> "Figure":
        """The estimates of up to 12 tags along the first run."""
        return plotting.finish(plots.first_run(self, path), path)

    def to_html(self, path: PathLike | None = None) -> str | None:
        """Write a report that needs no other file and no network, or else return its text."""
        return write_page(html.as_page(self), path)

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write `summary`, with a column `rmse <tag>` for each tag, or else return the text."""
        by_tag = self.errors["rmse"].unstack(sort=False).add_prefix("rmse ")
        return write_csv(self.summary.join(by_tag).rename(index=as_text), path)
