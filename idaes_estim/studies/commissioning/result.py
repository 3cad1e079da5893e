"""The outcome of a commissioning campaign."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import IO, TYPE_CHECKING, Any

import pandas as pd

from idaes_estim.errors import TagError, suggestion
from idaes_estim.files import PathLike
from idaes_estim.results import html, text
from idaes_estim.results.files import as_text, write_csv
from idaes_estim.results.simulation import Simulation
from idaes_estim.results.text import Table, number, share
from idaes_estim.studies.commissioning import plots
from idaes_estim.studies.commissioning.scores import PASSED
from idaes_estim.studies.commissioning.upsets import Scenario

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


@dataclass(frozen=True, repr=False, eq=False)
class Commissioning:
    """Print it, show it in a notebook, or save it with `to_html`.

    `table` has a row for each scenario, `by_tag` for each scenario and tag, and `runs` holds each
    scenario's simulation. Times are in the flowsheet's unit.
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
        findings = [text.paragraph(f"{name}: {self._account(name)}") for name in self._troubled]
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
            return plots.overview(self, path)
        if scenario not in self.runs:
            raise TagError(f"{scenario!r} is not a scenario. {suggestion(scenario, self.runs)}")
        return plots.course(self, scenario, path, tags)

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

    def _account(self, name: str) -> str:
        row = self.table.loc[name].to_dict()
        tag = row["violation_tag"]
        details = {
            "stopped": f"after {len(self.runs[name].truth)} rows {row['stopped']}",
            "limit broken": f"{tag} by {self._amount(row['violation'], tag)}",
            "wrong but ok": f"{share(row['silent_measured'])} of rows",
            "hidden wrong but ok": f"{share(row['silent_hidden'])} of rows",
            "failed steps": f"{row['failed_steps']} estimates and {row['failed_moves']} moves",
        }
        found = [
            f"{word} ({details[word]})" if word in details else word for word in row["findings"].split(", ")
        ]
        said = f'The status said "{row["first_status"]}".' if row["told"] else "The status said nothing new."
        return f"{', '.join(found)}." + f" {said}" * bool(self.scenarios[name].events)
