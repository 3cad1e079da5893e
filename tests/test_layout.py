import ast
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "idaes_estim"
# Each folder may import from those in earlier rows, and from the modules at the top of the package.
ROWS = [
    ["distributions"],
    ["logs"],
    ["properties"],
    ["model"],
    ["compiler"],
    ["uncertainty"],
    ["solvers"],
    ["horizon"],
    ["estimators"],
    ["runtime"],
    ["control"],
    ["results"],
    ["blocks"],
    ["studies"],
    ["identification", "lox", "live"],
    ["cli"],
]
RANK = {folder: rank for rank, row in enumerate(ROWS) for folder in row}
KNOW_PYOMO = {"properties", "compiler", "solvers", "horizon", "blocks"}


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path, [*node.module.split("."), alias.name]) for alias in node.names)


def test_every_folder_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"flowsheets"} <= set(RANK)


@pytest.mark.parametrize("folder", RANK)
def test_imports_run_one_way(folder):
    for path, (top, *rest) in imports(PACKAGE / folder):
        if top == "idaes_estim" and rest and rest[0] in RANK:
            assert rest[0] == folder or RANK[rest[0]] < RANK[folder], f"{path} imports {rest[0]}"
        assert top not in ("pyomo", "idaes") or folder in KNOW_PYOMO, f"{path} imports {top}"


def test_flowsheets_use_only_the_public_interface():
    for path, name in imports(ROOT / "flowsheets"):
        assert name[0] != "idaes_estim" or len(name) == 1, f"{path} imports {'.'.join(name)}"


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("__init__.py")}
    found |= {
        ".".join(("idaes_estim", *path.parent.relative_to(ROOT).parts))
        for path in (ROOT / "flowsheets").rglob("__init__.py")
    }
    assert set(listed) == found
