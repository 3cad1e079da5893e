"""Every Python block in the manual runs, in order, in one namespace for each page."""

import re
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(blocks(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
    pyplot.close("all")


def test_a_stock_reactor_needs_few_added_lines():
    code = blocks(ROOT / "docs" / "reference" / "plant.md")
    estimator, controller = (
        len(next(c for c in code if name in c).splitlines()) for name in ("AGSEKF", "NMPC")
    )
    assert 1 + estimator <= 10
    assert 1 + estimator + controller <= 15
