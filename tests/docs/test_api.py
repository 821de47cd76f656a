"""docs/api.md has every public name, with the signature that the code has."""

import ast
import dataclasses
import inspect
import re
from collections import defaultdict
from functools import cached_property, reduce
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from types import FunctionType

import pytest
import torch

from tests.docs.manual import parts_of
from tests.native import ROOT

NEEDS = {"lazygraph.adapters.chgnet": "chgnet", "lazygraph.adapters.matgl": "matgl"}
# Its `__all__` is for `load` and the commands. A user has `load` and `Structures.save`.
INTERNAL = ("lazygraph.io.store", "lazygraph.alignn.conv")
MEMBERS = (FunctionType, classmethod, staticmethod, property, cached_property)
# Torch and ASE call these.
HOOKS = ("forward", "extra_repr", "calculate")


def read_reference():
    """Return module -> name -> its parameters as written, or None without parentheses."""
    modules = defaultdict(dict)
    for token, heading, opens_row in parts_of(ROOT / "docs" / "api.md", "heading_open", "code_inline"):
        if token.tag == "h2":
            entries = modules[heading]
        elif opens_row:
            name, is_called, parameters = token.content.partition("(")
            entries[name] = parameters.removesuffix(")") if is_called else None
    return modules


REFERENCE = read_reference()


@pytest.fixture(params=REFERENCE)
def module(request):
    if request.param in NEEDS and not find_spec(NEEDS[request.param]):
        pytest.skip(f"needs {NEEDS[request.param]}")
    return import_module(request.param)


def public_names(module):
    """Yield what the module exports, and the methods and properties that lazygraph gives its classes."""
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield name
        classes = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("lazygraph")]
        # What an exported base class has is listed under that class.
        inherited = {key for base in classes[1:] if base.__name__ in module.__all__ for key in vars(base)}
        for key, member in chain.from_iterable(vars(base).items() for base in classes):
            if isinstance(member, MEMBERS) and not key.startswith("_") and key not in {*HOOKS, *inherited}:
                yield f"{name}.{key}"


def parameters_of(value):
    """Return each parameter's name, kind and default, or None for a property or an error."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    return [
        (name, parameter.kind, repr(made.get(name, parameter.default)))
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self"
    ]


def test_names_are_the_public_ones(module):
    assert set(REFERENCE[module.__name__]) == set(public_names(module))


def test_signatures_are_those_of_the_code(module):
    for name, written in REFERENCE[module.__name__].items():
        stub = None if written is None else eval(f"lambda {written}: None", vars(module) | {"torch": torch})
        assert parameters_of(stub) == parameters_of(reduce(getattr, name.split("."), module)), name


def test_no_module_exports_more():
    documented = {name for entries in REFERENCE.values() for name in entries}
    documented |= {module.rpartition(".")[2] for module in REFERENCE}
    for path in (ROOT / "lazygraph").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        exports = re.search(r"^__all__.*?= (\[.*?\])", path.read_text("utf-8"), re.MULTILINE | re.DOTALL)
        if exports and module not in INTERNAL:
            assert set(ast.literal_eval(exports[1])) <= documented, module
