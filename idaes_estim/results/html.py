"""The parts of a report in HTML, which needs no other file and no network."""

import base64
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

from idaes_estim.results.text import Table
from idaes_estim.storage import PathLike, replacing

_STYLE = """
body {font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 72rem;
      margin: 2rem auto; padding: 0 1rem}
h3 {margin: 2rem 0 .4rem} img {max-width: 100%} small {color: #555} p {max-width: 52rem}
table {border-collapse: collapse; font-variant-numeric: tabular-nums}
th, td {padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top}
thead th {border-bottom: 2px solid #888; vertical-align: bottom}
"""


def paragraph(content: str) -> str:
    return f"<p>{escape(content)}</p>"


def _cell(content: str) -> str:
    value, bracket, interval = escape(content).partition(" (")
    if bracket and value[-1:].isdigit() and interval.endswith(")"):
        return f'<td style="white-space: nowrap">{value}<br><small>({interval}</small></td>'
    return f"<td>{escape(content)}</td>"


def table(content: Table) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in content.header)
    body = "\n".join(
        f"<tr><th>{escape(row[0])}</th>{''.join(map(_cell, row[1:]))}</tr>" for row in content.rows
    )
    table_tag = f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>"
    note = f"<p><small>{escape(content.note)}</small></p>" if content.note else ""
    return f'<h3>{escape(content.title)}</h3>\n<div style="overflow-x: auto">{table_tag}</div>{note}'


def picture(title: str, plot: Callable[[Path], object]) -> str:
    """`plot` saves a figure to the path that it is given."""
    with TemporaryDirectory() as folder:
        plot(path := Path(folder) / "plot.png")
        data = base64.b64encode(path.read_bytes()).decode()
    return f'<h3>{escape(title)}</h3>\n<img alt="{escape(title)}" src="data:image/png;base64,{data}">'


def fragment(parts: Iterable[str]) -> str:
    """For a notebook."""
    # Those classes keep Jupyter and Sphinx from reading text between dollar signs as a formula.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def page(title: str, parts: Iterable[str]) -> str:
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{escape(title)}</h1>",
            *parts,
            "</body></html>\n",
        ]
    )


def write_page(content: str, path: PathLike | None) -> str | None:
    """To a path, or else returned as text."""
    if path is None:
        return content
    with replacing(path) as stream:
        stream.write(content.encode())
    return None
