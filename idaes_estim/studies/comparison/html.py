"""A comparison as plain text and as HTML."""

import base64
import math
from collections.abc import Callable
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from idaes_estim.results import text

if TYPE_CHECKING:
    from idaes_estim.studies.comparison.result import Comparison

_MOST_REMARKS = 10
# On a screen. The report and `errors` have every tag.
_MOST_TAGS = 30
_ESTIMATORS_ABREAST = 3

_STYLE = """
body {font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 72rem;
      margin: 2rem auto; padding: 0 1rem}
h3 {margin: 2rem 0 .4rem} img {max-width: 100%} small {color: #555} p {max-width: 52rem}
table {border-collapse: collapse; font-variant-numeric: tabular-nums}
th, td {padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top}
thead th {border-bottom: 2px solid #888; vertical-align: bottom}
"""
_CAPTIONS = {
    "open loop": "The first run: estimates and truth",
    "closed loop": "The first run: the true plant under each estimator",
    "log": "Estimates, and the readings that were withheld",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    by_estimator: bool = False  # Whether it has a column for each.


def _number(value: float, digits: int = 3) -> str:
    if math.isnan(value) or value == 0:
        return "0" if value == 0 else "-"
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e6 else f"{value:#.{digits}g}".rstrip(".")


def _interval(row: Any, column: str, digits: int = 3) -> str:
    value, low, high = (_number(row[column + end], digits) for end in ("", "_low", "_high"))
    return (
        value if low == "-" or row[column + "_low"] == row[column + "_high"] else f"{value} ({low}, {high})"
    )


def _share(value: float) -> str:
    return "-" if math.isnan(value) else "<0.1%" if 0 < value < 1e-3 else f"{value:.1%}"


def tables(comparison: "Comparison", most_tags: int | None) -> list[Table]:
    summary, errors, runs = comparison.summary, comparison.errors, comparison.runs
    labels, count = list(summary.index), len(runs) // len(summary)
    tags = list(errors.loc[labels[0]].index)

    def by_estimator(title: str, cells: dict[str, Callable[[Any], object]], note: str = "") -> Table:
        rows = [[label, *(str(cell(row)) for cell in cells.values())] for label, row in summary.iterrows()]
        return Table(title, ["", *cells], rows, note)

    def by_tag(title: str, cell: Callable[[Any], str], with_units: bool) -> Table:
        units = comparison.units if with_units else {}
        rows = [
            [
                f"{tag} ({units[tag]})" if units.get(tag) else tag,
                *(cell(errors.loc[label, tag]) for label in labels),
            ]
            for tag in tags[:most_tags]
        ]
        left = len(tags) - len(rows)
        return Table(title, ["", *labels], rows, f"The HTML report has {left} more tags." * (left > 0), True)

    found = [
        by_estimator(
            "Overall",
            {
                "MSE ratio": lambda row: _interval(row, "mse_ratio"),
                "NEES": lambda row: _number(row["nees"]),
                "coverage": lambda row: _share(row["coverage"]),
                "out of bounds": lambda row: _share(row["bound_violations"]),
                "failed steps": lambda row: row["failed_steps"],
                "diverged": lambda row: f"{row['diverged']} of {count}",
                "ms/step": lambda row: _number(1e3 * row["seconds_per_step"], 2),
            },
            f"MSE ratio is the mean squared error over that of {comparison.baseline}, as a geometric mean "
            "over the tags. Brackets hold 95% intervals. Honest error bars have a NEES of 1 and a coverage "
            "of 95%; a larger NEES means that they are too small. Runs that diverged are included.",
        )
    ]
    if "control_cost" in summary:
        cells = {
            "cost per sample": lambda row: _interval(row, "control_cost", 4),
            f"less that of {comparison.baseline}": lambda row: _interval(row, "extra_cost", 2),
            "soft bounds broken": lambda row: _share(row["limits_broken"]),
            "failed moves": lambda row: row["failed_moves"],
        }
        found.append(
            by_estimator("Control", cells, "The controller's objective and bounds, on the true plant.")
        )
    found += [
        by_estimator(
            "What each was told",
            {
                "sensor noise": lambda row: row["sensor_noise"],
                "process noise": lambda row: row["process_noise"],
                "bounds": lambda row: row["bounds"],
                "screened": lambda row: row["screened"],
                "set aside": lambda row: row["set_aside"],
            },
        ),
        by_tag("Root mean square error", lambda row: _interval(row, "rmse"), True),
    ]
    if most_tags is None:
        found.append(
            by_tag(
                "NEES and coverage", lambda row: f"{_number(row['nees'])}, {_share(row['coverage'])}", False
            )
        )
    troubled = runs[runs["remark"] != ""].sort_values("diverged", ascending=False, kind="stable")
    if len(troubled):
        shown = troubled.groupby("estimator", sort=False).head(max(_MOST_REMARKS // len(labels), 2))
        rows = [[label, str(run), remark] for (label, run), remark in shown["remark"].items()]
        more = f"`runs` has {len(troubled) - len(shown)} more." * (len(troubled) > len(shown))
        found.append(
            Table("Runs that diverged or had failed steps", ["", "run", "what happened"], rows, more)
        )
    return found


def as_plain_text(comparison: "Comparison") -> str:
    parts = [text.paragraph(comparison.setup)]
    for title, header, rows, note, by_estimator in tables(comparison, _MOST_TAGS):
        width = _ESTIMATORS_ABREAST if by_estimator else len(header)
        blocks = [
            text.table(["", *header[i : i + width]], [[row[0], *row[i : i + width]] for row in rows])
            for i in range(1, len(header), width)
        ]
        parts.append("\n".join(filter(None, [title, "\n\n".join(blocks), text.paragraph(note)])))
    return "\n\n".join(parts)


def _cell(content: str) -> str:
    value, bracket, interval = escape(content).partition(" (")
    if bracket and value[-1:].isdigit() and interval.endswith(")"):
        return f'<td style="white-space: nowrap">{value}<br><small>({interval}</small></td>'
    return f"<td>{escape(content)}</td>"


def _html(table: Table) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in table.header)
    body = "\n".join(
        f"<tr><th>{escape(row[0])}</th>{''.join(map(_cell, row[1:]))}</tr>" for row in table.rows
    )
    table_tag = f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>"
    note = f"<p><small>{escape(table.note)}</small></p>" if table.note else ""
    return f'<h3>{escape(table.title)}</h3>\n<div style="overflow-x: auto">{table_tag}</div>{note}'


def as_fragment(comparison: "Comparison") -> str:
    parts = [f"<p>{escape(comparison.setup)}</p>", *map(_html, tables(comparison, _MOST_TAGS))]
    # Those classes keep Jupyter and Sphinx from reading text between dollar signs as a formula.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def _picture(title: str, plot: Callable[[Path], object]) -> str:
    with TemporaryDirectory() as folder:
        plot(path := Path(folder) / "plot.png")
        data = base64.b64encode(path.read_bytes()).decode()
    return f'<h3>{title}</h3>\n<img alt="{title}" src="data:image/png;base64,{data}">'


def as_page(comparison: "Comparison") -> str:
    parts = list(map(_html, tables(comparison, None)))
    parts.insert(
        3 if "control_cost" in comparison.summary else 2, _picture("Accuracy against cost", comparison.plot)
    )
    if comparison.traces:
        parts.append(_picture(_CAPTIONS[comparison.mode], comparison.plot_run))
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Estimators compared</title><style>{_STYLE}</style></head><body>",
            f"<h1>Estimators compared</h1><p>{escape(comparison.setup)}</p>",
            *parts,
            "</body></html>\n",
        ]
    )
