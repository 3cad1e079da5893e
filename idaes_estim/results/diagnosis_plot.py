"""The plot of a diagnosis: a row of panels for each sensor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from idaes_estim.files import PathLike
from idaes_estim.results import plotting
from idaes_estim.results.innovations import FEWEST_SAMPLES, LAGS, autocorrelation, without_outliers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from idaes_estim.results.diagnosis import Diagnosis


def plot_diagnosis(diagnosis: "Diagnosis", path: PathLike | None, tags: Sequence[str] | None) -> "Figure":
    tags = plotting.choose_tags(
        plotting.choose_tags(tags, list(diagnosis.normalised)), list(diagnosis.normalised)
    )
    figure = plotting.new_figure(path, figsize=(12.0, 0.7 + 2.1 * len(tags)))
    grid = figure.subplots(len(tags), 3, squeeze=False, sharex="col", width_ratios=[3, 1, 1.3])
    for tag, (series, histogram, lags) in zip(tags, grid, strict=True):
        _draw(diagnosis, tag, series, histogram, lags)
        histogram.sharey(series)
        histogram.tick_params(labelleft=False)
    plotting.label_time(series, diagnosis.normalised.index, diagnosis.units)
    histogram.set_xlabel("density")
    lags.set_xlabel("lag (samples)")
    return plotting.finish(figure, path)


def _draw(diagnosis: "Diagnosis", tag: str, series: Any, histogram: Any, lags: Any) -> None:
    blue, band = plotting.COLOURS[0], {"color": "0.88", "zorder": 0}
    z = diagnosis.normalised[tag].dropna()
    core = without_outliers(z.to_numpy())
    edge = 1.1 * np.abs(core).max(initial=4.0)
    series.set_title(plotting.literal(f"{tag}: {diagnosis.verdicts[tag]}"), loc="left", fontsize=11)
    series.axhspan(-2, 2, label="where 95% should lie", **band)
    inside, outside = z[z.abs() <= edge], z[z.abs() > edge].clip(-edge, edge)
    series.plot(inside.index, inside.to_numpy(), ".", color=blue, markersize=2.5, rasterized=True)
    if len(outside):
        series.plot(outside.index, outside.to_numpy(), "x", color=plotting.COLOURS[1], label="off the scale")
    series.set(ylabel="innovation / std", ylim=(-1.06 * edge, 1.06 * edge))
    levels = np.linspace(-edge, edge, 400)
    histogram.plot(stats.norm.pdf(levels), levels, color="black", linewidth=1, label="ideal")
    if len(core) >= FEWEST_SAMPLES:
        histogram.hist(
            core, 31, range=(-edge, edge), density=True, orientation="horizontal", color=blue, alpha=0.6
        )
        lagged = autocorrelation(core)
        lags.axhspan(-2 / len(core) ** 0.5, 2 / len(core) ** 0.5, **band)
        lags.bar(np.arange(1, len(lagged) + 1), lagged, color=blue)
    lags.set(ylabel="autocorrelation", ylim=(-1, 1), xticks=range(0, LAGS + 1, 5))
    for panel in (series, histogram, lags):
        panel.spines[["top", "right"]].set_visible(False)
