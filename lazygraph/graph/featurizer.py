"""A builder's features: checking them, running them, and finding them again in another process."""

from __future__ import annotations

import pickle
import uuid
import warnings
from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lazygraph.errors import LazygraphError

if TYPE_CHECKING:
    from lazygraph.graph.core import Graph

Feature = Callable[["Graph"], Tensor]
Features = Mapping[str, Feature]

# Each kind of feature, and the field of a graph that has as many rows.
_ROWS_OF = {"atom": "numbers", "edge": "distances", "triplet": "cosines", "structure": "cell"}
_INPUTS = ("positions", "cell", "vectors")
# The featurizers of this process, by token.
# Without it `with_geometry` would fail on a graph that a forked worker built with a lambda.
_FEATURIZERS: WeakValueDictionary[str, Featurizer] = WeakValueDictionary()

# For each `numbers` on a device: its count of edits, and a copy from then.
_host_numbers = WeakIdKeyDictionary()


class FeatureError(LazygraphError, ValueError):
    """A feature or a transform breaks the rules for one."""


class Featurizer:
    """Fills a graph's feature dicts. `features` maps "atom", "edge" and so on to callables by name."""

    def __init__(self, features: Mapping[str, Features]) -> None:
        for kind, named in features.items():
            if not isinstance(named, Mapping):
                raise TypeError(f"{kind}_features is {named!r}, but must be a dict of callables by name.")
            for name, feature in named.items():
                check_callable(f"The {kind} feature {name!r}", feature)
        self.features = {kind: dict(named) for kind, named in features.items()}
        self.token = uuid.uuid4().hex
        _FEATURIZERS[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Featurizer, (self.features,)

    def defer(self, graph: Graph) -> None:
        """Leave the features of the graph to its `with_geometry`."""
        graph._featurizer, graph._is_deferred = FeaturizerHandle(self), True

    def fill(self, graph: Graph, *, same_geometry: bool = False, skipped: Container[str] = ()) -> None:
        """Run the features in order, so that each can read those before it. `skipped` are kinds of them.

        With `same_geometry`, the graph has only lost edges since they last ran.
        """
        graph._featurizer = FeaturizerHandle(self)
        # Autocast holds for one thread only, so it would make a loader's features differ from a call's.
        device = graph.device.type
        with torch.autocast(device, enabled=False) if device in ("cpu", "cuda") else nullcontext():
            for kind, named in self.features.items():
                if kind in skipped:
                    continue
                filled = getattr(graph, f"{kind}_features")
                for name, feature in named.items():
                    is_current = same_geometry and name in filled and _is_rowwise(feature)
                    if not is_current:
                        filled[name] = _checked(feature(graph), kind, name, graph)

    def reads_only_classes(self) -> bool:
        """Whether each feature is a built-in one of an element, a distance or a cosine."""
        return all(
            _is_basis(kind, feature) or (kind == "atom" and _is_rowwise(feature))
            for kind, named in self.features.items()
            for feature in named.values()
        )

    def warn_of_wide_envelopes(self, cutoff: float) -> None:
        """Warn of an envelope, as a feature or in its `partial`, that reaches past the shortest `cutoff`."""
        for kind, named in self.features.items():
            for name, feature in named.items():
                parts: list[Any] = [feature]
                if isinstance(feature, partial):
                    parts += [*feature.args, *feature.keywords.values()]
                reach = max([part.cutoff for part in parts if hasattr(part, "_is_envelope")], default=0)
                if reach > cutoff:
                    warnings.warn(
                        f"The envelope of the {kind} feature {name!r} reaches {reach:g} Å, but edges end at "
                        f"{cutoff:g} Å, so the energy jumps when an atom crosses that distance. "
                        "Give the envelope the cutoff of the Radius.",
                        stacklevel=3,
                    )


class FeaturizerHandle:
    """A graph's link to its features, which pickles even if they do not.

    A lambda cannot leave a worker, but the process that forked the worker has it already.
    """

    def __init__(self, featurizer: Featurizer | None) -> None:
        self._featurizer = featurizer

    def __reduce__(self) -> tuple[Any, ...]:
        if self._featurizer is None:
            return FeaturizerHandle, (None,)
        pickled = None
        with suppress(Exception):  # What pickle raises depends on the object.
            pickled = pickle.dumps(self._featurizer)
        return _restore_handle, (self._featurizer.token, pickled)

    def fill(self, graph: Graph, *, same_geometry: bool = False) -> None:
        self._find().fill(graph, same_geometry=same_geometry)

    def names(self, kind: str) -> Container[str]:
        """Return the names of the features of one kind."""
        return self._find().features.get(kind, {})

    def basis(self, kind: str, name: str) -> Callable[[Tensor], Tensor] | None:
        """Return the feature of that name if it is a built-in basis or envelope, and otherwise None."""
        if self._featurizer is None:
            return None
        feature: Any = self._featurizer.features.get(kind, {}).get(name)
        return feature if _is_basis(kind, feature) else None

    def _find(self) -> Featurizer:
        if self._featurizer is None:
            raise FeatureError(
                "This graph's features cannot be recomputed: they could not be pickled with it, "
                "and its builder is not in this process. Use module-level functions instead of lambdas."
            )
        return self._featurizer


def check_callable(title: str, function: Any) -> None:
    """Refuse what cannot be called, and a module that learns, also behind a method or a `partial`."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"{title} is {function!r}, but must be a function or an object to call.")
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module) and any(parameter.requires_grad for parameter in owner.parameters()):
        raise _trainable_error(title)


def _restore_handle(token: str, pickled: bytes | None) -> FeaturizerHandle:
    featurizer = _FEATURIZERS.get(token)
    if featurizer is None and pickled is not None:
        featurizer = pickle.loads(pickled)
    return FeaturizerHandle(featurizer)


def _is_rowwise(feature: Feature) -> bool:
    """Whether no row depends on another: true of the built-in classes, but not of a user's subclass."""
    return type(feature).__module__.startswith("lazygraph.features.")


def _is_basis(kind: str, feature: Feature) -> bool:
    """Whether it is a built-in function of an edge's distance or a triplet's cosine."""
    return _is_rowwise(feature) and getattr(feature, "field", None) == _ROWS_OF[kind]


def _checked(values: object, kind: str, name: str, graph: Graph) -> Tensor:
    """Return a feature's result on the graph's device and in its dtype, or raise if it breaks the rules."""
    title, rows = f"The {kind} feature {name!r}", getattr(graph, _ROWS_OF[kind]).shape[0]
    if not isinstance(values, Tensor):
        raise FeatureError(f"{title} returned a {type(values).__name__}. Return a torch tensor.")
    if values.shape[:1] != (rows,):
        raise FeatureError(
            f"{title} has shape {tuple(values.shape)}, but needs {rows} rows: one for each {kind}."
        )
    if values.requires_grad and not _follows_gradients(graph):
        raise _trainable_error(title)
    return values.to(graph.device, graph.distances.dtype if values.is_floating_point() else None)


def _follows_gradients(graph: Graph) -> bool:
    """Whether any input of the graph's features requires gradients."""
    geometry = [getattr(graph, name) for name in (["distances"] if graph._is_reduced else _INPUTS)]
    inputs = [*geometry, *graph.properties.values(), *graph.atom_properties.values()]
    return any(tensor.requires_grad for tensor in inputs)


def _trainable_error(title: str) -> FeatureError:
    return FeatureError(
        f"{title} has trainable parameters, but a builder runs ahead of the optimizer. "
        "Move it into the model, or freeze it with requires_grad_(False)."
    )


def remember_on_host(numbers: Tensor, original: Tensor) -> None:
    """Keep a graph's atomic numbers on the host too, so that checking its elements need not wait."""
    if original.is_cpu and not numbers.is_cpu:
        _host_numbers[numbers] = _edit_count(numbers), original.clone()


def on_host(numbers: Tensor) -> Tensor:
    """Return the atomic numbers on the host, without a wait if an unedited copy was kept."""
    edits, copy = _host_numbers.get(numbers, (None, None))
    return copy if edits == _edit_count(numbers) else numbers.cpu()


def _edit_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
