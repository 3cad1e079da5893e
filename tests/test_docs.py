"""Every Python block in the manual runs, in order, in one namespace for each page.

A block whose first line is a file's name, such as `# reactor.py`, is saved as that file instead.
With `IDAES_ESTIM_DRAW=1`, the plots that the pages make replace those in docs/images.
"""

import importlib
import inspect
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot
from PIL import Image

import idaes_estim as ie

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
SCREENSHOTS = {"live-page.png"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def links(page):
    found = re.findall(r"\]\(([^)#\s]+)", page.read_text(encoding="utf-8"))
    return [(page.parent / link).resolve() for link in found if "://" not in link]


def keep_small_copy(plot):
    with Image.open(plot) as image:
        small = image.convert("RGB")
    small.thumbnail((1000, 1000), Image.Resampling.LANCZOS)
    small.quantize(128, Image.Quantize.FASTOCTREE).save(IMAGES / plot.name, optimize=True)


ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in ALL_PAGES if blocks(page)]
BLOCKS = [name for name in ie.__all__ if hasattr(getattr(ie, name), "_ComponentDataClass")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}".lstrip("."))
def test_page_runs_and_makes_its_plots(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for data in page.parent.glob("*.csv"):
        shutil.copy(data, tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for number, code in enumerate(blocks(page), 1):
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code, encoding="utf-8")
                importlib.invalidate_caches()
            else:
                exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
    finally:
        pyplot.close("all")
        for module in tmp_path.glob("*.py"):
            sys.modules.pop(module.stem, None)
    for name in {link.name for link in links(page) if link.suffix == ".png"} - SCREENSHOTS:
        assert (tmp_path / name).exists(), f"{page.name} shows {name}, which its code does not make"
        if os.environ.get("IDAES_ESTIM_DRAW"):
            keep_small_copy(tmp_path / name)


def test_links_lead_to_files():
    assert [(page.name, link) for page in ALL_PAGES for link in links(page) if not link.exists()] == []


def test_links_lead_to_headings():
    broken = []
    for page in ALL_PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:\s]*)#([^)\s]+)\)", page.read_text(encoding="utf-8")):
            text = (page.parent / (file or page.name)).read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            if anchor not in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_a_stock_reactor_needs_few_added_lines():
    code = blocks(ROOT / "docs" / "guides" / "own-flowsheet.md")
    estimator, controller = (
        len(next(c for c in code if name in c).splitlines()) for name in ("AGSEKF", "NMPC")
    )
    assert 1 + estimator <= 10
    assert 1 + estimator + controller <= 15


def test_results_are_public():
    results = "Estimate Estimates Move Simulation Tuning Commissioning Comparison Report Diagnosis"
    assert all(getattr(ie, name).__name__ == name for name in results.split())


@pytest.mark.parametrize("name", ie.__all__)
def test_public_name_has_a_docstring_with_its_options_and_an_example(name):
    public = getattr(ie, name)
    text = inspect.cleandoc(public.__doc__)
    assert text.splitlines()[0].endswith(".")
    assert "Example::" in text or ">>> " in text
    if inspect.isfunction(public):
        options = inspect.signature(public).parameters
        assert [option for option in options if not re.search(rf"\b{option}\b", text)] == []
    reference = (ROOT / "docs" / "reference" / "interface.md").read_text(encoding="utf-8")
    assert re.search(rf":: idaes_estim\.{name}\b", reference)


@pytest.mark.parametrize("name", BLOCKS)
def test_help_on_a_block_says_what_it_is_and_gives_each_default(name):
    block = getattr(ie, name)
    data, text = block._ComponentDataClass, block.__doc__
    assert text.splitlines()[0] == data.__doc__.splitlines()[0] and "idx_map" not in text
    listed = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", text.partition("Example::")[0], re.MULTILINE))
    assert set(listed) == set(data.CONFIG) - set(data.REFUSED_OPTIONS)
    assert all("default" in about or "Required" in about for about in listed.values())
    assert all(getattr(data, method).__doc__ for method in data.USER_METHODS)


def test_help_on_the_ekf():
    assert "`forecast`" in ie.EKF.__doc__
    assert ie.EKF.__doc__.startswith("The extended Kalman filter")
    assert "reach back. By default 5000." in ie.EKF.__doc__
