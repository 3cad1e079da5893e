"""The outcome of a comparison of estimators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from idaes_estim.errors import EstimationError
from idaes_estim.results import html, plotting
from idaes_estim.results.control_plot import Targets, draw_targets
from idaes_estim.results.text import Table, as_text, write_csv
from idaes_estim.storage import PathLike
from idaes_estim.studies.comparison.tables import as_plain_text, tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = (*plotting.COLOURS, "#7F3C8D")
_MARKERS = "osD^vPX*"
# On a screen. The report and `errors` have every tag.
_MOST_TAGS = 30

_CAPTIONS = {
    "open loop": "The first run: estimates and truth",
    "closed loop": "The first run: the true plant under each estimator",
    "log": "Estimates, and the readings that were withheld",
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The estimators' scores from `compare`. Print it, show it in a notebook, or save it with `to_html`.

    `summary` has a row for each estimator, `errors` for each estimator and tag, and `runs` for each
    estimator and run. Columns that end in `_low` and `_high` are the ends of a 95% interval.

    Example::

        print(ie.compare([m.fs.ekf, "ukf"]).summary)
    """

    summary: pd.DataFrame
    errors: pd.DataFrame
    runs: pd.DataFrame
    baseline: str  # The estimator that `mse_ratio` is relative to.
    setup: str
    units: Mapping[str, str]
    traces: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]]  # The first run's estimates, and their truth.
    mode: str
    # In closed loop: each estimator's true plant in the first run, what it was aimed at, and its inputs.
    loops: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    targets: Mapping[str, Targets] = field(default_factory=dict)
    inputs: Sequence[str] = ()

    def __repr__(self) -> str:
        return as_plain_text(self.setup, self._tables(_MOST_TAGS))

    def _repr_html_(self) -> str:
        return html.fragment([html.paragraph(self.setup), *map(html.table, self._tables(_MOST_TAGS))])

    def _tables(self, most_tags: int | None) -> list[Table]:
        return tables(self.summary, self.errors, self.runs, self.baseline, self.units, most_tags)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Accuracy against the time that a step takes, saved to `path` if one is given."""
        return plotting.finish(accuracy_and_cost(self, path), path)

    def plot_run(self, path: PathLike | None = None) -> "Figure":
        """Up to 12 tags along the first run. In closed loop also the inputs, set points and bounds."""
        return plotting.finish(first_run(self, path), path)

    def to_html(self, path: PathLike | None = None) -> str | None:
        """Write a report that needs no other file and no network, or else return its text."""
        parts = list(map(html.table, self._tables(None)))
        parts.insert(
            3 if "control_cost" in self.summary else 2, html.picture("Accuracy against cost", self.plot)
        )
        if self.traces:
            parts.append(html.picture(_CAPTIONS[self.mode], self.plot_run))
        return html.write_page(html.page("Estimators compared", [html.paragraph(self.setup), *parts]), path)

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write `summary`, with a column `rmse <tag>` for each tag, or else return the text."""
        by_tag = self.errors["rmse"].unstack(sort=False).add_prefix("rmse ")
        return write_csv(self.summary.join(by_tag).rename(index=as_text), path)


def _colour(comparison: Comparison, label: str) -> str:
    return _COLOURS[list(comparison.summary.index).index(label) % len(_COLOURS)]


def accuracy_and_cost(comparison: Comparison, path: PathLike | None) -> "Figure":
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    summary = comparison.summary
    measures = {"mse_ratio": f"mean squared error, relative to {plotting.literal(comparison.baseline)}"}
    if "control_cost" in summary:
        measures["control_cost"] = "control cost per sample"
    figure = plotting.new_figure(path, figsize=(3.5 + 4.5 * len(measures), 4.8))
    for place, (column, title) in enumerate(measures.items(), 1):
        panel = figure.add_subplot(1, len(measures), place, xlabel="time per step (ms)", ylabel=title)
        for i, (label, row) in enumerate(summary.iterrows()):
            x, y, name = 1e3 * row["seconds_per_step"], row[column], plotting.literal(label)
            style: dict[str, Any] = {"color": _colour(comparison, label), "fmt": _MARKERS[i % len(_MARKERS)]}
            name += f" ({row['diverged']} diverged)" * bool(row["diverged"])
            if np.isfinite([x, y]).all() and x > 0:
                reach = np.nan_to_num([[y - row[f"{column}_low"]], [row[f"{column}_high"] - y]], posinf=0)
                panel.errorbar(x, y, reach, capsize=3, markersize=7, label=name, **style)
            else:
                panel.errorbar([], [], label=f"{name}, off the scale", **style)
        logarithmic: list[Any] = [(panel.xaxis, panel.set_xscale)]
        if column == "mse_ratio":
            panel.axhline(1, color="0.6", linewidth=0.8, zorder=0)
            logarithmic.append((panel.yaxis, panel.set_yscale))
        for axis, set_scale in logarithmic:
            low, high = axis.get_data_interval()
            if 0 < 4 * low < high:
                set_scale("log")
                axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
                axis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right upper", frameon=False)
    for panel in figure.axes:
        for bars in panel.containers:
            bars.set_label("_")  # Or `finish` would add its own legend, which has no room for long labels.
    return figure


def first_run(comparison: Comparison, path: PathLike | None) -> "Figure":
    if not comparison.traces:
        raise EstimationError("no estimator reached the end of the first run, so there is nothing to plot.")
    truth = next(iter(comparison.traces.values()))[1]
    if comparison.loops:
        return _closed_loops(comparison, list(truth), truth.index, path)
    figure, panels = plotting.panels(list(truth), comparison.units, truth.index, path)
    for tag, panel in panels.items():
        for label, (mean, _) in comparison.traces.items():
            _draw_line(comparison, panel, label, mean[tag])
        (plotting.draw_samples if comparison.mode == "log" else plotting.draw_truth)(panel, truth[tag])
    return figure


def _closed_loops(
    comparison: Comparison, scored: list[str], index: pd.Index, path: PathLike | None
) -> "Figure":
    """Each estimator has a truth of its own, so that is what is drawn."""
    outputs = [tag for tag in dict.fromkeys([*comparison.targets, *scored]) if tag not in comparison.inputs]
    inputs = sorted(comparison.inputs, key=lambda tag: tag not in comparison.targets)
    figure, panels = plotting.panels(outputs[:12] + inputs[:6], comparison.units, index, path)
    for tag, panel in panels.items():
        for label, loop in comparison.loops.items():
            _draw_line(comparison, panel, label, loop[tag], "steps-post" if tag in inputs else "default")
        if tag in comparison.targets:
            draw_targets(panel, comparison.targets[tag])
    return figure


def _draw_line(
    comparison: Comparison, panel: "Axes", label: str, line: pd.Series, drawstyle: str = "default"
) -> None:
    colour, name = _colour(comparison, label), plotting.literal(label)
    panel.plot(line.index, line.to_numpy(), zorder=3, drawstyle=drawstyle, color=colour, lw=1.1, label=name)
