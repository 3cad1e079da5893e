import ast
import tomllib
from graphlib import TopologicalSorter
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
# Elsewhere, only a file that is a block or a Pyomo problem.
PYOMO_FILES = {"block.py", "problem.py"}


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level or folder.name == "flowsheets", (
                    f"{path} has a relative import, which would escape these checks"
                )
                yield from ((path, [*(node.module or "").split("."), alias.name]) for alias in node.names)


def test_every_folder_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(RANK)


@pytest.mark.parametrize("folder", RANK)
def test_imports_run_one_way(folder):
    for path, (top, *rest) in imports(PACKAGE / folder):
        if top == "idaes_estim" and rest and rest[0] in RANK:
            assert rest[0] == folder or RANK[rest[0]] < RANK[folder], f"{path} imports {rest[0]}"
        if top in ("pyomo", "idaes"):
            assert folder in KNOW_PYOMO or path.name in PYOMO_FILES, f"{path} imports {top}"


def test_the_modules_at_the_top_import_no_folder():
    for path, (top, *rest) in imports(PACKAGE):
        if path.parent == PACKAGE and path.stem != "__init__" and top == "idaes_estim":
            assert rest[0] not in RANK, f"{path} imports {rest[0]}"


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    needs = {}
    for path, name in imports(PACKAGE):
        prefixes = (ROOT.joinpath(*name[:count]) for count in range(len(name), 0, -1))
        files = (file for prefix in prefixes for file in (prefix.with_suffix(".py"), prefix / "__init__.py"))
        if name[0] == "idaes_estim":
            needs.setdefault(path, set()).add(next(file for file in files if file.exists()))
    assert len(needs) > 100
    TopologicalSorter(needs).prepare()


def test_no_file_only_passes_on_the_names_of_another():
    for path in PACKAGE.rglob("[!_]*.py"):
        body = ast.parse(path.read_text(encoding="utf-8")).body
        own = [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr)]
        aliases = [node for node in own if isinstance(getattr(node, "value", None), ast.Name | ast.Attribute)]
        assert len(own) > len(aliases), f"{path} defines nothing"
        assert not any(getattr(node, "name", "") == "__getattr__" for node in own), path


def test_flowsheets_use_only_the_public_interface():
    for path, name in imports(ROOT / "flowsheets"):
        assert name[0] != "idaes_estim" or len(name) == 1, f"{path} imports {'.'.join(name)}"


def test_the_quick_tests_exist():
    for line in (ROOT / "tests" / "quick.txt").read_text().split():
        file, _, name = line.partition("[")[0].partition("::")
        assert f"def {name}" + "(" * bool(name) in (ROOT / file).read_text(encoding="utf-8"), line


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("__init__.py")}
    found |= {
        ".".join(("idaes_estim", *path.parent.relative_to(ROOT).parts))
        for path in (ROOT / "flowsheets").rglob("__init__.py")
    }
    assert set(listed) == found
