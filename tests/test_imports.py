"""Imports point one way, and take nothing that another module or package keeps to itself."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lazygraph"

# What each part may import, besides itself and BASE. A folder in a folder is a part too, if it is named here.
BASE = {"labels", "units", "common", "errors", "report", "rules", "_cpu", "_cuda"}
DATA = {"structures", "convert"}
BUILDER = {"builder", "graph", *DATA}
IO = {
    "io",
    "io.cleanup",
    "io.formats",
    "io.label_choice",
    "io.options",
    "io.sources",
    "io.store",
    "io.tables",
}
USES = {
    **{part: set() for part in BASE},
    "rules": {"structures"},
    "structures": set(),
    "graph": set(),
    "convert": {"structures"},
    "engine": {"structures", "graph"},
    "features": {"structures", "graph", "engine"},
    "transforms": {"graph", *DATA},
    "builder": {"engine", "graph", *DATA},
    "potential": {"builder", "graph"},
    "io.cleanup": DATA,
    "io.store": DATA,
    "io.formats": {"io.cleanup", *DATA},
    "io.label_choice": DATA,
    "io.tables": {"io.formats", "io.label_choice", *DATA},
    "io.options": {"io.formats", "io.label_choice", "structures"},
    "io.sources": {"io.formats", "io.label_choice", "io.tables", "io.store", "io.options", *DATA},
    "io": IO | DATA,
    "adapters": {"features", *BUILDER},
    "training": {"engine", *BUILDER},
    "benchmark": {"alignn", "adapters", "engine", *BUILDER},
    "alignn.conv": {"engine"},
    "alignn": {"alignn.conv", "adapters", "features", "training", "engine", *BUILDER, *IO},
    "alignn.__init__": {"alignn", "alignn.conv", "alignn.runs"},
    "alignn.runs": {"alignn", "alignn.conv", "adapters", "training", "engine", *BUILDER, *IO},
    "cli": {"alignn", "alignn.__init__", "alignn.runs", "benchmark", "engine", *BUILDER, *IO},
    "__init__": {"features", "io", "potential", "training", "transforms", *BUILDER},
    "__main__": {"cli"},
}
# Convenience methods, such as `Structures.save`, import these when they are called.
WHEN_CALLED = {"structures": {"io.store", "convert"}, "graph": {"adapters", "engine"}}
COMPILED = {"_cpu", "_cuda"}


@pytest.fixture(scope="module")
def sources():
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in PACKAGE.rglob("*.py")
    }


def imports_of(module, sources):
    """Yield the module that each import reads, the name that it takes, and whether no function holds it."""
    tree = ast.parse(sources[module])
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    deferred = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        else:
            continue
        for root, *parts in (path.split(".") for path in paths):
            if root == "lazygraph":
                target, name = resolve(parts, sources)
                yield target, name, node not in deferred


def resolve(parts, sources):
    for path, name in ((parts, ""), (parts[:-1], "".join(parts[-1:]))):
        for module in (".".join(path), ".".join([*path, "__init__"])):
            if module in sources or module in COMPILED:
                return module, name
    raise AssertionError(f"lazygraph.{'.'.join(parts)} does not exist")


def part_of(module):
    nested = ".".join(module.split(".")[:2])
    return nested if nested in USES else module.partition(".")[0]


def is_convenience(module, target, is_at_once):
    return not is_at_once and part_of(target) in WHEN_CALLED.get(part_of(module), ())


def faults_in(module, sources):
    part = part_of(module)
    for target, name, is_at_once in imports_of(module, sources):
        if part_of(target) not in {part, *BASE, *USES[part]} and not is_convenience(
            module, target, is_at_once
        ):
            yield f"{module} imports {target}, against the order"
        package, _, leaf = target.rpartition(".")
        if package and leaf.startswith("_") and leaf != "__init__" and not module.startswith(f"{package}."):
            yield f"{module} imports {target}, which is private to {package}"
        if name.startswith("_"):
            yield f"{module} imports {name}, which is private to {target}"


def test_imports_follow_the_order(sources):
    assert [fault for module in sources for fault in faults_in(module, sources)] == []


def in_order(sources):
    """Raises on a circle, also one through an import in a function or under TYPE_CHECKING."""
    needs = {
        module: {
            target
            for target, _, at_once in imports_of(module, sources)
            if not is_convenience(module, target, at_once)
        }
        for module in sources
    }
    return list(TopologicalSorter(needs).static_order())


def test_no_modules_or_parts_import_each_other(sources):
    assert set(in_order(sources)) >= sources.keys()
    assert set(TopologicalSorter({part: used - {part} for part, used in USES.items()}).static_order()) == set(
        USES
    )


@pytest.mark.parametrize("opening", ["if TYPE_CHECKING:", "def f():"])
def test_a_hidden_circle_is_found(sources, opening):
    with pytest.raises(CycleError):
        in_order(sources | {"graph.geometry": f"{opening}\n    from lazygraph.graph.core import Graph"})


def test_no_module_lies_loose_and_each_folder_says_what_it_imports(sources):
    assert {part_of(module) for module in sources} == set(USES) - COMPILED
    for module in sources:
        if module.endswith(".__init__"):
            assert "import" in ast.get_docstring(ast.parse(sources[module])), module


@pytest.mark.parametrize(
    ("module", "code", "fault"),
    [
        ("engine.new", "def f():\n    from lazygraph.io.loading import load", "against the order"),
        ("io.new", "import lazygraph.builder", "against the order"),
        ("io.new", "from lazygraph import GraphBuilder", "against the order"),
        ("io.formats.new", "from lazygraph.io.sources import listing", "against the order"),
        ("structures.core", "from lazygraph.io import store", "against the order"),
        ("alignn.new", "from lazygraph.adapters import _inputs", "private to adapters"),
        ("transforms", "from lazygraph.rules import _check_min_distance", "private to rules"),
    ],
)
def test_a_wrong_import_is_found(module, code, fault, sources):
    [found] = faults_in(module, sources | {module: code})
    assert fault in found
