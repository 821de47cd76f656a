"""Imports point one way, and take nothing that another module or package keeps to itself."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lazygraph"

# What each part may import, besides itself and the data types, which are the modules not named here.
USES = {
    "engine": set(),
    "io": set(),
    "transforms": set(),
    "features": {"engine"},
    "builder": {"engine"},
    "adapters": {"builder"},
    "training": {"builder", "engine"},
    "benchmark": {"builder", "engine"},
    "alignn": {"adapters", "training", "builder", "engine", "io"},
    "cli": {"alignn", "benchmark", "builder", "engine", "io"},
    "__init__": {"builder", "features", "io", "training", "transforms"},
    "__main__": {"cli"},
}
# Convenience methods, such as `Structures.save`, import these when they are called.
WHEN_CALLED = {"structures": {"io"}, "graph": {"adapters"}}
COMPILED = {"_cpu", "_cuda"}


@pytest.fixture(scope="module")
def sources():
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in PACKAGE.rglob("*.py")
    }


def imports_of(module, sources):
    """Yield the module that each import reads, the name that it takes, and whether it runs at once."""
    tree = ast.parse(sources[module])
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
                yield target, name, node in tree.body


def resolve(parts, sources):
    for path, name in ((parts, ""), (parts[:-1], "".join(parts[-1:]))):
        for module in (".".join(path), ".".join([*path, "__init__"])):
            if module in sources or module in COMPILED:
                return module, name
    raise AssertionError(f"lazygraph.{'.'.join(parts)} does not exist")


def faults_in(module, sources):
    part = module.partition(".")[0]
    for target, name, is_at_once in imports_of(module, sources):
        other = target.partition(".")[0]
        allowed = {part, *USES.get(part, ()), *(() if is_at_once else WHEN_CALLED.get(part, ()))}
        if other in USES and other not in allowed:
            yield f"{module} imports {target}, against the order"
        package, _, leaf = target.rpartition(".")
        if package and leaf.startswith("_") and leaf != "__init__" and not module.startswith(f"{package}."):
            yield f"{module} imports {target}, which is private to {package}"
        # The data types share what users must not see.
        if name.startswith("_") and part in USES:
            yield f"{module} imports {name}, which is private to {target}"


def test_imports_follow_the_order(sources):
    assert [fault for module in sources for fault in faults_in(module, sources)] == []


def test_no_modules_import_each_other(sources):
    at_once = {
        module: {target for target, _, is_at_once in imports_of(module, sources) if is_at_once}
        for module in sources
    }
    assert set(TopologicalSorter(at_once).static_order()) >= sources.keys()


@pytest.mark.parametrize(
    ("module", "code", "fault"),
    [
        ("engine.new", "def f():\n    from lazygraph.io.loading import load", "against the order"),
        ("io.new", "import lazygraph.builder", "against the order"),
        ("io.new", "from lazygraph import GraphBuilder", "against the order"),
        ("structures", "from lazygraph.io import store", "against the order"),
        ("alignn.new", "from lazygraph.adapters import _inputs", "private to adapters"),
        ("transforms", "from lazygraph.rules import _check_min_distance", "private to rules"),
    ],
)
def test_a_wrong_import_is_found(module, code, fault, sources):
    [found] = faults_in(module, sources | {module: code})
    assert fault in found
