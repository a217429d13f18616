"""Imports point down the table in docs/architecture.md, also those inside functions and those only for types."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import halfstep

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
ENTRY_POINTS = {"__init__", "__main__"}
HOMES = {
    "llvmlite": ("halfstep.backends.cpu.",),
    "triton": ("halfstep.backends.cuda.",),
    "torch": ("halfstep.backends.cuda.", "halfstep.dynamo.", "halfstep.frontend.", "halfstep.tensorrt."),
    "onnxruntime": ("halfstep.ops.onnxruntime.",),
    "onnx_ir": ("halfstep.ir.", "halfstep.passes.", "halfstep.frontend."),
    "ray": ("halfstep.cluster.",),
    "typer": ("halfstep.cli.",),
    "jinja2": ("halfstep.report.html.",),
}


def documented_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Under `src/halfstep`")[2].partition("\n\n")[0]
    return [name for row in table.splitlines() for name in re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1])]


@cache
def imports():
    """For each module, the modules that it imports anywhere. `halfstep.build` counts as the module that has it."""
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names} - {"halfstep"}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "halfstep":
                found[module] |= {getattr(halfstep, node.attr).__module__} if node.attr in halfstep.__all__ else set()
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                found[module] |= {name if name in paths else node.module for name in names}
    return found


def part(module):
    """The row of the table that a module of ours belongs to."""
    return [*module.split("."), "__init__"][1]


def test_the_table_lists_every_folder_and_module():
    assert sorted(documented_order()) == sorted({part(module) for module in imports()} - ENTRY_POINTS)


def test_imports_point_down_the_table():
    order = ["__main__", "__init__", *documented_order()]
    upward = [
        f"{module} imports {name}"
        for module, names in imports().items()
        for name in names
        if name.split(".")[0] == "halfstep" and order.index(part(name)) < order.index(part(module))
    ]
    assert upward == []


def test_no_modules_import_each_other():
    TopologicalSorter(imports()).prepare()


@pytest.mark.parametrize("library", HOMES)
def test_a_library_stays_in_its_folder(library):
    users = [module for module, names in imports().items() if library in {name.split(".")[0] for name in names}]
    assert users
    assert [module for module in users if not module.startswith(HOMES[library])] == []
