"""The outcome of a commissioning campaign."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from idaes_estim.errors import EstimationError, TagError, suggestion
from idaes_estim.results import html, plotting, text
from idaes_estim.results.simulation import Simulation
from idaes_estim.results.text import Table, as_text, number, share, write_csv
from idaes_estim.storage import PathLike
from idaes_estim.studies.commissioning.scores import PASSED
from idaes_estim.studies.commissioning.upsets import NORMAL, Scenario

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KEY = (
    "Violation is the furthest that the true plant went past a limit. Recovery is the time from the upset "
    "until the plant stays near its set points and within its limits or, with no set points, until the "
    "estimates of measured tags stay near the truth. Coverage is the share of estimates within two standard "
    "deviations of the truth, for measured and for hidden tags. Told is the time until a status said "
    "something that it did not without the upset."
)
_FINDINGS_KEY = (
    '"Wrong but ok" means that an estimate was over five standard deviations from the truth while its status '
    "was a plain ok."
)
_PANELS = 4


@dataclass(frozen=True, repr=False, eq=False)
class Commissioning:
    """How a loop held in `commission`. Print it, show it in a notebook, or save it with `to_html`.

    `table` has a row for each scenario, `by_tag` for each scenario and tag, and `runs` holds each
    scenario's simulation. Times are in the flowsheet's unit.

    Example::

        report = ie.commission(m.fs.plant, estimator=m.fs.estimator, controller=m.fs.nmpc)
        print(report.passed, report.table["findings"])
    """

    table: pd.DataFrame
    by_tag: pd.DataFrame
    runs: Mapping[str, Simulation]
    scenarios: Mapping[str, Scenario]
    setup: str
    units: Mapping[str, str]

    @property
    def passed(self) -> bool:
        """Whether no scenario has a finding."""
        return bool((self.table["findings"] == PASSED).all())

    def __repr__(self) -> str:
        parts = [text.paragraph(self.setup), text.table(*self._overview()[1:3]), text.paragraph(_KEY)]
        findings = [
            text.paragraph(f"{name}: {self._account(name)} {self._events(name)}") for name in self._troubled
        ]
        if findings:
            parts.append("\n".join(["Findings", *findings, text.paragraph(_FINDINGS_KEY)]))
        return "\n\n".join([*parts, self._verdict])

    def _repr_html_(self) -> str:
        return html.fragment(self._summary())

    def plot(
        self, path: PathLike | None = None, *, scenario: str | None = None, tags: Sequence[str] | None = None
    ) -> "Figure":
        """All scenarios side by side, or the course of one `scenario`. Saved to `path` if one is given."""
        if scenario is None:
            return overview(self, path)
        if scenario not in self.runs:
            raise TagError(f"{scenario!r} is not a scenario. {suggestion(scenario, self.runs)}")
        return course(self, scenario, path, tags)

    def to_html(self, path: PathLike | None = None) -> str | None:
        """Write a report that needs no other file and no network, or else return its text."""
        parts = [*self._summary(), html.picture("All scenarios", self.plot)]
        for name in dict.fromkeys([*self._troubled, *self.runs]):
            if len(self.runs[name].truth):
                parts.append(html.picture(name, partial(self.plot, scenario=name)))
                parts.append(html.paragraph(f"{self._events(name)} Outcome: {self._account(name)}"))
        return html.write_page(html.page("Commissioning report", parts), path)

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write `table`, or else return the text."""
        table = self.table.map(lambda cell: as_text(cell) if isinstance(cell, str) else cell)
        return write_csv(table.rename(index=as_text), path)

    @property
    def _troubled(self) -> list[str]:
        return list(self.table.index[self.table["findings"] != PASSED])

    @property
    def _verdict(self) -> str:
        return f"{len(self.table) - len(self._troubled)} of {len(self.table)} scenarios passed."

    def _summary(self) -> list[str]:
        parts = [html.paragraph(self._verdict), html.paragraph(self.setup), html.table(self._overview())]
        if rows := [[name, self._account(name)] for name in self._troubled]:
            parts.append(html.table(Table("Findings", ["", "what happened"], rows, _FINDINGS_KEY)))
        return parts

    def _amount(self, value: float, tag: str) -> str:
        return f"{number(value)} {self.units.get(tag, '')}".rstrip()

    def _time(self, value: float, otherwise: str) -> str:
        return f"{value:.4g} {self.units['time']}".rstrip() if value < inf else otherwise

    def _overview(self) -> Table:
        def worst(row: pd.Series, column: str) -> str:
            tag = row[f"{column}_tag"]
            return f"{tag} {self._amount(row[column], tag)}" if tag else "0" * int(row[column] == 0)

        rows = [
            [
                str(name),
                worst(row, "violation"),
                worst(row, "deviation"),
                self._time(row["recovery_time"], "never"),
                f"{share(row['coverage_measured'])}, {share(row['coverage_hidden'])}",
                self._time(row["told_after"], "no"),
                PASSED if row["findings"] == PASSED else "FINDING",
            ]
            for name, row in self.table.iterrows()
        ]
        header = ["", "violation", "off set point", "recovery", "coverage", "told", ""]
        return Table("Scenarios", header, rows, _KEY)

    def _events(self, name: str) -> str:
        events = [
            f"{event} at row {event.rows[0]}" + f" to {event.rows[-1]}" * (len(event.rows) > 1)
            for event in self.scenarios[name].events
        ]
        return f"Upsets: {'; '.join(events) or 'none'}."

    def _silent_errors(self, name: str, group: str) -> str:
        """How often the "measured" or the "hidden" tags were wrong but ok, and which was furthest off."""
        estimates, silent = self.runs[name].estimates, self.table[f"silent_{group}"][name]
        if estimates is None or not silent > 0:
            return ""
        errors = self.by_tag["worst_error"][name]
        errors = errors[errors.index.isin(estimates.samples.columns) == (group == "measured")]
        return f"{share(silent)} of rows, worst in {errors.idxmax()}"

    def _account(self, name: str) -> str:
        row = self.table.loc[name].to_dict()
        tag = row["violation_tag"]
        details = {
            "stopped": f"after {len(self.runs[name].truth)} rows {row['stopped']}",
            "limit broken": f"{tag} by {self._amount(row['violation'], tag)}",
            "wrong but ok": self._silent_errors(name, "measured"),
            "hidden wrong but ok": self._silent_errors(name, "hidden"),
            "failed steps": f"{row['failed_steps']} estimates and {row['failed_moves']} moves",
        }
        found = [
            f"{word} ({details[word]})" if word in details else word for word in row["findings"].split(", ")
        ]
        said = f'The status said "{row["first_status"]}".' if row["told"] else "The status said nothing new."
        return f"{', '.join(found)}." + f" {said}" * bool(self.scenarios[name].events)


def overview(report: Commissioning, path: PathLike | None) -> "Figure":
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


def course(report: Commissioning, name: str, path: PathLike | None, tags: Sequence[str] | None) -> "Figure":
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
            along_the_top: dict[str, Any] = {
                "transform": panel.get_xaxis_transform(),
                "color": plotting.COLOURS[1],
            }
            panel.plot(remarked, np.full(len(remarked), 0.97), "|", label="remark", **along_the_top)
    return plotting.finish(figure, path)


def _telling_tags(report: Commissioning, name: str) -> list[str]:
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
