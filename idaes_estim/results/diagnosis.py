"""Can the estimates be trusted? With the right model and noise, innovations in stds are white N(0, 1)."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats

from idaes_estim.arrays import Vector
from idaes_estim.results import plotting
from idaes_estim.results.text import paragraph, table
from idaes_estim.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

OK, TOO_FEW, SET_ASIDE = "ok", "too few samples", "often set aside"

# A fault must be both beyond chance, at this level, and large enough to matter.
_CHANCE = 1e-3
_SIZE, _BIAS, _CORRELATION, _OUTLIER_SHARE, _SET_ASIDE_SHARE = 1.2, 0.2, 0.15, 0.005, 0.02
FEWEST_SAMPLES, LAGS = 20, 20
# In robust standard deviations.
_OUTLIER = 4.5
_COLUMNS = ["samples", "set_aside", "outliers", "size", "bias", "correlation", "whiteness", "verdict"]


def _measure(innovations: Vector, stds: Vector, samples: Vector) -> dict[str, Any]:
    used = np.isfinite(innovations) & (stds > 0)
    z = without_outliers(innovations[used] / stds[used])
    count = len(z)
    # The first row leaves out sensors that depend on an input, through no fault of theirs.
    counts = {"samples": used.sum(), "set_aside": (~np.isnan(samples) & ~used)[1:].sum()}
    counts["outliers"] = used.sum() - count
    if count < FEWEST_SAMPLES:
        return counts | dict.fromkeys(("size", "bias", "correlation", "whiteness"), np.nan)
    lagged = autocorrelation(z)
    ljung_box = count * (count + 2) * (lagged**2 / (count - 1 - np.arange(len(lagged)))).sum()
    return counts | {
        "size": float(np.sqrt(np.mean(z * z))),
        "bias": z.mean(),
        "correlation": lagged[0],
        "whiteness": stats.chi2.sf(ljung_box, len(lagged)),
        "lagged": lagged,
        "offset": np.median(innovations[used]),
    }


def _faults(tag: str, found: Mapping[str, Any], unit: str) -> dict[str, str]:
    """Each fault by name, with what to change."""
    faults, count = {}, found["samples"] - found["outliers"]
    if found["set_aside"] > max(2, _SET_ASIDE_SHARE * (found["samples"] + found["set_aside"])):
        faults[SET_ASIDE] = (
            f"{found['set_aside']} readings were set aside; `status` says why. Check the sensor, or raise "
            "its measurement_noise if they were good."
        )
    if count < FEWEST_SAMPLES:
        return faults or {TOO_FEW: f"Only {count} samples were used. It takes {FEWEST_SAMPLES} to judge."}
    size, bias, lagged = found["size"], found["bias"], found["lagged"]
    scatter = max(size * size - bias * bias, 0.0) ** 0.5
    telling = lagged[0] if abs(lagged[0]) > _CORRELATION else lagged[np.abs(lagged).argmax()]
    # Many faint correlations of one sign add up to a drift.
    coloured = found["whiteness"] < _CHANCE and (abs(telling) > _CORRELATION or lagged.sum() > 1)
    chasing = coloured and lagged[0] < -_CORRELATION
    standard_error = scatter * (max(1 + 2 * lagged.sum(), 1.0) / count) ** 0.5
    if abs(bias) > max(_BIAS, stats.norm.isf(_CHANCE / 2) * standard_error):
        offset = f"{abs(found['offset']):.2g} {unit}".strip()
        faults["biased"] = (
            f"It reads {offset} {'above' if bias > 0 else 'below'} the predictions. Check its calibration "
            "and unit, or list the model's doubtful constant in `parameters`."
        )
    if chasing:
        faults["chases noise"] = (
            f"The filter trusts it too much. Raise measurement_noise[{tag!r}], or lower process_noise."
        )
    elif coloured:
        faults["lags"] = (
            "Its innovations follow a pattern, so the filter trusts the model too much. Raise the "
            f"process_noise of what drives it, lower measurement_noise[{tag!r}], "
            "or correct the model's parameters."
        )
    least, most = np.sqrt(stats.chi2.ppf([_CHANCE / 2, 1 - _CHANCE / 2], count - 1) / count)
    if scatter > max(_SIZE, most):
        cure = (
            "" if coloured else f" Raise measurement_noise[{tag!r}] and process_noise by about that factor."
        )
        faults["overconfident"] = (
            f"Apart from any bias, its innovations are {scatter:.2g} times what the filter expects, "
            f"so error bars are too narrow.{cure}"
        )
    elif size < min(1 / _SIZE, least):
        cure = (
            ""
            if coloured
            else f" Multiply measurement_noise[{tag!r}] and process_noise by about that factor."
        )
        faults["too cautious"] = (
            f"Its innovations are {size:.2g} times the expected size, so error bars are too wide.{cure}"
        )
    if found["outliers"] > max(2, _OUTLIER_SHARE * count):
        faults["outliers"] = (
            f"{found['outliers']} innovations lie far outside the rest. If they are scattered in time, give "
            "AGSEKF a GaussianMixture as its noise; if together, look at the prior or the model there."
        )
    return faults


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """Whether a filter's error bars fit a log, sensor by sensor. Print it for the verdicts and advice.

    It judges the innovations, which are the readings less what the filter expected.

    Attributes:
        table: A row for each sensor. `size` should be near 1, and `bias` and `correlation` near 0.
        advice: What to change, by sensor.
        normalised: Each innovation over its expected standard deviation.

    Example::

        diagnosis = m.fs.estimator.run(log).diagnose()
        print(diagnosis.ok, diagnosis.verdicts)
    """

    table: pd.DataFrame
    advice: dict[str, list[str]]  # By sensor.
    normalised: pd.DataFrame  # The innovations, each divided by its std.
    failed: pd.Series  # The status of each row that failed.
    units: Mapping[str, str]

    @property
    def verdicts(self) -> dict[str, str]:
        return self.table["verdict"].to_dict()

    @property
    def ok(self) -> bool:
        """Whether some sensor could be judged, none showed a fault, and no step failed."""
        return set(self.verdicts.values()) - {TOO_FEW} == {OK} and self.failed.empty

    @property
    def verdict(self) -> str:
        if self.ok:
            return "The filter is consistent with the data."
        if set(self.verdicts.values()) <= {TOO_FEW} and self.failed.empty:
            return "There are too few samples to judge the filter."
        if set(self.verdicts.values()) <= {OK, TOO_FEW, SET_ASIDE} and self.failed.empty:
            return "The filter set many readings aside, and shows no other fault."
        return "The filter is not consistent with the data. Make the changes below, or let `tune` find them."

    def __repr__(self) -> str:
        rows = [
            [
                tag,
                *(row[name] for name in _COLUMNS[:3]),
                *("-" if np.isnan(row[name]) else f"{row[name]:z.2f}" for name in _COLUMNS[3:6]),
                "-" if np.isnan(row["whiteness"]) else f"{row['whiteness']:.3f}",
                row["verdict"],
            ]
            for tag, row in self.table.iterrows()
        ]
        ideal = ["(ideal)", "", "", "", "1", "0", "0", f"> {_CHANCE}", ""]
        lines = [
            self.verdict,
            "",
            table(["sensor", *(name.replace("_", " ") for name in _COLUMNS)], [*rows, ideal]),
        ]
        if len(self.failed):
            first = f"the first at time {self.failed.index[0]} ({self.failed.iloc[0]})"
            lines += [
                "",
                paragraph(f"Steps that failed: {len(self.failed)}, {first}. Check the inputs there."),
            ]
        for tag, advice in self.advice.items():
            lines += (
                ["", f"{tag}:", *(textwrap.indent(paragraph(line), "  ") for line in advice)]
                if advice
                else []
            )
        return "\n".join(lines)

    def plot(self, path: PathLike | None = None, *, tags: Sequence[str] | None = None) -> "Figure":
        """For each sensor (by default the first 16): its innovations, their histogram and correlation."""
        return plot_diagnosis(self, path, tags)


def diagnose(
    innovations: pd.DataFrame,
    stds: pd.DataFrame,
    samples: pd.DataFrame,
    failed: pd.Series,
    units: Mapping[str, str],
) -> Diagnosis:
    rows, advice = {}, {}
    samples = samples.mask(pd.Series(samples.index.isin(failed.index), samples.index), axis=0)
    for tag in innovations:
        found = _measure(*(frame[tag].to_numpy() for frame in (innovations, stds, samples)))
        faults = _faults(tag, found, units.get(tag, ""))
        rows[tag] = [*(found[name] for name in _COLUMNS[:-1]), ", ".join(faults) or OK]
        advice[tag] = list(faults.values())
    summary = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="sensor"), _COLUMNS)
    return Diagnosis(summary, advice, innovations / stds.where(stds > 0), failed, units)


def autocorrelation(z: Vector) -> Vector:
    """At lags from one up, counted in the sensor's own samples."""
    centred = z - z.mean()
    lags = range(1, min(LAGS, len(z) // 4) + 1)
    return np.array([centred[k:] @ centred[:-k] for k in lags]) / max(centred @ centred, 1e-300)


def without_outliers(z: Vector) -> Vector:
    """A few wild values would hide all else."""
    if not len(z):
        return z
    scale = max(float(stats.median_abs_deviation(z, scale="normal")), 1.0)
    return z[np.abs(z - np.median(z)) < _OUTLIER * scale]


def plot_diagnosis(diagnosis: Diagnosis, path: PathLike | None, tags: Sequence[str] | None) -> "Figure":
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


def _draw(diagnosis: Diagnosis, tag: str, series: "Axes", histogram: "Axes", lags: "Axes") -> None:
    blue = plotting.COLOURS[0]
    z = diagnosis.normalised[tag].dropna()
    core = without_outliers(z.to_numpy())
    edge = 1.1 * np.abs(core).max(initial=4.0)
    series.set_title(plotting.literal(f"{tag}: {diagnosis.verdicts[tag]}"), loc="left", fontsize=11)
    series.axhspan(-2, 2, label="where 95% should lie", color="0.88", zorder=0)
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
        lags.axhspan(-2 / len(core) ** 0.5, 2 / len(core) ** 0.5, color="0.88", zorder=0)
        lags.bar(np.arange(1, len(lagged) + 1), lagged, color=blue)
    lags.set(ylabel="autocorrelation", ylim=(-1, 1), xticks=range(0, LAGS + 1, 5))
    for panel in (series, histogram, lags):
        panel.spines[["top", "right"]].set_visible(False)
