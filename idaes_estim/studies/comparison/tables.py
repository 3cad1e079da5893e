"""The tables of a comparison."""

from collections.abc import Callable, Mapping

import pandas as pd

from idaes_estim.results import text
from idaes_estim.results.text import Table, number, share

_MOST_REMARKS = 10
_ESTIMATORS_ABREAST = 3


def _interval(row: pd.Series, column: str, digits: int = 3) -> str:
    value, low, high = (number(row[column + end], digits) for end in ("", "_low", "_high"))
    return (
        value if low == "-" or row[column + "_low"] == row[column + "_high"] else f"{value} ({low}, {high})"
    )


def tables(
    summary: pd.DataFrame,
    errors: pd.DataFrame,
    runs: pd.DataFrame,
    baseline: str,
    units: Mapping[str, str],
    most_tags: int | None,
) -> list[Table]:
    labels, count = list(summary.index), len(runs) // len(summary)
    tags = list(errors.loc[labels[0]].index)

    def by_estimator(title: str, cells: dict[str, Callable[[pd.Series], object]], note: str = "") -> Table:
        rows = [[label, *(str(cell(row)) for cell in cells.values())] for label, row in summary.iterrows()]
        return Table(title, ["", *cells], rows, note)

    def by_tag(title: str, cell: Callable[[pd.Series], str], with_units: bool) -> Table:
        rows = [
            [
                f"{tag} ({units[tag]})" if with_units and units.get(tag) else tag,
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
                "NEES": lambda row: number(row["nees"]),
                "coverage": lambda row: share(row["coverage"]),
                "out of bounds": lambda row: share(row["bound_violations"]),
                "failed steps": lambda row: row["failed_steps"],
                "diverged": lambda row: f"{row['diverged']} of {count}",
                "ms/step": lambda row: number(1e3 * row["seconds_per_step"], 2),
            },
            f"MSE ratio is the mean squared error over that of {baseline}, as a geometric mean "
            "over the tags. Brackets hold 95% intervals. Honest error bars have a NEES of 1 and a coverage "
            "of 95%; a larger NEES means that they are too small. Runs that diverged are included.",
        )
    ]
    if "control_cost" in summary:
        cells = {
            "cost per sample": lambda row: _interval(row, "control_cost", 4),
            f"less that of {baseline}": lambda row: _interval(row, "extra_cost", 2),
            "soft bounds broken": lambda row: share(row["limits_broken"]),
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
            by_tag("NEES and coverage", lambda row: f"{number(row['nees'])}, {share(row['coverage'])}", False)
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


def as_plain_text(setup: str, found: list[Table]) -> str:
    parts = [text.paragraph(setup)]
    for title, header, rows, note, wide in found:
        width = _ESTIMATORS_ABREAST if wide else len(header)
        blocks = [
            text.table(["", *header[i : i + width]], [[row[0], *row[i : i + width]] for row in rows])
            for i in range(1, len(header), width)
        ]
        parts.append("\n".join(filter(None, [title, "\n\n".join(blocks), text.paragraph(note)])))
    return "\n\n".join(parts)
