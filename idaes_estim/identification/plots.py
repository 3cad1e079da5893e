"""Plots of identified modes and of forecasts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from idaes_estim.identification.resampling import Sampling, steps_of
from idaes_estim.results import plotting
from idaes_estim.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = (*plotting.COLOURS, "#F0E442", "#000000", "#882255", "#999999")
_MOST_BARS = 2000


def plot_modes(
    log: pd.DataFrame,
    modes: pd.Series,
    probabilities: pd.DataFrame,
    sampling: Sampling,
    units: Mapping[str, str],
    path: PathLike | None,
) -> "Figure":
    index = log.index
    # An empty row in each gap keeps lines from being drawn across it.
    before_gaps = index[:-1][steps_of(index) > sampling.max_gap]
    log = log.reindex(index.union(before_gaps + sampling.step))
    labels = modes.reindex(log.index).fillna(-1).to_numpy(dtype=int)
    figure, (top, strip, *rest) = mode_panels(list(log.columns[:2]), units, log.index, path)
    y = log.iloc[:, 0]
    top.plot(y.index, y.to_numpy(), color="0.8", linewidth=0.6, rasterized=True)
    for mode in probabilities:
        own = y[labels == mode]
        top.plot(own.index, own.to_numpy(), ".", color=_COLOURS[mode], markersize=3, rasterized=True)
    draw_probabilities(strip, probabilities.reindex(log.index))
    for panel in rest:
        plotting.draw_input(panel, log.iloc[:, 1])
        panel.lines[-1].set(linewidth=0.7, rasterized=True)
    return plotting.finish(figure, path)


def mode_panels(
    tags: Sequence[str], units: Mapping[str, str], index: pd.Index, path: PathLike | None
) -> tuple["Figure", list["Axes"]]:
    """The output's panel, one for the modes, and one for an input if it is among `tags`."""
    names = [f"{tag} ({units[tag]})" if units.get(tag) else tag for tag in tags]
    names.insert(1, "probability")
    figure, axes = plotting.panels(list("012")[: len(names)], {"time": units.get("time", "")}, index, path)
    for panel, name in zip(axes.values(), names, strict=True):
        panel.set_ylabel(plotting.literal(name))
    figure.set_figwidth(9)
    return figure, list(axes.values())


def draw_probabilities(panel: "Axes", probabilities: pd.DataFrame) -> None:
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
