"""The plots of a comparison."""

from typing import TYPE_CHECKING, Any

import numpy as np

from idaes_estim.errors import EstimationError
from idaes_estim.files import PathLike
from idaes_estim.results import plotting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from idaes_estim.studies.comparison.result import Comparison

_COLOURS = (*plotting.COLOURS, "#7F3C8D")
_MARKERS = "osD^vPX*"


def _colour(comparison: "Comparison", label: str) -> str:
    return _COLOURS[list(comparison.summary.index).index(label) % len(_COLOURS)]


def accuracy_and_cost(comparison: "Comparison", path: PathLike | None) -> "Figure":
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


def first_run(comparison: "Comparison", path: PathLike | None) -> "Figure":
    """In closed loop each estimator has a truth of its own, so that is what is drawn."""
    if not comparison.traces:
        raise EstimationError("no estimator reached the end of the first run, so there is nothing to plot.")
    truth = next(iter(comparison.traces.values()))[1]
    figure, panels = plotting.panels(list(truth), comparison.units, truth.index, path)
    for tag, panel in panels.items():
        for label, (mean, own) in comparison.traces.items():
            line = own[tag] if comparison.mode == "closed loop" else mean[tag]
            style = {"color": _colour(comparison, label), "linewidth": 1.1, "label": plotting.literal(label)}
            panel.plot(line.index, line.to_numpy(), zorder=3, **style)  # type: ignore[arg-type]
        if comparison.mode != "closed loop":
            (plotting.draw_samples if comparison.mode == "log" else plotting.draw_truth)(panel, truth[tag])
    return figure
