"""Plots of identified modes and of forecasts."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from idaes_estim.errors import listing
from idaes_estim.files import PathLike
from idaes_estim.identification.resampling import steps_of
from idaes_estim.results import fonts, plotting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from idaes_estim.identification.forecast import Forecast
    from idaes_estim.identification.result import Identification

_COLOURS = (*plotting.COLOURS, "#F0E442", "#000000", "#882255", "#999999")
_MOST_BARS = 2000


def plot_modes(identified: "Identification", path: PathLike | None) -> "Figure":
    index, sampling = identified.log.index, identified.sampling
    # An empty row in each gap keeps lines from being drawn across it.
    before_gaps = index[:-1][steps_of(index) > sampling.max_gap]
    log = identified.log.reindex(index.union(before_gaps + sampling.step))
    labels = identified.labels.reindex(log.index).fillna(-1).to_numpy(dtype=int)
    figure, (top, strip, *rest) = _panels(list(log.columns[:2]), identified.units, log.index, path)
    y = log[identified.output]
    top.plot(y.index, y.to_numpy(), color="0.8", linewidth=0.6, rasterized=True)
    for mode in range(identified.n_modes):
        own = y[labels == mode]
        top.plot(own.index, own.to_numpy(), ".", color=_COLOURS[mode], markersize=3, rasterized=True)
    _draw_probabilities(strip, identified.probabilities.reindex(log.index))
    for panel in rest:
        plotting.draw_input(panel, log.iloc[:, 1])
        panel.lines[-1].set(linewidth=0.7, rasterized=True)
    return plotting.finish(figure, path)


def plot_forecast(forecast: "Forecast", path: PathLike | None) -> "Figure":
    mean = forecast.mean
    figure, (top, strip) = _panels([str(mean.name)], forecast.units, mean.index, path)
    top.plot(mean.index, mean.to_numpy(), color="black", linewidth=1.0, label=forecast.kind, zorder=3)
    band = forecast.lower.to_numpy(), forecast.upper.to_numpy()
    label = f"{100 * forecast.level:g}% interval"
    top.fill_between(mean.index, *band, color="0.82", linewidth=0, label=label, rasterized=True)
    plotting.draw_samples(top, forecast.measured)
    for samples in top.lines[1:]:
        samples.set(color="#882255", zorder=4)
    _draw_probabilities(strip, forecast.probabilities)
    return plotting.finish(figure, path)


def _panels(
    tags: Sequence[str], units: Mapping[str, str], index: pd.Index, path: PathLike | None
) -> tuple["Figure", list["Axes"]]:
    """The output's panel, one for the modes, and one for an input if it is among `tags`."""
    names = [f"{tag} ({units[tag]})" if units.get(tag) else tag for tag in tags]
    families, missing = fonts.families_for([*names, units.get("time", "")])
    if unreadable := [name for name in names if missing & set(name)]:
        warnings.warn(
            f"No installed font can draw {listing(map(repr, unreadable))}, so the plot says 'output' or "
            "'first input' instead. Install one, such as Noto Sans CJK, and clear Matplotlib's cache.",
            stacklevel=4,
        )
    roles = ("output", "first input")
    names = [role if name in unreadable else name for name, role in zip(names, roles, strict=False)]
    names.insert(1, "probability")
    figure, axes = plotting.panels(list("012")[: len(names)], {"time": units.get("time", "")}, index, path)
    for panel, name in zip(axes.values(), names, strict=True):
        panel.set_ylabel(plotting.literal(name))
    figure.set_figwidth(9)
    fonts.use_families(figure, families)
    return figure, list(axes.values())


def _draw_probabilities(panel: "Axes", probabilities: pd.DataFrame) -> None:
    """Stacked, and averaged over neighbouring rows where there are more than the eye can part."""
    width = -(-len(probabilities) // _MOST_BARS)
    means = probabilities.groupby(np.arange(len(probabilities)) // width).mean().fillna(0)
    panel.stackplot(
        probabilities.index[::width],
        means.to_numpy().T,
        colors=_COLOURS,
        labels=[f"mode {mode}" for mode in probabilities],
        step="post",
        linewidth=0,
        rasterized=True,
    )
    panel.set_ylim(0, 1)
    panel.grid(False)
