"""`fuse`, which replaces layers of ALIGNN's own models with fused ones that have the same parts.

Classes are recognized by name, so that nothing here imports ALIGNN, and through it DGL.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.layers import HOOKS, Dense, EdgeGatedConv, is_customized, run_convolutions
from lazygraph.common.torch_versions import is_addressable, is_compiling
from lazygraph.errors import StructureError
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.graph.edges import tally

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_DGL, _PURE = "alignn.models.alignn_atomwise.", "alignn.models.alignn_atomwise_pure."
_MODELS = f"{_DGL}ALIGNNAtomWise", f"{_PURE}ALIGNNAtomWisePure"
_FORWARDS = [f"{model}.forward" for model in _MODELS]
_PAIRS = f"{_DGL}ALIGNNConv", f"{_PURE}ALIGNNConvPure"
_CONVOLUTIONS = f"{_DGL}EdgeGatedGraphConv", f"{_PURE}EdgeGatedGraphConvPure"
_BASIS, _DENSE = "alignn.models.utils.RBFExpansion", "alignn.models.utils.MLPLayer"
# ALIGNN adds this to the sum of a node's gates, which is zero for a node without edges.
_CONSTANT = 1e-6


def fuse(model: AnyModule, *, symmetry: bool = True) -> AnyModule:
    """Make an `alignn_atomwise` or `alignn_atomwise_pure` model take less memory and time, and return it.

    The model is changed in place, and may be inside a wrapper. Its `state_dict` stays the same, and so do its
    outputs and their derivatives, to rounding. A layer that is not known stays as it is, with a warning.

    With `symmetry`, the layers run on the reduced graph of each batch whose inputs need no gradients.
    """
    names = {module: name for name, module in model.named_modules()} if isinstance(model, nn.Module) else {}
    if not any(name.startswith("alignn.") for module in names for name in _class_names(module)):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be or hold one of ALIGNN's models. "
            "Pass an ALIGNNAtomWise or an ALIGNNAtomWisePure."
        )
    networks: list[Any] = [module for module in names if set(_class_names(module)) & set(_MODELS)]
    if not networks:
        warnings.warn(
            f"fuse leaves this {type(model).__name__} as it is: it knows only the layers of alignn_atomwise "
            "and alignn_atomwise_pure.",
            stacklevel=2,
        )
    skipped = defaultdict(list)
    for network in networks:
        for layer, obstacle in _replace_layers(network):
            skipped[obstacle].append(names[layer])
        if _has_known_forward(network):
            network.forward = partial(_forward, network, symmetry)
        network.__prepare_scriptable__ = partial(_unfused, network)
    if skipped:
        reasons = "; ".join(f"{', '.join(places)} ({obstacle})" for obstacle, places in skipped.items())
        warnings.warn(f"fuse leaves these layers as they are, so it saves less: {reasons}.", stacklevel=2)
    return model


class FusedDense(Dense):
    """Stands in for ALIGNN's `MLPLayer`, whose parts and hooks it shares."""

    original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        # As a plain attribute, the original adds no keys to the state dict.
        vars(self).update(vars(original), original=original, fused=True)


class FusedConv(EdgeGatedConv):
    """Stands in for either of ALIGNN's convolutions in the same way, and takes their arguments."""

    original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        vars(self).update(vars(original), original=original, fused=True, constant=_CONSTANT)

    def forward(self, g: Any, node_feats: Tensor, edge_feats: Tensor, **options: bool) -> Any:  # type: ignore[override]
        return super().forward(_read_edges(g), node_feats, edge_feats, **options)

    def forward_tensors(self, src: Tensor, dst: Tensor, num_nodes: int, x: Tensor, y: Tensor) -> Any:
        return super().forward(Edges(src, dst, num_nodes), x, y)


class _Inputs(NamedTuple):
    """What the convolutions need: the two graphs, the atoms' embeddings, and what is still to be embedded."""

    edges: Edges
    triplets: Edges
    x: Tensor
    lengths: Tensor
    envelope: Tensor | None
    cosines: Tensor


def _full_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _class_names(module: nn.Module) -> Iterator[str]:
    return map(_full_name, type(module).__mro__)


def _has_known_forward(network: nn.Module) -> bool:
    """Tell whether a network's `forward` is still ALIGNN's, or the one that `fuse` gave it."""
    is_replaced = "forward" in vars(network) and getattr(network.forward, "func", None) is not _forward
    return _full_name(type(network).forward) in _FORWARDS and not is_replaced


def _read_edges(graph: Any) -> Edges:
    """Return the edges of a DGL graph, or of the graph that `alignn_atomwise_pure` takes."""
    if isinstance(graph, Edges):
        return graph
    if hasattr(graph, "src"):
        return Edges(graph.src, graph.dst, graph.num_nodes)
    sources, targets = graph.edges(order="eid")
    return Edges(sources, targets, graph.num_nodes())


def _replace_layers(network: Any) -> Iterator[tuple[nn.Module, str]]:
    """Replace the layers that can be fused, and yield the others, each with the reason."""
    for embedding in network.edge_embedding, network.angle_embedding:
        yield from _replace(embedding, (_DENSE,), FusedDense)
    for pair in network.alignn_layers:
        if _full_name(type(pair)) in _PAIRS:
            yield from _replace(pair, _CONVOLUTIONS, FusedConv)
        else:
            yield pair, f"it is a {type(pair).__name__}"
    yield from _replace(network.gcn_layers, _CONVOLUTIONS, FusedConv)


