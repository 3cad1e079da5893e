"""The panels that all plots are made of: one tag each, on a shared time axis."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from idaes_estim.errors import EstimationError, TagError, suggestion
from idaes_estim.storage import PathLike, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MOST_PANELS = 48
_DEFAULT_PANELS = 16
_MOST_POINTS = 4000
# For the scripts that Matplotlib's own font lacks, on Linux, Windows and macOS.
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Nirmala UI", "Leelawadee UI", "Arial Unicode MS"),
)


def literal(text: object) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return str(text).replace("$", r"\$")


def choose_tags(wanted: str | Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """By default the first few, since a plant can have hundreds."""
    if wanted is None:
        return list(known[:_DEFAULT_PANELS])
    tags = [wanted] if isinstance(wanted, str) else list(wanted)
    for tag in tags:
        if tag not in known:
            raise TagError(f"{tag!r} is not a tag. {suggestion(tag, known)}")
    if not 0 < len(tags) <= MOST_PANELS:
        raise TagError(f"choose from 1 to {MOST_PANELS} tags to plot, not {len(tags)}.")
    return tags


def new_figure(path: PathLike | None, **options: Any) -> "Figure":
    """One that is only saved stays out of pyplot, so that it needs no display and is not kept in memory."""
    from matplotlib import figure, pyplot

    return (pyplot.figure if path is None else figure.Figure)(layout="constrained", **options)


def panels(
    tags: Sequence[str], units: Mapping[str, str], index: pd.Index, path: PathLike | None
) -> tuple["Figure", dict[str, "Axes"]]:
    columns = 1 if len(tags) <= 3 else 2 if len(tags) <= 10 else 3
    rows = math.ceil(len(tags) / columns)
    figure = new_figure(path, figsize=(max(8.0, 5.2 * columns), 0.9 + 1.9 * rows))
    axes: dict[str, Axes] = {}
    for i, tag in enumerate(tags):
        axes[tag] = panel = figure.add_subplot(rows, columns, i + 1, sharex=axes.get(tags[0]))
        panel.set_ylabel(literal(f"{tag} ({units[tag]})" if units.get(tag) else tag))
        panel.ticklabel_format(axis="y", useOffset=False)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        label_time(panel, index, units)
        if i + columns < len(tags):
            panel.set_xlabel("")
            panel.tick_params(labelbottom=False)
            panel.xaxis.get_offset_text().set_visible(False)
    return figure, axes


def label_time(panel: "Axes", index: pd.Index, units: Mapping[str, str]) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    unit = units.get("time")
    if isinstance(index, pd.DatetimeIndex):
        panel.xaxis.set_major_locator(locator := AutoDateLocator(tz=index.tz))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=index.tz))
        unit = None
    panel.set_xlabel(f"time ({unit})" if unit else "time")


def draw_band(panel: "Axes", mean: pd.Series, std: pd.Series, label: str, colour: str) -> None:
    """The estimate, and two standard deviations either side."""
    panel.plot(
        mean.index, mean.to_numpy(), color=colour, linewidth=1.4, label=f"{literal(label)} ± 2σ", zorder=3
    )
    starts = np.arange(0, len(mean), max(1, len(mean) // _MOST_POINTS))
    low = np.fmin.reduceat((mean - 2 * std).to_numpy(), starts)
    high = np.fmax.reduceat((mean + 2 * std).to_numpy(), starts)
    panel.fill_between(mean.index[starts], low, high, color=colour, alpha=0.2, linewidth=0)


def draw_samples(panel: "Axes", samples: pd.Series) -> None:
    samples = samples[np.isfinite(samples)]
    if len(samples):
        style = {"color": "0.45", "markersize": 2.5, "rasterized": True, "zorder": 2}
        panel.plot(samples.index, samples.to_numpy(), ".", label="samples", **style)  # type: ignore[arg-type]


def draw_truth(panel: "Axes", truth: pd.Series) -> None:
    panel.plot(truth.index, truth.to_numpy(), "--", color="black", linewidth=1.0, label="truth", zorder=4)


def draw_input(panel: "Axes", values: pd.Series) -> None:
    panel.step(values.index, values.to_numpy(), where="post", color="0.2", linewidth=1.2)


def zoom_past_start(
    panel: "Axes", lines: Sequence[pd.Series], bands: Sequence[tuple[pd.Series, pd.Series]]
) -> None:
    """Fit the axis to the lines and the settled band, since a vague prior's band would flatten the rest."""
    edges = [(mean + sign * 2 * std).iloc[len(mean) // 20 :] for mean, std in bands for sign in (-1, 1)]
    values = np.concatenate([series.to_numpy() for series in (*lines, *edges)])
    values = values[np.isfinite(values)]
    if len(values) and np.ptp(values) > 1e-9 * np.abs(values).max():
        panel.set_ylim(values.min() - 0.06 * np.ptp(values), values.max() + 0.06 * np.ptp(values))


def finish(figure: "Figure", path: PathLike | None) -> "Figure":
    """Add one legend for all panels, and save the figure if there is a path."""
    from matplotlib import font_manager
    from matplotlib.text import Text

    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        figure.legend(
            list(entries.values()),
            list(entries),
            loc="outside upper center",
            ncols=min(len(entries), 6),
            frameon=False,
        )
    installed = font_manager.get_font_names()
    for text in figure.findobj(Text):
        text.set_fontfamily(
            [*text.get_fontfamily(), *(name for name in _FALLBACK_FONTS if name in installed)]
        )
    if path is not None:
        kind = image_format(path)
        with replacing(path) as stream:
            figure.savefig(stream, format=kind, dpi=120)
    return figure


def image_format(path: PathLike) -> str:
    kind = Path(path).suffix.lower().removeprefix(".") or "png"
    if kind not in ("png", "pdf", "svg", "jpg", "jpeg"):
        raise EstimationError(f"{path}: a plot is saved as .png, .pdf, .svg or .jpg.")
    return kind
