"""`Graph` as a pytree, which `torch.export`, `make_fx` and `tree_map` take apart into its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from lazygraph.common.torch_versions import HAS_PYTREE_KEYS, is_recording
from lazygraph.graph.core import DECLARED, Graph, ReducedGraph, assemble

_NO_LEAVES = ("ids", "tags", "_recipe", "_label_dtype", "_is_deferred", "_is_recomputed", "_check_status")


@dataclass(frozen=True)
class _Context:
    """All of a graph but its tensors. Equal contexts fit one traced program, so ids and tags do not count."""

    names: tuple[str, ...]  # of the tensors, and of the dicts of them
    constants: str  # a user's other fields, which a trace takes for fixed
    rest: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


def register() -> None:
    _register(Graph)
    _register(ReducedGraph)


def _register(kind: type[Graph]) -> None:
    options: dict[str, Any] = {
        "serialized_type_name": f"lazygraph.{kind.__name__}",
        "to_dumpable_context": lambda context: [context.names, context.constants],
        "from_dumpable_context": lambda dumped: _Context(tuple(dumped[0]), dumped[1]),
    }
    if HAS_PYTREE_KEYS:
        options["flatten_with_keys_fn"] = _flatten_with_keys
    pytree.register_pytree_node(kind, _flatten, partial(_unflatten, is_reduced=kind._is_reduced), **options)
    fx_pytree.register_pytree_flatten_spec(
        kind, lambda graph, spec: [getattr(graph, name) for name in spec.context.names]
    )


def _flatten(graph: Graph) -> tuple[list[Any], _Context]:
    fields = graph._fields()
    # In a fixed order, as each back end and tool sets the fields in its own.
    extras = sorted(name for name in fields if name not in DECLARED)
    names = [name for name in DECLARED if name not in _NO_LEAVES and fields.get(name) is not None]
    names += [name for name in extras if isinstance(fields[name], Tensor | dict)]
    rest = {name: value for name, value in fields.items() if name not in names}
    if is_recording():  # A program that returns a graph must not give it the ids of its example.
        rest |= {"ids": (), "tags": {}}
    constants = ", ".join([f"{name}={rest[name]!r}" for name in extras if name in rest])
    return [fields[name] for name in names], _Context(tuple(names), constants, rest)


def _flatten_with_keys(graph: Graph) -> tuple[list[tuple[Any, Any]], _Context]:
    values, context = _flatten(graph)
    return list(zip(map(pytree.GetAttrKey, context.names), values, strict=True)), context


def _unflatten(values: Iterable[Any], context: _Context, is_reduced: bool) -> Graph:
    graph = assemble({"ids": (), **context.rest, **dict(zip(context.names, values, strict=True))}, is_reduced)
    graph.tags = dict(graph.tags)
    return graph