def _replace(owner: Any, known: tuple[str, ...], kind: Any) -> Iterator[tuple[nn.Module, str]]:
    """Replace the children of a `known` class by a `kind`, and yield the others, each with the reason."""
    for name, layer in owner._modules.items():
        if isinstance(layer, kind) or _full_name(type(layer)) == _BASIS:
            continue
        if _full_name(type(layer)) not in known:  # A subclass may compute anything.
            yield layer, f"it is a {type(layer).__name__}"
        elif "forward" in vars(layer) or "forward_tensors" in vars(layer):
            yield layer, "its forward was replaced"
        elif not getattr(layer, "residual", True):
            yield layer, "it has no residual connection"
        elif kind(layer).find_obstacle():
            yield layer, kind(layer).find_obstacle()
        else:
            setattr(owner, name, kind(layer))


def _forward(model: Any, symmetry: bool, *arguments: Any, **options: Any) -> Any:
    """Run ALIGNN's `forward`, and if possible take over its embeddings and convolutions.

    It then runs on a shallow copy of the model, whose embeddings pass their inputs on and whose only layer
    does all their work. That layer sees the whole batch, and so can reduce it by symmetry.
    """
    if is_compiling() or not _allows_shortcuts(model):
        return type(model).forward(model, *arguments, **options)
    view, lengths = copy.copy(model), []

    def note_lengths(values: Tensor) -> Tensor:
        lengths.append(values)
        return values.new_ones(len(values), 1)  # ALIGNN may multiply this by an envelope.

    def run_layers(g: Any, lg: Any, x: Tensor, envelope: Tensor, cosines: Tensor) -> tuple[Any, ...]:
        is_multiplied = model.config.use_cutoff_function and model.config.multiply_cutoff
        inputs = _Inputs(
            _read_edges(g), _read_edges(lg), x, lengths[-1], envelope if is_multiplied else None, cosines
        )
        reduced = _reduce(g, inputs) if symmetry else None
        x = _run_layers(model, inputs) if reduced is None else _run_reduced(model, reduced)
        return x, None, None

    vars(view).update(
        angle_embedding=lambda cosines: cosines,
        edge_embedding=note_lengths,
        alignn_layers=[run_layers],
        gcn_layers=[],
    )
    return type(model).forward(view, *arguments, **options)


def _allows_shortcuts(model: Any) -> bool:
    """Tell whether all the layers are known, and no hook could see their features."""
    stacks = model.edge_embedding, model.angle_embedding, model.alignn_layers, model.gcn_layers
    known = {FusedDense, FusedConv, nn.ModuleList, *Dense.parts.values()}
    modules = [module for stack in stacks for module in stack.modules()]
    return (
        len(model.alignn_layers) > 0
        and all(type(module) in known or _full_name(type(module)) in (*_PAIRS, _BASIS) for module in modules)
        and not any(map(is_customized, modules))
        and not any(getattr(torch_module, f"_global{hooks}") for hooks in HOOKS)
    )


def _run_reduced(model: Any, reduced: ReducedGraph) -> Tensor:
    """Run the layers once for each class, and return the last features of all atoms."""
    assert reduced.cosines is not None
    classes = _Inputs(
        edges=Edges.of_atoms(reduced),
        triplets=Edges.of_line_graph(reduced),
        x=reduced.atom_features["embedding"],
        lengths=reduced.distances,
        envelope=reduced.edge_features.get("envelope"),
        cosines=reduced.cosines,
    )
    return _run_layers(model, classes).index_select(0, reduced.atom_class)


def _reduce(g: Any, inputs: _Inputs) -> ReducedGraph | None:
    """Return the batch reduced by symmetry, or None if it must stay whole."""
    edges, triplets, x, lengths, envelope, cosines = inputs
    # Second derivatives by the inputs would be wrong. A capture cannot hold the wait for the classes.
    if not all(map(is_addressable, (g.ndata["atom_features"], lengths, cosines))):
        return None
    if triplets.num_nodes != len(edges) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    num_atoms = g.batch_num_nodes() if callable(g.batch_num_nodes) else g.batch_num_nodes
    num_atoms = torch.full((1,), len(x), device=x.device) if num_atoms is None else num_atoms.to(x.device)
    size = len(num_atoms)
    batch = torch.repeat_interleave(num_atoms, output_size=len(x))
    of_edges = batch.index_select(0, edges.sources)
    graph = Graph(
        numbers=torch.zeros_like(batch),  # The features tell the elements apart.
        cell=x.new_empty(size, 3, 3),
        batch=batch,
        edge_index=torch.stack([edges.sources, edges.targets]),
        distances=lengths,
        triplet_index=torch.stack([triplets.sources, triplets.targets]),
        cosines=cosines,
        num_atoms=num_atoms,
        num_edges=tally(of_edges, size),
        num_triplets=tally(of_edges.index_select(0, triplets.sources), size),
        atom_properties={},
        atom_features={"embedding": x},
        edge_features={} if envelope is None else {"envelope": envelope},
    )
    try:
        return graph.reduce_symmetry()
    except StructureError:  # The edges or triplets do not come structure by structure.
        return None


def _run_layers(model: Any, inputs: _Inputs) -> Tensor:
    """Embed the edges and the triplets, run the convolutions, and return the atoms' last features."""
    edges, triplets, x, lengths, envelope, cosines = inputs
    y, z = model.edge_embedding(lengths), model.angle_embedding(cosines)
    if envelope is not None:
        y = y * envelope
    return run_convolutions(model, edges, triplets, x.clone(), y, z)


def _unfused(model: Any) -> nn.Module:
    """Return a copy for TorchScript, with ALIGNN's own layers and the same parameters."""
    plain = copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})
    for owner in list(plain.modules()):
        for name, layer in owner._modules.items():
            if isinstance(layer, FusedDense | FusedConv):
                setattr(owner, name, layer.original.train(layer.training))
    vars(plain).pop("forward", None)
    del plain.__prepare_scriptable__
    return plain
