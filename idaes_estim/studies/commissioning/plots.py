"""The plots of a commissioning campaign."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from idaes_estim.errors import EstimationError
from idaes_estim.files import PathLike
from idaes_estim.results import plotting
from idaes_estim.studies.commissioning.scores import PASSED
from idaes_estim.studies.commissioning.upsets import NORMAL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from idaes_estim.studies.commissioning.result import Commissioning

_PANELS = 4


def overview(report: "Commissioning", path: PathLike | None) -> "Figure":
    table, unit = report.table, report.units["time"]
    figure = plotting.new_figure(path, figsize=(10.5, 1.4 + 0.26 * len(table)))
    recovery, coverage = figure.subplots(1, 2, sharey=True)
    places, times = np.arange(len(table)), table["recovery_time"].to_numpy()
    longest = 1.15 * (times[np.isfinite(times)].max(initial=0.0) or 1.0)
    passed = (table["findings"] == PASSED).to_numpy()
    for chosen, colour, name in (
        (passed, plotting.COLOURS[0], PASSED),
        (~passed, plotting.COLOURS[1], "finding"),
    ):
        if chosen.any():
            recovery.barh(places[chosen], np.minimum(times, longest)[chosen], color=colour, label=name)
    for place in places[np.isinf(times)]:
        recovery.text(longest, place, "never ", ha="right", va="center", color="white")
    recovery.set_yticks(places, [plotting.literal(name) for name in table.index])
    for tick, good in zip(recovery.get_yticklabels(), passed, strict=True):
        tick.set_color("black" if good else plotting.COLOURS[1])
    recovery.set(
        xlabel="time to recover" + f" ({unit})" * bool(unit), xlim=(0, longest), ylim=(len(table), -1)
    )
    for group, marker, colour in (("measured", "o", "black"), ("hidden", "x", plotting.COLOURS[2])):
        if (shares := 100 * table[f"coverage_{group}"]).notna().any():
            coverage.plot(shares.to_numpy(), places, marker, color=colour, label=f"{group} tags")
    coverage.axvline(95, color="0.6", linewidth=0.8, zorder=0)
    coverage.set(xlabel="estimates within 2σ of the truth (%)", xlim=(-3, 103))
    for panel in (recovery, coverage):
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return plotting.finish(figure, path)


def course(report: "Commissioning", name: str, path: PathLike | None, tags: Sequence[str] | None) -> "Figure":
    """The run, with the normal run's truth, the time of the upset, and the rows whose status had a remark."""
    run, normal, events = report.runs[name], report.runs[NORMAL].truth, report.scenarios[name].events
    if not len(run.truth):
        raise EstimationError(f"{name} stopped before its first row, so there is nothing to plot.")
    figure, panels = run.draw(path, _telling_tags(report, name) if tags is None else tags)
    index = run.truth.index
    statuses = [part.status for part in (run.estimates, run.control) if part is not None]
    remarked = index[np.any([(status != "ok").to_numpy() for status in statuses], axis=0)]
    for tag, panel in panels.items():
        if tag in run.inputs and not run.truth[tag].equals(run.log[tag]):
            shown, name = (run.log, "commanded") if run.estimates is None else (run.truth, "applied")
            panel.step(index, shown[tag].to_numpy(), where="post", color=plotting.COLOURS[3], label=name)
            both = np.append(run.truth[tag], run.log[tag])
            low, high = panel.get_ylim()
            panel.set_ylim(
                min(low, both.min() - np.ptp(both) / 20), max(high, both.max() + np.ptp(both) / 20)
            )
        if events and tag in normal and tag not in run.inputs:
            panel.plot(normal.index, normal[tag].to_numpy(), color="0.6", linewidth=0.8, label="normal run")
        if events and events[0].rows[0] < len(index):
            first, last = index[events[0].rows[0]], index[min(events[0].rows[-1] + 1, len(index) - 1)]
            panel.axvspan(first, last, color=plotting.COLOURS[4], alpha=0.12, linewidth=0, label="upset")
        if len(remarked):
            along_the_top = {"transform": panel.get_xaxis_transform(), "color": plotting.COLOURS[1]}
            panel.plot(remarked, np.full(len(remarked), 0.97), "|", label="remark", **along_the_top)
    return plotting.finish(figure, path)


def _telling_tags(report: "Commissioning", name: str) -> list[str]:
    run, row = report.runs[name], report.table.loc[name]
    known = list(run.truth if run.estimates is None else run.estimates.mean)
    errors = report.by_tag["worst_error"].get(name)
    worst = [] if errors is None else list(errors.dropna().sort_values(ascending=False).index)
    upset = [event.tag for event in report.scenarios[name].events]
    wanted = [*upset[:1], row["violation_tag"], row["deviation_tag"], *worst, *known]
    outputs = [tag for tag in dict.fromkeys(wanted) if tag in known and tag not in run.inputs]
    inputs = [tag for tag in dict.fromkeys([*upset, *run.inputs]) if tag in known and tag in run.inputs]
    chosen = outputs[: _PANELS - bool(inputs)]
    return chosen + inputs[: _PANELS - len(chosen)]
